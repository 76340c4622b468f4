"""One view of a feature as images, be it arrays, padded arrays, video or encoded files."""

from __future__ import annotations

import abc
import functools
from collections.abc import Sequence
from typing import Any

from tfinputs._tf import tf
from tfinputs.ops import padding
from tfinputs.ops.base import BuiltIn, checked, first, row_count, sizes_of
from tfinputs.ops.raw import encoded
from tfinputs.spec import Batch

_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PN"
_STARTS = (_JPEG, _PNG, b"GIF", b"RIF")  # The last is WebP's. A BMP file has just "BM".


class Images(abc.ABC):
    """A feature as [rows, frames, height, width, channels]. A still image is one frame."""

    key: str
    dtype: tf.DType
    rows: Any
    frames: Any
    channels: Any
    sides: tuple[
        Any, Any
    ]  # The real height and width: each an int, or int32 with one for each row.

    @abc.abstractmethod
    def row(self, row: tf.Tensor, box: tf.Tensor | None = None) -> tf.Tensor:
        """Returns a row's frames: all that is real, or the box (top, left, height, width)."""

    @abc.abstractmethod
    def put(self, batch: Batch, value: tf.Tensor, sides: Sequence[Any] = (None, None)) -> Batch:
        """Returns `batch` with this feature as `value`. Of `sides`, tensors become its lengths."""

    def per_row(self, *columns: Any) -> tf.Tensor:
        """Returns ints, and tensors with one for each row, as the columns of an int32 table."""
        return tf.stack([tf.broadcast_to(tf.cast(c, tf.int32), [self.rows]) for c in columns], 1)

    def require(self, op: BuiltIn, wrong: Any, problem: Sequence[Any]) -> None:
        """Fails if an image is `wrong`: now for a bool, else when `sides` is used.

        The message gives that image's size, then `problem`: strings, and values for each row.
        """
        parts = [f"an image of {self.key!r} is ", self.sides[0], " x ", self.sides[1], *problem]
        if not tf.is_tensor(wrong):
            if wrong:
                raise op._refuse("".join(map(str, parts)))
            return
        parts = [first(part, wrong) if tf.is_tensor(part) else str(part) for part in parts]
        sides = checked(self.per_row(*self.sides), ~tf.reduce_any(wrong), f"{op!r}: ", *parts)
        self.sides = tuple(
            new if tf.is_tensor(old) else old
            for old, new in zip(self.sides, tf.unstack(sides, axis=1), strict=True)
        )


class Pixels(Images):
    """Examples of the shape (H, W), (H, W, C) or (T, H, W, C)."""

    def __init__(self, op: BuiltIn, batch: Batch, key: str) -> None:
        value = op._numeric(batch, key)
        if value.shape.rank not in (3, 4, 5):
            raise op._refuse(
                f"each {key!r} has the shape {value.shape[1:]}. Give (height, width), (height, "
                "width, channels) or (frames, height, width, channels); ops.Reshape can help."
            )
        self.key, self.dtype, self.feature = key, value.dtype, value
        self.sizes = padding.real_sizes(batch, key)
        self.axes = (2, 3) if value.shape.rank == 5 else (1, 2)
        self._added = {3: [1, 4], 4: [1], 5: []}[value.shape.rank]
        for axis in self._added:
            value = tf.expand_dims(value, axis)
        self.value = value
        self.rows, self.frames, height, width, self.channels = sizes_of(value)
        self.sides = tuple(
            self.sizes.get(axis, side if isinstance(side, int) else tf.fill([self.rows], side))
            for axis, side in zip(self.axes, (height, width), strict=True)
        )

    @property
    def padded(self) -> bool:
        return any(map(tf.is_tensor, self.sides))

    @functools.cached_property
    def _shape(self) -> tf.TensorShape:
        return tf.TensorShape([self.value.shape[1], None, None, self.value.shape[4]])

    def row(self, row: tf.Tensor, box: tf.Tensor | None = None) -> tf.Tensor:
        if box is None:
            top, left, height, width = 0, 0, *(at(side, row) for side in self.sides)
        else:
            top, left, height, width = tf.unstack(box)
        frames = tf.slice(self.value, [row, 0, top, left, 0], [1, -1, height, width, -1])
        frames = tf.squeeze(frames, 0)
        frames.set_shape(self._shape)
        return frames

    def put(self, batch: Batch, value: tf.Tensor, sides: Sequence[Any] = (None, None)) -> Batch:
        sizes = {axis: size for axis, size in self.sizes.items() if axis not in self.axes}
        sizes |= {a: side for a, side in zip(self.axes, sides, strict=True) if tf.is_tensor(side)}
        value = tf.squeeze(value, self._added) if self._added else value
        return padding.put(batch, self.key, value, sizes)


class Encoded(Images):
    """One JPEG, PNG, GIF or BMP file for each example, told by content and decoded on demand."""

    def __init__(self, op: BuiltIn, batch: Batch, key: str, channels: int) -> None:
        files = encoded(op, batch, key)
        starts = tf.strings.substr(files, 0, 3)
        known = tf.reduce_any(tf.equal(starts[:, None], _STARTS), 1)
        known |= tf.equal(tf.strings.substr(files, 0, 2), b"BM")
        with tf.control_dependencies([
            checked(
                starts,
                tf.reduce_all(known),
                f"{op!r}: an example's {key!r}, of ",
                first(tf.strings.length(files), ~known),
                " bytes, is not a JPEG, PNG, GIF or BMP file. Leave it out with source.filter, or "
                "use ops.DecodeRaw for bare pixels.",
            )
        ]):  # fmt: skip
            self._files = tf.identity(files)
        self._is_jpeg, self._is_png = tf.equal(starts, _JPEG), tf.equal(starts, _PNG)
        self.key, self.dtype, self.channels = key, tf.uint8, channels
        self.rows, self.frames = row_count(files), 1

    def measured(self) -> Encoded:
        """Sets `sides`, from the headers. Rare formats are decoded for it."""

        def of_other(row: tf.Tensor, file: tf.Tensor) -> tf.Tensor:
            def of_png() -> tf.Tensor:
                # The width and height follow the signature and the first chunk's length and name.
                head = tf.strings.substr(file, 0, 24)
                words = tf.io.decode_raw(head, tf.uint8, fixed_length=24)
                words = tf.bitcast(tf.reshape(tf.reverse(words, [0]), [6, 4]), tf.int32)
                return tf.ensure_shape(words[:3], [3])

            return tf.cond(
                tf.gather(self._is_png, row), of_png, lambda: tf.shape(_any(file, 3, None))
            )

        def shape(row: tf.Tensor) -> tf.Tensor:
            file = tf.gather(self._files, row)
            return tf.cond(
                tf.gather(self._is_jpeg, row),
                lambda: tf.io.extract_jpeg_shape(file),
                lambda: of_other(row, file),
            )

        height, width, _ = tf.unstack(padding.each_row(shape, self.rows, tf.int32, [3]), axis=1)
        self.sides = height, width
        return self

    def row(self, row: tf.Tensor, box: tf.Tensor | None = None) -> tf.Tensor:
        file, channels = tf.gather(self._files, row), self.channels

        def jpeg() -> tf.Tensor:
            if channels == 1:  # The decoder cannot make grey from CMYK.
                return tf.cond(
                    tf.equal(tf.io.extract_jpeg_shape(file)[2], 4),
                    lambda: _from_rgb(_jpeg(file, 3, box), 1),
                    lambda: _jpeg(file, 1, box),
                )
            return _from_rgb(_jpeg(file, 3, box), channels)

        def other() -> tf.Tensor:
            if channels == 3:
                return _any(file, 3, box)
            return tf.cond(
                tf.gather(self._is_png, row),
                lambda: _any(file, channels, box),
                lambda: _from_rgb(_any(file, 3, box), channels),
            )

        image = tf.expand_dims(tf.cond(tf.gather(self._is_jpeg, row), jpeg, other), 0)
        image.set_shape([1, None, None, channels])
        return image

    def put(self, batch: Batch, value: tf.Tensor, sides: Sequence[Any] = (None, None)) -> Batch:
        sizes = {axis: side for axis, side in enumerate(sides, 1) if tf.is_tensor(side)}
        return padding.put(batch, self.key, tf.squeeze(value, 1), sizes)


def _jpeg(file: tf.Tensor, channels: int, box: tf.Tensor | None) -> tf.Tensor:
    if box is None:
        return tf.io.decode_jpeg(file, channels)
    return tf.io.decode_and_crop_jpeg(file, box, channels)  # Skips the blocks outside the box.


def _any(file: tf.Tensor, channels: int, box: tf.Tensor | None) -> tf.Tensor:
    image = tf.raw_ops.DecodeImage(contents=file, channels=channels, expand_animations=False)
    if box is None:
        return image
    top, left, height, width = tf.unstack(box)
    return tf.slice(image, [top, left, 0], [height, width, channels])


def _from_rgb(image: tf.Tensor, channels: int) -> tf.Tensor:
    if channels == 1:
        luma = tf.reduce_sum(tf.cast(image, tf.int32) * [299, 587, 114], 2, keepdims=True)
        return tf.cast((luma + 500) // 1000, tf.uint8)
    return image if channels == 3 else tf.pad(image, [[0, 0], [0, 0], [0, 1]], constant_values=255)


def at(side: Any, row: tf.Tensor) -> Any:
    """Returns one row's value, of an int for all rows or of a tensor with one for each."""
    return tf.gather(side, row) if tf.is_tensor(side) else side


def require_aligned(op: BuiltIn, views: Sequence[Images]) -> None:
    """Fails unless the features that share one crop are equally large."""
    lead = views[0]
    for other in views[1:]:
        (height, width), remedy = other.sides, ". One crop needs one size; resize them first."
        wrong: Any = False
        for mine, theirs in zip(lead.sides, other.sides, strict=True):
            dynamic = tf.is_tensor(mine) or tf.is_tensor(theirs)
            wrong |= tf.not_equal(mine, theirs) if dynamic else mine != theirs
        lead.require(op, wrong, [f", but its {other.key!r} is ", height, " x ", width, remedy])
