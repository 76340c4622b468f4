"""Ops that convert, scale and check a feature's values."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfinputs._tf import tf
from tfinputs.dense.graph import checked
from tfinputs.dense.tensors import filled
from tfinputs.errors import ConfigError, check_int
from tfinputs.ops import padding, ranges
from tfinputs.ops.base import BYTES, Assumed, OfKey, Op, Range
from tfinputs.ops.notes import note_of, replaced
from tfinputs.spec import Batch

_MOST_CLASSES = 2**24
_MOST_STATISTICS = 2**22  # In a mean or a std, which is kept as nested tuples.


def _within(value: tf.Tensor, low: float, high: float, problem: str, remedy: str) -> tf.Tensor:
    """Returns `value`, checked to lie from `low` to `high`. NaN does not."""
    if value.dtype.is_floating:
        ends = [tf.cast(end(value), tf.float64) for end in (tf.reduce_min, tf.reduce_max)]
    else:
        low, high = math.ceil(max(low, value.dtype.min)), math.floor(min(high, value.dtype.max))
        if (low, high) == (value.dtype.min, value.dtype.max):
            return value
        ends = [tf.reduce_min(value), tf.reduce_max(value)]
        if low > high:
            return checked(value, tf.equal(tf.size(value), 0), problem, ends[0], remedy)
    low_fits, high_fits = ends[0] >= low, ends[1] <= high
    wrong = tf.where(low_fits, ends[1], ends[0])
    return checked(value, low_fits & high_fits, problem, wrong, remedy)


def _in_range(op: OfKey, value: tf.Tensor, low: float, high: float, argument: str) -> tf.Tensor:
    remedy = f", which is outside {low} to {high}. Correct the {argument} or the data."
    if value.dtype.is_floating:  # The float32 nearest to 0.1 is above 0.1, yet is meant to fit.
        with np.errstate(over="ignore"):
            low, high = (float(value.dtype.as_numpy_dtype(end)) for end in (low, high))
    return _within(value, low, high, f"{op!r}: {op.key!r} holds ", remedy)


def _numbers(value: tf.Tensor) -> tf.Tensor:
    return tf.cast(value, tf.uint8) if value.dtype == tf.bool else value


def _scaled(value: tf.Tensor, shift: Any, factor: Any) -> tf.Tensor:
    """Returns (value + shift) * factor as float32, or as float64 if it is that already."""
    compiled = tf.__internal__.get_enclosing_xla_context() is not None
    if value.dtype == tf.uint8 and np.ndim(shift) == np.ndim(factor) == 0 and not compiled:
        # One pass over the data, no dearer than a bare cast, and nothing to compile.
        return tf.raw_ops.Dequantize(
            input=tf.bitcast(value, tf.quint8),
            min_range=float(shift * factor),
            max_range=float((255 + shift) * factor),
        )
    dtype = np.float64 if value.dtype == tf.float64 else np.float32
    if value.dtype.is_integer and np.max(np.abs(shift)) > 2**23:
        # Such as timestamps, whose differences float32 would round away.
        value, shift = tf.cast(value, tf.float64) + np.asarray(shift, np.float64), 0
    value = tf.cast(value, dtype)
    # A sum and then a product: the other order would be rounded differently once compiled.
    if np.any(shift):
        value += np.asarray(shift, dtype)
    return value if np.all(np.equal(factor, 1)) else value * np.asarray(factor, dtype)


def _put_scaled(op: OfKey, batch: Batch, value: tf.Tensor, ends: Any, *, moves_zero: Any) -> Batch:
    if note_of(batch, op.key).unmeasured and not moves_zero:
        return replaced(batch, op.key, value, range=ends, blended=False)
    return padding.refilled(op, batch, op.key, value, range=ends, blended=False)


def _unless(value: tf.Tensor, wrong: tf.Tensor, problem: str, remedy: str) -> tf.Tensor:
    """Returns `value`, checked to have no place that is `wrong`."""
    shown = tf.reduce_max(tf.where(wrong, value, tf.constant(-np.inf, value.dtype)))
    return checked(value, ~tf.reduce_any(wrong), problem, tf.cast(shown, tf.float64), remedy)


@dataclasses.dataclass(frozen=True, repr=False)
class Cast(OfKey):
    """Converts a feature to `dtype`. A value that would wrap, overflow or change is an error.

    Floats are rounded to a narrower float, and resized or jittered pixels lose their fractions.
    For other values that `dtype` cannot hold exactly, give `rounding`: "nearest", or for an
    integer type "toward_zero".
    """

    dtype: Any
    _: dataclasses.KW_ONLY
    rounding: str | None = None

    def _check_arguments(self) -> None:
        self._set(dtype=self._dtype(self.dtype))
        self._choice("rounding", "nearest", *["toward_zero"] * ("int" in self.dtype))

    def _fusable(self, batch: Batch) -> Sequence[str]:
        if self.key not in batch or tf.as_dtype(self.dtype).is_integer:
            return ()
        return () if self._limit(batch) else [self.key]

    def _limit(self, batch: Batch) -> float | None:
        """Returns the largest size that a value may have as a float, if one might be larger."""
        old, new = batch[self.key].dtype, tf.as_dtype(self.dtype)
        limit = 65504.0 if new == tf.float16 else math.inf
        if new.is_floating and old.is_integer and old.size >= 4 and self.rounding is None:
            # Such integers are labels or ids more often than measurements.
            limit = 2.0 ** {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}[new.name]
        if (ends := note_of(batch, self.key).range) is None:
            ends = (0, old.max if old.is_integer or old.is_floating else 0)
        return limit if np.max(np.abs(np.array(ends, float))) > limit else None

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        dtype, value = tf.as_dtype(self.dtype), self._get(batch, self.key)
        if not (dtype.is_complex and value.dtype.is_complex):
            value = self._numeric(batch, self.key)
        note, holds = note_of(batch, self.key), f"{self!r}: {self.key!r} holds "
        wider = f", which {self.dtype} cannot hold. Use a wider dtype, or correct the data."
        if dtype.is_integer and value.dtype != tf.bool:
            low, high = dtype.min, dtype.max
            if value.dtype.is_floating:
                low, high = min(low, math.nextafter(low - 1, 0)), math.nextafter(high + 1, 0)
                value = tf.round(value) if self.rounding == "nearest" else value
            value = _within(value, low, high, holds, wider)
            if value.dtype.is_floating and self.rounding is None and not note.blended:
                remedy = (
                    ", which is no whole number. Scale it first with ops.Rescale if need be, and "
                    "give rounding='nearest' or 'toward_zero'."
                )
                value = _unless(value, tf.not_equal(value, tf.floor(value)), holds, remedy)
        elif limit := self._limit(batch):
            if value.dtype.is_floating:
                lost = tf.math.is_inf(tf.cast(value, dtype)) & tf.math.is_finite(value)
                value = _unless(value, lost, holds, wider)
            else:
                remedy = (
                    f", but {self.dtype} holds every whole number only up to {limit:,.0f}. Use a "
                    "wider dtype, or give rounding='nearest'."
                )
                value = _within(value, -limit, limit, holds, wider if self.rounding else remedy)
        value = tf.cast(value, dtype)
        return replaced(batch, self.key, value, range=None if dtype.is_bool else note.range)


@dataclasses.dataclass(frozen=True, repr=False)
class Rescale(OfKey):
    """Maps `from_range` linearly onto `low` to `high`, unclipped, as float32 (float64 stays).

    Without `from_range`, a feature is refused unless it is bool or seems to run from 0 to 255.
    """

    low: float
    high: float
    from_range: Range = BYTES

    def _check_arguments(self) -> None:
        if self.low == self.high:
            raise self._refuse("a range is empty; give it two different ends.")

    def _fusable(self, batch: Batch) -> Sequence[str]:
        unknown = note_of(batch, self.key).range is None
        return () if unknown and isinstance(self.from_range, Assumed) else [self.key]

    def _passes(self, value: tf.Tensor) -> int:
        return 1 if value.dtype == tf.uint8 else 2

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        value, (start, end) = self._numeric(batch, self.key), self.from_range
        if isinstance(self.from_range, Assumed):
            known = note_of(batch, self.key).range
            if known is None:
                value = ranges.as_bytes(self, batch, self.key, "from_range")
            elif value.dtype == tf.bool:
                start, end = known
            elif np.any(known[0] != 0) or np.any(known[1] != 255):
                raise self._refuse(
                    f"after the ops before, {self.key!r} runs from {np.min(known[0]):g} to "
                    f"{np.max(known[1]):g}, not from 0 to 255. Give its range as from_range."
                )
        shift, factor = self._shift_and_factor((start, end))
        ends = min(self.low, self.high), max(self.low, self.high)
        return _put_scaled(self, batch, _scaled(value, shift, factor), ends, moves_zero=shift)

    def _shift_and_factor(self, from_range: Sequence[float] = ()) -> tuple[Any, Any]:
        (start, end), span = from_range or self.from_range, self.high - self.low
        return self.low * (end - start) / span - start, span / (end - start)


@dataclasses.dataclass(frozen=True, repr=False)
class Normalize(OfKey):
    """Gives (x - mean) / std, as float32 (float64 stays).

    Each of `mean` and `std` is a number, or a list with one for each place on the last axis, or
    an array that broadcasts against an example, such as one of shape (3, 1, 1).
    """

    mean: float | Sequence[Any]
    std: float | Sequence[Any]

    def _check_arguments(self) -> None:
        for field in ("mean", "std"):
            given = getattr(self, field)
            array = given if isinstance(given, np.ndarray) else np.asarray(given, object)
            name = f"Normalize: the number of values in {field}"
            check_int(name, array.size, least=0, most=_MOST_STATISTICS)
            self._set(**{field: self._numbers(field, array.astype(object))})
        if np.min(self.std) <= 0:
            raise self._refuse("std must be above 0. Give 1 for a constant channel.")

    def _shift_and_factor(self) -> tuple[Any, Any]:
        return np.negative(self.mean), np.reciprocal(self.std)

    def _numbers(self, field: str, given: Any) -> Any:
        if isinstance(given, np.ndarray) and given.ndim and given.size:
            return tuple(self._numbers(field, item) for item in given)
        return self._number(field, given.tolist() if isinstance(given, np.ndarray) else given)

    def _fusable(self, batch: Batch) -> Sequence[str]:
        return [self.key]

    def _passes(self, value: tf.Tensor) -> int:
        if np.ndim(self.mean) or np.ndim(self.std):
            return 4  # Broadcasting along a short last axis is slow.
        return 1 if value.dtype == tf.uint8 else 2

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        value = self._numeric(batch, self.key)
        shape = value.shape.as_list()[1:]
        for given in (np.shape(self.mean), np.shape(self.std)):
            pairs = zip(reversed(given), reversed(shape), strict=False)
            too_many = len(given) > max(len(shape), given == (1,))
            if too_many or any(count not in (1, size) for count, size in pairs):
                raise self._refuse(
                    f"each {self.key!r} has the shape {value.shape[1:]}, which does not end in "
                    f"{' x '.join(map(str, given))}. Give one number, one for each place on the "
                    "last axis, or for channels first an array of shape (channels, 1, 1)."
                )
        value = _scaled(value, *self._shift_and_factor())
        ends = note_of(batch, self.key).range
        if ends is not None and not np.ndim(ends[0]):
            ends = tuple(np.subtract(end, self.mean) / self.std for end in ends)
        else:
            ends = None
        return _put_scaled(self, batch, value, ends, moves_zero=np.any(self.mean))


@dataclasses.dataclass(frozen=True, repr=False)
class OneHot(OfKey):
    """Turns integers from 0 to `depth` - 1 into float32 vectors. Any other value is an error.

    In training, `smoothing` is the share of each vector's weight that is spread over all classes.
    """

    depth: int
    smoothing: float = 0.0

    def _check_arguments(self) -> None:
        self._set(depth=self._int("depth", self.depth, most=_MOST_CLASSES))
        if not 0 <= self.smoothing < 1:
            raise self._refuse("smoothing is a share; give at least 0 and less than 1.")

    def for_evaluation(self) -> Op:
        return dataclasses.replace(self, smoothing=0.0)

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        value = self._numeric(batch, self.key)
        if value.dtype.is_floating:
            raise self._refuse(
                f"{self.key!r} is {value.dtype.name}. Use ops.Cast to 'int32' first."
            )
        if doubt := note_of(batch, self.key).doubt:
            raise ConfigError(doubt)
        sizes = padding.measured_sizes(self, batch, self.key)
        value = _numbers(padding.zeroed(batch, self.key))
        value = _in_range(self, value, 0, self.depth - 1, "depth")
        classes = filled(tf.cast(value, tf.int32), sizes, -1)  # -1 gives zeros.
        plane = note_of(batch, self.key).plane or ((1, 2) if value.shape.rank == 3 else None)
        spread = self.smoothing / self.depth
        value = tf.one_hot(classes, self.depth, 1 - self.smoothing + spread, spread)
        value = filled(value, sizes if self.smoothing else {})
        return padding.put(
            batch, self.key, value, sizes, fill=0, marked=False, range=(0, 1), plane=plane
        )


@dataclasses.dataclass(frozen=True, repr=False)
class CheckRange(OfKey):
    """Fails unless all real values lie from `low` to `high`, both included. NaN fails too."""

    low: int | float
    high: int | float

    def _check_arguments(self) -> None:
        for field in ("low", "high"):
            end = getattr(self, field)
            if isinstance(end, (int, np.integer)):  # As a float, a large one would be rounded.
                self._set(**{field: int(end)})
            elif not (isinstance(end, float) and math.isinf(end)):
                self._set(**{field: self._number(field, end)})
        if self.low > self.high or self.low == math.inf or self.high == -math.inf:
            raise self._refuse("no number lies from low to high. Give the lower end first.")

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        value = self._numeric(batch, self.key)
        real = _numbers(value)
        if sizes := padding.real_sizes(batch, self.key):
            real = real[filled(tf.ones_like(real, tf.bool), sizes)]
        with tf.control_dependencies([_in_range(self, real, self.low, self.high, "range")]):
            return replaced(batch, self.key, tf.identity(value))
