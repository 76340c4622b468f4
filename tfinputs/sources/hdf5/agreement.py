"""Gives each feature one shape, dtype and meaning in all the files of a source, or refuses."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import h5py
import numpy as np

from tfinputs.errors import DataError, choices
from tfinputs.sources.hdf5 import classes, conventions, heaps, netcdf, tree
from tfinputs.sources.hdf5.datasets import DatasetCatalog
from tfinputs.sources.table_features import Recode, TableColumn, common_length, delivered, leaves
from tfinputs.spec import Feature


class _Stored(NamedTuple):
    """What one file says of one feature."""

    feature: Feature
    packing: netcdf.Packing | None = None
    names: classes.Names | None = None
    units: str | None = None
    known_unit: str | None = None


def _genes(file: h5py.File) -> str | None:
    """Returns a hash of the names of an AnnData file's columns."""
    index = tree.attribute(file["var"], "_index") if "var" in file else None
    node = index and (tree.find(file, f"var/{index}/values") or tree.find(file, f"var/{index}"))
    if not node or not isinstance(node.target, h5py.Dataset):
        return None
    return hashlib.sha256(repr(heaps.read_all(node.target).tolist()).encode()).hexdigest()


class Agreement:
    """Is shown each file, and then gives the columns that read them all.

    Attributes:
        changed: After `columns`, the features whose values are not the stored ones.
        class_names: After `columns`, the names of each feature's classes.
    """

    def __init__(self, chosen: Mapping[str, TableColumn], unpack: bool) -> None:
        self._chosen, self._unpack = chosen, unpack
        self._files: list[str] = []
        self._sizes: list[int] = []
        self._stored: dict[str, list[_Stored]] = {name: [] for name in chosen}
        self._owners: dict[str, list[str]] = {}
        self._tables: dict[str, list[classes.Names | None]] = {}
        self._genes: set[str | None] = set()
        self.changed: list[str] = []
        self.class_names: dict[str, Any] = {}

    def add(self, catalog: DatasetCatalog) -> int:
        """Notes what a file says of the features, and returns its number of rows."""
        self._files.append(catalog.name)
        for name, column in self._chosen.items():
            self._stored[name].append(self._look(catalog, column))
        self._sizes.append(common_length(catalog, self._chosen))
        if not self._unpack:
            return self._sizes[-1]
        if len(self._files) == 1:
            unnamed = {n: c for n, c in self._chosen.items() if not self._stored[n][0].names}
            self._owners = classes.loose_tables(catalog.file, unnamed, self._sizes[0])
        for path in self._owners:
            self._tables.setdefault(path, []).append(classes.table_at(catalog.file, path))
        if any(c.array == "X" or c.array.startswith("layers/") for c in self._chosen.values()):
            self._genes.add(_genes(catalog.file) if conventions.is_anndata(catalog.file) else None)
            if len(self._genes) > 1:
                raise DataError(
                    f"The files disagree: the columns of 'X', which 'var' names, are not the same "
                    f"in {self._files[0]} and {catalog.name}. Align them with anndata.concat, or "
                    "pass unpack=False to join them as stored."
                )
        return self._sizes[-1]

    def _look(self, catalog: DatasetCatalog, column: TableColumn) -> _Stored:
        entry, where = catalog.find(column.array), f"{column.path!r} in {catalog.name}"
        if entry is None:
            raise DataError(
                f"{catalog.name} lacks {column.path!r}, which {self._files[0]} has. "
                f"{choices(column.path, catalog.paths())}"
            )
        feature = entry.problem or leaves(entry).get(column.fields, "has other fields")
        if isinstance(feature, str):
            raise DataError(
                f"The files disagree: {column.path!r} is {column.feature!r} in {self._files[0]}, "
                f"but {where} {feature}. Leave that file out, or the array out of `features`."
            )
        if not self._unpack:
            return _Stored(feature)
        dataset = catalog.dataset(column.array)
        if column.array.endswith("/values"):
            self._check_none_missing(dataset.parent, column.array.removesuffix("values"), where)
        names = classes.declared(dataset, column)
        units: tuple[str | None, str | None] = None, None
        if "units" in dataset.attrs:
            units = netcdf.time_units(dataset), netcdf.known_unit(dataset)
        return _Stored(feature, netcdf.packing(dataset, where), names, *units)

    def _check_none_missing(self, group: h5py.Group, path: str, where: str) -> None:
        """Raises for AnnData's nullable columns, which store a 0 where a value is missing."""
        if not str(tree.attribute(group, "encoding-type")).startswith("nullable"):
            return
        if all(c.array != f"{path}mask" for c in self._chosen.values()) and group["mask"][()].any():
            raise DataError(
                f"{where} has missing values, stored as ordinary ones. Add '{path}mask', which is "
                "true for those, to `features`, and leave their rows out with source.filter."
            )

    def columns(self) -> dict[str, TableColumn]:
        for path, tables in self._tables.items():
            self._attach(path, tables)
        starts = np.cumsum([0, *self._sizes])
        return {name: self._column(name, starts) for name in self._chosen}

    def _attach(self, path: str, tables: list[classes.Names | None]) -> None:
        """Gives a table of names that stands by itself to the feature that it numbers."""
        owners, known = self._owners[path], [table for table in tables if table]
        feature = self._chosen[owners[0]].feature if len(owners) == 1 else None
        # A row of several values may be one-hot, or have a flag for each class.
        if feature and feature.dtype.kind in "iu" and feature.shape in ((), (1,)):
            stored = self._stored[owners[0]]
            stored[:] = [
                s._replace(names=s.names or t) for s, t in zip(stored, tables, strict=True)
            ]
        elif owners and not all(t.items() <= classes.united(known).items() for t in known):
            other = next(i for i, table in enumerate(tables) if table and table != known[0])
            raise DataError(
                f"The files number their classes differently: {path!r} is not the same in "
                f"{self._files[0]} and {self._files[other]}, and it is not clear how it applies to "
                f"{owners}. Number them alike, name one whole-numbered label in `features`, or "
                "pass unpack=False for the stored numbers."
            )

    def _disagreement(self, name: str, what: list[Any], remedy: str) -> DataError:
        other = next(i for i, value in enumerate(what) if value != what[0])
        return DataError(
            f"The files disagree: {self._chosen[name].path!r} is {what[0]} in {self._files[0]}, "
            f"but is {what[other]} in {self._files[other]}. {remedy}"
        )

    def _column(self, name: str, starts: np.ndarray) -> TableColumn:
        stored, column = self._stored[name], self._chosen[name]
        rest = {n: c.path for n, c in self._chosen.items() if n != name}
        without = list(rest) if all(n == path for n, path in rest.items()) else rest
        leave = f"leave it out, as in features={without}" if rest else "read them apart"
        if len({s.units for s in stored}) > 1:
            units = [f"in {s.units or 'no unit of time'}" for s in stored]
            raise self._disagreement(name, units, f"Pass unpack=False to join them so, or {leave}.")
        if len(known := dict.fromkeys(filter(None, (s.known_unit for s in stored)))) > 1:
            units = [f"in {s.known_unit or next(iter(known))}" for s in stored]
            remedy = "Open each kind apart, convert one with `map`, and join them in a Mixture."
            raise self._disagreement(name, units, remedy)
        packings = [s.packing for s in stored]
        dtypes = {s.packing.dtype if s.packing else s.feature.dtype for s in stored}
        is_packed = any(packing and packing.declared for packing in packings)
        are_classes = all(s.names for s in stored)
        shapes = {s.feature.shape for s in stored}
        are_numbers = all(dtype.kind in "biufc" for dtype in dtypes)
        if (
            (len(dtypes) > 1 and not (are_numbers and (is_packed or are_classes)))
            or (len(shapes) > 1 and not are_numbers)
            or len(set(map(len, shapes))) > 1
        ):
            features = [s.feature for s in stored]
            raise self._disagreement(name, features, f"Store it as one type, or {leave}.")
        shape = [size[0] if len(set(size)) == 1 else None for size in zip(*shapes, strict=True)]
        dtype = np.result_type(*dtypes) if len(dtypes) > 1 else dtypes.pop()
        recode: Recode | None = None
        if any(packings):
            dtype = delivered(dtype)
            recode = netcdf.Unpacker(packings, starts, dtype)
        if tables := [s.names for s in stored if s.names]:
            names = classes.united(tables)
            if any(not table.items() <= names.items() for table in tables):
                if recode or not are_classes:
                    raise DataError(
                        f"The files number the classes of {column.path!r} differently, and some "
                        "pack or do not name them, so they cannot be united. Number them alike, "
                        "or pass unpack=False for the stored numbers."
                    )
                if not np.iinfo(dtype).min <= min(names) <= max(names) <= np.iinfo(dtype).max:
                    dtype = np.dtype(np.int64)
                places = [f"{column.path!r} in {file}" for file in self._files]
                recode, is_packed = classes.Renumberer(tables, names, starts, places), True
            if not any(packings):
                self.class_names[name] = classes.as_metadata(names)
        self.changed += [name] * is_packed
        return dataclasses.replace(column, feature=Feature(shape, dtype), recode=recode)
