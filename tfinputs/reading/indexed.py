"""Indexed reading: the plan names the rows, and one call into Python reads several batches."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from tfinputs import hashing
from tfinputs._process import callback, log
from tfinputs._tf import marked, plain, tf
from tfinputs.errors import DamageError, DataError, Error
from tfinputs.plan import Plan, Rows
from tfinputs.reading import BUCKET_LENGTH, SEEDS
from tfinputs.resources import thread_count
from tfinputs.sources.base import Source
from tfinputs.sources.damage import damaged_rows
from tfinputs.spec import MASK, STRING, Arrays, Batch, Feature, Spec, with_lengths

_BYTES_PER_CALL = 4 * 2**20
_FINISHED_BYTES_PER_CALL = 28 * 2**20  # From 32 MiB on, glibc maps fresh pages for every buffer.
_BATCHES_PER_CALL = 16
_FEWEST_TOGETHER = 8
_PLANNED_ROWS = 2**15
_STRING_BYTES = 4096  # A guess, only for sizing calls.
_SUBSTITUTIONS = 100
_REPORTS = 10  # Skipped rows that are logged one by one; after that, at each doubling.


def batches_per_call(source: Source, rows: int) -> int:
    """Returns how many batches to read at once, so that small ones share the cost of a call."""
    features = source.stored_spec.values()
    if not source._is_stored() or any(None in feature.shape for feature in features):
        return 1  # A batch is padded to its own longest row, not to its neighbours'.
    row_bytes = sum(
        math.prod(size or 0 for size in feature.shape)
        * (_STRING_BYTES if feature.dtype == STRING else feature.dtype.itemsize)
        for feature in features
    )
    return max(1, min(_BATCHES_PER_CALL, _BYTES_PER_CALL // max(rows * row_bytes, 1)))


class Reader:
    """Reads batches `first` to `end` (None: for ever) of a plan.

    `rows` is the size of every batch, or None if sizes differ. With `skipped`, damaged rows are
    replaced and their indices are added to it. With `trim`, padding rows are cut off.
    `finished_row_bytes` is what `Finish.rehearse` returned. `afresh` equals `source` but has kept
    no rows yet; it takes over once the dataset is dropped.
    """

    def __init__(
        self,
        source: Source,
        plan: Plan,
        *,
        first: int,
        end: int | None,
        rows: int | None,
        masked: bool,
        bucketed: bool,
        trim: bool,
        skipped: set[int] | None,
        finished_row_bytes: int | None,
        afresh: Source,
    ) -> None:
        self._source, self._plan, self._first, self._end = source, plan, first, end
        self._rows, self._trim, self._skipped, self._afresh = rows, trim, skipped, afresh
        self._per_call = 1 if rows is None else batches_per_call(source, rows)
        self.groups = False
        if finished_row_bytes and rows and end is None:
            fitting = _FINISHED_BYTES_PER_CALL // (rows * finished_row_bytes)
            together = min(2 * self._per_call, fitting)
            if together >= _FEWEST_TOGETHER:
                self.groups, self._per_call = True, together
        self._stored = with_lengths(source.stored_spec)
        self._outputs: Spec = {**self._stored, SEEDS: Feature((), np.int64)}
        if masked:
            self._outputs[MASK] = Feature((), bool)
        if bucketed:
            self._outputs[BUCKET_LENGTH] = Feature((), np.int32)
        self._per_plan = self._per_call * max(1, _PLANNED_ROWS // (self._per_call * (rows or 1)))
        self._planned: dict[int, Rows] = {}
        self._planning = threading.Lock()
        self.error: Error | None = None  # TensorFlow keeps only an exception's text.

    def dataset(self) -> tf.data.Dataset:
        """Returns the batches as they were read."""
        if self._per_call == 1:
            return self._counted(self._calls(lambda first: self._tensors(first, self._rows)))
        calls = self._calls(lambda first: self._split(self._tensors(first, None)))
        return self._counted(calls.unbatch())

    def finished_together(self, finish: Callable[[Batch], Any]) -> tf.data.Dataset:
        """Returns the batches after `finish`, which runs once a call and not once a batch.

        For small batches, that saves more than the ops cost. Only for a reader that `groups`.
        """
        count, rows = self._per_call, self._per_call * (self._rows or 0)
        calls = self._calls(lambda first: self._split(finish(self._tensors(first, rows)), count))
        # Unlike `unbatch`, this hands out slices without copying them.
        slices = plain(lambda *parts: tf.data.Dataset.from_tensor_slices(_as_element(parts)))
        return self._counted(calls.flat_map(slices))

    def _calls(self, work: Callable[[tf.Tensor], Any]) -> tf.data.Dataset:
        end = 2**62 if self._end is None else self._end
        firsts = tf.data.Dataset.range(min(self._first, end), end, self._per_call)
        threads = thread_count(self._source._resources)
        calls = firsts.map(plain(work), num_parallel_calls=threads, deterministic=True)
        weakref.finalize(calls, self._let_go).atexit = False
        return calls

    def _let_go(self) -> None:
        """Frees what was kept for speed, as TensorFlow holds on to this reader for ever.

        Reading must still work: a graph, or a strategy's copy of it, can outlive its dataset.
        """
        self._source, self._planned = self._afresh, {}

    def _counted(self, batches: tf.data.Dataset) -> tf.data.Dataset:
        count = -1 if self._end is None else max(self._end - self._first, 0)
        return batches.apply(tf.data.experimental.assert_cardinality(count))

    def _tensors(self, first: tf.Tensor, rows: int | None) -> Batch:
        dtypes = [tf.as_dtype(feature.dtype) for feature in self._outputs.values()]
        tensors = tf.numpy_function(self._call, [first], dtypes, name="tfinputs_read")
        for tensor, feature in zip(tensors, self._outputs.values(), strict=True):
            tensor.set_shape([rows, *feature.shape])
        return dict(zip(self._outputs, tensors, strict=True))

    def _split(self, element: Any, count: int | None = None) -> Any:
        """Returns the `count` batches that stand end to end, along a new first axis."""
        if count is None:  # Not left to reshape, which cannot work it out for a feature of size 0.
            count = tf.shape(element[SEEDS])[0] // self._rows
        return tf.nest.map_structure(
            lambda rows: tf.reshape(rows, [count, self._rows, *rows.shape[1:]]), element
        )

    def _call(self, first: np.ndarray) -> list[np.ndarray]:
        try:
            with callback():
                return self._arrays(int(first))
        except Error as error:
            self.error = error
        except Exception as error:  # Above all StopIteration, which would end the data in silence.
            self.error = DataError(f"Reading {self._source._describe()} raised {error!r}.")
            self.error.__cause__ = error
        raise ValueError(marked(str(self.error))) from None

    def _rows_of(self, first: int, count: int) -> Rows:
        """Returns `plan.rows`, which it works out far ahead.

        The arithmetic is a hundred NumPy calls, whatever the number of rows, and each hands the
        interpreter lock to the training loop and waits to get it back.
        """
        if self._rows is None:
            return self._plan.rows(first, count)
        offset = (first - self._first) % self._per_plan
        with self._planning:
            planned = self._planned
            if first - offset not in planned:
                planned[first - offset] = self._plan.rows(first - offset, self._per_plan)
                if len(planned) > 2:
                    del planned[next(iter(planned))]
            rows = planned[first - offset]
        return rows.only(slice(offset * self._rows, (offset + count) * self._rows))

    def _arrays(self, first: int) -> list[np.ndarray]:
        count = self._per_call if self._end is None else min(self._per_call, self._end - first)
        rows = self._rows_of(first, count)
        if self._trim:
            rows = rows.only(rows.real)
        try:
            batch = self._source.read(rows.indices, rows.seeds)
        except DamageError:
            if self._skipped is None:
                raise
            rows = self._mended(first, rows, self._skipped)
            batch = self._source.read(rows.indices, rows.seeds)
        self._check(batch, len(rows.indices))
        batch = {**batch, SEEDS: rows.seeds}
        if rows.real is not None:
            batch[MASK] = rows.real
        if rows.length is not None:
            batch[BUCKET_LENGTH] = np.full(len(rows.indices), rows.length, np.int32)
        return [batch[name] for name in self._outputs]

    def _mended(self, first: int, rows: Rows, skipped: set[int]) -> Rows:
        """Returns `rows` with a sound row, chosen by its seed, in place of each damaged one."""
        indices = rows.indices.copy()
        real = None if rows.real is None else rows.real.copy()
        doubtful = np.arange(len(indices))
        for attempt in range(_SUBSTITUTIONS):
            errors = damaged_rows(self._source, indices[doubtful], rows.seeds[doubtful])
            if not errors:
                return Rows(indices, rows.seeds, real, rows.length)
            for position, error in errors.items():
                _report(skipped, int(indices[doubtful[position]]), error)
            doubtful = doubtful[sorted(errors)]
            seeds = hashing.fold(rows.seeds[doubtful], -2, attempt)
            indices[doubtful] = self._plan.substitutes(first, seeds)
            if real is not None:
                real[doubtful] = False
        raise DataError(
            f"Nearly all of {self._source._describe()} is damaged: {_SUBSTITUTIONS} rows in turn "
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
                    f"{self._source._describe()}.read must return {name!r} as an array of {rows} "
                    f"rows of {feature!r}, but returned {got!s:.80}. Correct `read` or the spec."
                )


def _as_element(arguments: tuple[Any, ...]) -> Any:
    """Undoes tf.data's spreading of a tuple over a function's arguments."""
    return arguments if len(arguments) > 1 else arguments[0]


def _report(skipped: set[int], index: int, error: DamageError) -> None:
    if index not in skipped:
        skipped.add(index)
        count = len(skipped)
        if count <= _REPORTS or count & (count - 1) == 0:
            log.warning("Skipped example %d (%d so far): %s", index, count, error)
