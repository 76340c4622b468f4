"""Crops and flips: ops that move pixels and change no value."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfinputs._tf import tf
from tfinputs.dense.graph import sizes_of
from tfinputs.dense.rows import stack_rows
from tfinputs.ops import boxes, draws, labels, padding
from tfinputs.ops.base import Augmentation, Axes, Keys, Probability, ToSize
from tfinputs.ops.images import Pixels, axes_of, plane_of, require_aligned
from tfinputs.ops.notes import replaced
from tfinputs.spec import Batch

# Up to this many pixels in a row, gathering them is cheaper than a step of a loop.
_MOST_GATHERED = 64 * 64
_MOST_PADDING = 1024


def _picked(value: tf.Tensor, axis: int, places: tf.Tensor) -> tf.Tensor:
    """Returns, for each row, its own `places` along `axis`."""
    return tf.gather(value, places, axis=axis, batch_dims=1)


def _cropped(images: Pixels, top: Any, left: Any, size: Sequence[int]) -> tf.Tensor:
    height, width = size
    if not tf.is_tensor(top) and not tf.is_tensor(left):
        return images.value[:, :, top : top + height, left : left + width]
    windows = images.per_row(top, left, height, width)
    if (images.value.shape[1] or 1) * height * width <= _MOST_GATHERED:
        lines = _picked(images.value, 2, windows[:, :1] + tf.range(height))
        return _picked(lines, 3, windows[:, 1:2] + tf.range(width))
    shape = [images.frames, height, width, images.channels]
    return stack_rows(
        lambda row: images.row(row, tf.gather(windows, row)), images.rows, images.dtype, shape
    )


@dataclasses.dataclass(frozen=True, repr=False)
class CenterCrop(ToSize):
    """Keeps `size` (height, width) of each image, from the offsets (side - size) // 2."""

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        return _crop(self, batch, None)


@dataclasses.dataclass(frozen=True, repr=False)
class RandomCrop(ToSize, Augmentation):
    """Keeps `size` of each image, from one random place for all of `keys`; central in evaluation.

    With `padding`, the image first gains that many zeros on each side.
    """

    padding: int = dataclasses.field(default=0, kw_only=True)

    def _check_arguments(self) -> None:
        self._set(padding=self._int("padding", self.padding, least=0, most=_MOST_PADDING))

    def _evaluated(self, batch: Batch) -> Batch:
        return _crop(self, batch, None)

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        return _crop(self, batch, seeds)


def _crop(op: CenterCrop | RandomCrop, batch: Batch, seeds: tf.Tensor | None) -> Batch:
    """Returns the batch cropped at places drawn from `seeds`, or without them at the centre."""
    batch = labels.left_behind(op, batch, op.keys, masks=seeds is not None)
    views, size = [Pixels(op, batch, key) for key in op.keys], op._size("size", op.size)
    margin = getattr(op, "padding", 0)

    def corner(images: Pixels) -> list[Any]:
        height, width = images.sides
        wrong = (height + 2 * margin < size[0]) | (width + 2 * margin < size[1])
        images.require(op, wrong, [", too small for the crop. Use ops.ResizeShortSide first."])
        spare = [side + 2 * margin - kept for side, kept in zip(images.sides, size, strict=True)]
        if seeds is None:
            return [room // 2 for room in spare]
        return tf.unstack(draws.integers(seeds, images.per_row(*spare) + 1, [2]), axis=1)

    shared = None
    if seeds is not None:
        require_aligned(op, views)
        shared = corner(views[0])
    for images in views:
        top, left = shared or corner(images)
        if boxes.following(batch, images.key):
            window = [top - margin, left - margin, *size]
            batch = boxes.cropped(batch, images, window, images.sides)
        if margin:
            value = tf.reshape(padding.zeroed(batch, images.key), sizes_of(images.value))
            images.value = tf.pad(value, [[0, 0]] * 2 + [[margin] * 2] * 2 + [[0, 0]])
        batch = images.put(batch, _cropped(images, top, left, size))
    return batch


@dataclasses.dataclass(frozen=True, repr=False)
class RandomFlip(Augmentation):
    """Mirrors images left to right with probability `rate`, with one draw for all of `keys`.

    `vertical` mirrors top to bottom instead. Or `axes` names an example's axes, each of which is
    mirrored on a draw of its own. In evaluation nothing is mirrored.
    """

    keys: Keys
    _: dataclasses.KW_ONLY
    rate: Probability = 0.5
    vertical: bool = False
    axes: Axes | None = None

    def _check_arguments(self) -> None:
        if self.vertical and self.axes is not None:
            raise self._refuse("axes takes the place of vertical. Leave vertical out.")

    def _fusable(self, batch: Batch) -> Sequence[str]:
        return self.keys

    def _draw(self, seeds: tf.Tensor) -> Any:
        return [draws.uniform(seeds, draw=n) < self.rate for n in range(np.size(self.axes or 0))]

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        return self._apply(batch, self._draw(seeds))

    def _apply(self, batch: Batch, drawn: Any) -> Batch:
        batch = labels.left_behind(self, batch, self.keys, masks=0 < self.rate < 1)
        for key in self.keys:
            if self.axes is None:
                axes = [plane_of(self, batch, key)[not self.vertical]]
            else:
                axes = axes_of(self, batch, key, np.ravel(self.axes).tolist())
            value, sizes = batch[key], padding.measured_sizes(self, batch, key)
            for axis, rows in zip(axes, drawn, strict=True):
                value = _mirrored(value, axis, rows, sizes.get(axis))
                batch = boxes.flipped(self, batch, key, axis, rows)
            batch = replaced(batch, key, value)
        return batch


def _mirrored(value: tf.Tensor, axis: int, rows: tf.Tensor, lengths: tf.Tensor | None) -> tf.Tensor:
    """Returns `value` with the `rows` that are true reversed along `axis`."""
    shape = sizes_of(value)
    if lengths is not None:  # Only the real part turns round; padding stays at the end.
        places, ends = tf.range(shape[axis]), lengths[:, None]
        moved = rows[:, None] & (places < ends)
        result = _picked(value, axis, tf.where(moved, ends - 1 - places, places))
    else:
        # Reverse is fastest on the middle of three axes; this Select copies whole rows.
        lines = tf.reshape(
            value, [math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])]
        )
        mirrored = tf.reshape(tf.reverse(lines, [1]), shape)
        result = tf.raw_ops.Select(condition=rows, x=mirrored, y=value)
    result.set_shape(value.shape)
    return result
