"""Colour jitter, as one affine map of each example's colours."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from tfinputs._tf import tf
from tfinputs.dense.graph import sizes_of
from tfinputs.ops import draws, fusion, padding, ranges
from tfinputs.ops.base import BYTES, Assumed, OfKey, Op, Range
from tfinputs.ops.images import Pixels
from tfinputs.ops.notes import replaced
from tfinputs.spec import Batch

_HUES = 1025  # A table of turns, with none in the middle: cos() may round differently by row.
_LEVELS = 2**16  # Of the value range, when it is summed in integers.

# Luma by ITU-R BT.601, and the two colour differences, which span the plane in which hue turns.
_LUMA = np.array([0.299, 0.587, 0.114])
_TO_YUV = np.array([_LUMA, 0.492 * ([0, 0, 1] - _LUMA), 0.877 * ([1, 0, 0] - _LUMA)])


def _turns(most: float) -> np.ndarray:
    """Returns RGB matrices that turn the hue by -`most` to `most` of a full circle."""
    angles = 2 * math.pi * np.linspace(-most, most, _HUES)
    turns = np.tile(np.eye(3), (_HUES, 1, 1))
    turns[:, 1, 1] = turns[:, 2, 2] = np.cos(angles)
    turns[:, 2, 1], turns[:, 1, 2] = np.sin(angles), -np.sin(angles)
    return (np.linalg.inv(_TO_YUV) @ turns @ _TO_YUV).round(7).astype(np.float32)


def color_images(op: OfKey, batch: Batch) -> Pixels:
    """Returns an op's feature, which must be RGB or grey with its channels last."""
    images = Pixels(op, batch, op.key)
    if images.channels_first or images.value.shape[-1] not in (1, 3):
        raise op._refuse(
            f"each {op.key!r} has the shape {images.feature.shape[1:]}. Give images whose "
            "last axis has 1 or 3 channels; if they have channels first, use ops.Transpose."
        )
    return images


@dataclasses.dataclass(frozen=True, repr=False)
class ColorJitter(OfKey):
    """Varies the colours of RGB or grey images, as float32. In evaluation it only casts.

    `brightness`, `contrast` and `saturation` each scale by a factor from 1 - x to 1 + x, at least
    0. `hue` turns by up to that share of a circle either way. The result is clipped, once, to
    `value_range`, the range of the input. By default that is what the ops before have made it,
    and else 0 to 255, which is checked.
    """

    brightness: float = 0.0
    contrast: float = 0.0
    saturation: float = 0.0
    hue: float = 0.0
    _: dataclasses.KW_ONLY
    value_range: Range = BYTES

    def _check_arguments(self) -> None:
        for field in ("brightness", "contrast", "saturation", "hue"):
            self._number(field, getattr(self, field), 0)
        if self.hue > 0.5:
            raise self._refuse("hue is a share of a full circle; give at most 0.5.")

    @property
    def _random(self) -> bool:  # type: ignore[override]
        return any((self.brightness, self.contrast, self.saturation, self.hue))

    def for_evaluation(self) -> Op:
        return ColorJitter(self.key, value_range=self.value_range)

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        images = color_images(self, batch)
        blended = images.note.blended or images.dtype.is_integer
        if not self._random:
            return replaced(batch, self.key, tf.cast(images.feature, tf.float32), blended=blended)
        if isinstance(self.value_range, Assumed):
            batch, ends = ranges.of_input(self, batch)
            return dataclasses.replace(self, value_range=ends)(batch, seeds)
        shape = sizes_of(images.value)
        pixels = padding.zeroed(batch, self.key)
        pixels = tf.reshape(pixels, [shape[0], math.prod(shape[1:4]), images.channels])
        matrix, offset = self._map(images, pixels, seeds)
        result = fusion.compiled_for(pixels, self._mapped)(pixels, matrix, offset)
        result, ends = images.like_feature(result), images.note.range or self.value_range
        return padding.refilled(self, batch, self.key, result, range=ends, blended=blended)

    def _map(self, images: Pixels, pixels: tf.Tensor, seeds: tf.Tensor) -> tuple[Any, Any]:
        """Returns each row's matrix, [to, from], and offset."""
        matrix, offset, weight = self._terms(seeds, pixels.shape[-1])
        if self.contrast:
            luma = _LUMA.tolist() if pixels.shape[-1] == 3 else [1.0]
            means = tf.unstack(self._means(images, pixels), axis=1)
            mean = sum(share * mean for share, mean in zip(luma, means, strict=True))
            offset += weight * (mean - self.value_range[0])
        return matrix, offset

    def _terms(self, seeds: tf.Tensor, channels: int) -> tuple[Any, Any, Any]:
        """Returns what is drawn of the map, and the weight of the mean grey in its offset."""
        chances = tf.unstack(draws.uniform(seeds, [4]), axis=1)
        brightness, contrast, saturation = (
            max(1 - most, 0) + chance * (1 + most - max(1 - most, 0))
            for most, chance in zip(
                (self.brightness, self.contrast, self.saturation), chances, strict=False
            )
        )
        matrix = (brightness * contrast)[:, None, None]
        if channels == 3:
            turn = np.eye(3, dtype=np.float32)
            if self.hue:
                turn = tf.gather(_turns(self.hue), tf.cast(chances[3] * _HUES, tf.int32))
            grey = np.tile(_LUMA, (3, 1)).astype(np.float32)
            matrix *= saturation[:, None, None] * (turn - grey) + grey
        # Brightness scales the distance from black, and contrast that from the mean grey.
        offset = self.value_range[0] * (1 - brightness * contrast)
        return matrix, offset, brightness * (1 - contrast)

    def _means(self, images: Pixels, pixels: tf.Tensor) -> tf.Tensor:
        step = (self.value_range[1] - self.value_range[0]) / _LEVELS

        # In integers: the order of a sum, and with it a float's rounding, varies with batch size.
        def sums(pixels: tf.Tensor) -> tf.Tensor:
            return tf.reduce_sum(tf.cast(tf.cast(pixels, tf.float32) * (1 / step), tf.int64), 1)

        shape = sizes_of(images.feature)
        axes = range(1, images.axes[1] + 1)
        count = math.prod(tf.cast(images.sizes.get(a, shape[a]), tf.float32) for a in axes)
        total = tf.cast(fusion.compiled_for(pixels, sums)(pixels), tf.float32) * step
        return total / tf.reshape(tf.maximum(count, 1), [-1, 1])

    def _mapped(self, pixels: tf.Tensor, matrix: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        # Products of float32 are exact in float64, so it does not matter which of them a compiler
        # fuses with the sum.
        pixels = tf.cast(tf.cast(pixels, tf.float32), tf.float64)
        matrix, total = tf.cast(matrix, tf.float64), tf.cast(offset, tf.float64)[:, None, None]
        for channel in range(pixels.shape[-1]):
            total += pixels[:, :, channel, None] * matrix[:, None, :, channel]
        return tf.clip_by_value(tf.cast(total, tf.float32), *self.value_range)
