"""Keeps memory small: how many rows to hold at a time, and narrow types for indices."""

from __future__ import annotations

import sys
from collections.abc import Iterable

import numpy as np

CHUNK_BYTES = 32 * 2**20


def nbytes(arrays: Iterable[np.ndarray]) -> int:
    """Returns the memory that some arrays take, with that of their strings."""
    total = 0
    for array in map(np.asarray, arrays):
        total += sum(map(sys.getsizeof, array.flat)) if array.dtype.hasobject else array.nbytes
    return total


def compact(indices: np.ndarray, size: int) -> np.ndarray:
    """Returns a copy of indices into `size` things in the least type. `read` needs int64 again."""
    return indices.astype(np.min_scalar_type(size))


def rows_per_chunk(row_bytes: int) -> int:
    return max(CHUNK_BYTES // max(row_bytes, 1), 1)
