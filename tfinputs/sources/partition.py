"""`partition`: cuts a source in two, so that nothing on one side is made from the other's rows."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import numbers
from typing import Any

import numpy as np

from tfinputs import hashing, order
from tfinputs.dense import sizing
from tfinputs.errors import ConfigError, DataError, check_int
from tfinputs.sources import scan, strata, subset
from tfinputs.sources.base import Source

_SLAB = 2**18  # Indices that are permuted at a time, as that takes ten temporary arrays.


def partition(
    source: Source, fraction: float, seed: int, group: Any, stratify: Any, hashed: Any
) -> tuple[Source, Source]:
    """See `Source.partition`. Users' held-out sets depend on the cut: it must never change."""
    if not isinstance(fraction, numbers.Real) or not 0 < fraction < 1:
        raise ConfigError(f"partition's fraction is {fraction!r}; give a number between 0 and 1.")
    key = hashing.fold(check_int("seed", seed, least=-(2**63)), -1)
    given = {"group": group, "stratify": stratify, "hash": hashed}
    given = {argument: value for argument, value in given.items() if value is not None}
    if "hash" in given and len(given) > 1:
        raise ConfigError(
            "With `hash`, a value's side depends on nothing else, and its examples stay together. "
            "Leave out `group` and `stratify`, or give `group` in place of `hash`."
        )
    columns, damaged = {}, np.zeros(0, np.int64)
    for argument, values in given.items():
        if isinstance(values, str):
            values, unread = scan.column(source, values, "partition")
            damaged = np.union1d(damaged, unread)
        columns[argument] = _column(source, argument, values)
    name = repr(group) if isinstance(group, str) else "`group`"
    if len(damaged):
        # The groups of these examples are unknown. They count for the first side, and the rest are
        # cut as if they were all there is.
        source = subset.with_damage(source, damaged, "partition")
        readable = np.delete(np.arange(len(source)), damaged)
        first = np.ones(len(source), bool)
        columns = {argument: values[readable] for argument, values in columns.items()}
        first[readable] = _cut(source.select(readable), fraction, key, columns, name)
    else:
        first = _cut(source, fraction, key, columns, name)
    kept, rest = (
        source.confined_to(side).select(side) for side in map(np.flatnonzero, (first, ~first))
    )
    return kept, rest


def _cut(
    source: Source, fraction: float, key: np.ndarray, columns: dict[str, np.ndarray], name: str
) -> np.ndarray:
    """Returns which examples go to the first side, given their values for each argument."""
    if "hash" in columns:
        first = _by_hash(source, columns["hash"], fraction, key)
        if _shared_rows(source, first):
            raise DataError(
                f"Examples of {source} with different values of `hash` share an episode or a "
                "stored row, which would be on both sides. Partition first, and cut windows then."
            )
        return first
    # A unit moves to one side as a whole: an example, or a group.
    if "group" in columns:
        unit_of = _numbered(source, "group", columns["group"])[1]
    else:
        unit_of = np.arange(len(source), dtype=np.min_scalar_type(len(source)))
    if (units := int(unit_of.max()) + 1 if len(unit_of) else 0) < 2:
        what = f"distinct values of {name}" if "group" in columns else "examples"
        raise DataError(f"{source} has {units} {what}; a partition needs at least 2.")
    side = _first_side
    if "stratify" in columns:
        classes = _numbered(source, "stratify", columns["stratify"])[1]
        side = functools.partial(strata.first_side, classes)
    first = side(unit_of, fraction, key)
    if shared := _shared_rows(source, first):
        examples, rows = shared
        unit_of = _components(units, unit_of[examples], rows)[unit_of]
        if not unit_of.any():
            raise DataError(
                f"Any partition of {source} would put one video or stored row on both "
                "sides, as its examples share them within and across the values of `group`. Give "
                "a `group` that follows them, or choose the two sides with source.select, before "
                "cutting any windows."
            )
        first = side(unit_of, fraction, key)
    return first


def _shared_rows(source: Source, first: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns `_stored_rows` if one of those rows is on both sides."""
    if type(source).row_origins is Source.row_origins:  # Each example is a stored row of its own.
        return None
    examples, rows = _stored_rows(source)
    return (
        (examples, rows) if np.isin(rows[first[examples]], rows[~first[examples]]).any() else None
    )


def _not_a_column(source: Source, argument: str, values: Any) -> ConfigError:
    return ConfigError(
        f"partition's {argument} is {values!r:.80}. Give a feature's name, or one number or string "
        f"for each of the {len(source):,} examples of {source}, with none missing."
    )


def _column(source: Source, argument: str, values: Any) -> np.ndarray:
    with contextlib.suppress(TypeError, ValueError):  # The values are ragged.
        if not np.ma.is_masked(values) and np.shape(values) in ((len(source),), (len(source), 1)):
            return np.asarray(values).reshape(-1)
    raise _not_a_column(source, argument, values)


def _numbered(source: Source, argument: str, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct values, ascending, and each example's place among them."""
    try:
        distinct, inverse = np.unique(values, return_inverse=True)
    except (TypeError, ValueError):  # They cannot be sorted.
        raise _not_a_column(source, argument, values.tolist()) from None
    return distinct, sizing.compact(inverse, len(distinct))


def _by_hash(source: Source, values: np.ndarray, fraction: float, key: np.ndarray) -> np.ndarray:
    def number(value: Any) -> int:
        # By its text, so that 7, 7.0 and "7" stay on one side when a column's type changes.
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        text = value if isinstance(value, bytes) else str(value).encode()
        return int.from_bytes(hashlib.sha256(text).digest()[:8], "little", signed=True)

    distinct, inverse = _numbered(source, "hash", values)
    hashes = np.fromiter(map(number, distinct.tolist()), np.int64, len(distinct))
    first = hashing.uniform(hashes, key) < fraction
    if first.all() or not first.any():
        raise DataError(
            f"All {len(distinct):,} values of `hash` in {source} fall on one side. Give another "
            "seed, or `group` in place of `hash`."
        )
    return first[inverse]


def _first_side(unit_of: np.ndarray, fraction: float, key: np.ndarray) -> np.ndarray:
    """Shuffles the units, and returns which examples lie before the cut nearest to `fraction`."""
    units = int(unit_of.max()) + 1
    rank = np.empty(units, unit_of.dtype)
    for start in range(0, units, _SLAB):
        slab = np.arange(start, min(start + _SLAB, units))
        rank[slab] = order.permute(slab, units, key)
    rank = rank[unit_of]
    sizes = np.bincount(rank)[:-1]
    np.cumsum(sizes, out=sizes)  # Of the first side, for each cut that empties neither.
    wanted = fraction * len(unit_of)
    below = max(int(np.searchsorted(sizes, int(wanted))) - 1, 0)
    return rank <= below + np.argmin(np.abs(sizes[below : below + 3] - wanted))


def _stored_rows(source: Source) -> tuple[np.ndarray, np.ndarray]:
    """Returns pairs of an example and a row that it is made from, numbered across all the data."""
    origins = source.row_origins(np.arange(len(source)))
    if len(origins) == 1:
        return origins[0].positions, origins[0].rows
    # Sources are compared by content, since one file may have been opened twice.
    keys = [
        (len(data), data.fingerprint()) if isinstance(data, Source) else data
        for data, _, _ in origins
    ]
    number = {key: i for i, key in enumerate(dict.fromkeys(keys))}
    rows = [o.rows * len(number) + number[key] for o, key in zip(origins, keys, strict=True)]
    return np.concatenate([origin.positions for origin in origins]), np.concatenate(rows)


def _components(count: int, units: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns the connected component of each of `count` units, where `units[i]` uses `rows[i]`."""
    rows = np.unique(rows, return_inverse=True)[1]
    root = np.arange(count)
    while True:
        lowest = np.full(rows.max() + 1, count)
        np.minimum.at(lowest, rows, root[units])
        if (lowest[rows] == root[units]).all():
            return np.unique(root, return_inverse=True)[1]
        np.minimum.at(root, root[units], lowest[rows])
        while (root != root[root]).any():
            root = root[root]
