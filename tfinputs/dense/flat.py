"""A feature of several rows without any padding, which one long row would make enormous."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tfinputs.dense.arrays import split_rows, stack, unstack
from tfinputs.spec import Arrays, Feature, length_key


class Flat(NamedTuple):
    """The values of all rows as one vector, and how many of them each row has."""

    values: np.ndarray
    counts: np.ndarray


def values_per_step(feature: Feature) -> int:
    """Returns the values at each place of the first axis, or 0 if a later axis varies."""
    return math.prod(size or 0 for size in feature.shape[1:])


def needs_lengths(feature: Feature) -> bool:
    """Returns whether a row's number of values does not tell its shape."""
    return None in feature.shape and not values_per_step(feature)


def flat(name: str, feature: Feature, batch: Arrays) -> Flat:
    if None not in feature.shape or not len(batch[name]):
        rows = batch[name]
        return Flat(rows.reshape(-1), np.full(len(rows), math.prod(rows.shape[1:])))
    parts = [row.reshape(-1) for row in unstack(name, feature, batch)]
    return Flat(np.concatenate(parts), np.array(list(map(len, parts))))


def dense(name: str, feature: Feature, rows: Flat, lengths: np.ndarray | None = None) -> Arrays:
    """Undoes `flat`. `lengths` are those of the dense batch, if the feature `needs_lengths`."""
    values, counts = rows
    if None not in feature.shape:
        return {name: values.reshape(len(counts), *feature.shape)}
    if lengths is None:
        steps = (counts // values_per_step(feature)).astype(np.int32)
        values = values.reshape(-1, *feature.shape[1:])
        return {name: split_rows(values, steps), length_key(name): steps}
    shapes = np.tile([size or 0 for size in feature.shape], (len(counts), 1))
    varies = [size is None for size in feature.shape]
    shapes[:, varies] = lengths.reshape(len(counts), sum(varies))
    parts = np.split(values, np.cumsum(counts))[:-1]
    return stack(name, feature, list(map(np.reshape, parts, shapes)))
