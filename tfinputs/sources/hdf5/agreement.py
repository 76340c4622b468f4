"""Gives each feature one shape, dtype and meaning in all the parts of a source, or refuses."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np

from tfinputs.errors import DataError, choices
from tfinputs.sources.array_features import ArrayColumn, Entry, common_length, delivered, leaves
from tfinputs.sources.hdf5 import (
    anndata,
    classes,
    coordinates,
    encoded,
    netcdf,
    tree,
)
from tfinputs.sources.hdf5.open_part import OpenPart
from tfinputs.sources.inference import common_shape
from tfinputs.spec import STRING, Feature, dtype_name

_MARKS = classes.MARKS | netcdf.MARKS
# Of integers that may be missing, this much is searched on opening. The rest is as it is read.
_SEARCHED_BYTES = 2**24


class _Stored(NamedTuple):
    """What one part says of one feature."""

    feature: Feature
    packing: netcdf.Packing | None = None
    names: classes.Names | None = None
    units: str | None = None
    known_unit: str | None = None
    axes: tuple[coordinates.Axis, ...] = ()


@functools.lru_cache(maxsize=256)
def _feature(entry: Entry, marks: str, fields: tuple[str, ...]) -> Feature | str:
    """`marks` are those of the dtype, which do not count when entries are compared."""
    return leaves(entry).get(fields, "has other fields")


def _frozen(names: classes.Names | None) -> Any:
    return names and tuple(names.items())


def _holding(dtype: np.dtype, fill: float) -> np.dtype:
    """Returns a dtype for the values of `dtype` and for `fill`."""
    if not float(fill).is_integer() or dtype.kind == "f":
        return np.result_type(dtype, np.float32)
    fits = np.iinfo(dtype).min <= fill <= np.iinfo(dtype).max
    return dtype if fits else np.result_type(dtype, np.min_scalar_type(int(fill)))


class Agreement:
    """Is shown each part, and then says how to read them all.

    Parts that say the same of every feature are one variant, and only the first of them is kept.

    Attributes:
        variants: The variant of each part.
        changed: After `columns`, the features whose values are not the stored ones.
        class_names: After `columns`, the names of each feature's classes.
    """

    def __init__(
        self,
        chosen: Mapping[str, ArrayColumn],
        constants: Collection[str],
        unpack: bool,
        fills: Mapping[str, float],
    ) -> None:
        """`constants` are the paths with one value for each part; `fills` is HDF5's `missing`."""
        self._fills, self._searchable = fills, _SEARCHED_BYTES
        self._found_missing: dict[str, DataError] = {}
        self._chosen, self._constants, self._unpack = dict(chosen), constants, unpack
        self._with_rows = {n: c for n, c in chosen.items() if c.array not in constants}
        self._paths = {column.array for column in chosen.values()}
        self._known: dict[Any, int] = {}
        self._files: list[str] = []
        self._stored: dict[str, list[_Stored]] = {name: [] for name in chosen}
        self._owners: dict[str, list[str]] = {}
        self._tables: dict[str, list[classes.Names | None]] = {}
        self._file: tuple[str, dict[str, classes.Names | None]] = "", {}
        self._genes: dict[str, Any] = {}
        self._are_images: dict[str, bool] = {}
        self.variants: list[int] = []
        self.changed: list[str] = []
        self.class_names: dict[str, classes.Names] = {}

    def add(self, catalog: OpenPart) -> int:
        """Notes what a part says of the features, and returns its number of rows."""
        stored = {name: self._look(catalog, name) for name in self._chosen}
        size = 1 if catalog.whole else common_length(catalog, self._with_rows)
        if self._unpack and not self._files:
            unnamed = {n: c for n, c in self._chosen.items() if not stored[n].names}
            self._owners = classes.loose_tables(catalog, unnamed, size)
        if self._unpack and self._file[0] != catalog.filename:
            self._file = catalog.filename, {}
            self._check_genes(catalog)
        tables = {path: self._table(catalog, path) for path in self._owners}
        key = (
            *(s._replace(names=_frozen(s.names)) if s.names else s for s in stored.values()),
            *map(_frozen, tables.values()),
        )
        self.variants.append(self._known.setdefault(key, len(self._files)))
        if self.variants[-1] == len(self._files):
            self._files.append(catalog.name)
            for name, said in stored.items():
                self._stored[name].append(said)
            for path, table in tables.items():
                self._tables.setdefault(path, []).append(table)
        return size

    def _table(self, catalog: OpenPart, path: str) -> classes.Names | None:
        if not path.startswith("/"):
            return classes.table_at(catalog.file, tree.inside(catalog.part, path))
        if path not in (of_file := self._file[1]):
            of_file[path] = classes.table_at(catalog.file, path)
        return of_file[path]

    def _check_genes(self, catalog: OpenPart) -> None:
        for path in self._paths:
            genes = anndata.genes(catalog.file, path.strip("/"))
            if (first := self._genes.setdefault(path, genes)) != genes:
                group, _ = genes or first
                raise DataError(
                    f"The files disagree: the columns of {path!r}, which {group!r} "
                    f"names, are not the same in {self._files[0]} and {catalog.name}. Align them "
                    "with anndata.concat, or pass unpack=False to join them as stored."
                )

    def _look(self, catalog: OpenPart, name: str) -> _Stored:
        column = self._chosen[name]
        feature: Feature | str = column.feature
        where = f"{column.path!r} in {catalog.name}"
        if column.array not in self._constants:
            if (entry := catalog.find(column.array)) is None:
                raise DataError(
                    f"{catalog.name} lacks {column.path!r}, which {self._files[0]} has. "
                    f"{choices(column.path, catalog.paths())}"
                )
            feature = entry.problem or _feature(entry, repr(entry.dtype.metadata), column.fields)
        if isinstance(feature, str):
            raise DataError(
                f"The files disagree: {column.path!r} is {column.feature!r} in {self._files[0]}, "
                f"but {where} {feature}. Leave that file out, or the array out of `features`."
            )
        node = (
            catalog.node(column.array) if self._unpack and "/@" not in f"/{column.array}" else None
        )
        if not node or not isinstance(dataset := node.target, h5py.Dataset):
            return _Stored(feature)
        is_new = column.array not in self._are_images and column.array not in self._constants
        if is_new and not column.fields and encoded.may_be_images(feature) and dataset.size:
            self._are_images[column.array] = encoded.holds_images(catalog, column.array)
        entry = catalog.find(column.array)
        anndata.check_none_missing(dataset, column.array, self._paths, where)
        is_plain = not (entry and entry.dtype.base.metadata) and not (
            column.fields or node.marks & _MARKS
        )
        if is_plain and not column.array.endswith("/codes"):
            return _Stored(feature)
        units: tuple[str | None, str | None] = None, None
        if "units" in node.marks:
            units = coordinates.time_units(dataset), coordinates.known_unit(dataset)
        axes: tuple[coordinates.Axis, ...] = ()
        if "DIMENSION_LIST" in node.marks:
            read = [path.rpartition("/")[2] for path in self._paths]
            axes = coordinates.inner_axes(dataset, not catalog.whole, read)
        names = classes.declared(dataset, column)
        is_label = name not in self._fills and (names or classes.is_label(name, column.path))
        packing = netcdf.packing(dataset, where, (names or ()) if is_label else None)
        if packing and packing.dtype.kind != "f" and dataset.nbytes <= self._searchable:
            self._searchable -= dataset.nbytes
            if (value := netcdf.first_missing(dataset, packing)) is not None:
                self._found_missing.setdefault(name, netcdf.missing_error(name, where, value))
        return _Stored(feature, packing, names, *units, axes)

    def columns(self, constants: Mapping[str, Feature]) -> dict[str, dict[str, Any]]:
        """Returns each feature as JSON. `constants` has what all parts make of those paths."""
        for name, column in self._chosen.items():
            if feature := constants.get(column.array):
                self._chosen[name] = ArrayColumn(column.array, (), feature)
                self._stored[name] = [s._replace(feature=feature) for s in self._stored[name]]
        for path, tables in self._tables.items():
            self._attach(path, tables)
        return {name: self._column(name) for name in self._chosen}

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

    def _disagreement(
        self, name: str, said: Sequence[Any], remedy: str, variants: Sequence[int] = ()
    ) -> DataError:
        """`said` is what each variant, or each of `variants`, makes of a feature."""
        files = [self._files[variant] for variant in variants] or self._files
        other = next(i for i, value in enumerate(said) if value != said[0])
        return DataError(
            f"The files disagree: {self._chosen[name].path!r} is {said[0]} in {files[0]}, but is "
            f"{said[other]} in {files[other]}. {remedy}"
        )

    def _check_axes(self, name: str) -> None:
        firsts: dict[tuple[coordinates.Axis, ...], int] = {}
        for variant, stored in enumerate(self._stored[name]):
            firsts.setdefault(stored.axes, variant)
        # All are compared with the one that tells the most: a short axis agrees with any other.
        fullest = max(firsts, key=lambda axes: sum(abs(a.direction) + len(a.values) for a in axes))
        for axes, variant in firsts.items():
            if said := coordinates.conflict(fullest, axes):
                remedy = (
                    "Write them alike, with xarray's sel, sortby and transpose, or pass "
                    "unpack=False to join them as stored."
                )
                raise self._disagreement(name, said, remedy, (firsts[fullest], variant))

    def _common_feature(self, name: str) -> Feature:
        """Returns the feature that holds the values of all parts, or raises."""
        stored = self._stored[name]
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
        self._check_axes(name)
        dtypes = {s.packing.dtype if s.packing else s.feature.dtype for s in stored}
        shapes = {s.feature.shape for s in stored}
        are_numbers = all(dtype.kind in "biufc" for dtype in dtypes)
        is_packed = any(s.packing and s.packing.declared for s in stored)
        may_widen = are_numbers and (is_packed or all(s.names for s in stored))
        if (
            (len(dtypes) > 1 and not may_widen)
            or (len(shapes) > 1 and not are_numbers)
            or len(set(map(len, shapes))) > 1
        ):
            features = [s.feature for s in stored]
            raise self._disagreement(name, features, f"Store it as one type, or {leave}.")
        return Feature(common_shape(shapes), delivered(np.result_type(*dtypes)))

    def _column(self, name: str) -> dict[str, Any]:
        stored, column = self._stored[name], self._chosen[name]
        record: dict[str, Any] = {"array": column.array, "fields": column.fields}
        if self._are_images.get(column.array) and all(
            (len(s.feature.shape), s.feature.dtype) == (1, np.uint8) for s in stored
        ):
            self.changed.append(name)
            return {**record, "shape": [], "dtype": dtype_name(STRING), "encoded": True}
        feature = self._common_feature(name)
        dtype, packings = feature.dtype, [s.packing for s in stored if s.packing]
        is_converted = any(packing.converts for packing in packings)
        if packings:
            record["packings"] = [(p := s.packing) and (p.dtype.str, *p[1:]) for s in stored]
            if (fill := self._fills.get(name)) is not None:
                dtype, record["fill"] = _holding(dtype, fill), fill
            elif dtype.kind != "f" and name in self._found_missing:
                raise self._found_missing[name]
        if tables := [s.names for s in stored if s.names]:
            names = classes.united(tables)
            if any(not table.items() <= names.items() for table in tables):
                # Renumbering comes last, and would take any other fill for a class.
                if is_converted or len(tables) < len(stored) or not record.get("fill", -1) < 0:
                    raise DataError(
                        f"The files number the classes of {column.path!r} differently, and some "
                        "pack or do not name them, so they cannot be united. Number them alike, "
                        "or pass unpack=False for the stored numbers."
                    )
                if not np.iinfo(dtype).min <= min(names) <= max(names) <= np.iinfo(dtype).max:
                    dtype = np.dtype(np.int64)
                record["names"], *record["tables"] = (list(t.items()) for t in (names, *tables))
            if not is_converted:
                self.class_names[name] = names
        if record.keys() & {"fill", "tables"} or any(packing.declared for packing in packings):
            self.changed.append(name)
        return {**record, "shape": list(feature.shape), "dtype": dtype_name(dtype)}
