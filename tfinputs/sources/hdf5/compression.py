"""Undoes HDF5's compression filters without opening the file again.

Each function takes stored chunks and the size that each must decode to, and returns their bytes.
Where a chunk declares its size, that is checked first, so a damaged one asks for no memory.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import deflate
import h5py
import numpy as np

from tfinputs.sources.hdf5.opening import phil

_BLOSC_HEADER, _LZ4_HEADER = struct.Struct("<4xI4xI"), struct.Struct(">QI")

# What the libraries, and the checks here, raise for a chunk that does not decode.
ERRORS = (deflate.DeflateError, RuntimeError, ValueError, OSError, IndexError, struct.error)


def _gzip(chunks: Sequence[memoryview], size: int) -> list[Any]:
    return list(map(deflate.zlib_decompress, chunks, itertools.repeat(size)))


def _zstd_size(frame: memoryview) -> int:
    """Returns the decoded size in a frame's header, as section 3.1.1.1 of RFC 8878 lays it out."""
    flags = frame[4]
    is_single_segment = flags >> 5 & 1
    start = 6 - is_single_segment + (0, 1, 2, 4)[flags & 3]
    width = (is_single_segment, 2, 4, 8)[flags >> 6]
    return int.from_bytes(frame[start : start + width], "little") + 256 * (width == 2)


def _zstd(chunks: Sequence[memoryview], size: int) -> list[Any]:
    """Frames end to end are one stream. Starting a decoder costs more than a small chunk does."""
    import pyarrow

    if set(map(_zstd_size, chunks)) != {size}:  # Or a short and a long one would shift the rows.
        raise ValueError
    decoded = pyarrow.decompress(b"".join(chunks), len(chunks) * size, "zstd")
    return list(np.frombuffer(decoded, np.uint8).reshape(-1, size))


def _blosc(chunks: Sequence[memoryview], size: int) -> list[Any]:
    from numcodecs import blosc

    # The library trusts the stored size in the header, and would read past a short chunk.
    if any(_BLOSC_HEADER.unpack_from(chunk) != (size, len(chunk)) for chunk in chunks):
        raise ValueError
    return list(map(blosc.decompress, chunks))


def _lz4(chunks: Sequence[memoryview], size: int) -> list[Any]:
    """A chunk holds its size, a block size, and then each block after its own stored size."""
    from numcodecs import lz4

    def decode(chunk: memoryview) -> bytes:
        total, step = _LZ4_HEADER.unpack_from(chunk)
        if total != size:
            raise ValueError
        at, blocks = _LZ4_HEADER.size, list[Any]()
        for start in range(0, size, step):
            wanted, (stored,) = min(step, size - start), struct.unpack_from(">I", chunk, at)
            block, at = chunk[at + 4 : at + 4 + stored], at + 4 + stored
            is_raw = stored == wanted  # A block that would not shrink is stored as it is.
            blocks.append(block if is_raw else lz4.decompress(struct.pack("<I", wanted) + block))
        return b"".join(blocks)

    return list(map(decode, chunks))


def _lzf(chunks: Sequence[memoryview], size: int) -> list[Any]:
    """h5py's LZF is reached only as a filter, so the chunks pass through a file in memory."""
    with phil, h5py.File("tfinputs-lzf", "w", driver="core", backing_store=False) as file:
        out = np.empty((len(chunks), size), np.uint8)
        dataset = file.create_dataset("x", out.shape, np.uint8, chunks=(1, size), compression="lzf")
        for row, chunk in enumerate(chunks):
            dataset.id.write_direct_chunk((row, 0), chunk)
        dataset.read_direct(out)
    return list(out)


# By the number under which The HDF Group has registered each filter.
DECODERS: dict[int, Callable[[Sequence[memoryview], int], list[Any]]] = {
    1: _gzip,
    32000: _lzf,
    32001: _blosc,
    32004: _lz4,
    32015: _zstd,
}
