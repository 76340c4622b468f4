"""HDF5's filters: which are available, and how a pipeline of them is undone on raw chunks."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np

from tfinputs.errors import DataError
from tfinputs.sources.hdf5.compression import DECODERS, ERRORS

SHUFFLE, FLETCHER32, BLOSC = 2, 3, 32001

_SNAPPY = 3  # The only one of Blosc's compressors that numcodecs lacks.

_NAMES = {1: "gzip", 2: "shuffle", 3: "fletcher32", 4: "szip", 305: "lzo", 32000: "lzf"}
_PLUGINS = {
    307: "bzip2",
    32001: "blosc",
    32004: "lz4",
    32008: "bitshuffle",
    32013: "zfp",
    32015: "zstd",
    32017: "sz",
    32018: "fcidecomp",
    32024: "sz3",
    32026: "blosc2",
    32028: "sperr",
}


class Filter(NamedTuple):
    number: int
    name: str
    width: int  # For shuffle: the bytes of an element.
    compresses: bool  # Whether it is a compression that can be undone here.


class BadChunkError(Exception):
    """The chunk at `position` among those given does not decode. The text says why."""

    position = 0


def pipeline(creation: h5py.h5p.PropDCID) -> tuple[Filter, ...]:
    """Returns a dataset's filters, in the order in which they were applied."""
    steps = []
    for position in range(creation.get_nfilters()):
        number, _, values, label = creation.get_filter(position)
        name = _NAMES.get(number) or _PLUGINS.get(number) or label.decode("ascii", "replace")
        width = values[0] if number == SHUFFLE and values else 0
        known = number in DECODERS and not (number == BLOSC and values[6:7] == (_SNAPPY,))
        steps.append(Filter(number, name or f"filter {number}", width, known))
    return tuple(steps)


def load_plugins(steps: Sequence[Filter]) -> None:
    """Lets h5py read through `steps`, if their plugins are installed."""
    if not all(h5py.h5z.filter_avail(step.number) for step in steps):
        with contextlib.suppress(ImportError):
            import hdf5plugin  # noqa: F401  Importing it registers the filters.


def require(steps: Sequence[Filter], where: str) -> None:
    """Loads the plugins that `steps` need, or raises."""
    load_plugins(steps)
    for step in steps:
        if not h5py.h5z.filter_avail(step.number):
            remedy = (
                "Install it with: pip install hdf5plugin (the extra of that name)"
                if step.number in _PLUGINS
                else "The hdf5plugin extra lacks it too: put its plugin on HDF5_PLUGIN_PATH, or "
                "write the file again with gzip."
            )
            raise DataError(
                f"{where} needs the filter {step.name} ({step.number}), which is not installed. "
                + remedy
            )


def _split(steps: Sequence[Filter]) -> tuple[Sequence[Filter], Sequence[Filter]]:
    """Returns the steps before compression, where all chunks are of one size, and the rest."""
    cut = next((i for i, step in enumerate(steps) if step.compresses), len(steps))
    return steps[:cut], steps[cut:]


def applied(steps: Sequence[Filter], skipped: int) -> list[Filter]:
    """Returns the filters that a chunk went through, given its mask of those that it skipped."""
    return [step for i, step in enumerate(steps) if not skipped >> i & 1]


def can_decode(steps: Sequence[Filter]) -> bool:
    before, after = _split(steps)
    return all(step.number == FLETCHER32 or step.width for step in before) and all(
        step.number == FLETCHER32 for step in after[1:]
    )


def _verified(chunks: Sequence[Any] | np.ndarray) -> list[Any]:
    """Returns chunks less their Fletcher-32 checksums, which must be right."""
    from numcodecs import Fletcher32

    with_sum = Fletcher32().encode
    for chunk in chunks:
        if len(chunk) <= 4:
            raise BadChunkError("it is too short to hold its checksum")
        right = with_sum(chunk[:-4])[-4:]
        # HDF5 before 1.6.3 swapped the bytes of each half.
        if bytes(chunk[-4:]) not in (right, right[1::-1] + right[:1:-1]):
            raise BadChunkError("its Fletcher-32 checksum is wrong")
    return [chunk[:-4] for chunk in chunks]


def _unshuffled(chunks: np.ndarray, width: int) -> np.ndarray:
    count = chunks.shape[1] // width
    if width == 1 or count <= 1:
        return chunks
    out = np.empty_like(chunks)
    for byte in range(width):  # A transposing copy would have an inner loop of only `width`.
        out[:, byte : count * width : width] = chunks[:, byte * count : (byte + 1) * count]
    out[:, count * width :] = chunks[:, count * width :]
    return out


def decode(raw: np.ndarray, sizes: np.ndarray, steps: Sequence[Filter], size: int) -> np.ndarray:
    """Returns uint8 [chunks, size] from chunks that lie end to end and went through `steps`."""
    try:
        return _decoded(raw, sizes, steps, size)
    except BadChunkError:
        for position, chunk in enumerate(np.split(raw, np.cumsum(sizes[:-1]))):
            try:
                _decoded(chunk, sizes[position : position + 1], steps, size)
            except BadChunkError as error:
                error.position = position
                raise
        raise


def _decoded(raw: np.ndarray, sizes: np.ndarray, steps: Sequence[Filter], size: int) -> np.ndarray:
    before, after = _split(steps)
    size += 4 * sum(step.number == FLETCHER32 for step in before)
    if after:
        ends = np.cumsum(sizes).tolist()
        chunks = list(map(raw.data.__getitem__, map(slice, [0, *ends], ends)))
        for _ in after[1:]:
            chunks = _verified(chunks)
        try:
            chunks = DECODERS[after[0].number](chunks, size)
        except ERRORS:
            raise BadChunkError(f"it is not valid {after[0].name} data of {size:,} bytes") from None
        raw = np.frombuffer(chunks[0] if len(chunks) == 1 else bytearray().join(chunks), np.uint8)
    if wrong := set(map(len, chunks) if after else sizes.tolist()) - {size}:
        raise BadChunkError(f"it holds {wrong.pop():,} bytes, not {size:,}")
    decoded = raw.reshape(len(sizes), size)
    for step in reversed(before):
        is_shuffled = step.number == SHUFFLE
        decoded = _unshuffled(decoded, step.width) if is_shuffled else np.array(_verified(decoded))
    return decoded
