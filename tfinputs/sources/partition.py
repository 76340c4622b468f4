"""`partition`: cuts a source in two, so that nothing on one side is made from the other's rows."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from tfinputs import hashing, order
from tfinputs.errors import ConfigError, DataError, check_int
from tfinputs.sources import subset
from tfinputs.sources.base import Source


def partition(source: Source, fraction: float, seed: int, group: Any) -> tuple[Source, Source]:
    """See `Source.partition`. Users' held-out sets depend on the cut: it must never change."""
    if not isinstance(fraction, numbers.Real) or not 0 < fraction < 1:
        raise ConfigError(f"partition's fraction is {fraction!r}; give a number between 0 and 1.")
    key = hashing.fold(check_int("seed", seed, least=-(2**63)), -1)
    # A unit moves to one side as a whole: an example, or a group.
    unit_of = np.arange(len(source)) if group is None else _group_numbers(source, group)
    if (units := int(unit_of.max(initial=-1)) + 1) < 2:
        name = repr(group) if isinstance(group, str) else "`group`"
        what = "examples" if group is None else f"distinct values of {name}"
        raise DataError(f"{source} has {units} {what}; a partition needs at least 2.")
    first = _first_side(unit_of, fraction, key)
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
    kept, rest = np.flatnonzero(first), np.flatnonzero(~first)
    return source.confined_to(kept).select(kept), source.confined_to(rest).select(rest)


def _group_numbers(source: Source, group: Any) -> np.ndarray:
    """Returns the number of each example's group, from 0."""
    values = subset.column(source, group, "partition") if isinstance(group, str) else group
    try:
        if not np.ma.is_masked(values) and np.shape(values) in ((len(source),), (len(source), 1)):
            return np.unique(np.asarray(values).reshape(-1), return_inverse=True)[1]
    except (TypeError, ValueError):  # The values are ragged, or cannot be sorted.
        pass
    raise ConfigError(
        f"partition's group is {group!r:.80}. Give a feature's name, or one number or string for "
        f"each of the {len(source):,} examples of {source}, with none missing."
    )


def _first_side(unit_of: np.ndarray, fraction: float, key: np.ndarray) -> np.ndarray:
    """Shuffles the units, and returns which examples lie before the cut nearest to `fraction`."""
    units = int(unit_of.max()) + 1
    rank = order.permute(np.arange(units), units, key)[unit_of]
    sizes = np.cumsum(np.bincount(rank))[:-1]  # Of the first side, for each cut that empties none.
    return rank <= np.argmin(np.abs(sizes - fraction * len(unit_of)))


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
