"""One view of a feature as images, be it arrays, padded arrays, video or encoded files."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from tfinputs._tf import tf
from tfinputs.dense.decoder import Decoder
from tfinputs.dense.graph import checked, first, row_count, sizes_of
from tfinputs.dense.rows import stack_rows
from tfinputs.ops import exif, layout, padding
from tfinputs.ops.base import BuiltIn
from tfinputs.ops.notes import Note, note_of
from tfinputs.ops.raw import encoded
from tfinputs.spec import Batch


class Images:
    """A feature as [rows, frames, height, width, channels].

    Frames are all the axes before the height, and channels all those after the width. So a still
    image is one frame, and an image with its channels first is one grey frame for each channel.
    """

    key: str
    dtype: tf.DType
    rows: Any
    frames: Any
    channels: Any
    grey: bool  # Whether it has one channel, wherever its channels are.
    note: Note
    # The real height and width: each an int, or int32 with one for each row.
    sides: tuple[Any, Any]
    axes = 1, 2  # Those of height and width in the feature, and the sizes before and after them.
    before: Sequence[Any] = ()
    after: Sequence[Any]
    sizes: Mapping[int, Any] = {}  # Each row's real size along the feature's padded axes.

    def row(self, row: tf.Tensor, box: tf.Tensor | None = None) -> tf.Tensor:
        """Returns a row's frames: all that is real, or the box (top, left, height, width)."""
        raise NotImplementedError

    def put(
        self, batch: Batch, value: tf.Tensor, sides: Sequence[Any] = (None, None), **changes: Any
    ) -> Batch:
        """Returns `batch` with this feature as `value`, and `changes` to its note.

        Of `sides`, tensors become its lengths.
        """
        sizes = {axis: size for axis, size in self.sizes.items() if axis not in self.axes}
        sizes |= {a: side for a, side in zip(self.axes, sides, strict=True) if tf.is_tensor(side)}
        value = tf.reshape(value, [self.rows, *self.before, *sizes_of(value)[2:4], *self.after])
        fill = self.note.fill if self.note.fill == 0 else None  # New padding is always zero.
        changes |= {"plane": self.axes, "fill": fill, "range": self.note.range}
        return padding.put(batch, self.key, value, sizes, **changes)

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
    """Arrays, which may be padded."""

    def __init__(self, op: BuiltIn, batch: Batch, key: str) -> None:
        self.axes, value = layout.plane_of(op, batch, key), batch[key]
        self.key, self.dtype, self.feature = key, value.dtype, value
        self.sizes, self.note = padding.measured_sizes(op, batch, key), note_of(batch, key)
        self.rows, *shape = sizes_of(value)
        height, width = shape[self.axes[0] - 1 : self.axes[1]]
        self.before, self.after = shape[: self.axes[0] - 1], shape[self.axes[1] :]
        self.frames, self.channels = math.prod(self.before), math.prod(self.after)
        static = value.shape.as_list()
        self.channels_first = not self.after and 3 in static[1 : self.axes[0]]
        self.grey = not self.channels_first and set(static[self.axes[1] + 1 :]) <= {1}
        self.value = tf.reshape(value, [self.rows, self.frames, height, width, self.channels])
        self.sides = tuple(
            self.sizes.get(axis, side if isinstance(side, int) else tf.fill([self.rows], side))
            for axis, side in zip(self.axes, (height, width), strict=True)
        )

    @property
    def padded(self) -> bool:
        return any(map(tf.is_tensor, self.sides))

    def row(self, row: tf.Tensor, box: tf.Tensor | None = None) -> tf.Tensor:
        if box is None:
            top, left, height, width = 0, 0, *(at(side, row) for side in self.sides)
        else:
            top, left, height, width = tf.unstack(box)
        frames = tf.slice(self.value, [row, 0, top, left, 0], [1, -1, height, width, -1])
        frames = tf.squeeze(frames, 0)
        frames.set_shape([self.value.shape[1], None, None, self.value.shape[4]])
        return frames


class Encoded(Images):
    """One JPEG, PNG, GIF or BMP file for each example, told by content and decoded on demand."""

    def __init__(
        self, op: BuiltIn, batch: Batch, decoder: Decoder, orient: bool, places: tf.Tensor | None
    ) -> None:
        """`places` name each row's file and record in errors, if they are known."""
        self.key, self.dtype, self.channels = decoder.name, decoder.result_dtype, decoder.channels
        self._decoder, self._files = decoder, encoded(op, batch, self.key)
        self._subject: list[Any] = [f"{op!r}: an example's {self.key!r}"]
        if places is not None:
            self._subject = [self._for_files(places, "An example"), f": the image {self.key!r}"]
        self._kinds = self._checked_kinds()
        self.rows, self.frames, self.grey = row_count(self._files), 1, self.channels == 1
        self.after, self._turns = [self.channels], exif.turns(self._files) if orient else None
        self.note = Note(range=(0, 255) if self.dtype == tf.uint8 else None)

    def _for_files(self, values: tf.Tensor, unknown: Any) -> tf.Tensor:
        """Returns a value for each row of the source, unless a user's op has made other rows."""
        rows = row_count(self._files)
        fitted = tf.concat([values, tf.fill([rows], tf.constant(unknown, values.dtype))], 0)
        return tf.where(tf.equal(tf.size(values), rows), fitted[:rows], fitted[tf.size(values) :])

    def _checked_kinds(self) -> Any:
        return self._decoder.kinds(self._files, self._subject)

    def _stored_sides(self) -> tf.Tensor:
        def sides(row: tf.Tensor) -> tf.Tensor:
            return self._decoder.sides(at(self._files, row), at(self._kinds, row))

        return stack_rows(sides, self.rows, tf.int32, [2])

    def _decoded(self, row: tf.Tensor, box: tf.Tensor | None) -> tf.Tensor:
        subject = [at(part, row) for part in self._subject]
        return self._decoder.pixels(at(self._files, row), at(self._kinds, row), subject, box)

    def measured(self) -> Encoded:
        """Sets `sides`, from the headers."""
        table = self._stored_sides()
        if self._turns is not None:
            table = tf.where(self._turns[:, :1], table[:, ::-1], table)
        height, width = tf.unstack(table, axis=1)
        self.sides = height, width
        return self

    def row(self, row: tf.Tensor, box: tf.Tensor | None = None) -> tf.Tensor:
        decode = functools.partial(self._decoded, row)
        if self._turns is None:
            return tf.expand_dims(decode(box), 0)
        sides = None if box is None else [at(side, row) for side in self.sides]
        return tf.expand_dims(exif.upright(decode, at(self._turns, row), sides, box), 0)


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
