"""NumPy arrays as a source: in memory, or in a .npy or .npz file."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np

from tfinputs.errors import ConfigError, DataError, Error
from tfinputs.resources import Resources
from tfinputs.sources import inference, layouts, lazy, npy
from tfinputs.sources.base import Traits
from tfinputs.sources.npy import recognises
from tfinputs.sources.parts import PartTable
from tfinputs.sources.read_plans import ArrayReader
from tfinputs.sources.table import Table
from tfinputs.sources.table_features import (
    Entry,
    Features,
    TableColumn,
    as_python,
    choose_columns,
    common_length,
    delivered,
    entries,
    features_of,
    without_side_tables,
)
from tfinputs.spec import STRING, Feature
from tfinputs.storage.files import take_rows
from tfinputs.storage.listing import data_files
from tfinputs.storage.paths import listed_once, normalized

__all__ = ["Arrays", "recognises"]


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


class _Given:
    """Arrays in memory, by name."""

    name, kind, files = "Arrays", "arrays in memory", None

    def __init__(self, data: Mapping[str, Any], resources: Resources) -> None:
        self._given, self._resources = dict(data), resources
        self.origin = str(getattr(data, "encoding", {}).get("source", ""))  # xarray's file.
        self.kept_bytes = 0  # What is loaded of lazy arrays, or is kept by their readers.
        for key, values in self._given.items():
            if isinstance(values, (Mapping, Set, Iterator)):
                raise ConfigError(
                    f"{key!r} is a {type(values).__name__}, where Arrays needs an array or a list."
                )
            if not isinstance(key, str):
                raise ConfigError(f"Arrays has the key {key!r}; name each array with a string.")
            if hasattr(values, "nnz"):
                raise ConfigError(f"{key!r} {layouts.SPARSE.format(load='Give')}.")
        self._data: dict[str, np.ndarray] = {}
        self._entries: dict[str, Entry] = {}
        self.has_handles = any(map(lazy.is_lazy, self._given.values()))
        self.lazy: dict[str, lazy.Indexed | lazy.InFile] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_given": {}}

    def find(self, path: str) -> Entry | None:
        if path in self._given and path not in self._entries:
            try:
                self._entries[path] = self._load(path, self._given[path])
            except Error:
                raise
            except (ValueError, TypeError) as error:
                raise DataError(f"{path!r} cannot be read: {str(error).rstrip('.')}.") from None
        return self._entries.get(path)

    def _load(self, path: str, values: Any) -> Entry:
        if lazy.is_lazy(values):
            left = max(self._resources.memory - self.kept_bytes, 0)
            resources = dataclasses.replace(self._resources, memory=left)
            if rows := lazy.by_rows(path, values, resources):
                self.lazy[path] = rows
                self.kept_bytes += rows.kept_bytes if isinstance(rows, lazy.InFile) else 0
                return rows.entry
            values = values[:]
            self.kept_bytes += np.asanyarray(values).nbytes
        array = self._data[path] = inference.as_array(values)
        if array.dtype.kind in "OT" and array.ndim:
            self._data[path], entry = _objects(path, array)
            return entry
        if array.dtype.hasobject and array.ndim:
            return Entry(problem="has fields of Python objects; give each as its own array")
        return Entry(array.shape, array.dtype)

    def paths(self) -> list[str]:
        return [name for name, values in self._given.items() if not _is_scalar(values)]

    def explain(self, path: str) -> str:
        return ""

    def scalars(self) -> dict[str, Any]:
        return {n: as_python(np.asarray(v)) for n, v in self._given.items() if _is_scalar(v)}

    def read(self, path: str, indices: np.ndarray, wanted: Mapping[str, TableColumn]) -> Any:
        if isinstance(rows := self.lazy.get(path), lazy.InFile):
            return rows.read(indices, wanted)
        return features_of(take_rows(self._data[path], indices), wanted, indices)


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
class Arrays(Table):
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

    _catalog: _Given | npy.NpyFile = dataclasses.field(init=False)

    @listed_once()
    def __post_init__(self) -> None:
        catalog = _catalog(self.data, self.resources)
        notes: list[str] = []
        readers: dict[str, list[ArrayReader]]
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
            chosen = choose_columns(catalog, features, notes)
        names = list(dict.fromkeys(column.array for column in chosen.values()))
        if isinstance(catalog, _Given):
            lazy.check_first_dimensions({name: catalog._given[name] for name in names})
        size = common_length(catalog, chosen)
        if self.features is None and not isinstance(self.data, dict):  # A dict is a choice.
            layouts.check_one_split(catalog.name, entries(catalog, names))
        if isinstance(catalog, npy.NpyFile):
            metadata = catalog.scalars(unread=catalog.members.keys() - set(names))
            readers = {name: [npy.MemberReader(catalog, name, self.resources)] for name in names}
        else:
            readers = {n: [r] for n in names if isinstance(r := catalog.lazy.get(n), lazy.Indexed)}
        # The metadata: the values that have no axes, and as "class_names" a file's list of those.
        self._set(_catalog=catalog)
        if metadata:  # Else a subclass may have its own.
            self._set(metadata=metadata)
        self._start(chosen, readers, size, notes)

    def __getstate__(self) -> dict[str, Any]:
        # What was given may be h5py's objects, which do not pickle; the catalog has what is read.
        has_handles = isinstance(self._catalog, _Given) and self._catalog.has_handles
        return {**vars(self), "data": None} if has_handles else vars(self)

    def __repr__(self) -> str:
        if isinstance(self._catalog, npy.NpyFile):
            return f"Arrays({self._catalog.name!r}, features={self.features!r})"
        return f"Arrays({len(self):,} rows of {self.spec})"

    def _read_array(
        self, array: str, indices: np.ndarray, wanted: dict[str, TableColumn]
    ) -> dict[str, np.ndarray]:
        if isinstance(self._catalog, _Given) and array not in self._readers:
            return self._catalog.read(array, indices, wanted)
        return features_of(self._plans[self._readers[array][0]].read(indices), wanted, indices)

    def part_table(self) -> PartTable:
        return PartTable(np.array([0, len(self)]), [self._catalog.origin])

    def shapes(self, name: str, indices: np.ndarray) -> np.ndarray | None:
        column, catalog = self._columns[name], self._catalog
        if not isinstance(catalog, _Given) or column.fields or column.array in catalog.lazy:
            return None
        rows = catalog._data[column.array]
        return np.array([rows[index].shape for index in indices.tolist()], np.int64)

    def read_boxes(
        self, name: str, indices: np.ndarray, corners: np.ndarray, sizes: np.ndarray
    ) -> Sequence[np.ndarray] | None:
        column, catalog = self._columns[name], self._catalog
        entry = catalog.find(column.array) or Entry()
        if not (entry.ragged or entry.dtype.kind in "biufc"):
            return None
        rows: Any = self._readers.get(column.array, [None])[0]
        if isinstance(catalog, _Given):
            rows = catalog.lazy.get(column.array)
        if isinstance(rows, (lazy.InFile, npy.MemberReader)):
            return rows.read_boxes(indices, corners, sizes)
        ends = (corners + sizes).tolist()
        boxes = [tuple(map(slice, *pair)) for pair in zip(corners.tolist(), ends, strict=True)]
        if rows is not None:
            return list(map(rows.read_box, indices.tolist(), boxes))
        assert isinstance(catalog, _Given)
        return [catalog._data[column.array][i][box] for i, box in zip(indices, boxes, strict=True)]

    def __str__(self) -> str:
        name = os.path.basename(self._catalog.origin)
        return f"Arrays({name})" if name else "Arrays"

    def kept_bytes(self) -> int:
        given = self._catalog.kept_bytes if isinstance(self._catalog, _Given) else 0
        return given + super().kept_bytes()

    @property
    def traits(self) -> Traits:
        catalog, unplanned = self._catalog, self._by_array().keys() - self._readers.keys()
        if isinstance(catalog, _Given) and catalog.lazy.keys() & unplanned:
            return Traits(stored=True, resources=self.resources)
        return super().traits

    def cache_identity(self) -> Any:
        files = self._catalog.files
        return files and ["Arrays", files.identities, self._column_identity()]

    def storage_layout(self) -> dict[str, Any]:
        return self._layout(self._catalog.kind, self._catalog.files, [])
