"""Arrow's columns as features: which of them, of what shape and type, and their values."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfinputs.dense import missing
from tfinputs.dense.flat import Flat, needs_lengths
from tfinputs.errors import ConfigError, DataError, choices
from tfinputs.spec import STRING, Feature, as_dtype, check_name, length_key, varying_axes

try:
    import pyarrow as pa
    import pyarrow.compute as pc
except ImportError as error:
    raise ConfigError(
        f"Tables and JSON lines need pyarrow, which cannot be imported: {error}. With NumPy 1, "
        "run: pip install 'pyarrow<26'"
    ) from None

__all__ = ["pa", "pc"]

Features = Sequence[str] | Mapping[str, Feature | str | None] | None
# By feature: the name of its column, and its declaration if it has one.
Wanted = dict[str, tuple[str, Feature | None]]
# Some rows: a function that names the place of each, and their columns, null where missing.
Block = tuple[Callable[..., str], dict[str, pa.Array]]


class Column(NamedTuple):
    """A feature, and the name of the column that it comes from."""

    key: str
    feature: Feature


def inferred(shape: Sequence[int | None], dtype: Any, gaps: bool, negatives: bool) -> Feature:
    """Returns a column's feature. A number that some rows lack is marked as in `TFRecords`."""
    if shape or not gaps or (dtype := as_dtype(dtype)) == STRING:
        return Feature(shape, dtype)
    return Feature((None,), dtype, missing=missing.mark_for(dtype, has_negatives=negatives))


def wanted(features: Features, keys: Collection[str], owner: str, notes: list[str]) -> Wanted:
    """Returns the columns among `keys` that `features` asks for, and notes any that it cannot."""
    if features is None:
        features = [key for key in keys if key and key[0] != "_"]
        if left := [key for key in keys if key[:1] == "_"]:
            notes.append(f"{left} are left out. Rename one as in features={{'x': {left[0]!r}}}.")
        if not features:
            raise DataError(f"{owner} has no columns to read. {' '.join(notes)}".strip())
    features = [features] if isinstance(features, str) else features
    if not isinstance(features, (Mapping, Sequence)) or not features:
        raise ConfigError(f"features is {features!r}; give None, a list of names, or a dict.")
    found = {}
    for name in features:
        check_name(name, owner)
        given = features[name] if isinstance(features, Mapping) else None
        if not isinstance(given, (Feature, str, type(None))):
            raise ConfigError(
                f"The feature {name!r} is declared as {given!r}. Give a tfinputs.Feature, or the "
                "name of its column."
            )
        # TOML has no None, and configs write it as "none".
        key = given if isinstance(given, str) and (given != "none" or given in keys) else name
        if key not in keys:
            raise ConfigError(f"{owner} has no column {key!r}. {choices(key, keys)}")
        found[name] = key, given if isinstance(given, Feature) else None
    return found


def identity(columns: Mapping[str, Column]) -> Any:
    """Returns JSON for all that a choice of columns does to the rows."""
    return [[name, key, repr(dataclasses.astuple(f))] for name, (key, f) in columns.items()]


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, (pa.ListType, pa.LargeListType, pa.FixedSizeListType))


def _numpy(values: pa.Array, feature: Feature) -> np.ndarray:
    """Returns values in the feature's type. Raises ArrowException if that would change one."""
    if feature.dtype == STRING:
        if values.type not in (pa.binary(), pa.large_binary()):
            is_bytes = isinstance(values.type, pa.FixedSizeBinaryType)
            values = values if is_bytes else values.cast(pa.large_string())
        return values.cast(pa.large_binary()).fill_null(b"").to_numpy(False, writable=True)
    if pa.types.is_temporal(values.type):
        values = values.view(pa.int64() if values.type.bit_width == 64 else pa.int32())
    is_float = feature.dtype.kind not in "biu"
    kind = pa.float64() if is_float else pa.from_numpy_dtype(feature.dtype)
    values = values.cast(kind, safe=not is_float)
    if values.null_count:
        if not is_float:
            raise pa.ArrowInvalid("a value in its list is null")
        values = values.fill_null(math.nan)
    return values.to_numpy(False, writable=True).astype(feature.dtype, copy=False)


def _flat(name: str, feature: Feature, values: pa.Array) -> dict[str, Flat]:
    count, sizes = len(values), []
    if feature.default is not None and pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, values)  # As pandas marks what is missing.
    counts = values.is_valid().to_numpy(False).astype(np.int64)
    if not is_list(values.type):
        if feature.dtype == STRING and not feature.shape and feature.default is None:
            return {name: Flat(_numpy(values, feature), np.ones(count, np.int64))}
        sizes = [counts] * len(feature.shape)
    values = values.drop_null()
    while is_list(values.type):
        inner = pc.list_value_length(values).fill_null(0).to_numpy()
        rows, size = np.repeat(np.arange(count), counts), np.zeros(count, np.int64)
        size[rows] = inner
        if (size[rows] != inner).any():
            raise pa.ArrowInvalid("its inner lists differ in length")
        sizes.append(size)
        counts, values = counts * size, values.flatten()
    data, has = _numpy(values, feature), counts > 0
    if len(sizes) != len(feature.shape) and has.any():
        raise pa.ArrowInvalid(f"it has {len(sizes)} axes")
    for size, fixed in zip(sizes, feature.shape, strict=False):
        if fixed is not None and (size[has] != fixed).any():
            raise pa.ArrowInvalid(f"it has an axis of {size[has][0]}")
    if None not in feature.shape and not has.all():
        if feature.default is None:
            raise pa.ArrowInvalid("it is missing, and there is no default")
        width = math.prod(filter(None, feature.shape))
        filled = feature.defaults(count).reshape(count, width)
        filled[has] = data.reshape(-1, width)
        data, counts = filled.reshape(-1), np.full(count, width)
    found = {name: Flat(data, counts)}
    if needs_lengths(feature):
        sizes += [counts] * (len(feature.shape) - len(sizes))  # No row has any value.
        lengths = np.stack([sizes[axis] for axis in varying_axes(feature)], 1).astype(np.int32)
        found[length_key(name)] = Flat(lengths.reshape(-1), np.full(count, lengths.shape[1]))
    return found


def flat_rows(columns: Mapping[str, Column], block: Block) -> dict[str, Flat]:
    """Returns the features of some rows, or raises for the first row that does not fit one."""
    (place, arrays), rows = block, {}
    for name, (key, feature) in columns.items():
        values, start = arrays[key], 0
        try:
            rows.update(_flat(name, feature, values))
        except pa.ArrowException:
            while len(values) > 1:
                half = len(values) // 2
                if _problem(feature, values[:half]):
                    values = values[:half]
                else:
                    values, start = values[half:], start + half
            raise DataError(
                f"{place(start)}: {key!r} does not fit {feature!r}: {_problem(feature, values)}. "
                "Declare a Feature that holds it in `features`, or leave it out there."
            ) from None
    return rows


def _problem(feature: Feature, values: pa.Array) -> str | None:
    try:
        _flat("", feature, values)
    except pa.ArrowException as error:
        return str(error)
    return None
