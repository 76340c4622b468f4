"""Ops that run a user's TensorFlow function, and the checks on what such a function returns."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from tfinputs._tf import tf
from tfinputs.dense import missing
from tfinputs.dense.graph import DRY_RUN, checked, row_count
from tfinputs.dense.rows import map_rows
from tfinputs.errors import ConfigError
from tfinputs.ops import exactness, labels, moves, padding
from tfinputs.ops.base import BuiltIn
from tfinputs.ops.following import followed
from tfinputs.ops.notes import Note, note_of, noted, notes_of
from tfinputs.spec import Batch, as_dtype, check_name, length_key


def name_of(op: Any) -> str:
    """Returns how a message names an op or a function: without a memory address if possible."""
    return getattr(op, "__qualname__", None) or repr(op)


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `function` with AutoGraph on, which is off for the rest of the pipeline."""
    current = tf.__internal__.autograph.control_status_ctx()
    enabled = type(current)(type(current.status).ENABLED)
    return tf.__internal__.autograph.tf_convert(function, enabled)


def features_from(op: Any, result: Any) -> Batch:
    """Returns what a user's function returned as a dict of tensors, or raises."""
    if not isinstance(result, Mapping) or not result:
        raise ConfigError(
            f"The op {name_of(op)} returned {result!r:.60}. Return a dict of features, such as "
            "{**batch, 'x': x}."
        )
    features = {}
    for name, value in result.items():
        check_name(
            name.removeprefix(length_key("")) if isinstance(name, str) else name, name_of(op)
        )
        try:
            features[name] = tf.convert_to_tensor(value)
        except (TypeError, ValueError):
            kind = "dict" if isinstance(value, Mapping) else type(value).__name__
            raise ConfigError(
                f"The op {name_of(op)} returned a {kind} as {name!r}. Return one "
                "dense tensor for each feature."
            ) from None
    return features


def run_on_batch(op: Any, call: Callable[..., Any], batch: Batch, seeds: tf.Tensor) -> Batch:
    """Returns what a user's `op` makes of a batch through `call(batch, seeds)`, checked."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    start = len(graph.get_operations()) if graph else 0

    def result_of(features: Batch, seeds: tf.Tensor) -> Batch:
        # With its notes, so that built-in ops which the user's op calls know the padded axes.
        return features_from(op, call(noted(features, notes_of(batch)), seeds))

    result = result_of(batch, seeds)
    own = graph.get_operations()[start:] if graph else []
    complete = _with_every_row(op, dict(result), batch, seeds)
    added = graph.get_operations()[start:] if graph else []
    if graph:
        exactness.require_stateless(name_of(op), graph, own)
        exactness.require_row_wise(name_of(op), own, result_of, batch, seeds, result)
    return followed(name_of(op), added, batch, complete)


def _with_every_row(op: Any, batch: Batch, before: Batch, seeds: tf.Tensor) -> Batch:
    """Returns what a user's op returned, checked to have as many rows as it was given."""
    rows = seeds.shape[0]
    remedy = ". An op must keep every row; to drop examples, use source.filter."
    for name, value in batch.items():
        if value is before.get(name):
            continue
        if not value.shape[:1].is_compatible_with([rows]):
            raise ConfigError(
                f"The op {name_of(op)} returned {name!r} with the shape {value.shape} for a batch "
                f"of {rows} rows{remedy}"
            )
        if rows is None or value.shape.rank is None or value.shape[0] is None:
            got = tf.concat([tf.shape(value), [0]], 0)[0]
            problem = f"The op {name_of(op)} returned {name!r} with "
            batch[name] = checked(
                value, tf.equal(got, tf.size(seeds)), problem, got, " rows", remedy
            )
            if value.shape.rank is not None:
                batch[name].set_shape([rows, *value.shape[1:]])
    return batch


@dataclasses.dataclass(frozen=True, repr=False)
class _Function(BuiltIn):
    fn: Callable[..., Mapping[str, Any]]

    _row_wise = False

    def _check_arguments(self) -> None:
        if not callable(self.fn):
            raise self._refuse("give a function that takes and returns a dict of tensors.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({name_of(self.fn)})"

    @property
    def _random(self) -> bool:  # type: ignore[override]
        try:
            inspect.signature(self.fn).bind(None)
        except TypeError:  # It needs a second argument.
            return True
        except ValueError:  # A built-in.
            pass
        return False

    def _call(self, features: Batch, seeds: tf.Tensor) -> Any:
        return with_autograph(self.fn)(*(features, seeds)[: 1 + self._random])


class Apply(_Function):
    """Replaces the batch by `fn(batch)`, or by `fn(batch, seeds)` if it needs two arguments."""

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        return run_on_batch(self, self._call, batch, seeds)


class ApplyPerExample(_Function):
    """Replaces each example by `fn(example)`, or `fn(example, seed)` if it needs two arguments.

    `fn` sees no padding and no lengths. A result whose shape varies is padded and gains lengths.
    """

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        lengths = set(map(length_key, batch))
        names = [name for name in batch if name not in lengths]
        ranks = {name: self._ranked(batch, name).shape.rank for name in names}
        sizes = {name: padding.measured_sizes(self, batch, name) for name in names}

        def example_at(row: tf.Tensor) -> Batch:
            example = {}
            for name, rank in ranks.items():
                ends = {axis: size[row] for axis, size in sizes[name].items()}
                example[name] = batch[name][(row, *(slice(ends.get(a)) for a in range(1, rank)))]
            return example

        # A loop must know its results' types before it is built, so trace once on the side.
        with tf.__internal__.FuncGraph(DRY_RUN).as_default() as graph:
            given = example_at(row := tf.raw_ops.Placeholder(dtype=tf.int32, shape=[]))
            start = len(graph.get_operations())
            sample = features_from(self, self._call(dict(given), seeds[row]))
        added = graph.get_operations()[start:]
        exactness.require_stateless(name_of(self), graph, added)
        # What the function hands on untouched stays out of the loop.
        kept = [name for name in names if sample.get(name) is given[name]]
        changed = [name for name in sample if name not in kept]
        result = {key: batch[key] for key in (*kept, *map(length_key, kept)) if key in batch}
        notes = {name: note_of(batch, name) for name in kept}
        specs = [tf.TensorSpec.from_tensor(self._ranked(sample, name)) for name in changed]

        def results(row: tf.Tensor) -> list[tf.Tensor]:
            example = features_from(self, self._call(example_at(row), seeds[row]))
            return [example[name] for name in changed]

        marked = [name for name in names if note_of(batch, name).marked]
        for name, rows in zip(changed, map_rows(results, row_count(seeds), specs), strict=True):
            result |= rows.named(name)
            axes = tuple(axis + 1 for axis, size in enumerate(rows.shape) if size is None)
            mark = None
            # A new name may be a feature with missing values that the function has renamed.
            if axes and (name in marked if name in batch else marked):
                mark = missing.mark_for(as_dtype(rows.values.dtype), has_negatives=False)
            if mark is not None:
                result[name] = missing.marked(rows.values, result[length_key(name)], mark)
            doubt = labels.lasting_doubt(batch, name, rows.values)
            tie = note_of(batch, name).stale_tie
            notes[name] = Note(padded=axes, marked=mark is not None, doubt=doubt, tie=tie)
        for name, refusal in moves.stranded_boxes(
            name_of(self), added, given, sample, notes_of(batch), batched=False
        ):
            notes[name] = dataclasses.replace(notes[name], stranded=refusal)
        return noted(result, notes)
