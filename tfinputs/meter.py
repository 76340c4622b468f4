"""Keeps the account inside a dataset's graph, by time stamps that are summed into a variable."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfinputs._tf import plain, tf
from tfinputs.account import READ, Account, Timers

Done = Callable[..., None]  # Takes the name of the stage that has just been traced.

_FREE = {"Const", "Identity", "Placeholder", "EnsureShape", "Timestamp", "NoOp"}
# Timing a wait takes the consumer a millisecond or two, so few batches are timed. The seconds
# between them start at the first of these, and grow with a tenth of the job's age to the second.
_SAMPLING_SECONDS = 0.03, 0.25


class _Vector:
    """A variable that graphs find by name, so that a strategy's copy of a graph shares it."""

    def __init__(self, size: int) -> None:
        self.size, self._name = size, f"tfinputs_account_{uuid.uuid4().hex}"
        with tf.init_scope(), tf.device("CPU"):
            self.set(np.zeros(size))

    def _handle(self) -> tf.Tensor:
        return tf.raw_ops.VarHandleOp(dtype=tf.float64, shape=[self.size], shared_name=self._name)

    def get(self) -> tf.Tensor:
        return tf.raw_ops.ReadVariableOp(resource=self._handle(), dtype=tf.float64)

    def set(self, value: Any) -> None:
        tf.raw_ops.AssignVariableOp(resource=self._handle(), value=value)

    def add(self, value: Any) -> None:
        tf.raw_ops.AssignAddVariableOp(resource=self._handle(), value=value)

    def numpy(self) -> np.ndarray:
        with tf.init_scope(), tf.device("CPU"):
            return self.get().numpy()


class Meter(Timers):
    """The account of one iterator, or of one dataset for Keras. It must run in this process."""

    def __init__(self, ops: int) -> None:
        super().__init__()
        self.waited = self.elapsed = 0.0  # For a consumer in Python to add to.
        self._stages: list[str] = []
        # Under op determinism, tf.data would run a function that reads the clock on one thread.
        self._in_graph = tf.executing_eagerly() and not _is_deterministic()
        if self._in_graph:
            self._ends, self._streamed, self._delivered = _Vector(ops + 2), _Vector(2), _Vector(2)

    def account(self) -> Account:
        with self.lock:
            seconds = {READ: 0.0, **self.seconds}
        seconds[READ], waited, elapsed = max(seconds[READ], 0), self.waited, self.elapsed
        if self._in_graph:
            seconds[READ] += float(self._streamed.numpy()[0])
            lengths = np.diff(self._ends.numpy(), prepend=0).tolist()
            for stage, length in zip(self._stages, lengths, strict=False):
                seconds[stage] = seconds.get(stage, 0) + length
            if not elapsed:
                waited, elapsed = self._delivered.numpy().tolist()
        return Account(min(waited / elapsed, 1.0) if elapsed else 0.0, seconds)

    def staged(self, work: Callable[[Done], Any]) -> Any:
        """Traces `work`, and times each stage that it reports."""
        if not self._in_graph:
            return work(lambda *_: None)
        graph, marks = tf.compat.v1.get_default_graph(), []

        def done(stage: str, *_: Any) -> None:
            marks.append((stage, len(graph.get_operations()), tf.timestamp()))

        done("")
        result = work(done)
        traced, needed = graph.get_operations(), _ancestors(result)
        names, clocks = list[str](), [marks[0][2]]
        _order([op for op in traced[: marks[0][1]] if op in needed], None, clocks[0])
        for (_, start, _), (name, end, clock) in itertools.pairwise(marks):
            stage = [op for op in traced[start:end] if op in needed]
            if any(op.type not in _FREE for op in stage):
                _order(stage, clocks[-1], clock)
                repeats = sum(other.split(" #")[0] == name for other in names)
                names.append(f"{name} #{repeats + 1}" if repeats else name)
                clocks.append(clock)
        if names:
            self._stages = names
            ends = clocks[1:] + clocks[-1:] * (self._ends.size - len(names))
            self._ends.add(tf.stack(ends) - clocks[0])
        return result

    def streamed(self, batches: tf.data.Dataset) -> tf.data.Dataset:
        """Returns `batches`, with the time that they take to come charged to reading."""
        return _timed(batches, self._streamed, True) if self._in_graph else batches

    def delivered(self, batches: tf.data.Dataset) -> tf.data.Dataset:
        """Returns `batches`, noting how long their consumer waits for all but the first."""
        return _timed(batches, self._delivered, False) if self._in_graph else batches


def _timed(batches: tf.data.Dataset, totals: _Vector, with_first: bool) -> tf.data.Dataset:
    """Returns `batches`, which add their consumer's wait and the time that passes to `totals`.

    They come in runs, and the wait for the first of each stands for all.
    """
    asked, state = _Vector(1), _Vector(4)  # This run's batches; those before; two arrivals.

    def before(run: tf.Tensor) -> tf.data.Dataset:
        count = tf.where(run > 0, tf.cast(state.get()[0], tf.int64), 1)
        with tf.control_dependencies([count]):
            asked.set(tf.timestamp()[None])
        return tf.data.Dataset.range(count)

    def after(run: tf.Tensor) -> tf.data.Dataset:
        now = tf.timestamp()
        count, earlier, first, last = tf.unstack(
            tf.where(run > 0, state.get(), [1, 0, now, now]), 4
        )
        totals.add(
            tf.where((run > 0) | with_first, [(now - asked.get()[0]) * count, now - last], 0)
        )
        # Waits often come at regular steps, so the runs must not: the microseconds vary them.
        pause = tf.clip_by_value((now - first) / 10, *_SAMPLING_SECONDS)
        usual = tf.math.divide_no_nan(pause * earlier, now - first)
        following = tf.clip_by_value(tf.floor(usual * (0.5 + now * 1e3 % 1)), 1, 2 * earlier + 1)
        state.set(tf.stack([following, earlier + count, first, now]))
        return tf.data.Dataset.range(tf.cast(count, tf.int64))

    # A zip asks its parts in turn, and a map that only picks one of them costs no call.
    runs = tf.data.Dataset.range(2**62)
    timed = tf.data.Dataset.zip(
        (runs.flat_map(plain(before)), batches, runs.flat_map(plain(after)))
    )
    timed = timed.map(plain(lambda _, batch, __: batch))
    if (size := batches.cardinality()) == tf.data.UNKNOWN_CARDINALITY:
        return timed
    return timed.apply(tf.data.experimental.assert_cardinality(size))


def _is_deterministic() -> bool:
    from tensorflow.python.framework import config

    return config.is_op_determinism_enabled()


def _ancestors(result: Any) -> set[Any]:
    """Returns the ops that `result` needs. A clock that waited for others would make them run."""
    found: set[Any] = set()
    left = [tensor.op for tensor in tf.nest.flatten(result, expand_composites=True)]
    while left:
        if (op := left.pop()) not in found:
            found.add(op)
            left += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    return found


def _order(stage: Sequence[Any], start: tf.Tensor | None, end: tf.Tensor) -> None:
    """Makes the ops of a stage run after one reading of the clock, and before another."""
    inside, used = set(stage), set()
    for op in stage:
        inputs = {tensor.op for tensor in op.inputs}
        used |= inputs
        if start is not None and any(o not in inside and o.type != "Const" for o in inputs):
            op._add_control_input(start.op)
    end.op._add_control_inputs([op for op in stage if op not in used and op.type != "Placeholder"])
