"""Ops that draw noise."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tfinputs._tf import tf
from tfinputs.dense.graph import sizes_of
from tfinputs.ops import draws, padding
from tfinputs.ops.base import OfKey, Op
from tfinputs.ops.notes import replaced
from tfinputs.spec import Batch, check_name


@dataclasses.dataclass(frozen=True, repr=False)
class _NewFeature(OfKey):
    _random = True

    def _added(self, batch: Batch, value: tf.Tensor) -> Batch:
        if self.key in batch:
            raise self._refuse(f"the batch has a feature {self.key!r} already. Give a new name.")
        return replaced(batch, self.key, value)


@dataclasses.dataclass(frozen=True, repr=False)
class RandomNormal(_NewFeature):
    """Adds a feature of standard normal float32 values, in evaluation too."""

    shape: Sequence[int]

    def _check_arguments(self) -> None:
        check_name(self.key, repr(self))
        self._set(shape=self._ints("shape", self.shape))

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        return self._added(batch, draws.normal(seeds, self.shape))


@dataclasses.dataclass(frozen=True, repr=False)
class RandomInteger(_NewFeature):
    """Adds a feature of one int64 from 0 to `count` - 1, in evaluation too."""

    count: int

    def _check_arguments(self) -> None:
        check_name(self.key, repr(self))
        self._set(count=self._int("count", self.count, most=2**63 - 1))

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        return self._added(batch, draws.integers(seeds, self.count))


@dataclasses.dataclass(frozen=True, repr=False)
class AddNoise(OfKey):
    """Adds normal noise to each real value, in evaluation too unless `training_only`.

    Integers become float32.
    """

    stddev: float
    _: dataclasses.KW_ONLY
    training_only: bool = False

    _random = True

    def _check_arguments(self) -> None:
        self._number("stddev", self.stddev, 0)

    def for_evaluation(self) -> Op:
        return dataclasses.replace(self, stddev=0.0) if self.training_only else self

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        value = self._numeric(batch, self.key)
        value = value if value.dtype.is_floating else tf.cast(value, tf.float32)
        if not self.stddev:
            return replaced(batch, self.key, value)
        shape = sizes_of(value)
        # By coordinate where an axis varies: a flat position would depend on the batch's padding.
        fixed = max((a + 1 for a in range(1, len(shape)) if value.shape[a] is None), default=1)
        for size in shape[1:fixed]:
            seeds = draws.fold(seeds[..., None], tf.range(size, dtype=tf.int64))
        noisy = value + tf.cast(draws.normal(seeds, shape[fixed:]) * self.stddev, value.dtype)
        noisy.set_shape(value.shape)
        return padding.refilled(self, batch, self.key, noisy)
