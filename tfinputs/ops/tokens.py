"""Targets and loss weights for language models."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

from tfinputs._tf import tf
from tfinputs.ops import padding
from tfinputs.ops.base import OfKey
from tfinputs.spec import Batch


def _next(rows: tf.Tensor) -> tf.Tensor:
    """Returns rows moved one place to the left, with a zero at the end."""
    moved = tf.concat([rows[:, 1:], tf.zeros_like(rows[:, :1])], axis=1)
    moved.set_shape(rows.shape)
    return moved


@dataclasses.dataclass(frozen=True, repr=False)
class NextToken(OfKey):
    """Adds `inputs`, `targets` and float32 `weights`, all as long as the token ids `key`.

    A target is the next token. Its weight is 1 where that token is real and in the same segment of
    a packed row. Elsewhere both are 0. So are the weights of the rows that pad an evaluation.
    """

    _real_rows = None  # See `with_mask`.

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        ids = self._numeric(batch, self.key)
        if not ids.dtype.is_integer or ids.shape.rank != 2:
            raise self._refuse(
                f"{self.key!r} is {ids.dtype.name} of shape {ids.shape[1:]}. Give a feature that "
                "is a list of whole numbers."
            )
        if taken := sorted(batch.keys() & {"inputs", "targets", "weights"} - {self.key}):
            raise self._refuse(f"the batch has {taken} already. Rename that with ops.Rename.")
        sizes, ids = padding.measured_sizes(self, batch, self.key), padding.zeroed(batch, self.key)
        ids = tf.cast(ids, tf.int64 if ids.dtype.size == 8 else tf.int32)  # As embeddings need.
        segments = batch.get(f"{self.key}_segment_ids", batch.get(f"{self.key}_segmentation"))
        if segments is None:
            segments = tf.ones_like(ids, tf.int32)
        if sizes:
            segments *= tf.sequence_mask(sizes[1], tf.shape(ids)[1], segments.dtype)
        counts = tf.equal(_next(segments), segments) & (segments > 0)
        if self._real_rows is not None:
            counts &= self._real_rows[:, None]
        added = {
            "inputs": ids,
            "targets": _next(ids) * tf.cast(counts, ids.dtype),
            "weights": tf.cast(counts, tf.float32),
        }
        for name, value in added.items():
            batch = padding.put(batch, name, tf.ensure_shape(value, ids.shape), sizes, fill=0)
        return batch


def with_mask(ops: Sequence[Any], mask: tf.Tensor | None) -> list[Any]:
    """Returns `ops` with each `NextToken` told which rows are real: padding rows hold tokens."""
    ops = [copy.copy(op) if isinstance(op, NextToken) else op for op in ops]
    for op in ops:
        if isinstance(op, NextToken):
            vars(op)["_real_rows"] = mask
    return ops
