"""Indexed reading: the plan names the rows, and one call into Python reads several batches."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from tfinputs import hashing
from tfinputs._process import Cancellation, log, retrying
from tfinputs._tf import call_python, plain, tf
from tfinputs.account import READ, Timers, charged
from tfinputs.buckets import BucketPlan
from tfinputs.errors import DamageError, DataError, Error
from tfinputs.plan import Evaluation, Plan, Rows
from tfinputs.reading import Start, stacked, starting
from tfinputs.reading.allowance import Allowance
from tfinputs.sources.base import Source
from tfinputs.sources.damage import damaged_rows
from tfinputs.spec import MASK, STRING, Arrays, Batch, Feature, Spec, with_lengths
from tfinputs.transform import BUCKET_LENGTH, INDICES, SEEDS

_PLANNED_ROWS = 2**15
_FIRST_CALL_SECONDS = 1.0
_ENDLESS = 2**62
_SOURCE_SALT = -6  # Ops fold their place, from 0 up, into the same seeds.
_SUBSTITUTIONS = 100
_REPORTS = 10  # Skipped rows that are logged one by one; after that, at each doubling.


class Reader:
    """Reads the batches of a plan from `start_step` on.

    Args:
        pad: Whether the plan's padding rows are delivered.
        masked: Whether batches have `_mask`.
        drop_damaged: Whether skipped rows are left out, and not replaced.
        skipped: Receives the indices of damaged rows. None: damage is an error.
        errors: Receives the latest error, of which TensorFlow keeps only the text.
        cancellation: Ends the reads under way.
        timers: Receive the time that reading takes.
        allowance: Says how many calls may run at once.
        unused: Equals `source`, but holds no rows in memory yet. It takes the place of `source`
            once the dataset is dropped, which frees those rows.
    """

    def __init__(
        self,
        source: Source,
        plan: Plan,
        *,
        start_step: Start,
        pad: bool,
        masked: bool,
        drop_damaged: bool,
        skipped: set[int] | None,
        errors: list[Error],
        unused: Source,
        cancellation: Cancellation,
        allowance: Allowance,
        timers: Timers | None,
    ) -> None:
        self._timers = timers
        self._cancellation, self._allowance = cancellation, allowance
        self._salted = not source.traits.stored
        self._source, self._plan, self._start_step, self._unused = source, plan, start_step, unused
        self._skipped, self._errors = skipped, errors
        self._trim = plan.steps is not None and not pad
        self._drop_damaged = drop_damaged and skipped is not None
        # The size of every batch but a short last one, if there is such a size.
        self._rows = None if self._drop_damaged else plan.batch_rows
        self._stored = with_lengths(source.stored_spec)
        self._outputs: Spec = {**self._stored, SEEDS: Feature((), np.int64)}
        if any(
            feature.dtype == STRING for feature in source.spec.values()
        ):  # Image files, perhaps.
            self._outputs[INDICES] = Feature((), np.int64)
        if masked:
            self._outputs[MASK] = Feature((), bool)
        if isinstance(plan, BucketPlan):
            self._outputs[BUCKET_LENGTH] = Feature((), np.int32)
        self._planned: dict[int, Rows] = {}
        self._planning = threading.Lock()
        self._first, self._first_is_read = 0, threading.Event()

    def transformed(self, work: Callable[[Batch], Any], count: int) -> tf.data.Dataset:
        """Returns `work` of each batch, or of every `count` training batches, read as one."""
        if count == 1:
            return self._batches().map(plain(work), self._allowance.calls(), deterministic=True)
        rows = count * (self._rows or 0)
        return self._calls(lambda first: work(self._tensors(first, count, rows)), _ENDLESS, count)

    def _batches(self) -> tf.data.Dataset:
        """Returns the batches as they were read."""
        plan, size = self._plan, self._rows
        end = _ENDLESS if plan.steps is None else plan.steps * plan.share.batches_per_step
        short = 0
        if self._trim and isinstance(plan, Evaluation):
            end, short = divmod(plan.real_rows(), plan.share.rows_per_batch)
        if size is None:
            batches = self._calls(lambda first: self._tensors(first, 1, None), end + bool(short), 1)
            if self._trim and (self._drop_damaged or plan.share.count > 1):
                return batches.filter(plain(lambda batch: tf.reduce_any(batch[MASK])))
            return self._counted(batches, end + bool(short))
        if (count := self._allowance.per_call) == 1:
            batches = self._calls(lambda first: self._tensors(first, 1, size), end, 1)
        else:

            def several(first: tf.Tensor) -> Batch:
                # The count is not left to reshape, which fails on a feature of size 0.
                read = self._tensors(first, tf.minimum(end - first, count), None)
                return stacked(read, tf.shape(read[SEEDS])[0] // size, size)

            batches = self._calls(several, end, count).unbatch()
        if short and self._first_batch() <= end:
            last = tf.data.Dataset.range(end, end + 1)
            last = last.map(plain(lambda first: self._tensors(first, 1, None)))
            batches = batches.concatenate(last)
        return self._counted(batches, end + bool(short))

    def _first_batch(self) -> int:
        assert not callable(self._start_step)
        return self._start_step * self._plan.share.batches_per_step

    def _calls(self, work: Callable[[tf.Tensor], Any], end: int, count: int) -> tf.data.Dataset:
        """Returns `work` of the number of every `count`-th batch before batch `end`."""

        def first_of(step: int) -> list[int]:
            self._first = min(step * self._plan.share.batches_per_step, end)
            return [self._first]

        firsts = starting(
            self._start_step, first_of, lambda given: tf.data.Dataset.range(given[0], end, count)
        )
        parallel = self._allowance.reads(count)
        calls = firsts.map(plain(work), num_parallel_calls=parallel, deterministic=True)
        weakref.finalize(calls, self._let_go).atexit = False
        return calls

    def _let_go(self) -> None:
        """Frees what was kept for speed, as TensorFlow holds on to this reader for ever.

        Reading must still work: a graph, or a strategy's copy of it, can outlive its dataset.
        """
        self._source, self._planned = self._unused, {}

    def _counted(self, batches: tf.data.Dataset, end: int) -> tf.data.Dataset:
        count = -1 if end == _ENDLESS else max(end - self._first_batch(), 0)
        return batches.apply(tf.data.experimental.assert_cardinality(count))

    def _tensors(self, first: tf.Tensor, count: Any, rows: int | None) -> Batch:
        dtypes = [tf.as_dtype(feature.dtype) for feature in self._outputs.values()]
        tensors = call_python(self._call, [first, count], dtypes, self._cancellation)
        for tensor, feature in zip(tensors, self._outputs.values(), strict=True):
            tensor.set_shape([rows, *feature.shape])
        return dict(zip(self._outputs, tensors, strict=True))

    def _call(self, first: np.ndarray, count: np.ndarray) -> list[np.ndarray]:
        if self._allowance.ahead and first != self._first:
            # Reading ahead would share the network with the batch that the job is waiting for.
            self._first_is_read.wait(_FIRST_CALL_SECONDS)
        try:
            with charged(READ, self._timers):
                return retrying(lambda: self._arrays(int(first), int(count)))
        except Error as error:
            failure = error
        except Exception as error:  # Above all StopIteration, which would end the data in silence.
            failure = DataError(f"Reading {self._source} raised {error!r}.")
            failure.__cause__ = error
        finally:
            self._first_is_read.set()
        self._errors[:] = [failure]
        raise failure

    def _rows_of(self, first: int, count: int) -> Rows:
        """Returns `plan.rows`, which it works out far ahead.

        The arithmetic is a hundred NumPy calls, whatever the number of rows. Each call hands the
        GIL to the training loop, and then waits to get it back.
        """
        if (size := self._rows) is None:
            return self._plan.rows(first, count)
        # Spans start at multiples of `batches`, and overlap so that any call lies in one of them.
        batches = max(_PLANNED_ROWS // size, 1)
        start, offset = first - first % batches, first % batches
        with self._planning:
            planned = self._planned
            if start not in planned or len(planned[start].seeds) < (offset + count) * size:
                planned[start] = self._plan.rows(start, batches + count - 1)
            rows = planned[start]
            if len(planned) > 2:
                del planned[next(iter(planned))]
        return rows.only(slice(offset * size, (offset + count) * size))

    def _source_seeds(self, seeds: np.ndarray) -> np.ndarray:
        """Returns seeds for the source's own draws, which must be independent of the ops'."""
        return hashing.fold(seeds, _SOURCE_SALT) if self._salted else seeds

    def _arrays(self, first: int, count: int) -> list[np.ndarray]:
        rows = self._rows_of(first, count)
        if self._trim:
            rows = _real(rows)
        try:
            batch = self._source.read(rows.indices, self._source_seeds(rows.seeds))
        except DamageError:
            if self._skipped is None:
                raise
            rows = self._mended(first, rows, self._skipped)
            rows = _real(rows) if self._drop_damaged else rows
            batch = self._source.read(rows.indices, self._source_seeds(rows.seeds))
        self._check(batch, len(rows.indices))
        batch = {**batch, SEEDS: rows.seeds, INDICES: rows.indices}
        if rows.real is not None:
            batch[MASK] = rows.real
        if rows.length is not None:
            batch[BUCKET_LENGTH] = np.full(len(rows.indices), rows.length, np.int32)
        return [batch[name] for name in self._outputs]

    def _mended(self, first: int, rows: Rows, skipped: set[int]) -> Rows:
        """Returns `rows` with an intact row, chosen by its seed, in place of each damaged one."""
        indices = rows.indices.copy()
        real = None if rows.real is None else rows.real.copy()
        doubtful, own_seeds = np.arange(len(indices)), self._source_seeds(rows.seeds)
        for attempt in range(_SUBSTITUTIONS):
            # A stored row is tried once, however often it comes.
            keys = doubtful if self._salted else indices[doubtful]
            _, firsts, back = np.unique(keys, return_index=True, return_inverse=True)
            tried = doubtful[firsts]
            found = damaged_rows(self._source, indices[tried], own_seeds[tried])
            if not (errors := {at: found[n] for at, n in enumerate(back.tolist()) if n in found}):
                return Rows(indices, rows.seeds, real, rows.length)
            for position, error in errors.items():
                _report(skipped, int(indices[doubtful[position]]), error)
            doubtful = doubtful[sorted(errors)]
            seeds = hashing.fold(rows.seeds[doubtful], -2, attempt)
            indices[doubtful] = self._plan.substitutes(first, seeds)
            if real is not None:
                real[doubtful] = False
        raise DataError(
            f"Nearly all of {self._source} is damaged: {_SUBSTITUTIONS} rows in turn "
            f"could not be read. The last: {next(iter(errors.values()))}"
        )

    def _check(self, batch: Arrays, rows: int) -> None:
        """Raises unless a source's `read` kept its word; TensorFlow would trust the shapes."""
        for name, feature in self._stored.items():
            array = batch.get(name)
            if (
                not isinstance(array, np.ndarray)
                or array.dtype != feature.dtype
                or array.ndim != len(feature.shape) + 1
                or any(
                    wanted not in (None, size)
                    for wanted, size in zip((rows, *feature.shape), array.shape, strict=True)
                )
            ):
                got = f"{array.dtype} {array.shape}" if isinstance(array, np.ndarray) else array
                raise DataError(
                    f"{self._source}.read must return {name!r} as an array of {rows} "
                    f"rows of {feature!r}, but returned {got!s:.80}. Correct `read` or the spec."
                )


def _real(rows: Rows) -> Rows:
    """Returns the real rows. If there are none it returns all, as a source may refuse no rows."""
    return rows.only(rows.real) if rows.real is not None and rows.real.any() else rows


def _report(skipped: set[int], index: int, error: DamageError) -> None:
    if index not in skipped:
        skipped.add(index)
        count = len(skipped)
        if count <= _REPORTS or count & (count - 1) == 0:
            log.warning("Skipped example %d (%d so far): %s", index, count, error)
