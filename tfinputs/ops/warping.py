"""Affine maps of images and volumes."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs._tf import tf
from tfinputs.dense.graph import checked, sizes_of
from tfinputs.ops import boxes, draws, fusion, labels, padding
from tfinputs.ops.base import Augmentation, Axes, Keys
from tfinputs.ops.images import Pixels, axes_of
from tfinputs.ops.notes import replaced
from tfinputs.spec import Batch

_ANGLES = 4097  # A table, with 0 in the middle: cos() may round differently from row to row.


def coordinates(maps: tf.Tensor, shape: Sequence[Any]) -> list[tf.Tensor]:
    """Returns, for each axis, what its places add to their source's: [rows, axes, places].

    `maps` are [rows, axes, axes + 1]. They lead from a place in the result to one in the original,
    where the centre of the first pixel is at 0.5. The products are made here, and only summed in
    compiled code, which might fuse the two and round otherwise for another batch size.
    """
    centres = [tf.range(size, dtype=tf.float32) + 0.5 for size in shape]
    terms = [maps[:, :, axis, None] * places for axis, places in enumerate(centres)]
    return [terms[0] + maps[:, :, -1:], *terms[1:]]


def resampled(
    value: tf.Tensor, terms: Sequence[tf.Tensor], sides: tf.Tensor, *, nearest: bool, fill: Any
) -> tf.Tensor:
    """Returns [rows, frames, ..., channels] read at `coordinates`, within each row's real `sides`.

    As in Pillow, a pixel is `fill` if its centre comes from outside, and is never blended with it.
    """
    rows, frames, *shape, channels = sizes_of(value)
    flat = tf.reshape(value, [rows, frames, math.prod(shape), channels])
    inside, neighbours = True, []
    for axis, side in enumerate(tf.split(tf.cast(sides, tf.float32), len(shape), axis=1)):
        place = 0.0
        for own, term in enumerate(terms):
            spread = [size if other == own else 1 for other, size in enumerate(shape)]
            place += tf.reshape(term[:, axis], [rows, *spread])
        place = tf.reshape(place, [rows, math.prod(shape)])
        inside &= (place >= 0) & (place < side)
        low = tf.floor(place if nearest else place - 0.5)
        share = place - 0.5 - low
        pairs = [(low, None)] if nearest else [(low, 1 - share), (low + 1, share)]
        step = math.prod(shape[axis + 1 :])
        kept = [(tf.maximum(tf.minimum(at, side - 1), 0), weight) for at, weight in pairs]
        neighbours.append([(tf.cast(at, tf.int32) * step, weight) for at, weight in kept])
    parts = []
    for corner in itertools.product(*neighbours):
        indices, weights = zip(*corner, strict=True)
        part = tf.gather(flat, functools.reduce(tf.add, indices), axis=2, batch_dims=1)
        if not nearest:  # Products of float32 are exact in float64, whatever a compiler fuses.
            weight = functools.reduce(tf.multiply, weights)[:, None, :, None]
            part = tf.cast(tf.cast(part, tf.float32), tf.float64) * tf.cast(weight, tf.float64)
        parts.append(part)
    result = parts[0] if nearest else tf.cast(functools.reduce(tf.add, parts), tf.float32)
    filler = tf.constant(np.array(fill, result.dtype.as_numpy_dtype))
    inside = tf.reshape(inside, [rows, 1, math.prod(shape), 1])
    return tf.reshape(tf.where(inside, result, filler), sizes_of(value))


@dataclasses.dataclass(frozen=True, repr=False)
class RandomAffine(Augmentation):
    """Turns, scales and shifts images or volumes about their centre, alike for all of `keys`.

    The result has the same shape and is interpolated linearly, as float32. `nearest` and
    `interpolate` are as for `Resize`. In evaluation it only casts.

    Attributes:
        degrees: The most that it turns either way. A volume turns about each of its three axes,
            which may have a limit each.
        scale: The factor is uniform in this range.
        shift: The most that it moves either way along each axis, as a share of that side.
        axes: An example's two or three neighbouring axes. None: height and width.
        fill: The value of what comes from outside, or a dict of them by feature (the rest: 0).
    """

    keys: Keys
    degrees: float | Sequence[float] = 0.0
    scale: Sequence[float] = (1.0, 1.0)
    shift: float = 0.0
    axes: Axes | None = None
    nearest: Keys = ()
    fill: float | Mapping[str, float] = dataclasses.field(default=0.0, hash=False)
    interpolate: Keys = dataclasses.field(default=(), compare=False)  # It changes no value.

    def _check_arguments(self) -> None:
        count = 2 if self.axes is None else np.size(self.axes)
        if count not in (2, 3):
            raise self._refuse("give two axes for images, or three for volumes.")
        if not isinstance(self.degrees, (list, tuple)):
            self._set(degrees=self._number("degrees", self.degrees, 0))
        elif len(self.degrees) == count == 3:
            self._set(degrees=tuple(self._number("degrees", most, 0) for most in self.degrees))
        else:
            raise self._refuse(
                "degrees is the most that it turns either way. Give one number, or with three "
                "axes one for each."
            )
        self._set(scale=self._interval("scale", self.scale))
        if self.scale[0] <= 0 or not 0 <= self.shift <= 1:
            raise self._refuse("scale must lie above 0, and shift, a share of a side, from 0 to 1.")
        if isinstance(self.fill, Mapping):
            self._set(fill={key: self._number("fill", value) for key, value in self.fill.items()})
        elif self._number("fill", self.fill) and 0 < len(self.nearest) < len(self.keys):
            raise self._refuse(
                "one fill would be both an intensity and a class. Give a dict by feature, such as "
                f"{{{self.keys[0]!r}: {self.fill}}}; the others get 0."
            )
        fills = self.fill if isinstance(self.fill, dict) else ()
        for key in sorted({*self.nearest, *self.interpolate, *fills} - {*self.keys}):
            raise self._refuse(f"{key!r} is not among keys; name it there too.")

    def _evaluated(self, batch: Batch) -> Batch:
        for key in self.keys:
            if key not in self.nearest:
                changes = labels.interpolated(self, batch, self._pixels(batch, key), self.keys)
                batch = replaced(batch, key, tf.cast(batch[key], tf.float32), **changes)
        return batch

    def _pixels(self, batch: Batch, key: str) -> Pixels:
        axes = [] if self.axes is None else axes_of(self, batch, key, np.ravel(self.axes).tolist())
        if any(np.diff(axes) != 1):
            raise self._refuse("the axes must follow one another. Use ops.Transpose first.")
        return Pixels(self, batch, key, axes)

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        batch = labels.left_behind(self, batch, self.keys, masks=True)
        lead, *others = views = [self._pixels(batch, key) for key in self.keys]
        sides = lead.per_row(*lead.sides)
        for other in others:
            problem = (
                f"{other.key!r} and {lead.key!r} differ in size. One map needs one size: resize "
                "them first, or count axes from the end, as in (-3, -2, -1), if only one has "
                "channels."
            )
            if not lead.value.shape[2:-1].is_compatible_with(other.value.shape[2:-1]):
                raise self._refuse(problem)
            equal = tf.reduce_all(tf.equal(sides, other.per_row(*other.sides)))
            sides = checked(sides, equal, f"{self!r}: {problem}")
        maps = self._maps(tf.cast(sides, tf.float32), seeds)
        for images in views:
            if len(images.axes) == 3:
                boxes.require_none(self, batch, images.key)
            batch = self._warped(boxes.warped(batch, images, maps), images, maps, sides)
        return batch

    def _warped(self, batch: Batch, images: Pixels, maps: tf.Tensor, sides: tf.Tensor) -> Batch:
        key, value, nearest = images.key, images.value, images.key in self.nearest
        fill = self.fill.get(key, 0) if isinstance(self.fill, Mapping) else self.fill
        if nearest and not padding.can_hold(value.dtype, fill):
            raise self._refuse(f"{key!r} is {value.dtype.name}, which cannot hold the fill.")
        resample = fusion.compiled_for(value, lambda *a: resampled(*a, nearest=nearest, fill=fill))
        result = resample(value, coordinates(maps, sizes_of(value)[2:-1]), sides)
        changes = labels.interpolated(self, batch, images, self.keys)
        return padding.refilled(self, batch, key, images.like_feature(result), **changes)

    def _maps(self, sides: tf.Tensor, seeds: tf.Tensor) -> tf.Tensor:
        """Returns each row's map, as `coordinates` takes it."""
        count = sides.shape[1]
        low, high = self.scale
        factor = low + (high - low) * draws.uniform(seeds)
        matrix = np.eye(count, dtype=np.float32) / factor[:, None, None]
        planes = [(0, 1)] if count == 2 else [(1, 2), (2, 0), (0, 1)]
        limits = np.broadcast_to(self.degrees, len(planes))
        for draw, ((a, b), most) in enumerate(zip(planes, limits, strict=True), 2):
            angles = np.radians(np.linspace(-most, most, _ANGLES))
            turns = np.tile(np.eye(count), (_ANGLES, 1, 1))
            turns[:, a, a] = turns[:, b, b] = np.cos(angles)
            turns[:, a, b], turns[:, b, a] = np.sin(angles), -np.sin(angles)
            turn = tf.gather(turns.round(7).astype("f4"), draws.integers(seeds, _ANGLES, draw=draw))
            # Not matmul, whose rounding depends on the number of rows.
            matrix = sum(matrix[:, :, k, None] * turn[:, None, k] for k in range(count))
        centre = sides / 2 + (2 * draws.uniform(seeds, [count], draw=1) - 1) * self.shift * sides
        offset = sides / 2 - sum(matrix[:, :, k] * centre[:, k, None] for k in range(count))
        return tf.concat([matrix, offset[:, :, None]], 2)
