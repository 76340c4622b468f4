"""`partition`: cuts a source in two, so that nothing on one side is made from the other's rows."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from tfinputs import hashing, order
from tfinputs.errors import ConfigError, DataError, check_int
from tfinputs.sources import scan, sizing, subset
from tfinputs.sources.base import Source

_SLAB = 2**18  # Indices that are permuted at a time, as that takes ten temporary arrays.


def partition(source: Source, fraction: float, seed: int, group: Any) -> tuple[Source, Source]:
    """See `Source.partition`. Users' held-out sets depend on the cut: it must never change."""
    if not isinstance(fraction, numbers.Real) or not 0 < fraction < 1:
        raise ConfigError(f"partition's fraction is {fraction!r}; give a number between 0 and 1.")
    key = hashing.fold(check_int("seed", seed, least=-(2**63)), -1)
    values, damaged = group, np.zeros(0, np.int64)
    if isinstance(group, str):
        values, damaged = scan.column(source, group, "partition")
    if len(damaged):
        # The groups of these examples are unknown. They count for the first side, and the rest are
        # cut as if they were all there is.
        source = subset.with_damage(source, damaged, "partition")
        readable = np.delete(np.arange(len(source)), damaged)
        first = np.ones(len(source), bool)
        first[readable] = _cut(source.select(readable), fraction, key, group, values[readable])
    else:
        first = _cut(source, fraction, key, group, values)
    kept, rest = (
        source.confined_to(side).select(side) for side in map(np.flatnonzero, (first, ~first))
    )
    return kept, rest


def _cut(source: Source, fraction: float, key: np.ndarray, group: Any, values: Any) -> np.ndarray:
    """Returns which examples go to the first side, given the `values` of their `group`, if any."""
    # A unit moves to one side as a whole: an example, or a group.
    if group is None:
        unit_of = np.arange(len(source), dtype=np.min_scalar_type(len(source)))
    else:
        unit_of = _group_numbers(source, values)
    if (units := int(unit_of.max()) + 1 if len(unit_of) else 0) < 2:
        name = repr(group) if isinstance(group, str) else "`group`"
        what = "examples" if group is None else f"distinct values of {name}"
        raise DataError(f"{source} has {units} {what}; a partition needs at least 2.")
    first = _first_side(unit_of, fraction, key)
    if type(source).row_origins is Source.row_origins:  # Each example is a stored row of its own.
        return first
    examples, rows = _stored_rows(source)
    if np.isin(rows[first[examples]], rows[~first[examples]]).any():
        unit_of = _components(units, unit_of[examples], rows)[unit_of]
        if not unit_of.any():
            raise DataError(
                f"Any partition of {source} would put one video or stored row on both "
                "sides, as its examples share them within and across the values of `group`. Give "
                "a `group` that follows them, or choose the two sides with source.select."
            )
        first = _first_side(unit_of, fraction, key)
    return first


def _group_numbers(source: Source, values: Any) -> np.ndarray:
    """Returns the number of each example's group, from 0."""
    try:
        if not np.ma.is_masked(values) and np.shape(values) in ((len(source),), (len(source), 1)):
            distinct, inverse = np.unique(np.asarray(values).reshape(-1), return_inverse=True)
            return sizing.compact(inverse, len(distinct))
    except (TypeError, ValueError):  # The values are ragged, or cannot be sorted.
        pass
    raise ConfigError(
        f"partition's group is {values!r:.80}. Give a feature's name, or one number or string for "
        f"each of the {len(source):,} examples of {source}, with none missing."
    )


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
