"""Ops that convert, scale and check a feature's values."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfinputs._tf import tf
from tfinputs.ops import padding
from tfinputs.ops.base import BuiltIn, checked
from tfinputs.spec import Batch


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
            return checked(value, tf.size(value) == 0, problem, ends[0], remedy)
    low_fits, high_fits = ends[0] >= low, ends[1] <= high
    wrong = tf.where(low_fits, ends[1], ends[0])
    return checked(value, low_fits & high_fits, problem, wrong, remedy)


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
    value = tf.cast(value, dtype)
    # A sum and then a product: the other order would be rounded differently once compiled.
    if np.any(shift):
        value += np.asarray(shift, dtype)
    return value if np.all(np.equal(factor, 1)) else value * np.asarray(factor, dtype)


@dataclasses.dataclass(frozen=True)
class Cast(BuiltIn):
    """Converts a feature to `dtype`. A value that an integer type cannot hold is an error.

    Fractions are cut off towards zero, and floats are rounded to the nearest.
    """

    key: str
    dtype: Any

    def __post_init__(self) -> None:
        self._set(key=self._name(self.key), dtype=self._dtype(self.dtype))

    def _fusable(self) -> Sequence[str]:
        return () if tf.as_dtype(self.dtype).is_integer else [self.key]

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        dtype, value = tf.as_dtype(self.dtype), self._get(batch, self.key)
        if not (dtype.is_complex and value.dtype.is_complex):
            value = self._numeric(batch, self.key)
        if dtype.is_integer and value.dtype != tf.bool:
            low, high = dtype.min, dtype.max
            if value.dtype.is_floating:
                low, high = min(low, math.nextafter(low - 1, 0)), math.nextafter(high + 1, 0)
            value = _within(
                value,
                low,
                high,
                f"{self!r}: {self.key!r} holds ",
                f", which {self.dtype} cannot hold. Use a wider dtype, or correct the data.",
            )
        return {**batch, self.key: tf.cast(value, dtype)}


@dataclasses.dataclass(frozen=True)
class Rescale(BuiltIn):
    """Maps `from_range` linearly onto `low` to `high`, unclipped, as float32 (float64 stays)."""

    key: str
    low: float
    high: float
    from_range: Sequence[float] = (0, 255)

    def __post_init__(self) -> None:
        self._set(
            key=self._name(self.key),
            low=self._number("low", self.low),
            high=self._number("high", self.high),
            from_range=self._interval("from_range", self.from_range),
        )
        if self.low == self.high or self.from_range[0] == self.from_range[1]:
            raise self._refuse("a range is empty; give it two different ends.")

    def _fusable(self) -> Sequence[str]:
        return [self.key]

    def _passes(self, value: tf.Tensor) -> int:
        return 1 if value.dtype == tf.uint8 else 2

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        start, end = self.from_range
        shift = self.low * (end - start) / (self.high - self.low) - start
        value = _scaled(
            self._numeric(batch, self.key), shift, (self.high - self.low) / (end - start)
        )
        return {**batch, self.key: padding.filled(value, padding.real_sizes(batch, self.key))}


@dataclasses.dataclass(frozen=True)
class Normalize(BuiltIn):
    """Gives (x - mean) / std, as float32 (float64 stays).

    Each of `mean` and `std` is a number, or a list with one for each place on the last axis.
    """

    key: str
    mean: float | Sequence[float]
    std: float | Sequence[float]

    def __post_init__(self) -> None:
        self._name(self.key)
        for field in ("mean", "std"):
            given = np.asarray(getattr(self, field), object).tolist()
            if given and isinstance(given, list):
                self._set(**{field: tuple(self._number(field, number) for number in given)})
            else:
                self._set(**{field: self._number(field, given)})
        if np.min(self.std) <= 0:
            raise self._refuse("std must be above 0. Give 1 for a constant channel.")

    def _fusable(self) -> Sequence[str]:
        return [self.key]

    def _passes(self, value: tf.Tensor) -> int:
        if np.ndim(self.mean) or np.ndim(self.std):
            return 4  # Broadcasting along a short last axis is slow.
        return 1 if value.dtype == tf.uint8 else 2

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        value = self._numeric(batch, self.key)
        for count in {np.size(self.mean), np.size(self.std)} - {1}:
            if value.shape.rank < 2 or value.shape[-1] != count:
                raise self._refuse(
                    f"each {self.key!r} has the shape {value.shape[1:]}, which does not end in "
                    f"{count}. Give one number, or one for each place on the last axis."
                )
        value = _scaled(value, np.negative(self.mean), np.reciprocal(self.std))
        return {**batch, self.key: padding.filled(value, padding.real_sizes(batch, self.key))}


@dataclasses.dataclass(frozen=True)
class OneHot(BuiltIn):
    """Turns integers from 0 to `depth` - 1 into float32 vectors. Any other value is an error."""

    key: str
    depth: int

    def __post_init__(self) -> None:
        self._set(key=self._name(self.key), depth=self._int("depth", self.depth))

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        value = _numbers(self._numeric(batch, self.key))
        if not value.dtype.is_integer:
            raise self._refuse(
                f"{self.key!r} is {value.dtype.name}. Use ops.Cast to 'int32' first."
            )
        value = _within(
            value,
            0,
            self.depth - 1,
            f"{self!r}: {self.key!r} holds ",
            f", which is outside 0 to {self.depth - 1}. Correct the depth or the data.",
        )
        sizes = padding.real_sizes(batch, self.key)
        classes = padding.filled(tf.cast(value, tf.int32), sizes, -1)  # -1 gives zeros.
        return {**batch, self.key: tf.one_hot(classes, self.depth)}


@dataclasses.dataclass(frozen=True)
class CheckRange(BuiltIn):
    """Fails unless all real values lie from `low` to `high`, both included. NaN fails too."""

    key: str
    low: float
    high: float

    def __post_init__(self) -> None:
        self._name(self.key)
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
        real, low, high = _numbers(value), self.low, self.high
        if sizes := padding.real_sizes(batch, self.key):
            real = real[padding.filled(tf.ones_like(real, tf.bool), sizes)]
        if real.dtype.is_floating:  # The float32 nearest to 0.1 is above 0.1, yet is meant to fit.
            with np.errstate(over="ignore"):
                low, high = (float(real.dtype.as_numpy_dtype(end)) for end in (low, high))
        real = _within(
            real,
            low,
            high,
            f"{self!r}: {self.key!r} holds ",
            f", which is outside {self.low} to {self.high}. Correct the data or the range.",
        )
        with tf.control_dependencies([real]):
            return {**batch, self.key: tf.identity(value)}
