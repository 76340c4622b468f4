"""Runs a pipeline's ops on one batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tfinputs._tf import tf
from tfinputs.dense import missing
from tfinputs.errors import ConfigError, Error
from tfinputs.ops import boxes, draws, functions, fusion, rendering
from tfinputs.ops.base import BuiltIn, Nothing, TrainingOnly
from tfinputs.ops.notes import Note, noted, notes_of
from tfinputs.spec import Batch, Spec, length_key, varying_axes


def with_padded_axes(batch: Batch, spec: Spec) -> Batch:
    """Returns a source's batch with its missing values marked, and notes on its padding."""
    batch, notes = dict(batch), {}
    for name, feature in spec.items():
        if axes := tuple(axis + 1 for axis in varying_axes(feature)):
            notes[name] = Note(padded=axes, marked=feature.missing is not None)
            if feature.missing is not None:
                batch[name] = missing.marked(batch[name], batch[length_key(name)], feature.missing)
    return noted(batch, notes)


def run_ops(
    ops: Sequence[Any],
    batch: Batch,
    seeds: tf.Tensor,
    *,
    training: bool,
    done: Callable[[str, Batch], Batch | None] | None = None,
) -> Batch:
    """Returns `batch` after `ops`. Each op gets seeds of its own, from its place in the list.

    `done(name, batch)` is called after each op, or once after a run of ops that work as one. It
    may return the same features as other tensors, such as ones that wait for a clock.
    """
    waiting: list[fusion.Step] = []
    latest: list[Any] = []  # An op that is not yet reported, and those that have joined its work.

    def reported(ops: Sequence[Any], batch: Batch) -> Batch:
        if done is None or not ops:
            return batch
        names = [type(o).__name__ if isinstance(o, BuiltIn) else functions.name_of(o) for o in ops]
        return noted(done(" + ".join(names), batch) or batch, notes_of(batch))

    def finished(batch: Batch) -> Batch:
        return reported([op for op, _, _ in waiting], fusion.fused(waiting, batch))

    for place, op in enumerate(ops):
        if isinstance(op, type):
            raise ConfigError(f"The op {op.__name__} is a class. Call it with its arguments.")
        while training and isinstance(op, TrainingOnly):
            op = op.op
        if not training and hasattr(op, "for_evaluation"):
            op = op.for_evaluation()
        if isinstance(op, Nothing):
            continue
        if not isinstance(op, boxes.Boxes):
            boxes.require_followed(batch)
        own = draws.fold(seeds, place) if not isinstance(op, BuiltIn) or op._random else seeds
        if latest and (joined := rendering.joined(latest[0], op, batch, own)):
            batch, latest = joined, [*latest, op]
            continue
        batch, latest = reported(latest, batch), []
        if isinstance(op, BuiltIn) and fusion.admits(op, batch):
            waiting.append((op, drawn := op._draw(own), batch))
            batch = op._apply(batch, drawn)
        else:
            batch, latest, waiting = _run(op, finished(batch), own), [op], []
    boxes.require_followed(batch)
    return finished(reported(latest, batch))


def _run(op: Any, batch: Batch, seeds: tf.Tensor) -> Batch:
    try:
        if isinstance(op, BuiltIn):
            return op(batch, seeds)
        function = functions.with_autograph(op)
        return functions.run_on_batch(op, function, batch, seeds)
    except Error:
        raise
    except Exception as error:
        features = ", ".join(f"{n!r} ({v.dtype.name} {v.shape})" for n, v in batch.items())
        raise ConfigError(
            f"The op {functions.name_of(op)} failed on a batch of {features}: "
            f"{type(error).__name__}: {error}"
        ) from error
