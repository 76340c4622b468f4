"""Indexed reading: the plan names the rows, and one call into Python reads several batches."""

from __future__ import annotations

import math

import numpy as np

from tfinputs import hashing
from tfinputs._process import callback, log
from tfinputs._tf import marked, tf
from tfinputs.errors import DamageError, DataError, Error
from tfinputs.plan import Plan, Rows
from tfinputs.reading import BUCKET_LENGTH, SEEDS
from tfinputs.resources import thread_count
from tfinputs.sources.base import Source
from tfinputs.sources.damage import damaged_rows
from tfinputs.spec import MASK, STRING, Arrays, Batch, Feature, Spec, with_lengths

_BYTES_PER_CALL = 4 * 2**20
_BATCHES_PER_CALL = 16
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
    ) -> None:
        self._source, self._plan, self._first, self._end = source, plan, first, end
        self._rows, self._trim, self._skipped = rows, trim, skipped
        self._per_call = 1 if rows is None else batches_per_call(source, rows)
        self._stored = with_lengths(source.stored_spec)
        self._outputs: Spec = {**self._stored, SEEDS: Feature((), np.int64)}
        if masked:
            self._outputs[MASK] = Feature((), bool)
        if bucketed:
            self._outputs[BUCKET_LENGTH] = Feature((), np.int32)
        self.error: Error | None = None  # TensorFlow keeps only an exception's text.

    def dataset(self) -> tf.data.Dataset:
        end = 2**62 if self._end is None else self._end
        calls = tf.data.Dataset.range(min(self._first, end), end, self._per_call)
        read = tf.autograph.experimental.do_not_convert(lambda first: self._tensors(first))
        batches = calls.map(
            read, num_parallel_calls=thread_count(self._source._resources), deterministic=True
        )
        if self._per_call > 1:
            batches = batches.unbatch()
        if self._end is None:
            return batches.apply(tf.data.experimental.assert_cardinality(-1))
        return batches.apply(tf.data.experimental.assert_cardinality(max(end - self._first, 0)))

    def _tensors(self, first: tf.Tensor) -> Batch:
        dtypes = [tf.as_dtype(feature.dtype) for feature in self._outputs.values()]
        tensors = tf.numpy_function(self._call, [first], dtypes, name="tfinputs_read")
        leading = [None, self._rows] if self._per_call > 1 else [self._rows]
        for tensor, feature in zip(tensors, self._outputs.values(), strict=True):
            tensor.set_shape([*leading, *feature.shape])
        return dict(zip(self._outputs, tensors, strict=True))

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

    def _arrays(self, first: int) -> list[np.ndarray]:
        count = self._per_call if self._end is None else min(self._per_call, self._end - first)
        rows = self._plan.rows(first, count)
        if self._trim:
            rows = Rows(rows.indices[rows.real], rows.seeds[rows.real], rows.real[rows.real])  # type: ignore[index]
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
        arrays = [batch[name] for name in self._outputs]
        if self._per_call > 1:
            arrays = [array.reshape(count, self._rows or 0, *array.shape[1:]) for array in arrays]
        return arrays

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


def _report(skipped: set[int], index: int, error: DamageError) -> None:
    if index not in skipped:
        skipped.add(index)
        count = len(skipped)
        if count <= _REPORTS or count & (count - 1) == 0:
            log.warning("Skipped example %d (%d so far): %s", index, count, error)
