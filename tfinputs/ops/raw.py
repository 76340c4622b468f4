"""Reads bytes as the memory of an array."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from tfinputs._tf import tf
from tfinputs.ops import padding
from tfinputs.ops.base import BuiltIn, checked, first, row_count
from tfinputs.spec import Batch


def encoded(op: BuiltIn, batch: Batch, key: str) -> tf.Tensor:
    """Returns the feature `key` as a vector, if it holds one string for each example."""
    value = op._ranked(batch, key)
    if value.dtype != tf.string or value.shape[1:].num_elements() != 1:
        raise op._refuse(
            f"each {key!r} is {value.dtype.name} of shape {value.shape[1:]}, not one string of "
            "bytes. If the source has decoded it already, leave this op out."
        )
    return value if value.shape.rank == 1 else tf.reshape(value, [row_count(value)])


@dataclasses.dataclass(frozen=True)
class DecodeRaw(BuiltIn):
    """Reads each example's bytes as a little-endian array. If `shape` starts with -1, it varies."""

    key: str
    dtype: Any
    shape: Sequence[int]

    def __post_init__(self) -> None:
        if str(getattr(self.dtype, "byteorder", self.dtype)).startswith(">"):
            raise self._refuse("bytes are read little-endian. Swap them with source.map.")
        self._set(
            key=self._name(self.key), dtype=self._dtype(self.dtype), shape=self._shape(self.shape)
        )
        if -1 in self.shape[1:]:
            raise self._refuse("only the first axis may be -1.")

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        strings, dtype = encoded(self, batch, self.key), tf.as_dtype(self.dtype)
        counts, varies = tf.strings.length(strings), -1 in self.shape
        unit = abs(math.prod(self.shape)) * dtype.size
        wrong = tf.not_equal(counts % unit, 0) if varies else tf.not_equal(counts, unit)
        strings = checked(
            strings,
            ~tf.reduce_any(wrong),
            f"{self!r}: an example's {self.key!r} has ",
            first(counts, wrong),
            f" bytes, but this shape and dtype take {'a multiple of ' * varies}{unit}. Correct "
            "them, or use ops.DecodeImage for a JPEG or PNG.",
        )
        shape, sizes = [row_count(strings), *self.shape], {}
        if varies:
            sizes, longest = {1: counts // unit}, tf.reduce_max(counts)
            data = tf.io.decode_raw(strings, tf.uint8, fixed_length=tf.maximum(longest, 1))
            data, shape[1] = data[:, :longest], longest // unit
        else:
            data = tf.io.decode_raw(strings, tf.uint8)
        data = tf.reshape(data, shape + [dtype.size] * (dtype.size > 1))
        value = tf.cast(data, dtype) if dtype == tf.bool else tf.bitcast(data, dtype)
        return padding.put(batch, self.key, value, sizes)
