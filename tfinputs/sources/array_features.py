"""Turns named arrays with a common first axis into features: their choice, types and values."""

from __future__ import annotations

import abc
import collections
import dataclasses
import glob
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs.dense.arrays import stack
from tfinputs.errors import ConfigError, DataError, choices
from tfinputs.spec import STRING, Arrays, Feature, check_name, length_key, varying_axes

Features = Sequence[str] | Mapping[str, str] | None

# Takes stored values and the indices of their rows, and returns the values that they stand for.
Recode = Callable[[np.ndarray, np.ndarray], np.ndarray]

MAX_ROW_BYTES = 2**31


@dataclasses.dataclass(frozen=True)
class Entry:
    """A stored array: its whole shape and dtype, or the `problem` that keeps it from being read.

    Objects are strings, unless the dtype's metadata has "vlen", as h5py's does, or `ragged`
    describes them. An `essential` array that has a problem is an error, and is not left out.
    One that `is_cut` may have rows of any size, since boxes can be read out of them.
    """

    shape: tuple[int, ...] = ()
    dtype: np.dtype = STRING
    problem: str | None = None
    ragged: Feature | None = None
    essential: bool = False
    is_cut: bool = False

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


class ArrayCatalog(abc.ABC):
    """The arrays of one file or dict."""

    name: str

    @abc.abstractmethod
    def find(self, path: str) -> Entry | None: ...

    @abc.abstractmethod
    def paths(self) -> list[str]:
        """Returns the arrays that might be features. May be slow."""

    def explain(self, path: str) -> str:
        """Returns a sentence on what `path` is, given that it is no array, or else ""."""
        return ""

    def columns_at(self, name: str, path: str) -> Iterator[tuple[str, ArrayColumn]]:
        """Yields the features at `path`: an array, or a field of one as in "table/age"."""
        parts = path.split("/")
        known = None
        for cut in range(len(parts), 0, -1):
            array, wanted = "/".join(parts[:cut]), tuple(parts[cut:])
            if (entry := self.find(array)) is None:
                continue
            found = leaves(entry)
            known = ["/".join((array, *fields)) for fields in found]
            below = {
                f: leaf for f, leaf in found.items() if entry.problem or f[: len(wanted)] == wanted
            }
            for fields, leaf in below.items():
                if isinstance(leaf, str):
                    raise DataError(f"{'/'.join((array, *fields))!r} in {self.name} {leaf}.")
                yield "/".join((name, *fields[len(wanted) :])), ArrayColumn(array, fields, leaf)
            if below:
                return
            break
        what = self.explain(path)
        if not what and glob.has_magic(path):
            what = (
                "Features take no wildcards: to join a group for each episode end to end, give "
                "HDF5 the glob as `parts`. "
            )
        raise ConfigError(
            f"{self.name} has no array {path!r}. {what}{choices(path, known or self.paths())}"
        )


@dataclasses.dataclass(frozen=True)
class ArrayColumn:
    """Where a feature comes from: an array, and the fields to take if it is compound."""

    array: str
    fields: tuple[str, ...]
    feature: Feature
    recodes: tuple[Recode, ...] = ()

    @property
    def path(self) -> str:
        return "/".join((self.array, *self.fields))


def as_rows(raw: np.ndarray, count: int, entry: Entry) -> np.ndarray:
    """Returns contiguous bytes as `count` rows of `entry`."""
    return np.ndarray((count, *entry.shape[1:]), entry.dtype, raw.reshape(-1).data)


def _feature(shape: tuple[int, ...], dtype: np.dtype) -> Feature | str:
    """Returns the feature for rows of a dtype without fields, or why there is none."""
    marks = dict(dtype.metadata or {})
    if "ref" in marks:
        return "holds references to other objects (a MATLAB cell, say), not values"
    if marks.get("vlen", str) not in (str, bytes):
        inner = np.dtype(marks["vlen"])
        if shape or inner.kind not in "biufc":
            return "holds several variable-length lists in a row, or lists that are not of numbers"
        return Feature((None,), delivered(inner))
    if dtype.type is np.void:
        return Feature((*shape, dtype.itemsize), np.uint8)
    if dtype.kind not in "biufcSUOV":  # "V" is now bfloat16 and its kin.
        return f"has the dtype {dtype}, which TensorFlow lacks; store it as int64"
    return Feature(shape, delivered(dtype))


def delivered(dtype: np.dtype) -> np.dtype:
    """Returns the dtype in which numbers reach a batch: TensorFlow has no long double."""
    return np.dtype({"g": np.float64, "G": np.complex128}.get(dtype.char, dtype))


def leaves(entry: Entry) -> dict[tuple[str, ...], Feature | str]:
    """Returns, by its fields, each feature that an array holds, or why it cannot be one."""

    def walk(shape: tuple[int, ...], dtype: np.dtype, fields: tuple[str, ...]) -> Iterator[Any]:
        while dtype.subdtype:
            shape, dtype = shape + dtype.shape, dtype.subdtype[0]
        if dtype.names is None:
            yield fields, _feature(shape, dtype)
        for name in dtype.names or ():
            yield from walk(shape, dtype[name], (*fields, name))

    if entry.problem:
        return {(): entry.problem}
    if not entry.shape:
        return {(): "is a single value, with no axis of examples; it is in `metadata`"}
    if entry.row_bytes > MAX_ROW_BYTES and not entry.is_cut:
        return {(): f"has rows of {entry.row_bytes:,} bytes, above the limit of {MAX_ROW_BYTES:,}"}
    return {(): entry.ragged} if entry.ragged else dict(walk(entry.shape[1:], entry.dtype, ()))


def requested(features: Features, owner: str) -> list[tuple[str, str]]:
    """Returns (name, path) pairs."""
    pairs: list[tuple[Any, Any]] = []
    if isinstance(features, Mapping):
        pairs = list(features.items())
    elif isinstance(features, Sequence) and not isinstance(features, str):
        pairs = [(str(path).strip("/"), path) for path in features]
    if not pairs or not all(isinstance(path, str) for _, path in pairs):
        raise ConfigError(
            f"The features of {owner} are {features!r}; give a list of names, a dict from new "
            "names to stored ones, or None for all."
        )
    for name, _ in pairs:
        check_name(name, owner)
    return pairs


def _found(catalog: ArrayCatalog, notes: list[str]) -> Iterator[tuple[str, ArrayColumn]]:
    for path in catalog.paths():
        entry = catalog.find(path) or Entry()
        if entry.essential:
            others = [p for p in catalog.paths() if not (catalog.find(p) or entry).problem]
            rest = f" To read only other arrays, name `features` among {others[:12]}."
            raise DataError(
                f"{path or '/'!r} in {catalog.name} {entry.problem}.{rest * bool(others)}"
            )
        for fields, leaf in leaves(entry).items():
            name = as_python("/".join((path, *fields)))
            if name.startswith("_"):
                leaf = "starts with '_', which is reserved; rename it with `features`"
            if isinstance(leaf, str):
                notes.append(f"{name!r} is left out: it {leaf}.")
            else:
                yield name, ArrayColumn(path, fields, leaf)


def entries(catalog: ArrayCatalog, paths: Iterable[str]) -> dict[str, Entry]:
    """Returns those of `paths` that can be read."""
    return {path: entry for path in paths if (entry := catalog.find(path)) and not entry.problem}


def _by_length(catalog: ArrayCatalog, columns: Mapping[str, ArrayColumn]) -> dict[int, list[str]]:
    """Returns the arrays behind `columns` by their number of rows, longest first."""
    arrays = collections.defaultdict(list)
    for path in dict.fromkeys(column.array for column in columns.values()):
        arrays[(catalog.find(path) or Entry((0,))).shape[0]].append(path)
    return dict(sorted(arrays.items(), reverse=True))


def common_length(catalog: ArrayCatalog, columns: Mapping[str, ArrayColumn]) -> int:
    """Returns the number of rows of `columns`, or raises if they disagree."""
    arrays = _by_length(catalog, columns)
    if len(arrays) > 1:
        listed = "; ".join(
            f"{rows:,} in {', '.join(map(repr, paths[:6]))}{' and more' * (len(paths) > 6)}"
            for rows, paths in list(arrays.items())[:6]
        )
        # By bytes, since the longest array is often a coordinate or an index.
        main = max(
            arrays.values(),
            key=lambda paths: sum(
                e.shape[0] * e.row_bytes for e in entries(catalog, paths).values()
            ),
        )
        raise DataError(
            f"The arrays of {catalog.name} have unequal lengths: {listed}. Name those that belong "
            f"together, as in features={main[:12]}."
        )
    return next(iter(arrays))


def choose_columns(
    catalog: ArrayCatalog, named: Iterable[tuple[str, str]] | None, notes: list[str]
) -> dict[str, ArrayColumn]:
    """Returns the columns of (name, path) pairs, or else all, with a note of what is left out."""
    if named is None:
        pairs = list(_found(catalog, notes))
    else:
        pairs = [pair for name, path in named for pair in catalog.columns_at(name, path)]
    columns = dict(pairs)
    for name, column in pairs:
        if columns[name] != column:
            raise ConfigError(f"Two features of {catalog.name} are named {name!r}. Rename one.")
    if not columns:
        raise DataError(
            f"{catalog.name} holds no array of examples. "
            + (" ".join(notes[:3]) or "Store arrays whose first axis is the examples.")
        )
    return columns


def without_side_tables(
    catalog: ArrayCatalog, columns: dict[str, ArrayColumn], notes: list[str]
) -> dict[str, ArrayColumn]:
    """Returns `columns` less short arrays that stand alone, such as a list of class names.

    Anything less clear (a second split, labels that are a few short) is left to be an error.
    """
    (size, main), *others = _by_length(catalog, columns).items()
    if len(main) < 2 or any(len(paths) > 1 or rows > size // 2 for rows, paths in others):
        return columns
    notes.extend(f"{p!r} is left out: it has {n:,} rows, not {size:,}." for n, (p,) in others)
    return {name: column for name, column in columns.items() if column.array in main}


def _encoded(text: np.ndarray) -> np.ndarray:
    return np.fromiter(map(str.encode, text.ravel().tolist()), object).reshape(text.shape)


def features_of(
    rows: np.ndarray, columns: Mapping[str, ArrayColumn], indices: np.ndarray
) -> Arrays:
    """Returns the stored rows at `indices` as a dense batch of the features that they hold."""
    batch = {}
    for name, column in columns.items():
        values, feature = rows, column.feature
        for field in column.fields:
            values = values[field]
        for recode in column.recodes:
            values = recode(values, indices)
        axes = varying_axes(feature)
        if axes and values.dtype.hasobject and values.ndim == 1:
            batch.update(stack(name, feature, list(values)))
            continue
        if values.dtype.kind == "U":
            batch[name] = _encoded(values)
        elif values.dtype.type is np.void:
            raw = np.ascontiguousarray(values).view(np.uint8)
            batch[name] = raw.reshape(*values.shape, values.dtype.itemsize)
        else:
            # `view` drops what h5py hangs on the dtypes of enums and strings.
            values = np.ascontiguousarray(values, feature.dtype)
            batch[name] = values.view(feature.dtype) if values.dtype.metadata else values
        if axes:  # These rows are all of one shape, though others are not.
            sizes = np.array(batch[name].shape[1:], np.int32)[axes[0] if len(axes) == 1 else axes]
            batch[length_key(name)] = np.full((len(values), *sizes.shape), sizes)
    return batch


def as_python(value: Any) -> Any:
    """Returns a metadata value with text as `str`, scalars as Python's, and numbers as arrays."""
    if isinstance(value, (np.ndarray, np.generic)):
        if value.dtype.kind in "biufc":
            value = value.astype(delivered(value.dtype).newbyteorder("="))
            return value if value.ndim else value.item()
        value = value.tolist()
    if isinstance(value, (list, tuple)):
        return list(map(as_python, value))
    if isinstance(value, str):  # h5py escapes bytes that are not UTF-8, and those do not print.
        value = value.encode("utf-8", "surrogateescape")
    return value.decode("utf-8", "backslashreplace") if isinstance(value, bytes) else value
