"""Keeps a padded feature and its lengths in step from op to op."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfinputs._tf import tf
from tfinputs.dense import missing
from tfinputs.dense.tensors import Sizes, filled
from tfinputs.errors import ConfigError
from tfinputs.ops.base import BuiltIn
from tfinputs.ops.notes import note_of, replaced
from tfinputs.spec import Batch, length_key


def padded_axes(batch: Batch, key: str) -> tuple[int, ...] | None:
    """Returns the axes that a feature's lengths describe, or None if nothing tells which."""
    if (lengths := batch.get(length_key(key))) is None:
        return ()
    if (axes := note_of(batch, key).padded) is not None:
        return axes
    shape, count = batch[key].shape, columns_of(lengths)
    for found in (varying(shape), tuple(range(1, shape.rank or 0))):
        if len(found) == count:
            return found
    return None


def varying(shape: tf.TensorShape) -> tuple[int, ...]:
    return tuple(axis for axis in range(1, shape.rank or 0) if shape[axis] is None)


def columns_of(lengths: tf.Tensor) -> int | None:
    return lengths.shape[1] if lengths.shape.rank == 2 else 1


def real_sizes(batch: Batch, key: str) -> Sizes:
    """Returns the real size of each row along each padded axis of a feature."""
    if (axes := padded_axes(batch, key)) is None:
        raise ConfigError(
            f"Nothing says which axes of {key!r}, of shape {batch[key].shape[1:]}, "
            f"{length_key(key)!r} describes. Make the feature in ops.ApplyPerExample, which pads "
            "and measures it for you, or remove the lengths."
        )
    if not axes:
        return {}
    lengths = tf.cast(batch[length_key(key)], tf.int32)
    columns = tf.unstack(lengths, axis=1) if lengths.shape.rank == 2 else [lengths]
    return dict(zip(axes, columns, strict=True))


def measured_sizes(op: BuiltIn, batch: Batch, key: str) -> Sizes:
    """Returns `real_sizes` to an op that would be wrong if it took padding for values."""
    if note_of(batch, key).unmeasured:
        raise op._refuse(
            f"{key!r} is padded, but an op before has dropped {length_key(key)!r}, so the padding "
            "would be taken for values. Have that op return it too, as in {**batch, ...}, or use "
            "ops.ApplyPerExample, which measures its results."
        )
    return real_sizes(batch, key)


def put(
    batch: Batch, key: str, value: tf.Tensor, sizes: Mapping[int, tf.Tensor], **changes: Any
) -> Batch:
    """Returns `batch` with a feature and its lengths replaced, and `changes` to its note."""
    axes = tuple(sorted(sizes))
    batch = replaced(batch, key, value, padded=axes, **changes)
    batch.pop(length_key(key), None)
    if axes:
        columns = [sizes[axis] for axis in axes]
        batch[length_key(key)] = columns[0] if len(axes) == 1 else tf.stack(columns, axis=1)
    return batch


def can_hold(dtype: tf.DType, filler: Any) -> bool:
    """Returns whether a number or a string is one of the values of `dtype`, but for rounding."""
    fits = isinstance(filler, (str, bytes)) == (dtype == tf.string)
    if fits and (dtype.is_integer or dtype.is_bool):
        low, high = (0, 1) if dtype.is_bool else (dtype.min, dtype.max)
        return low <= filler <= high and filler == int(filler)
    return fits


def zeroed(batch: Batch, key: str) -> tf.Tensor:
    """Returns a feature with zeros as its padding, whatever an op before has put there."""
    if (note := note_of(batch, key)).fill == 0 and not note.marked:
        return batch[key]
    return filled(batch[key], real_sizes(batch, key))


def refilled(op: BuiltIn, batch: Batch, key: str, value: tf.Tensor, **changes: Any) -> Batch:
    """Returns `batch` with new values for a feature, and the padding as it was."""
    fill = note_of(batch, key).fill or 0
    filler = tf.constant(np.array(fill, value.dtype.as_numpy_dtype))
    value = filled(value, measured_sizes(op, batch, key), filler)
    if not value.dtype.is_floating:
        return replaced(batch, key, value, fill=fill, marked=False, **changes)
    return marked_again(replaced(batch, key, value, fill=fill, **changes), key, math.nan)


def marked_again(batch: Batch, key: str, mark: Any) -> Batch:
    """Returns `batch` with `mark` in the rows where a feature is missing, if it has marks."""
    if not note_of(batch, key).marked or length_key(key) not in batch:
        return batch
    return replaced(batch, key, missing.marked(batch[key], batch[length_key(key)], mark))
