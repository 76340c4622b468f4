"""Ops that cover a part of each example: with noise, or with another example."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfinputs._tf import tf
from tfinputs.dense.graph import checked, in_dry_run, sizes_of
from tfinputs.ops import boxes, draws, fusion, labels, padding, ranges
from tfinputs.ops.base import (
    BYTES,
    Augmentation,
    Key,
    OfKey,
    Op,
    Plane,
    Probability,
    Range,
    TrainingOnly,
)
from tfinputs.ops.images import Pixels, check_rectangles, rectangles
from tfinputs.ops.notes import note_of, replaced
from tfinputs.spec import Batch

_ATTEMPTS = 10  # At a rectangle that fits, before the image is left as it is.
_QUANTILES = 4096  # Tables, since exp() and its like may round differently from row to row.


def _covered(shape: Sequence[Any], start: tf.Tensor, stop: tf.Tensor) -> tf.Tensor:
    """Returns which places of images of `shape` lie in each row's rectangle.

    Width and channels are one axis, since broadcasting along a short last axis is slow.
    """
    _, _, height, width, channels = shape
    places = tf.range(height), tf.range(width * channels) // channels
    down, across = (
        (along >= start[:, axis : axis + 1]) & (along < stop[:, axis : axis + 1])
        for axis, along in enumerate(places)
    )
    return down[:, None, :, None] & across[:, None, None, :]


@dataclasses.dataclass(frozen=True, repr=False)
class RandomErase(OfKey, Augmentation):
    """With probability `rate`, fills a rectangle of each image with noise (Zhong et al., 2017).

    In evaluation nothing changes.

    Attributes:
        scale: The rectangle's share of the area is uniform in this range.
        ratio: Its height over its width is log-uniform in this range.
        value_range: The noise is uniform over 256 levels of this. By default it is the range that
            the ops before have made, also channel by channel, and else 0 to 255, which is checked.
    """

    rate: Probability = 0.25
    _: dataclasses.KW_ONLY
    scale: Sequence[float] = (0.02, 1 / 3)
    ratio: Sequence[float] = (0.3, 1 / 0.3)
    value_range: Range = BYTES
    axes: Plane | None = None

    def _check_arguments(self) -> None:
        check_rectangles(self)

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        batch, ends = ranges.of_input(self, batch, by_channel=True)
        images = Pixels(self, batch, self.key)
        shape = sizes_of(images.value)
        # The product of two random words is a random word, so each line and column needs only one.
        # They go by coordinate, as a flat position would depend on the batch's padding.
        words = [tf.range(size, dtype=tf.int64) for size in (*shape[1:3], shape[3] * shape[4])]
        frames, down, across = (
            tf.cast(draws.fold(draws.fold(seeds, draw)[:, None], places), tf.int32)
            for draw, places in enumerate(words, 3)
        )
        low, step = ends[0], np.subtract(ends[1], ends[0]) / 255

        def erased(feature: tf.Tensor, start: Any, stop: Any, down: Any, across: Any) -> tf.Tensor:
            mixed = down[:, :, :, None] * tf.bitwise.bitwise_or(across, 1)[:, None, None, :]
            levels = tf.cast(tf.bitwise.right_shift(mixed, 24) + 128, tf.float32)
            noise = tf.reshape(levels, sizes_of(feature)) + np.float32(low / step)
            noise *= np.float32(step)
            noise = tf.cast(noise if feature.dtype.is_floating else tf.round(noise), feature.dtype)
            covered = tf.broadcast_to(_covered(shape, start, stop), sizes_of(mixed))
            return tf.where(tf.reshape(covered, sizes_of(feature)), noise, feature)

        down = frames[:, :, None] + down[:, None, :]
        drawn = *self._rectangles(images.per_row(*images.sides), seeds), down, across
        result = fusion.compiled_for(images.feature, erased)(images.feature, *drawn)
        return padding.refilled(self, batch, self.key, images.like_feature(result))

    def _rectangles(self, sides: tf.Tensor, seeds: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each rectangle's first place, and that after its last. Some are empty."""
        chances = draws.uniform(seeds, [_ATTEMPTS, 2], draw=1)
        # Swapped, as this op's ratio is the height over the width.
        tried = tf.cast(tf.round(rectangles(self, sides, chances, _QUANTILES))[..., ::-1], tf.int32)
        fits = tf.reduce_all(tried <= tf.expand_dims(sides, 1), 2)
        fits &= (draws.uniform(seeds) < self.rate)[:, None]
        chosen = tf.reduce_min(tf.where(fits, tf.range(_ATTEMPTS), _ATTEMPTS), axis=1)
        size = tf.gather(tf.pad(tried, [[0, 0], [0, 1], [0, 0]]), chosen, batch_dims=1)
        start = tf.cast(draws.integers(seeds, sides - size + 1, [2], draw=2), tf.int32)
        return start, start + size


def _beta_quantiles(alpha: float) -> np.ndarray:
    """Returns evenly spaced quantiles of Beta(alpha, alpha)."""
    # Over log-odds the density is smooth for any alpha: (x * (1 - x)) ** alpha.
    odds = np.linspace(-1, 1, 2**16) * (20 / alpha + 10 / math.sqrt(alpha))
    density = np.exp(alpha * (math.log(4) - np.logaddexp(0, odds) - np.logaddexp(0, -odds)))
    below = (np.cumsum(density) - density / 2) / density.sum()
    found = np.interp((np.arange(_QUANTILES) + 0.5) / _QUANTILES, below, odds)
    # Rounded, so that no machine's last bit shows.
    return (np.round((1 + np.tanh(found / 2)) * 2**15) / 2**16).astype(np.float32)


@dataclasses.dataclass(frozen=True, repr=False)
class Mix(OfKey, Augmentation):
    """Mixes each example and its `label` with another, as float32. In evaluation it only casts.

    Each row takes mixup (Zhang et al., 2017) or CutMix (Yun et al., 2019), each as often, and draws
    its own weight from Beta(`mixup`, `mixup`) or Beta(`cutmix`, `cutmix`). 0 turns one of them off.

    Attributes:
        label: Class weights, as from `OneHot`, or other floats that may be averaged.
        among: A row's partner is another of its aligned run of so many rows of the global batch.
            It must divide the rows of each host and replica, so that no run is cut.
    """

    label: Key
    mixup: float = 0.8
    cutmix: float = 1.0
    among: int = 8
    _: dataclasses.KW_ONLY
    axes: Plane | None = None

    _row_wise = False

    def _check_arguments(self) -> None:
        self._set(among=self._int("among", self.among, least=2, most=2**20))
        if not all(alpha == 0 or 0.01 <= alpha <= 1000 for alpha in (self.mixup, self.cutmix)):
            raise self._refuse("give mixup and cutmix from 0.01 to 1000, or 0 to turn one off.")
        if self.key == self.label:
            raise self._refuse("key and label must be different features.")

    def _evaluated(self, batch: Batch) -> Batch:
        """Returns `batch` with both features checked, and as float32."""
        value, label = self._numeric(batch, self.key), self._numeric(batch, self.label)
        if not label.dtype.is_floating:
            raise self._refuse(
                f"{self.label!r} is {label.dtype.name}, and class numbers cannot be averaged. Put "
                "ops.OneHot before this op, or for labels of 0 and 1 ops.Cast to 'float32'."
            )
        for key in (self.key, self.label):
            if padding.measured_sizes(self, batch, key) or padding.varying(batch[key].shape):
                raise self._refuse(f"{key!r} varies in size. Resize or crop it first.")
        if self.cutmix and label.shape.rank > 2:
            raise self._refuse(
                f"each {self.label!r} has the shape {label.shape[1:]}, but CutMix weighs one label "
                "for the whole image. Give cutmix=0."
            )
        blended = note_of(batch, self.key).blended or value.dtype.is_integer
        batch = replaced(batch, self.key, tf.cast(value, tf.float32), blended=blended)
        return replaced(batch, self.label, tf.cast(label, tf.float32))

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        batch = self._evaluated(batch)
        value, label = batch[self.key], batch[self.label]
        boxes.require_none(self, batch, self.key)
        batch = labels.left_behind(self, batch, [self.key, self.label], masks=True)
        partners, rows = self._partners(seeds), sizes_of(value)[0]
        chances = draws.uniform(seeds, draw=1)
        cuts = chances < (0.5 if self.mixup and self.cutmix else float(bool(self.cutmix)))
        tables = [
            _beta_quantiles(a) if a else np.ones(_QUANTILES, "f4")
            for a in (self.mixup, self.cutmix)
        ]
        quantile = draws.integers(seeds, _QUANTILES, draw=2)
        weight = tf.gather(np.concatenate(tables), quantile + _QUANTILES * tf.cast(cuts, tf.int64))
        if self.cutmix:
            framed = Pixels(self, batch, self.key).value
            sides = np.int32(framed.shape[2:4])
            size = tf.cast(tf.sqrt(tf.cast(1 - weight, tf.float64))[:, None] * sides, tf.int32)
            size *= tf.cast(cuts, tf.int32)[:, None]
            corner = tf.cast(draws.integers(seeds, sides, [2], draw=3), tf.int32) - size // 2
            start, stop = tf.maximum(corner, 0), tf.minimum(corner + size, sides)
            # The label goes by what was pasted, which the image's edge may have cut.
            pasted = tf.cast(tf.reduce_prod(stop - start, 1) / int(sides.prod()), tf.float32)
        else:
            framed = tf.reshape(value, [rows, 1, 1, value.shape[1:].num_elements(), 1])
            start = stop = tf.zeros([rows, 2], tf.int32)
            pasted = 0.0
        weight = tf.where(cuts, 1.0, weight)
        mixed = fusion.compiled_for(framed, _mixed)(framed, partners, weight, start, stop)
        own = tf.reshape(weight - pasted, [-1] + [1] * (label.shape.rank - 1))
        label = own * label + (1 - own) * tf.gather(label, partners)
        batch = replaced(batch, self.key, tf.reshape(mixed, sizes_of(value)))
        return replaced(batch, self.label, label)

    def _partners(self, seeds: tf.Tensor) -> tf.Tensor:
        """Returns each row's partner. Each run is rolled, so that every row is a partner once."""
        rows = sizes_of(seeds)[0]
        problem = (
            f" rows, so a run of {self.among} would be cut, and batches would differ with the "
            "number of hosts. Give an `among` that divides the rows of each replica."
        )
        if not isinstance(rows, int):
            seeds = checked(
                seeds, tf.equal(rows % self.among, 0), f"{self!r}: a batch has ", rows, problem
            )
        elif rows % self.among and not in_dry_run():  # A dry run may have made its size up.
            raise self._refuse(f"a batch has {rows}{problem}")
        places = tf.range(rows)
        firsts = places - places % self.among
        steps = 1 + tf.cast(draws.integers(tf.gather(seeds, firsts), self.among - 1), tf.int32)
        return firsts + (places + steps) % self.among


def _mixed(value: tf.Tensor, partners: Any, weight: Any, start: Any, stop: Any) -> tf.Tensor:
    rows, frames, height, width, channels = sizes_of(value)
    own = tf.reshape(value, [rows, frames, height, width * channels])
    other, weight = tf.gather(own, partners), tf.reshape(weight, [-1, 1, 1, 1])
    # Products of float32 are exact in float64, whatever a compiler fuses.
    pairs = (own, weight), (other, 1 - weight)
    mine, theirs = (tf.cast(v, tf.float64) * tf.cast(w, tf.float64) for v, w in pairs)
    blend = tf.cast(mine + theirs, tf.float32)
    return tf.where(_covered(sizes_of(value), start, stop), other, blend)


def unmixed(op: Op) -> Op:
    """Returns `op` for a pass over the data in batches of any size, which Mix would refuse."""
    inner = op.op if isinstance(op, TrainingOnly) else op
    return inner.for_evaluation() if isinstance(inner, Mix) else op
