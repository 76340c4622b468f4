"""Picks and merges the rows of NumPy batches, into memory that TensorFlow takes without a copy."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import math
import mmap
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfinputs.dense.arrays import zeros
from tfinputs.spec import Arrays

# glibc keeps freed buffers of these sizes for each thread apart, which with many threads comes to
# more than is in use. So all threads share a few of our own. Pages cost nothing until written.
_SPARE = {2**bits: collections.deque[mmap.mmap](maxlen=3) for bits in range(22, 26)}


def _from_spares(room: int) -> np.ndarray:
    try:
        memory = _SPARE[room].pop()
    except IndexError:
        memory = mmap.mmap(-1, room, mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # Only some Linux systems have them.
            memory.madvise(mmap.MADV_HUGEPAGE)
    lease = (ctypes.c_char * room).from_buffer(memory)  # It lives as long as any view does.
    weakref.finalize(lease, _SPARE[room].append, memory).atexit = False
    return np.frombuffer(memoryview(lease), np.uint8)


def aligned_empty(size: int) -> np.ndarray:
    """Returns `size` bytes on a 64-byte boundary, which TensorFlow adopts without a copy."""
    if (room := 2 ** int(size - 1).bit_length()) in _SPARE:
        return _from_spares(room)[:size]
    spare = np.empty(size + 64, np.uint8)
    start = -spare.ctypes.data % 64
    return spare[start : start + size]


def _empty(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    return aligned_empty(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def take_rows(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Returns `array[indices]`, for indices known to be in range, quickly and aligned."""
    if array.dtype.hasobject or not array.flags.c_contiguous:  # `take` would copy the whole array.
        return array[indices]
    out = _empty((len(indices), *array.shape[1:]), array.dtype)
    return array.take(indices, axis=0, out=out, mode="clip")  # "raise" would copy twice.


def picked(batch: Arrays, places: np.ndarray) -> Arrays:
    return {name: take_rows(rows, places) for name, rows in batch.items()}


def merged(parts: Sequence[Arrays], places: Sequence[np.ndarray]) -> Arrays:
    """Returns one dense batch that has the rows of each part at its ascending `places`."""
    if len(parts) == 1:
        return parts[0]
    batch = {}
    for name, first in parts[0].items():
        shapes = {part[name].shape[1:] for part in parts}
        shape = (sum(map(len, places)), *map(max, zip(*shapes, strict=True)))
        # Promoted, and not cast to the first, so that the pipeline sees a source's wrong dtype.
        dtypes = {part[name].dtype for part in parts}
        dtype = first.dtype if len(dtypes) == 1 else np.result_type(*dtypes)
        batch[name] = (zeros if len(shapes) > 1 or dtype.hasobject else _empty)(shape, dtype)
        for part, these in zip(parts, places, strict=True):
            where: tuple[Any, ...] = these, *map(slice, part[name].shape[1:])
            batch[name][where] = part[name]
    return batch
