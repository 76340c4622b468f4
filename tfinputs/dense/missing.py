"""The marks that stand for a number which an example lacks, where zeros would pass for data.

Such a feature varies in length, and has the length 0 where it is missing. Its mark is
`Feature.missing`, so it outlives any step that pads with zeros, and `marked` writes it afterwards.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from tfinputs._tf import tf
from tfinputs.spec import Arrays, Spec


def mark_for(dtype: np.dtype, *, has_negatives: bool) -> float | None:
    """Returns the mark for numbers of `dtype`. It outlives the cast to int32 that TPUs need."""
    if dtype.kind == "u":
        return min(np.iinfo(dtype).max, 2**31 - 1)
    if dtype.kind == "i":
        return max(np.iinfo(dtype).min, -(2**31)) if has_negatives else -1
    return None if dtype.kind in "bOS" else math.nan


def after_map(spec: Spec, source: Spec, results: Sequence[Arrays]) -> Spec:
    """Returns the `spec` of a function's sample `results`, with marks if its `source` has any.

    The function may rename or compute, so any result with one number of values or none is marked.
    """
    if all(feature.missing is None for feature in source.values()):
        return spec
    spec = dict(spec)
    for name, feature in spec.items():
        old = source.get(name)
        was_list = old is not None and old.missing is None and None in old.shape
        if feature.missing is not None or None not in feature.shape or was_list:
            continue
        rows = [result[name] for result in results if np.size(result.get(name, ()))]
        if old is not None and old.missing is not None and old.dtype == feature.dtype:
            spec[name] = dataclasses.replace(feature, missing=old.missing)
        elif feature.dtype.kind != "O" and len({row.shape[-1:] for row in rows}) <= 1:
            mark = mark_for(feature.dtype, has_negatives=any((row < 0).any() for row in rows))
            spec[name] = dataclasses.replace(feature, missing=mark)
    return spec


def united(specs: Sequence[Spec]) -> Spec:
    """Returns the first of equal `specs`, with the lowest mark that any of them has."""
    spec = dict(specs[0])
    for name, feature in spec.items():
        if marks := [mark for other in specs if (mark := other[name].missing) is not None]:
            spec[name] = dataclasses.replace(feature, missing=min(marks))
    return spec


def marked(value: tf.Tensor, lengths: tf.Tensor, mark: float | tf.Tensor) -> tf.Tensor:
    """Returns a dense batch with `mark` throughout each row whose last varying axis is empty."""
    lacking = tf.equal(lengths if lengths.shape.rank == 1 else lengths[:, -1], 0)
    rank, mark = value.shape.rank, tf.convert_to_tensor(mark, value.dtype)
    # If no row has a value, the last axis is empty, and needs a place for the mark.
    if value.shape[-1] is None:
        room = tf.maximum(1 - tf.shape(value)[-1], 0)
        value = tf.ensure_shape(tf.pad(value, [[0, 0]] * (rank - 1) + [[0, room]]), value.shape)
    result = tf.where(tf.reshape(lacking, [-1] + [1] * (rank - 1)), mark, value)
    return tf.ensure_shape(result, value.shape)
