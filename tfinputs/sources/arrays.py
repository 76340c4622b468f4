"""NumPy arrays as a source: in memory, or in a .npy or .npz file."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np

from tfinputs.errors import ConfigError, DataError, Error
from tfinputs.resources import Resources
from tfinputs.sources import inference, layouts, lazy, npy
from tfinputs.sources.base import Traits
from tfinputs.sources.npy import recognises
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
from tfinputs.storage.paths import local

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
                self.kept_bytes += rows.kept_bytes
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
        if path in self.lazy:
            return self.lazy[path].read(indices, wanted)
        return features_of(take_rows(self._data[path], indices), wanted, indices)


def _catalog(data: Any, resources: Resources) -> _Given | npy.NpyFile:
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
        local(data, "Arrays"),
        lambda path: path.lower().endswith((".npy", ".npz")) or recognises(path),
    )
    if others:
        raise ConfigError(f"{data} names {len(others) + 1} files, and Arrays reads one. Name it.")
    return npy.NpyFile(first)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Arrays(Table):
    """Arrays that share their first axis.

    Attributes:
        data: A dict of arrays or lists; one array, which becomes the feature "data"; or the path
            of a .npy or .npz file. Arrays are not copied, so leave them unchanged. Those of h5py,
            Zarr or netCDF4 are read by rows, unless they fit `resources.memory`.
        features: Names of arrays, or a dict from feature names to those. A field of a structured
            array is "table/field". None: all.
        resources: The budgets for arrays that must be loaded or unpacked.
    """

    data: Any
    _: dataclasses.KW_ONLY
    features: Features = None
    resources: Resources = dataclasses.field(default_factory=Resources)

    _catalog: _Given | npy.NpyFile = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        catalog = _catalog(self.data, self.resources)
        notes: list[str] = []
        features, readers, metadata = self.features, {}, catalog.scalars()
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
        size = common_length(catalog, chosen)
        names = list(dict.fromkeys(column.array for column in chosen.values()))
        if self.features is None and not isinstance(self.data, dict):  # A dict is a choice.
            layouts.check_one_split(catalog.name, entries(catalog, names))
        if isinstance(catalog, npy.NpyFile):
            metadata = catalog.scalars(unread=catalog.members.keys() - set(names))
            readers = {name: [npy.MemberReader(catalog, name, self.resources)] for name in names}
        # The metadata: the values that have no axes, and as "class_names" a file's list of those.
        self._set(_catalog=catalog, metadata=metadata)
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
        if isinstance(self._catalog, _Given):
            return self._catalog.read(array, indices, wanted)
        return features_of(self._plans[self._readers[array][0]].read(indices), wanted, indices)

    def __str__(self) -> str:
        return f"Arrays({os.path.basename(self._catalog.name)})" if self._readers else "Arrays"

    def kept_bytes(self) -> int:
        given = self._catalog
        return given.kept_bytes if isinstance(given, _Given) else super().kept_bytes()

    @property
    def traits(self) -> Traits:
        if isinstance(self._catalog, _Given) and self._catalog.lazy.keys() & self._by_array():
            return Traits(stored=True, resources=self.resources)
        return super().traits

    def cache_identity(self) -> Any:
        files = self._catalog.files
        return files and ["Arrays", files.identities, self._column_identity()]

    def storage_layout(self) -> dict[str, Any]:
        return self._layout(self._catalog.kind, self._catalog.files, [])
