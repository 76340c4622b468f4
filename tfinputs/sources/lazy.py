"""Reads the rows of another library's array on disk, such as Zarr's, xarray's or h5py's."""

from __future__ import annotations

import sys
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfinputs._process import PerProcess
from tfinputs.errors import ConfigError, DataError
from tfinputs.resources import Resources
from tfinputs.sources.array_features import Entry
from tfinputs.sources.array_source import NamedArray
from tfinputs.sources.inference import unmasked
from tfinputs.sources.read_plans import ArrayReader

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


def _library(array: Any) -> str:
    return type(array).__module__.partition(".")[0]


def _chunk_rows(array: Any) -> int:
    """Returns how many rows Zarr or xarray decodes in order to give one."""
    if _library(array) == "xarray":
        return array.encoding.get("preferred_chunks", {}).get(array.dims[0], 1)
    return array.chunks[0] if _library(array) == "zarr" else 1


def check_first_dimensions(arrays: Mapping[str, Any]) -> None:
    """Raises if xarray's variables start with different dimensions, whatever their lengths."""
    firsts = {n: a.dims[0] for n, a in arrays.items() if _library(a) == "xarray" and a.dims}
    main = firsts[max(firsts, key=lambda name: arrays[name].ndim)] if firsts else None
    inner = {axis for name in firsts if firsts[name] == main for axis in arrays[name].dims[1:]}
    if fixed := [name for name in firsts if firsts[name] in inner]:
        raise ConfigError(
            f"{fixed} do not start with the dimension {main!r}, and so have no row for each "
            f"example. Name the others, as in features={[n for n in arrays if n not in fixed]}."
        )


class Indexed(ArrayReader):
    """Asks the array for sorted rows, or for a box of one row."""

    plan = "library"

    def __init__(self, name: str, array: Any) -> None:
        self._array = array
        # netCDF4 gives another dtype than it declares.
        first = array if _library(array) in ("xarray", "zarr") else np.asanyarray(array[:1])
        entry = Entry((array.shape[0], *first.shape[1:]), first.dtype)
        super().__init__(name, entry, array.shape[:1], int(_chunk_rows(array)))
        self.is_tall = self.height > 1 and self.size > 0

    def kept_bytes(self) -> int | None:
        return self.size if self.is_tall else None

    def _get(self, selection: Any, first: int, last: int) -> np.ndarray:
        try:
            with _lock.get(threading.Lock):
                return unmasked(np.asanyarray(self._array[selection]))
        except Exception as error:  # Each library has its own.
            raise DataError(
                f"Rows {first:,} to {last:,} of {self.name!r} cannot be read: {error!r}. Its "
                "file must stay open, or fit Resources(memory=...) to be loaded at once."
            ) from error

    def read(self, indices: np.ndarray) -> np.ndarray:
        ascending, back = np.unique(indices, return_inverse=True)
        first, last = int(ascending[0]), int(ascending[-1])
        selection = slice(first, last + 1) if last - first < len(ascending) else ascending
        return self._get(selection, first, last)[back]

    def read_boxes(
        self, indices: np.ndarray, corners: np.ndarray, sizes: np.ndarray
    ) -> list[np.ndarray]:
        boxes = zip(indices.tolist(), corners.tolist(), (corners + sizes).tolist(), strict=True)
        return [self._get((i, *map(slice, starts, ends)), i, i) for i, starts, ends in boxes]


def _in_its_file(dataset: Any, resources: Resources) -> NamedArray:
    """Returns an h5py dataset as HDF5 reads it, which is faster and outlives the handle."""
    from tfinputs.sources.hdf5.source import HDF5

    as_stored: dict[str, Any] = {"unpack": False, "transpose": False, "allow_unwritten": True}
    features = {"rows": dataset.name}
    source = HDF5(dataset.file.filename, features=features, resources=resources, **as_stored)
    return source._arrays[dataset.name]


def by_rows(
    name: str, array: Any, memory: int, resources: Resources
) -> Indexed | NamedArray | None:
    """Returns a reader for a lazy array, or None if it is best loaded: it fits into `memory`."""
    if not array.shape[0]:
        return None
    if _library(array) == "zarr" and array.attrs.keys() & {"scale_factor", "add_offset"}:
        raise ConfigError(
            f"{name!r} holds packed codes, which Zarr does not turn into values. Give Arrays "
            "xarray.open_zarr(path), or for the codes add mask_and_scale=False to that."
        )
    rows = Indexed(name, array)
    # Objects are text or rows of varying length, whose type and size only loading them shows.
    fits = rows.entry.dtype.kind in "OT" or rows.entry.shape[0] * rows.entry.row_bytes <= memory
    if _library(array) in ("xarray", "zarr") and rows.entry.dtype.kind not in "OT":
        return rows  # They have no handle that may close, and many of them share one budget.
    h5py = sys.modules.get("h5py")
    if h5py and isinstance(array, h5py.Dataset) and array.name:
        is_on_disk = (array.file.mode, array.file.driver) == ("r", "sec2")
        if is_on_disk and not (fits and array.nbytes <= _SMALL_BYTES and memory):
            return _in_its_file(array, resources)
    return None if fits else rows
