"""Padded lists as ragged or sparse tensors, for `InputFn(ragged=)`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tfinputs._tf import tf
from tfinputs.errors import ConfigError, choices
from tfinputs.spec import Batch, length_key


def with_lists(batch: Batch, names: Sequence[str], *, sparse: bool = False) -> Batch:
    """Returns `batch` with each of `names` and its lengths as one tensor without padding."""
    batch = dict(batch)
    for name in names:
        if name not in batch:
            raise ConfigError(
                f"ragged names {name!r}, which is not a feature after the ops. "
                f"{choices(name, batch)}"
            )
        rows = _ragged(name, batch[name], batch.pop(length_key(name), None))
        batch[name] = rows.to_sparse() if sparse else rows
    return batch


def _ragged(name: str, value: tf.Tensor, lengths: tf.Tensor | None) -> Any:
    shape = value.shape
    if lengths is None and shape[1:].is_fully_defined():  # As a column that never lacked a value.
        return tf.RaggedTensor.from_tensor(value if shape.rank > 1 else value[:, None])
    if lengths is None or lengths.shape.rank != 1 or not shape[2:].is_fully_defined():
        raise ConfigError(
            f"ragged names {name!r}, which has the shape {shape}. It takes lists: features that "
            f"vary in their first axis alone, and have {length_key(name)!r}. Leave it out."
        )
    # Straight from a parser, the list is still there as it was before padding.
    if value.op.type == "RaggedTensorToTensor" and lengths.op.type == "Unpack":
        wanted, values, _, *splits = value.op.inputs
        if wanted.shape.rank == 0 and value.op.get_attr("row_partition_types") == [b"ROW_SPLITS"]:
            splits = tf.cast(splits[0], tf.int64)
            return tf.RaggedTensor.from_row_splits(values, splits, validate=False)
    lengths = tf.cast(lengths, tf.int64)
    width = tf.shape(value, tf.int64)[1]
    places = tf.reshape(tf.where(tf.reshape(tf.range(width) < lengths[:, None], [-1])), [-1])
    values = tf.gather(tf.reshape(value, [-1, *shape[2:]]), places)
    rows = tf.RaggedTensor.from_row_lengths(values, tf.minimum(lengths, width), validate=False)
    rows.row_splits.set_shape([None if shape[0] is None else shape[0] + 1])
    return rows
