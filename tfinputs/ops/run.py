"""Runs a pipeline's ops on one batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tfinputs._tf import tf
from tfinputs.ops import draws
from tfinputs.sources.base import Source
from tfinputs.spec import Batch


def push_down(source: Source, ops: Sequence[Any]) -> tuple[Source, Sequence[Any]]:
    """Returns a source and ops with the same result and the same places, but faster."""
    return source, ops


def run_ops(ops: Sequence[Any], batch: Batch, seeds: tf.Tensor, *, training: bool) -> Batch:
    """Returns `batch` after `ops`. Each op gets seeds of its own, from its place in the list."""
    for place, op in enumerate(ops):
        if not training and hasattr(op, "for_evaluation"):
            op = op.for_evaluation()
        batch = op(batch, draws.fold(seeds, place))
    return batch
