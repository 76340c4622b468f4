"""Reads boxes of row-major arrays that lie in a run of bytes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

_GAP = (
    2**12
)  # Shorter gaps between a box's lines are read too, which joins the lines into one read.


def read_boxes(
    gather: Callable[[np.ndarray, np.ndarray], np.ndarray],
    dtype: np.dtype,
    firsts: np.ndarray,
    shapes: np.ndarray,
    corners: np.ndarray,
    sizes: np.ndarray,
) -> list[np.ndarray]:
    """Returns a box of each array, which has one of `shapes` and starts at the value `firsts`.

    `gather` takes the offsets and sizes of ranges, and returns their bytes end to end.
    """
    if not len(firsts):
        return []
    is_near = (shapes[:, -1] - sizes[:, -1]) * dtype.itemsize < _GAP
    widths = np.where(is_near, shapes[:, -1], sizes[:, -1])
    lefts, counts = corners[:, -1] * is_near, sizes[:, :-1].prod(axis=1)
    starts = []
    for first, shape, corner, size in zip(firsts - lefts, shapes, corners, sizes, strict=True):
        places = np.ix_(*map(np.arange, corner, corner + np.append(size[:-1], 1)))
        starts.append(first + np.ravel_multi_index(places, shape).reshape(-1))
    raw = gather(np.concatenate(starts) * dtype.itemsize, widths.repeat(counts) * dtype.itemsize)
    parts = np.split(raw.view(dtype), np.cumsum(counts * widths)[:-1])
    return [
        part.reshape(*size[:-1], width)[..., left : left + size[-1]]
        for part, size, width, left in zip(parts, sizes, widths, lefts, strict=True)
    ]
