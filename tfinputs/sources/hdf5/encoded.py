"""JPEGs and PNGs that are stored as rows of uint8, since HDF5's strings cannot hold a zero byte."""

from __future__ import annotations

import re

import h5py
import numpy as np

from tfinputs.sources.hdf5 import heaps, tree
from tfinputs.sources.hdf5.open_part import OpenPart
from tfinputs.sources.hdf5.opening import FAILURES, opened, raise_if_io
from tfinputs.spec import Feature

_SIGNATURE = re.compile(rb"\xff\xd8\xff[\xc0-\xfe]|\x89PNG\r\n\x1a\n")
_SHORTEST = 64  # No image has fewer bytes.


def may_be_images(feature: Feature) -> bool:
    is_bytes = feature.dtype == np.uint8 and len(feature.shape) == 1
    return is_bytes and (feature.shape[0] is None or feature.shape[0] >= _SHORTEST)


def holds_images(part: OpenPart, path: str) -> bool:
    """Returns whether the first row of a dataset that `may_be_images` starts as one does."""
    if not (heaps.in_bucket(dataset := part.dataset(path)) and dataset.is_virtual):
        return _starts_as_image(dataset, part.whole)
    first = part.locate(path)[0]
    with opened(first.file) as file:
        return _starts_as_image(file[tree.encoded(first.path)], part.whole)


def _starts_as_image(dataset: h5py.Dataset, whole: bool) -> bool:
    has_axis = dataset.ndim > (not whole)  # Else the bytes are a list, or one opaque value.
    try:
        with heaps.guarded(dataset) as checked:
            first = checked[(0,) * (not whole) + (slice(8),) * has_axis]
    except FAILURES as error:  # Reading that row will report it.
        raise_if_io(error)
        return False
    return bool(_SIGNATURE.match(first.tobytes()))


def as_bytes(stored: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Is the `Recode` of such rows. Neither format ends in a zero byte, so those are padding."""
    return np.fromiter((row.tobytes().rstrip(b"\0") for row in stored), object, len(stored))
