"""Reads boxes of row-major arrays that lie in runs of bytes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

# The bytes that are read in the time that one more range costs, on a disk and in a bucket.
LOCAL_GAP, REMOTE_GAP = 2**12, 2**18

# An array's offset in bytes, its dtype and its shape; and the corner and the size of a box in it.
Box = tuple[int, np.dtype, Sequence[int], Sequence[int], Sequence[int]]


def read_boxes(
    gather: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray],
    boxes: Iterable[Box],
    gap: int = LOCAL_GAP,
) -> list[np.ndarray]:
    """Returns the boxes as views of one read, which includes gaps of up to `gap` bytes in them.

    `gather` takes the box, offset and size of each range, and returns their bytes end to end.
    """
    offsets, spans, views = [], [], []
    for offset, dtype, shape, corner, size in boxes:
        strides = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(size))]
        # The axes from `cut` on lie in one range of `span` bytes. The others multiply the ranges.
        cut, span = len(size), dtype.itemsize
        while cut and size[cut - 1] and (size[cut - 1] == 1 or strides[cut - 1] <= span + gap):
            cut -= 1
            span += (size[cut] - 1) * strides[cut]
        starts = np.array([offset + sum(map(math.prod, zip(corner, strides, strict=True)))])
        for axis in range(cut):
            starts = np.add.outer(starts, np.arange(size[axis]) * strides[axis]).ravel()
        strides[:cut] = [span * math.prod(size[axis + 1 : cut]) for axis in range(cut)]
        offsets.append(starts)
        spans.append(span)
        views.append((size, dtype, strides))
    if not views:
        return []
    owners = np.arange(len(views)).repeat(list(map(len, offsets)))
    raw = gather(owners, np.concatenate(offsets), np.array(spans)[owners])
    found, at = [], 0
    for (size, dtype, strides), span, starts in zip(views, spans, offsets, strict=True):
        found.append(np.ndarray(size, dtype, raw.data, at, strides))
        at += span * len(starts)
    return found
