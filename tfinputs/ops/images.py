"""One view of a feature as images, be it arrays, padded arrays, video or encoded files."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs._tf import tf
from tfinputs.dense.decoder import Decoder
from tfinputs.dense.graph import checked, first, row_count, sizes_of
from tfinputs.dense.rows import stack_rows
from tfinputs.ops import exif, padding
from tfinputs.ops.base import BuiltIn
from tfinputs.ops.notes import Note, note_of
from tfinputs.ops.raw import encoded
from tfinputs.spec import Batch

_MOST_CHANNELS = 4  # An axis of up to this size is taken for channels without further evidence.


def axes_of(op: BuiltIn, batch: Batch, key: str, axes: Sequence[int]) -> list[int]:
    """Returns axes of an example, which may count from the end, as axes of the batch."""
    shape = op._ranked(batch, key).shape[1:]
    found = [axis % shape.rank + 1 for axis in axes if -shape.rank <= axis < shape.rank]
    if len(set(found)) < len(axes):
        raise op._refuse(
            f"each {key!r} has the shape {shape}. Give different axes of these {shape.rank}; the "
            "batch's axis is not counted."
        )
    return found


def plane_of(op: BuiltIn, batch: Batch, key: str, *, given: bool = True) -> tuple[int, int]:
    """Returns the batch's axes for height and width: as `given`, as noted, or by the shape."""
    shape = op._numeric(batch, key).shape[1:]
    if given and (axes := getattr(op, "axes", None)) is not None:
        height, width = axes_of(op, batch, key, axes)
        if width != height + 1:
            raise op._refuse("the width must follow the height. Use ops.Transpose first.")
        return height, width
    if plane := note_of(batch, key).plane:
        return plane
    if shape.rank not in (2, 3, 4):
        raise op._refuse(
            f"each {key!r} has the shape {shape}. Give (height, width), (height, width, channels) "
            "or (frames, height, width, channels), with ops.Reshape if need be, or give axes."
        )
    *leading, last = (math.inf if size is None else size for size in shape)
    if shape.rank == 2:
        return 1, 2
    side = min(leading[-2:])
    bands = last < side and (4 * last <= side or leading[-2] == leading[-1])
    if last <= _MOST_CHANNELS or bands:
        return shape.rank - 2, shape.rank - 1
    if min(leading[:-1]) <= _MOST_CHANNELS < leading[-1]:
        return shape.rank - 1, shape.rank
    vertical = getattr(op, "vertical", None)  # A flip takes only the axis that it mirrors.
    first, second = (p if vertical is None else p[not vertical] for p in ((-2, -1), (-3, -2)))
    raise op._refuse(
        f"each {key!r} has the shape {shape}, which does not show the axes of height and width. "
        f"For channels first or grey video, give axes={first}; for channels last, axes={second}. "
        "ops.Transpose and ops.Reshape can also put 1 or 3 channels last."
    )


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
    sides: tuple[Any, ...]
    axes: tuple[int, ...] = (1, 2)  # Those of height and width in the feature.
    before: Sequence[Any] = ()  # An example's sizes before and after those axes.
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
    """Arrays, which may be padded. With three `axes` they are volumes, and have three sides."""

    def __init__(self, op: BuiltIn, batch: Batch, key: str, axes: Sequence[int] = ()) -> None:
        self.axes, value = tuple(axes or plane_of(op, batch, key)), op._numeric(batch, key)
        self.key, self.dtype, self.feature = key, value.dtype, value
        self.sizes, self.note = padding.measured_sizes(op, batch, key), note_of(batch, key)
        start, stop, shape = self.axes[0], self.axes[-1] + 1, sizes_of(value)
        self.rows, self.before, self.after = shape[0], shape[1:start], shape[stop:]
        self.frames, self.channels = math.prod(self.before), math.prod(self.after)
        self.channels_first = not self.after and 3 in value.shape[1:start]
        self.grey = not self.channels_first and set(value.shape[stop:]) <= {1}
        self.value = tf.reshape(value, [self.rows, self.frames, *shape[start:stop], self.channels])
        self.sides = tuple(
            self.sizes.get(axis, side if isinstance(side, int) else tf.fill([self.rows], side))
            for axis, side in enumerate(shape[start:stop], start)
        )

    def like_feature(self, value: tf.Tensor) -> tf.Tensor:
        """Returns new values for all pixels in the shape of the feature."""
        return tf.ensure_shape(tf.reshape(value, sizes_of(self.feature)), self.feature.shape)

    @property
    def padded(self) -> bool:
        return any(map(tf.is_tensor, self.sides))

    def row(self, row: tf.Tensor, box: tf.Tensor | None = None) -> tf.Tensor:
        start, size = [0] * len(self.axes), [at(side, row) for side in self.sides]
        if box is not None:
            start[0], start[1], *size = tf.unstack(box)
        frames = tf.squeeze(tf.slice(self.value, [row, 0, *start, 0], [1, -1, *size, -1]), 0)
        frames.set_shape([self.value.shape[1], *[None] * len(size), self.value.shape[-1]])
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


def check_rectangles(op: Any) -> None:
    """Checks the fields `scale` and `ratio` of an op that draws rectangles."""
    op._set(scale=op._interval("scale", op.scale), ratio=op._interval("ratio", op.ratio))
    if op.scale[0] <= 0 or op.scale[1] > 1 or op.ratio[0] <= 0:
        raise op._refuse("scale must lie above 0 and up to 1, and ratio above 0.")


def rectangles(op: Any, sides: tf.Tensor, chances: tf.Tensor, steps: int) -> tf.Tensor:
    """Returns float64 heights and widths for uniform `chances`, both [rows, attempts, 2].

    Their share of the area of `sides` is in the op's `scale`. Width over height is from a table of
    `steps` through its `ratio`, since exp() may round differently from row to row.
    """
    (least, most), chances = op.scale, tf.cast(chances, tf.float64)
    table = np.geomspace(op.ratio[0], op.ratio[1], steps).astype(np.float32).astype(np.float64)
    ratios = tf.gather(table, tf.cast(chances[:, :, 0] * steps, tf.int32))
    areas = tf.reduce_prod(tf.cast(sides, tf.float64), 1, keepdims=True)
    areas *= least + (most - least) * chances[:, :, 1]
    return tf.sqrt(tf.stack([areas / ratios, areas * ratios], axis=2))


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
