"""The names that a file gives to class numbers, and one numbering for files that differ."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import h5py
import numpy as np

from tfinputs.errors import DataError
from tfinputs.sources.array_features import ArrayColumn, as_python
from tfinputs.sources.hdf5 import heaps, tree
from tfinputs.sources.hdf5.open_part import OpenPart
from tfinputs.sources.parts import PartTable
from tfinputs.sources.read_plans import owners

Names = dict[int, str]

_TABLES = ["class_names", "classnames", "classes", "list_classes", "label_names", "target_names"]
_TABLES += ["category_names", "categories", "names", "vocab", "vocabulary"]
MARKS = {*_TABLES, "flag_meanings"}  # The attributes that `declared` looks at.
_LABEL = re.compile(r"label|class|target|categor|(^|[/_])y($|_)", re.IGNORECASE)
_CLASS_MAP = re.compile(r"mask|seg|cover|flag", re.IGNORECASE)
_TOKENS = re.compile(r"token|(^|[/_])ids$", re.IGNORECASE)


def _numbered(values: Any) -> Names | None:
    names = as_python(np.ravel(values).tolist())
    return dict(enumerate(map(str, names))) if names else None


def declared(dataset: h5py.Dataset, column: ArrayColumn) -> Names | None:
    """Returns the names that belong to a column: an enum's, AnnData's, or in its attributes."""
    dtype = dataset.dtype.base
    for field in column.fields:
        dtype = dtype[field].base
    if dtype.kind not in "iu":
        return None
    if members := h5py.check_enum_dtype(dtype):
        return {int(number): as_python(name) for name, number in members.items()}
    if column.fields:
        return None
    if column.array.endswith("/codes") and "categories" in dataset.parent:
        categories = dataset.parent["categories"]
        if isinstance(categories, h5py.Group):  # Text that can be missing has `values` and `mask`.
            categories = categories["values"]
        return _numbered(heaps.read_all(categories))
    for name in dataset.attrs:
        if name in _TABLES:
            value = heaps.read_attribute(dataset, name)
            if isinstance(value, h5py.Reference):  # As AnnData wrote categories before 0.8.
                return _numbered(heaps.read_all(dataset.file[value]))
            if np.ndim(value) and np.asarray(value).dtype.kind in "SUO":
                return _numbered(value)
        elif name == "flag_meanings" and "flag_masks" not in dataset.attrs:
            numbers = np.ravel(dataset.attrs.get("flag_values", []))
            meanings = str(tree.attribute(dataset, name)).split()
            if numbers.dtype.kind in "iu" and len(numbers) == len(meanings):
                return dict(zip(numbers.tolist(), meanings, strict=True))
    return None


def is_label(*names: str) -> bool:
    """Returns whether any name of a feature suggests classes, and not measurements."""
    return any(_LABEL.search(name) or _CLASS_MAP.search(name) for name in names)


def table_at(file: h5py.File, path: str) -> Names | None:
    """Returns the distinct names in the dataset or attribute at `path`, if it holds such."""
    group, _, name = path.rpartition("/")
    node, owner, values = tree.find(file, path), tree.find(file, group), None
    if node and isinstance(node.target, h5py.Dataset):
        if node.target.ndim == 1 and h5py.check_string_dtype(node.target.dtype):
            values = as_python(heaps.read_all(node.target))
    elif owner and owner.target is not None:
        values = tree.attribute(owner.target, name)
    if isinstance(values, list) and all(isinstance(value, str) for value in values):
        return _numbered(values) if len(set(values)) == len(values) else None
    return None


def loose_tables(
    catalog: OpenPart, columns: Mapping[str, ArrayColumn], rows: int
) -> dict[str, list[str]]:
    """Returns the tables that stand beside the columns, and the features that each may number."""
    arrays = {column.array for column in columns.values()}
    numeric = {n: c for n, c in columns.items() if c.feature.dtype.kind in "biuf"}
    found = {}
    groups = ["", *(array.rpartition("/")[0].lstrip("/") for array in sorted(arrays))]
    places = [(f"{group}/".lstrip("/"), group) for group in dict.fromkeys(groups)]
    for place, group in places + [("/", "")] * bool(catalog.part):  # A part's file, too.
        for name in _TABLES:
            path = place + name
            at = tree.inside(catalog.part, path)
            table = None if {path, f"/{path}"} & arrays else table_at(catalog.file, at)
            if not table or (name == "names" and len(table) == rows):  # Those name the examples.
                continue
            word = _TOKENS if name.startswith("vocab") else _LABEL
            near = {n: c for n, c in numeric.items() if c.array.lstrip("/").startswith(group)}
            found[path] = [n for n, c in near.items() if word.search(n) or word.search(c.path)] or [
                n
                for n, c in near.items()
                if c.feature.dtype.kind in "iu"
                and (word is _TOKENS or c.feature.shape in ((), (1,)))
            ]
    return found


def united(tables: Sequence[Names]) -> Names:
    """Returns names for all files: their own if they agree, or else a numbering that is new."""
    pairs = {pair for table in tables for pair in table.items()}
    names = {name for _, name in pairs}
    if len(pairs) == len(names) == len(dict(pairs)) or all(t == tables[0] for t in tables):
        return dict(sorted(pairs))
    whole = [table for table in tables if set(table.values()) == names]
    return dict(sorted(whole[0].items())) if whole else dict(enumerate(sorted(names)))


class Renumberer:
    """Turns each file's class numbers into the united ones.

    A number that its file does not name stays as it is, such as -1 for a missing category.
    Part i of `parts` has the names `tables[table_of[i]]`.
    """

    def __init__(
        self,
        tables: Sequence[Names],
        names: Names,
        parts: PartTable,
        table_of: np.ndarray,
        path: str,
    ) -> None:
        self._parts, self._table_of, self._path = parts, table_of, path
        self._taken = np.array(list(names), np.int64)
        self._codes = np.unique([code for table in tables for code in table]).astype(np.int64)
        numbers = {name: number for number, name in names.items()}
        ranks = {code: rank for rank, code in enumerate(self._codes.tolist())}
        pairs = sorted(
            (file * len(ranks) + ranks[code], numbers[name])
            for file, table in enumerate(tables)
            for code, name in table.items()
        )
        self._keys, self._numbers = np.array(pairs, np.int64).T.copy()

    def __call__(self, stored: np.ndarray, indices: np.ndarray) -> np.ndarray:
        parts, codes = owners(self._parts.starts, indices, stored.ndim), stored.astype(np.int64)
        ranks = self._codes.searchsorted(codes).clip(max=len(self._codes) - 1)
        keys = self._table_of[parts].astype(np.int64) * len(self._codes) + ranks
        at = self._keys.searchsorted(keys).clip(max=len(self._keys) - 1)
        named = (self._codes[ranks] == codes) & (self._keys[at] == keys)
        if not named.all() and (wrong := ~named & np.isin(codes, self._taken)).any():
            part = np.broadcast_to(parts, codes.shape)[wrong][0]
            path = tree.inside(self._parts.name_of(part), self._path)
            place = f"{path!r} in {self._parts.file_of(part)}"
            raise DataError(
                f"{place} holds the class {codes[wrong][0]}, which has no name in that file and "
                "has one in another. Correct the file, or pass unpack=False for the stored numbers."
            )
        return np.where(named, self._numbers[at], codes)
