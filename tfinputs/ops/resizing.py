"""Ops that decode and resize images, with half-pixel centres."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfinputs._tf import tf
from tfinputs.dense.decoder import Decoder
from tfinputs.dense.graph import checked, sizes_of
from tfinputs.dense.rows import stack_rows
from tfinputs.dense.tensors import padded_to
from tfinputs.ops import boxes as tied
from tfinputs.ops import draws, labels, padding, rendering
from tfinputs.ops.base import BuiltIn, Keys, OfKey, Op, Plane, Size, ToSize
from tfinputs.ops.images import (
    Encoded,
    Images,
    Pixels,
    at,
    check_rectangles,
    rectangles,
    require_aligned,
)
from tfinputs.ops.notes import note_of
from tfinputs.spec import Batch, length_key, valid_key

_ATTEMPTS = 10  # At a box that fits, before the central one is taken.
_LONGEST = 2**16  # A resized side. A 1 x 10,000 strip would otherwise take gigabytes.
_MOST_SHORT_SIDE = 2**14
_RATIOS = 1024  # The aspect ratios that a box may have.


def _resized(op: _Resizing, images: Images, frames: tf.Tensor, size: Any) -> tf.Tensor:
    """Returns [frames, height, width, channels] of `images` at another size."""
    if images.key in op.nearest:
        # By index, as the kernel for it takes neither bools nor every integer type.
        for axis, new in enumerate([size[0], size[1]], 1):
            old = tf.shape(frames, tf.int64)[axis]
            new = tf.cast(new, tf.int64)
            frames = tf.gather(frames, (2 * tf.range(new) + 1) * old // (2 * new), axis=axis)
        return frames
    if frames.dtype.name not in ("uint8", "float32"):
        frames = tf.cast(frames, tf.float32)
    if op.method == "bilinear" and not op.antialias:
        return tf.raw_ops.ResizeBilinear(images=frames, size=size, half_pixel_centers=True)
    # Not ResizeBicubic, which rounds its weights to a table.
    frames = tf.raw_ops.ScaleAndTranslate(
        images=frames,
        size=size,
        scale=tf.cast(size, tf.float32) / tf.cast(tf.shape(frames)[1:3], tf.float32),
        translation=[0.0, 0.0],
        kernel_type="triangle" if op.method == "bilinear" else "keyscubic",
        antialias=op.antialias,
    )
    ends = images.note.range
    if ends is None and images.dtype.is_integer:
        ends = images.dtype.min, images.dtype.max
    if ends is None:
        return frames
    # A cubic overshoots at edges, and sums of weights by a rounding.
    return tf.clip_by_value(frames, float(np.min(ends[0])), float(np.max(ends[1])))


def _resampled(
    op: _Resizing,
    images: Images,
    sides: Sequence[Any],
    *,
    boxes: tf.Tensor | None = None,
    crop: Sequence[int] | None = None,
) -> tf.Tensor:
    """Returns each image, or its box, resized to `sides`, then cut to its central `crop`.

    A side is an int, or a tensor with one for each row; without `crop` the result is then padded.
    """
    dtype = images.dtype if images.key in op.nearest else tf.float32
    varies = any(map(tf.is_tensor, sides))
    final = crop or [tf.reduce_max(side) if tf.is_tensor(side) else side for side in sides]
    shape = [images.frames, *final, images.channels]
    corner = [(side - kept) // 2 for side, kept in zip(sides, final, strict=True)]

    if isinstance(images, Pixels) and not images.padded and boxes is None:
        frames = tf.reshape(images.value, [images.rows * images.frames, *images.sides, shape[-1]])
        if tuple(sides) != images.sides:
            frames = _resized(op, images, frames, sides)
        frames = frames[:, corner[0] : corner[0] + final[0], corner[1] : corner[1] + final[1]]
        return tf.reshape(tf.cast(frames, dtype), [images.rows, *shape])

    sizes = images.per_row(*sides) if varies else tf.constant(sides)
    starts = images.per_row(0, *corner, 0) if crop else None

    def one(row: tf.Tensor) -> tf.Tensor:
        frames = images.row(row, None if boxes is None else at(boxes, row))
        frames = _resized(op, images, frames, at(sizes, row) if varies else sizes)
        if crop:
            return tf.slice(frames, at(starts, row), [-1, *crop, -1])
        return padded_to(frames, {1: final[0], 2: final[1]}) if varies else frames

    plain = op.method == "bilinear" and not op.antialias and images.key not in op.nearest
    if plain and (crop or not varies) and isinstance(images, rendering.Hosted) and images.resamples:
        return images.resampled(boxes, sides, corner, final, one)
    return stack_rows(one, images.rows, dtype, shape)


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class _Resizing(BuiltIn):
    nearest: Keys = ()
    interpolate: Keys = dataclasses.field(default=(), compare=False)  # It changes no value.
    method: str = "bilinear"
    antialias: bool = False

    @property
    def _keys(self) -> Sequence[str]:
        return vars(self).get("keys") or [vars(self)["key"]]

    def _check_arguments(self) -> None:
        if self.method not in ("bilinear", "bicubic"):
            raise self._refuse(
                "method must be 'bilinear' or 'bicubic'. For the nearest pixel, name the feature "
                "in nearest."
            )
        for field in ("nearest", "interpolate"):
            for key in {*getattr(self, field)} - {*self._keys}:
                raise self._refuse(f"{field} names {key!r}; name it in keys too.")

    def _put(
        self,
        batch: Batch,
        images: Images,
        sides: Sequence[Any],
        *,
        boxes: tf.Tensor | None = None,
        crop: Sequence[int] | None = None,
    ) -> Batch:
        """Returns `batch` with `images` as `_resampled` gives them."""
        key, changes = images.key, labels.interpolated(self, batch, images, self._keys)
        batch = labels.resized_beside(self, batch, key)
        if crop and tied.following(batch, key):
            corner = [(side - kept) // 2 for side, kept in zip(sides, crop, strict=True)]
            batch = tied.cropped(batch, images, [*corner, *crop], sides)
        elif boxes is not None and tied.following(batch, key):
            batch = tied.cropped(batch, images, tf.unstack(boxes, axis=1), images.sides)
        value = _resampled(self, images, sides, boxes=boxes, crop=crop)
        return images.put(batch, value, (None, None) if crop else sides, **changes)

    def _pixels(self, batch: Batch, key: str) -> Pixels:
        images = Pixels(self, batch, key)
        height, width = images.sides
        images.require(self, (height < 1) | (width < 1), [". Leave it out with source.filter."])
        return images


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class _Decoding(_Resizing):
    channels: int = 3
    dtype: str | None = None
    palette: str | None = None
    orient: bool = False

    def _check_arguments(self) -> None:
        super()._check_arguments()
        if self._int("channels", self.channels) not in (1, 3, 4):
            raise self._refuse("channels must be 1 (grey), 3 (RGB) or 4 (RGBA).")
        self._set(dtype=None if self.dtype is None else self._dtype(self.dtype))
        self._choice("dtype", "uint8", "uint16")
        self._choice("palette", "indices", "colors")
        if self.palette == "indices" and self.channels != 1:
            raise self._refuse("a palette's indices are one channel. Give channels=1.")

    def _encoded(self, batch: Batch, key: str) -> Encoded:
        palette = self.palette or ("indices" if key in self.nearest else None)
        decoder = Decoder(key, self.channels, self.dtype, palette)
        return rendering.files(self, batch, decoder, self.orient)

    def _images(self, batch: Batch, key: str) -> Images:
        if self._get(batch, key).dtype == tf.string:
            return self._encoded(batch, key).measured()
        decodes_none = all(batch[other].dtype != tf.string for other in self._keys)
        images = self._pixels(batch, key)
        if decodes_none and self.channels not in (3, images.channels):
            raise self._refuse(
                f"{key!r} is decoded already, so channels={self.channels} would do nothing. Leave "
                "it out, or have the source keep the image as bytes."
            )
        if self.orient and decodes_none:
            raise self._refuse(
                f"{key!r} is decoded already, and pixels have no EXIF orientation. Give orient to "
                "the op that decodes it, or have the source keep it as bytes."
            )
        return images


@dataclasses.dataclass(frozen=True, repr=False)
class DecodeImage(_Decoding, OfKey):
    """Decodes a JPEG, PNG, GIF or BMP file in each example, to 1, 3 or 4 `channels`.

    The result is uint8, padded, with its heights and widths in `_length_x`. With `size`, each
    image is resized as by `Resize`, whose `nearest` and `interpolate` apply. A window of files
    becomes (frames, height, width, channels).

    Attributes:
        dtype: "uint16" keeps the values of 16-bit PNGs and all other files. "uint8" keeps the top
            8 bits. None: a 16-bit PNG is an error.
        palette: Whether one channel holds a palette file's "indices" or the grey of its "colors".
            None: the feature's name decides, or it is an error where the two differ.
        orient: Whether to turn each image upright, as its EXIF orientation says.
    """

    channels: int = 3
    size: Size | None = None

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        given = self._ranked(batch, self.key)
        if given.dtype == tf.string and given.shape.rank == 2 and (given.shape[1] or 0) > 1:
            return self._window(batch, seeds)
        files = self._encoded(batch, self.key)
        if self.size is not None:
            return self._put(batch, files, self._size("size", self.size))
        height, width = map(tf.reduce_max, files.measured().sides)
        value = stack_rows(
            lambda row: padded_to(files.row(row), {1: height, 2: width}),
            files.rows,
            files.dtype,
            [1, height, width, self.channels],
        )
        return files.put(batch, value, files.sides)

    def _window(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        """Decodes a fixed number of files in each example as one batch, and makes them frames."""
        key, files = self.key, batch[self.key]
        shape = sizes_of(files)
        # A window that was padded with zeros has empty strings there, which become black frames.
        real = tf.not_equal(files, b"") | batch.get(valid_key(key), tf.constant(True))
        places = tf.cast(tf.where(real), tf.int32)
        with rendering.of_rows(places[:, 0]):
            flat = self({key: tf.gather_nd(files, places)}, tf.gather(seeds, places[:, 0]))
        value = tf.scatter_nd(places, flat[key], [*shape, *sizes_of(flat[key])[1:]])
        value.set_shape([*files.shape, *flat[key].shape[1:]])
        sizes = {}
        if length_key(key) in flat:
            each = tf.scatter_nd(places, flat[length_key(key)], [*shape, 2])
            sides = tf.reduce_max(each, axis=1)
            alike = tf.reduce_all(tf.equal(each, sides[:, None]) | ~real[..., None])
            problem = f"{self!r}: a window's frames differ in size. Give size=."
            sizes = dict(enumerate(tf.unstack(checked(sides, alike, problem), axis=1), 2))
        note = note_of(flat, key)
        changes = {"range": note.range, "blended": note.blended, "doubt": note.doubt}
        return padding.put(batch, key, value, sizes, plane=(2, 3), **changes)


@dataclasses.dataclass(frozen=True, repr=False)
class Resize(_Resizing, ToSize):
    """Resizes images to `size` (height, width), as float32 in the range that they had.

    Those of `keys` that `nearest` names, such as segmentations, take the nearest pixel instead
    and keep their dtype. Integers that may be classes are refused unless `nearest` or
    `interpolate` names them. `axes` are an example's axes of height and width. `method` is
    "bilinear" or "bicubic", and with `antialias` they shrink as Pillow's do.
    """

    method: str = "bilinear"  # Named again, as this op also takes these two by position.
    antialias: bool = False

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        labels.require_pictures(self, batch, self.keys)
        for key in self.keys:
            batch = self._put(batch, self._pixels(batch, key), self._size("size", self.size))
        return batch


@dataclasses.dataclass(frozen=True, repr=False)
class ResizeShortSide(_Decoding):
    """Resizes so that the short side is `size` and the long one ceil(long * size / short).

    With `crop`, only that much of the centre is kept, and the shape is static. Encoded images are
    decoded as by `DecodeImage`. The other arguments and the result are as for `Resize`.
    """

    keys: Keys
    size: int
    _: dataclasses.KW_ONLY
    crop: Size | None = None
    axes: Plane | None = None

    def _check_arguments(self) -> None:
        super()._check_arguments()
        self._set(size=self._int("size", self.size, most=_MOST_SHORT_SIDE))
        if self.crop is not None and np.max(self.crop) > self.size:
            raise self._refuse("the crop would not fit every image; give one of at most size.")

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        crop = None if self.crop is None else self._size("crop", self.crop)
        labels.require_pictures(self, batch, self.keys)
        batch = labels.left_behind(self, batch, self.keys) if crop else batch
        for key in self.keys:
            images = self._images(batch, key)
            remedy = f", and would become over {_LONGEST:,} long. Leave it out with source.filter."
            height, width = self._sides(images)
            images.require(self, (height > _LONGEST) | (width > _LONGEST), [remedy])
            # Anew, from the checked sides, so that nothing is allocated before the check.
            sides = [tf.cast(n, tf.int32) if tf.is_tensor(n) else n for n in self._sides(images)]
            batch = self._put(batch, images, sides, crop=crop)
        return batch

    def _sides(self, images: Images) -> list[Any]:
        varies = any(map(tf.is_tensor, images.sides))
        old = [tf.cast(side, tf.int64) if varies else side for side in images.sides]
        short = tf.maximum(tf.minimum(*old), 1) if varies else min(old)
        # In integers: in floats, 187 * (48 / 187) is above 48.
        return [(side * self.size + short - 1) // short for side in old]


@dataclasses.dataclass(frozen=True, repr=False)
class RandomResizedCrop(_Decoding, ToSize):
    """Resizes a random box of each image to `size`, with one box for all of `keys`.

    Of an encoded JPEG, only the box is decoded. Other arguments are those of `Resize` and
    `DecodeImage`.

    Attributes:
        scale: The box's share of the area is uniform in this range.
        ratio: Its width over its height is log-uniform in this range.
        short_side: Evaluation resizes the short side to this and keeps the centre. None: 8/7 of
            `size`, which is 256 for 224.
    """

    _: dataclasses.KW_ONLY
    scale: Sequence[float] = (0.08, 1.0)
    ratio: Sequence[float] = (3 / 4, 4 / 3)
    short_side: int | None = None

    _random = True

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_rectangles(self)
        if self.short_side is not None:
            least = int(np.max(self.size))
            side = self._int("short_side", self.short_side, least=least, most=_MOST_SHORT_SIDE)
            self._set(short_side=side)

    def for_evaluation(self) -> Op:
        short_side = self.short_side or max(self._size("size", self.size)) * 8 // 7
        shared = {field.name: getattr(self, field.name) for field in dataclasses.fields(_Decoding)}
        return ResizeShortSide(self.keys, short_side, crop=self.size, axes=self.axes, **shared)

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        batch = labels.left_behind(self, batch, self.keys, masks=True)
        views = [self._images(batch, key) for key in self.keys]
        require_aligned(self, views)
        boxes = self._boxes(views[0].per_row(*views[0].sides), seeds)
        for images in views:
            batch = self._put(batch, images, self._size("size", self.size), boxes=boxes)
        return batch

    def _boxes(self, sides: tf.Tensor, seeds: tf.Tensor) -> tf.Tensor:
        """Returns (top, left, height, width) for each (height, width)."""
        chances = tf.cast(draws.uniform(seeds, [_ATTEMPTS + 1, 2]), tf.float64)
        tried, sides = rectangles(self, sides, chances[:, 1:], _RATIOS), tf.cast(sides, tf.float64)
        (height, width), (narrowest, widest) = tf.split(sides, 2, axis=1), self.ratio
        # The largest box of an allowed ratio always fits.
        largest = tf.minimum(sides, tf.concat([width / narrowest, height * widest], 1))
        tried = tf.maximum(tf.round(tf.concat([tried, largest[:, None]], 1)), 1)
        fits = tf.reduce_all(tried <= sides[:, None], axis=2)
        chosen = tf.reduce_min(tf.where(fits, tf.range(_ATTEMPTS + 1), _ATTEMPTS), axis=1)
        size = tf.gather(tried, chosen, batch_dims=1)
        central = tf.equal(chosen, _ATTEMPTS)[:, None]
        corner = tf.where(central, (sides - size) / 2, chances[:, 0] * (sides - size + 1))
        return tf.cast(tf.concat([corner, size], 1), tf.int32)
