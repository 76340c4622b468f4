"""NumPy arrays as a source: in memory, or in a .npy or .npz file."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np

from tfinputs.dense.gathering import take_rows
from tfinputs.errors import ConfigError, DataError, Error
from tfinputs.resources import Resources
from tfinputs.sources import inference, layouts, lazy, npy
from tfinputs.sources.array_features import (
    ArrayCatalog,
    ArrayColumn,
    Entry,
    Features,
    as_python,
    choose_columns,
    common_length,
    delivered,
    entries,
    features_of,
    requested,
    without_side_tables,
)
from tfinputs.sources.array_source import ArraySource, NamedArray
from tfinputs.sources.npy import recognises
from tfinputs.sources.parts import PartTable
from tfinputs.sources.read_plans import ArrayReader, Plans
from tfinputs.spec import STRING, Feature
from tfinputs.storage.files import Files
from tfinputs.storage.listing import data_files
from tfinputs.storage.paths import listed_once, normalized

__all__ = ["Arrays", "recognises"]


class _Planned(NamedArray):
    """An array of a file or of another library, which has one reader."""

    def __init__(self, reader: ArrayReader) -> None:
        self.readers, self._reader = [reader], reader

    def read(self, indices: np.ndarray, wanted: Mapping[str, ArrayColumn], plans: Plans) -> Any:
        return features_of(plans[self._reader].read(indices), wanted, indices)

    def shapes(self, indices: np.ndarray, column: ArrayColumn) -> np.ndarray | None:
        entry = self._reader.entry
        return np.tile(entry.shape[1:], (len(indices), 1)) if entry.dtype.kind in "biufc" else None

    def read_boxes(self, indices: Any, corners: Any, sizes: Any, column: Any, plans: Any) -> Any:
        return self._reader.read_boxes(indices, corners, sizes)


@dataclasses.dataclass(eq=False)
class _InMemory(NamedArray):
    rows: np.ndarray
    loaded_bytes: int

    def read(self, indices: np.ndarray, wanted: Mapping[str, ArrayColumn], plans: Plans) -> Any:
        return features_of(take_rows(self.rows, indices), wanted, indices)

    def shapes(self, indices: np.ndarray, column: ArrayColumn) -> np.ndarray | None:
        if None in column.feature.shape:
            return np.array([self.rows[index].shape for index in indices.tolist()], np.int64)
        is_numbers = self.rows.dtype.kind in "biufc"
        return np.tile(self.rows.shape[1:], (len(indices), 1)) if is_numbers else None

    def read_boxes(self, indices: Any, corners: Any, sizes: Any, column: Any, plans: Any) -> Any:
        boxes = zip(indices.tolist(), corners.tolist(), (corners + sizes).tolist(), strict=True)
        return [self.rows[i][tuple(map(slice, starts, ends))] for i, starts, ends in boxes]


def _objects(name: str, array: np.ndarray) -> tuple[np.ndarray, Entry]:
    """Makes sense of objects: they are strings, or rows whose shapes vary."""
    with contextlib.suppress(TypeError):
        return inference.as_strings(array), Entry(array.shape, STRING)
    rows = [
        inference.as_feature(name, row, functools.partial("Row {} of Arrays".format, i))
        for i, row in enumerate(array if array.ndim == 1 else array.tolist())
    ]
    feature = inference.common_feature(name, rows, "Arrays")
    if None not in feature.shape:
        return (array := np.array(rows, feature.dtype)), Entry(array.shape, array.dtype)
    ragged = Feature(feature.shape, delivered(feature.dtype))
    return np.fromiter(rows, object, len(rows)), Entry((len(rows),), ragged=ragged)


def _is_scalar(values: Any) -> bool:
    if hasattr(values, "shape"):
        return values.shape == ()
    return not isinstance(values, (list, tuple)) and not np.ndim(values)


class _Given(ArrayCatalog):
    """The arrays that the user passed, by name. Each is opened when it is first looked up."""

    name = "Arrays"

    def __init__(self, data: Mapping[str, Any], resources: Resources) -> None:
        self.given, self._resources = dict(data), resources
        self.origin = str(getattr(data, "encoding", {}).get("source", ""))  # xarray's file.
        self.arrays: dict[str, NamedArray] = {}
        self._entries: dict[str, Entry] = {}
        for key, values in self.given.items():
            if isinstance(values, (Mapping, Set, Iterator)):
                raise ConfigError(
                    f"{key!r} is a {type(values).__name__}, where Arrays needs an array or a list."
                )
            if not isinstance(key, str):
                raise ConfigError(f"Arrays has the key {key!r}; name each array with a string.")
            if hasattr(values, "nnz"):
                raise ConfigError(f"{key!r} {layouts.SPARSE.format(load='Give')}.")

    def find(self, path: str) -> Entry | None:
        if path in self.given and path not in self._entries:
            try:
                self._entries[path] = self._open(path, self.given[path])
            except Error:
                raise
            except (ValueError, TypeError) as error:
                raise DataError(f"{path!r} cannot be read: {str(error).rstrip('.')}.") from None
        return self._entries.get(path)

    def _open(self, path: str, values: Any) -> Entry:
        loaded_bytes = 0
        if lazy.is_lazy(values):
            left = self._resources.memory - sum(a.loaded_bytes for a in self.arrays.values())
            rows = lazy.by_rows(path, values, max(left, 0), self._resources)
            if isinstance(rows, lazy.Indexed):
                self.arrays[path] = _Planned(rows)
                return rows.entry
            if rows:
                self.arrays[path] = rows
                return Entry(values.shape, values.dtype)
            values = values[:]
            loaded_bytes = np.asanyarray(values).nbytes
        array = inference.as_array(values)
        entry = Entry(array.shape, array.dtype)
        if array.dtype.kind in "OT" and array.ndim:
            array, entry = _objects(path, array)
        elif array.dtype.hasobject and array.ndim:
            return Entry(problem="has fields of Python objects; give each as its own array")
        self.arrays[path] = _InMemory(array, loaded_bytes)
        return entry

    def paths(self) -> list[str]:
        return [name for name, values in self.given.items() if not _is_scalar(values)]

    def scalars(self) -> dict[str, Any]:
        return {n: as_python(np.asarray(v)) for n, v in self.given.items() if _is_scalar(v)}


def _catalog(data: Any, resources: Resources) -> _Given | npy.NpyFile:
    if isinstance(data, npy.NpyFile):  # From a recipe, which has reshaped its arrays.
        return data
    if isinstance(data, Mapping):
        return _Given(data, resources)
    if isinstance(data, (list, range)) or hasattr(data, "__array__") or hasattr(data, "shape"):
        return _Given({npy.LONE: data}, resources)
    if not isinstance(data, (str, os.PathLike)):
        raise ConfigError(
            f"Arrays was given a {type(data).__name__}; give a dict such as "
            '{"image": x, "label": y}, one array, or the path of a .npy or .npz file.'
        )
    # Also by name, so that a damaged file in a folder is an error, and not left out.
    first, *others = data_files(
        normalized(data),
        lambda path: path.lower().endswith((".npy", ".npz")) or recognises(path),
    )
    if others:
        raise ConfigError(f"{data} names {len(others) + 1} files, and Arrays reads one. Name it.")
    return npy.NpyFile(first, resources)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Arrays(ArraySource):
    """Arrays that share their first axis.

    Attributes:
        data: A dict of arrays or lists, or an xarray Dataset; one array, which becomes the feature
            "data"; or the path or URL of a .npy or .npz file. Arrays are not copied, so leave them
            unchanged. Those of other libraries, such as Zarr or h5py, are read by rows.
        features: Names of arrays, or a dict from feature names to those. A field of a structured
            array is "table/field". None: all.
        resources: The budgets for arrays that must be loaded or unpacked.
    """

    data: Any
    _: dataclasses.KW_ONLY
    features: Features = None
    resources: Resources = dataclasses.field(default_factory=Resources)

    _files: Files | None = dataclasses.field(init=False)
    _origin: str = dataclasses.field(init=False)  # The path of its file, or of xarray's, or "".
    _format: str = dataclasses.field(init=False)
    _has_handles: bool = dataclasses.field(default=False, init=False)

    @listed_once()
    def __post_init__(self) -> None:
        catalog, notes = _catalog(self.data, self.resources), list[str]()
        features, metadata = self.features, catalog.scalars()
        if isinstance(catalog, _Given) and features is None:
            features = catalog.paths() or None  # Named, so that none is left out with a warning.
        if features is None:
            readable = entries(catalog, catalog.paths())
            is_from_scipy = "format" in metadata and readable.keys() >= {"data", "shape"}
            layouts.check_not_sparse(catalog.name, readable, is_from_scipy)
            layouts.check_not_in_parts(catalog.name, readable)
            chosen = without_side_tables(catalog, choose_columns(catalog, None, notes), notes)
        else:
            chosen = choose_columns(catalog, requested(features, catalog.name), notes)
        names = list(dict.fromkeys(column.array for column in chosen.values()))
        if isinstance(catalog, _Given):
            lazy.check_first_dimensions({name: catalog.given[name] for name in names})
            arrays = {name: catalog.arrays[name] for name in names}
            self._set(_files=None, _origin=catalog.origin, _format="arrays in memory")
            self._set(_has_handles=any(map(lazy.is_lazy, catalog.given.values())))
        else:
            metadata = catalog.scalars(unread=catalog.members.keys() - set(names))
            arrays = {n: _Planned(npy.MemberReader(catalog, n, self.resources)) for n in names}
            self._set(_files=catalog.files, _origin=catalog.files.paths[0], _format=catalog.kind)
        size = common_length(catalog, chosen)
        if self.features is None and not isinstance(self.data, dict):  # A dict is a choice.
            layouts.check_one_split(catalog.name, entries(catalog, names))
        if metadata:  # Else a subclass may have its own.
            self._set(metadata=metadata)
        self._start(chosen, arrays, size, notes)

    def __getstate__(self) -> dict[str, Any]:
        # What was given may be h5py's objects, which do not pickle; `_arrays` has what is read.
        return {**vars(self), "data": None} if self._has_handles else vars(self)

    def __repr__(self) -> str:
        if self._files:
            return f"Arrays({self._origin!r}, features={self.features!r})"
        return f"Arrays({len(self):,} rows of {self.spec})"

    def __str__(self) -> str:
        return f"Arrays({os.path.basename(self._origin)})" if self._origin else "Arrays"

    def part_table(self) -> PartTable:
        return PartTable(np.array([0, len(self)]), [self._origin])

    def cache_identity(self) -> Any:
        columns = [[name, column.array, *column.fields] for name, column in self._columns.items()]
        return self._files and ["Arrays", self._files.identities, columns]

    def storage_layout(self) -> dict[str, Any]:
        return self._layout(self._format, self._files, [])
