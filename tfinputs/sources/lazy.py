"""Reads the rows of another library's array on disk, such as h5py's, Zarr's or netCDF4's."""

from __future__ import annotations

import sys
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfinputs._process import PerProcess
from tfinputs.errors import DataError
from tfinputs.resources import Resources
from tfinputs.sources.inference import unmasked
from tfinputs.sources.table_features import Entry, TableColumn, features_of
from tfinputs.spec import Arrays

_SMALL_BYTES = 2**24  # An h5py dataset up to this size is simply loaded.

# One for all arrays: the netCDF library is not safe on threads, even for separate files.
_lock: PerProcess[threading.Lock] = PerProcess()


def is_lazy(values: Any) -> bool:
    """Returns whether `values` has axes and keeps its rows somewhere other than in memory."""
    if isinstance(values, np.ndarray) or not getattr(values, "shape", None):
        return False
    kind = type(values)  # Not the object: a DataFrame has an attribute for each column.
    stored = any(hasattr(kind, name) for name in ("chunks", "chunking", "chunkshape"))
    return stored or not hasattr(kind, "__array__")


class Indexed:
    """Asks the array for sorted rows."""

    kept_bytes = 0

    def __init__(self, name: str, array: Any) -> None:
        self._name, self._array = name, array
        first = np.asanyarray(array[:1])  # netCDF4 gives another dtype than it declares.
        self.entry = Entry((array.shape[0], *first.shape[1:]), first.dtype)

    def read(self, indices: np.ndarray, wanted: Mapping[str, TableColumn]) -> Arrays:
        ascending, back = np.unique(indices, return_inverse=True)
        first, end = int(ascending[0]), int(ascending[-1]) + 1
        selection = slice(first, end) if end - first == len(ascending) else ascending
        try:
            with _lock.get(threading.Lock):
                rows = unmasked(np.asanyarray(self._array[selection]))
        except Exception as error:  # Each library has its own.
            raise DataError(
                f"Rows {first:,} to {end - 1:,} of {self._name!r} cannot be read: {error!r}. Its "
                "file must stay open, or fit Resources(memory=...) to be loaded at once."
            ) from error
        return features_of(rows[back], wanted, indices)


class InFile:
    """Reads an h5py dataset from its file, which is faster, and goes on after the handle closes."""

    def __init__(self, dataset: Any, resources: Resources) -> None:
        from tfinputs.sources.hdf5.source import HDF5

        self.entry, self._path = Entry(dataset.shape, dataset.dtype), dataset.name
        self._source = HDF5(
            dataset.file.filename,
            features={"rows": dataset.name},
            unpack=False,
            transpose=False,
            allow_unwritten=True,
            resources=resources,
        )
        self.kept_bytes = self._source.kept_bytes()

    def read(self, indices: np.ndarray, wanted: Mapping[str, TableColumn]) -> Arrays:
        return self._source._read_array(self._path, indices, dict(wanted))


def by_rows(name: str, array: Any, resources: Resources) -> Indexed | InFile | None:
    """Returns a reader for a lazy array, or None if it is best loaded: it fits the budget."""
    if not array.shape[0]:
        return None
    rows, memory = Indexed(name, array), resources.memory
    # Objects are text or rows of varying length, whose type and size only loading them shows.
    fits = rows.entry.dtype.kind in "OT" or rows.entry.shape[0] * rows.entry.row_bytes <= memory
    h5py = sys.modules.get("h5py")
    if h5py and isinstance(array, h5py.Dataset) and array.name:
        is_on_disk = (array.file.mode, array.file.driver) == ("r", "sec2")
        if is_on_disk and not (fits and array.nbytes <= _SMALL_BYTES and memory):
            return InFile(array, resources)
    return None if fits else rows
