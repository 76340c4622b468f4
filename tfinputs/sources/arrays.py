"""NumPy arrays as a source: in memory, or in a .npy or .npz file."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np

from tfinputs.errors import ConfigError, DataError, Error
from tfinputs.resources import Resources
from tfinputs.sources import layouts, lazy, npy
from tfinputs.sources.base import Traits
from tfinputs.sources.inference import unmasked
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

_encoded = np.frompyfunc(lambda text: text.encode() if isinstance(text, str) else bytes(text), 1, 1)


def _as_array(values: Any) -> np.ndarray:
    """Like `np.asarray`, but keeps as objects what that would change or refuse."""
    if not isinstance(values, (list, tuple)):
        array = np.asanyarray(values)
        if not (array.dtype.names and isinstance(array, np.ma.MaskedArray)):
            return unmasked(array)
        fields = array.data.copy()
        for name in array.dtype.names:
            fields[name] = _as_array(array[name])
        return fields
    first = values
    while isinstance(first, (list, tuple)) and first:
        first = first[0]
    if isinstance(first, np.ndarray) or np.ma.MaskedArray in map(type, values):
        # Row by row, since stacking would drop their masks.
        values = [_as_array(row) for row in values]
    try:
        # NumPy would pad text to the longest, drop its trailing zeros, and turn numbers into it.
        array = np.array(values, object if isinstance(first, (str, bytes)) else None)
        return np.array(values, object) if array.dtype.kind in "SU" else array
    except ValueError:  # Rows of several shapes.
        return np.fromiter(values, object, len(values))


def _text(array: np.ndarray) -> np.ndarray | None:
    """Returns an array of strings with `bytes` in it, or None if it holds anything else."""
    array = array.astype(object, copy=False)
    kinds = set(map(type, array.flat))
    if not all(issubclass(kind, (str, bytes)) for kind in kinds):
        return None
    return array if kinds <= {bytes} else np.asarray(_encoded(array), object)


def _objects(name: str, array: np.ndarray) -> tuple[np.ndarray, Entry]:
    """Makes sense of objects: they are strings, or rows whose shapes vary."""
    if (text := _text(array)) is not None:
        return text, Entry(text.shape, STRING)
    rows = [_as_array(row) for row in (array if array.ndim == 1 else array.tolist())]
    for i, row in enumerate(rows):
        if row.dtype.kind not in "biufc":
            rows[i] = row = _text(row)  # type: ignore[assignment]
        if row is None or row.ndim != rows[0].ndim:
            raise DataError(
                f"Row {i} of {name!r} is {array[i]!r:.60}. Give numbers or text, with the same "
                "number of axes in every row."
            )
    dtypes = {row.dtype for row in rows if row.size} or {rows[0].dtype}  # `[]` has no real dtype.
    if len(dtypes) > 1 and STRING in dtypes:
        raise DataError(f"{name!r} mixes text and numbers. Give one or the other.")
    dtype = np.result_type(*dtypes)
    sizes = map(set, zip(*(row.shape for row in rows), strict=True))
    shape = [size.pop() if len(size) == 1 else None for size in sizes]
    if None not in shape:
        array = np.array(rows, dtype)
        return array, Entry(array.shape, dtype)
    ragged = Feature(shape, delivered(dtype))
    return np.fromiter(rows, object, len(rows)), Entry((len(rows),), ragged=ragged)


class _Given:
    """Arrays in memory, by name."""

    name = "Arrays"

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
            except (ValueError, TypeError) as error:
                if isinstance(error, Error):
                    raise
                raise DataError(f"{path!r} cannot be read: {str(error).rstrip('.')}.") from None
        return self._entries.get(path)

    def _load(self, path: str, values: Any) -> Entry:
        if lazy.is_lazy(values):
            left = max(self._resources.memory - self.kept_bytes, 0)
            if rows := lazy.by_rows(
                path, values, dataclasses.replace(self._resources, memory=left)
            ):
                self.lazy[path] = rows
                self.kept_bytes += rows.kept_bytes
                return rows.entry
            values = values[:]
            self.kept_bytes += np.asanyarray(values).nbytes
        array = self._data[path] = _as_array(values)
        if array.dtype.kind in "OT" and array.ndim:
            self._data[path], entry = _objects(path, array)
            return entry
        if array.dtype.hasobject and array.ndim:
            return Entry(problem="has fields of Python objects; give each as its own array")
        return Entry(array.shape, array.dtype)

    def _is_scalar(self, name: str) -> bool:
        values = self._given[name]
        if hasattr(values, "shape"):
            return not values.shape and values.shape is not None
        return not isinstance(values, (list, tuple)) and not np.ndim(values)

    def paths(self) -> list[str]:
        return [name for name in self._given if not self._is_scalar(name)]

    def explain(self, path: str) -> str:
        return ""

    def scalars(self) -> dict[str, Any]:
        names = filter(self._is_scalar, self._given)
        return {name: as_python(np.asarray(self._given[name])) for name in names}

    def read(self, path: str, indices: np.ndarray, wanted: Mapping[str, TableColumn]) -> Any:
        if path in self.lazy:
            return self.lazy[path].read(indices, wanted)
        return features_of(take_rows(self._data[path], indices), wanted, indices)


def _is_wanted(path: str) -> bool:
    """Also by name, so that a damaged file in a folder is an error, and not left out."""
    return path.lower().endswith((".npy", ".npz")) or recognises(path)


def _open(path: str | os.PathLike[str]) -> npy.NpyFile:
    first, *others = data_files(local(path, "Arrays"), _is_wanted)
    if others:
        raise ConfigError(f"{path} names {len(others) + 1} files, and Arrays reads one. Name it.")
    return npy.NpyFile(first)


class _Opened(Table):
    """What construction works out. Declared here, so that none of it is a dataclass field."""

    _catalog: _Given | npy.NpyFile
    _metadata: dict[str, Any]
    _has_handles: bool


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Arrays(_Opened):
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

    def __post_init__(self) -> None:
        catalog: _Given | npy.NpyFile
        if isinstance(self.data, (str, os.PathLike)):
            catalog = _open(self.data)
        elif isinstance(self.data, Mapping):
            catalog = _Given(self.data, self.resources)
        elif isinstance(self.data, (list, range)) or any(
            hasattr(self.data, name) for name in ("__array__", "shape")
        ):
            catalog = _Given({npy.LONE: self.data}, self.resources)
        else:
            raise ConfigError(
                f"Arrays was given a {type(self.data).__name__}; give a dict such as "
                '{"image": x, "label": y}, one array, or the path of a .npy or .npz file.'
            )
        notes: list[str] = []
        features, readers = self.features, {}
        if isinstance(catalog, _Given) and features is None:
            features = catalog.paths() or None  # Named, so that none is left out with a warning.
        metadata = catalog.scalars()
        if features is None:
            readable = entries(catalog, catalog.paths())
            is_from_scipy = "format" in metadata and readable.keys() >= {"data", "shape"}
            layouts.check_not_sparse(catalog.name, readable, is_from_scipy)
            layouts.check_not_in_parts(catalog.name, readable)
        chosen = choose_columns(catalog, features, notes)
        if features is None:
            chosen = without_side_tables(catalog, chosen, notes)
        size = common_length(catalog, chosen)
        names = list(dict.fromkeys(column.array for column in chosen.values()))
        if self.features is None and not isinstance(self.data, dict):  # A dict is a choice.
            layouts.check_one_split(catalog.name, entries(catalog, names))
        if isinstance(catalog, npy.NpyFile):
            metadata = catalog.scalars(unread=catalog.members.keys() - set(names))
            readers = {
                n: [npy.MemberReader(catalog, catalog.members[n], self.resources)] for n in names
            }
        self._set(_catalog=catalog, _metadata=metadata)
        self._set(_has_handles=isinstance(catalog, _Given) and catalog.has_handles)
        self._start(chosen, readers, size, notes)

    def __getstate__(self) -> dict[str, Any]:
        # What was given may be h5py's objects, which do not pickle; the catalog has what is read.
        return {**self.__dict__, "data": None} if self._has_handles else self.__dict__

    def __repr__(self) -> str:
        if isinstance(self._catalog, npy.NpyFile):
            return f"Arrays({self._catalog.name!r}, features={self.features!r})"
        return f"Arrays({len(self):,} rows of {self.spec})"

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The values that have no axes, and as "class_names" a file's list of those."""
        return self._metadata

    def _read_array(
        self, array: str, indices: np.ndarray, wanted: dict[str, TableColumn]
    ) -> dict[str, np.ndarray]:
        if isinstance(self._catalog, _Given):
            return self._catalog.read(array, indices, wanted)
        return features_of(self._plans[self._readers[array][0]].read(indices), wanted, indices)

    def __str__(self) -> str:
        if isinstance(self._catalog, _Given):
            return "Arrays"
        return f"Arrays({os.path.basename(self._catalog.name)})"

    def kept_bytes(self) -> int:
        given = self._catalog
        return given.kept_bytes if isinstance(given, _Given) else super().kept_bytes()

    @property
    def traits(self) -> Traits:
        if isinstance(self._catalog, _Given) and self._catalog.lazy.keys() & self._by_array():
            return Traits(stored=True, resources=self.resources)
        return super().traits

    def cache_identity(self) -> Any:
        if isinstance(self._catalog, _Given):
            return None
        return ["Arrays", self._catalog.files.identities, self._column_identity()]

    def storage_layout(self) -> dict[str, Any]:
        if isinstance(self._catalog, _Given):
            return self._layout("arrays in memory", None, [])
        return self._layout("npz" if self._catalog.is_archive else "npy", self._catalog.files, [])
