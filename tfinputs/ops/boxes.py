"""Boxes that follow their image through flips, crops, resizing and affine maps."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from tfinputs._tf import tf
from tfinputs.dense.graph import checked, sizes_of
from tfinputs.dense.tensors import filled
from tfinputs.errors import ConfigError
from tfinputs.ops import padding
from tfinputs.ops.base import BuiltIn, Key, Keys, OfKey
from tfinputs.ops.images import Images, plane_of
from tfinputs.ops.notes import Tie, note_of, notes_of, replaced
from tfinputs.spec import Batch


@dataclasses.dataclass(frozen=True, repr=False)
class Boxes(OfKey):
    """Declares that a feature holds boxes in the image `of`, so that later ops move both.

    Attributes:
        format: "yxyx" or "xyxy" for two corners, "xywh" for the top left one and the sides, or
            "cxcywh" for the centre and the sides. All count from 0 to 1 across the image.
        along: The features with an entry for each box, such as its class. A box that leaves the
            image is dropped, and so are these entries. None: there seem to be none.
    """

    of: Key = "image"
    format: str = "yxyx"
    along: Keys | None = None

    def _checked(self, field: dataclasses.Field[Any], kind: str, value: Any) -> Any:
        empty = field.name == "along" and isinstance(value, (list, tuple)) and not value
        return () if empty else super()._checked(field, kind, value)

    def _check_arguments(self) -> None:
        self._choice("format", "yxyx", "xyxy", "xywh", "cxcywh")
        if self.key == self.of or {self.key, self.of} & {*(self.along or ())}:
            raise self._refuse("the boxes, `of` and `along` must be different features.")

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        value, note = self._numeric(batch, self.key), note_of(batch, self.key)
        self._get(batch, self.of)
        if note.doubt:
            raise ConfigError(f"{note.doubt} Here, put ops.Boxes before that op.")
        if value.shape.rank not in (2, 3) or value.shape[-1] != 4:
            raise self._refuse(
                f"each {self.key!r} has the shape {value.shape[1:]}. Give (boxes, 4) or (4,), with "
                "ops.Reshape or ops.Stack if need be."
            )
        value = tf.cast(padding.zeroed(batch, self.key), tf.float32)
        value = checked(
            value,
            tf.reduce_all(tf.abs(value) <= 2),  # Boxes that stick out of their image are common.
            f"{self!r}: {self.key!r} holds NaN or counts pixels. Divide it by the image's sides, "
            "with source.map or ops.ApplyPerExample.",
        )
        along = tuple(self.along or ())
        tie = Tie(self.of, self.format, along)
        cleared = {"doubt_in_pixels": None, "stranded": None, "marked": False, "fill": 0}
        batch = replaced(batch, self.key, value, tie=tie, **cleared)
        if value.shape.rank == 2:
            return batch
        self._require_all_named(batch)
        # Lists gain lengths now, so that evaluation, which may drop none, has the same features.
        count = _counts(self, batch, self.key)
        for key in (self.key, *along):
            sizes = padding.measured_sizes(self, batch, key) if key in batch else {}
            own = _counts(self, batch, key)
            problem = f"{self!r}: an example's {key!r} does not have one entry for each box."
            sizes[1] = checked(own, tf.reduce_all(tf.equal(own, count)), problem)
            batch = padding.put(batch, key, batch[key], sizes)
        return batch

    def _require_all_named(self, batch: Batch) -> None:
        """Refuses to leave out what seems to have an entry for each box."""
        family = self.key.rpartition("/")[0]
        for key, value in batch.items():
            if key.startswith("_") or key in (self.key, self.of, *(self.along or ())):
                continue
            listed = value.shape.rank in (2, 3) and value.shape[1] == batch[self.key].shape[1]
            related = family and key.rpartition("/")[0] == family
            if listed and (related or self.along is None):
                raise self._refuse(
                    f"{key!r} seems to have an entry for each box, and would no longer match once "
                    "a box is dropped. Name it in along, or leave it out with ops.Select before."
                    + ("" if related else " If it has no such entries, give along=[].")
                )


def _counts(op: BuiltIn, batch: Batch, key: str) -> tf.Tensor:
    """Returns the real size of each row's first axis."""
    if op._ranked(batch, key).shape.rank < 2:
        raise op._refuse(f"{key!r} is a scalar, not a list with an entry for each box.")
    rows, count = sizes_of(batch[key])[:2]
    return padding.measured_sizes(op, batch, key).get(1, tf.fill([rows], count))


def following(batch: Batch, image: str) -> list[str]:
    """Returns the boxes that were declared to lie in `image`."""
    return [key for key, note in notes_of(batch).items() if note.tie and note.tie.of == image]


def require_followed(batch: Batch) -> None:
    """Refuses boxes that a user's op has left behind."""
    for note in notes_of(batch).values():
        if note.stranded:
            raise ConfigError(note.stranded)


def require_none(op: BuiltIn, batch: Batch, image: str) -> None:
    for key in following(batch, image):
        raise op._refuse(
            f"the boxes {key!r} cannot follow {image!r} through this op. Put it before ops.Boxes, "
            "or leave one of the two out."
        )


def flipped(op: BuiltIn, batch: Batch, image: str, axis: int, rows: tf.Tensor) -> Batch:
    """Returns `batch` with the boxes of an image whose true `rows` are mirrored along `axis`."""
    for key in following(batch, image):
        plane = plane_of(op, batch, image, given=False)
        if axis in plane:
            ends, side = _corners(batch, key), plane.index(axis)
            low, high, turned = ends[side], ends[side + 2], rows[:, None]
            ends[side] = tf.where(turned, 1 - high, low)
            ends[side + 2] = tf.where(turned, 1 - low, high)
            batch = _put(batch, key, ends, clip=False)
    return batch


def cropped(batch: Batch, images: Images, window: Sequence[Any], sides: Any) -> Batch:
    """Returns `batch` with the boxes of images of `sides`, cut to (top, left, height, width)."""
    for key in following(batch, images.key):
        table = tf.cast(images.per_row(*window, *sides), tf.float32)
        top, left, height, width, *whole = tf.split(table, 6, axis=1)
        frames = [(whole[0], top, height), (whole[1], left, width)] * 2
        pairs = zip(_corners(batch, key), frames, strict=True)
        ends = [(end * side - start) / kept for end, (side, start, kept) in pairs]
        batch = _put(batch, key, ends)
    return batch


def warped(batch: Batch, images: Images, maps: tf.Tensor) -> Batch:
    """Returns `batch` with boxes that enclose the old ones, once `warping` has applied `maps`."""
    for key in following(batch, images.key):
        height, width = tf.split(tf.cast(images.per_row(*images.sides), tf.float32), 2, axis=1)
        a, b, down, c, d, right = tf.split(tf.reshape(maps, [-1, 6]), 6, axis=1)
        top, left, bottom, end = _corners(batch, key)
        y = tf.stack([top, top, bottom, bottom]) * height - down
        x = tf.stack([left, end, left, end]) * width - right
        # The maps lead from the result to the original, so boxes take their inverses.
        area = a * d - b * c
        places = (d * y - b * x) / (area * height), (a * x - c * y) / (area * width)
        ends = [pick(place, 0) for pick in (tf.reduce_min, tf.reduce_max) for place in places]
        batch = _put(batch, key, ends)
    return batch


def _corners(batch: Batch, key: str) -> list[tf.Tensor]:
    """Returns top, left, bottom and right, each as [rows, boxes]."""
    tie, value = note_of(batch, key).tie, batch[key]
    assert tie is not None
    columns = tf.unstack(value if value.shape.rank == 3 else tf.expand_dims(value, 1), axis=2)
    return corners_of(columns, tie.format)


def corners_of(box: Sequence[Any], form: str) -> list[Any]:
    """Returns the top, left, bottom and right of four numbers in the format `form`."""
    a, b, c, d = box
    if form == "cxcywh":
        a, b = a - c / 2, b - d / 2
    return {"yxyx": [a, b, c, d], "xyxy": [b, a, d, c]}.get(form) or [b, a, b + d, a + c]


def _put(batch: Batch, key: str, ends: Sequence[tf.Tensor], *, clip: bool = True) -> Batch:
    """Returns `batch` with boxes of new corners. With `clip`, those outside the image are gone."""
    note = note_of(batch, key)
    assert note.tie is not None
    top, left, bottom, right = (tf.clip_by_value(end, 0, 1) if clip else end for end in ends)
    columns = {
        "yxyx": [top, left, bottom, right],
        "xyxy": [left, top, right, bottom],
        "xywh": [left, top, right - left, bottom - top],
        "cxcywh": [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top],
    }[note.tie.format]
    value = tf.reshape(tf.stack(columns, 2), sizes_of(batch[key]))
    if value.shape.rank == 2:
        return replaced(batch, key, value, tie=note.tie)
    before = padding.real_sizes(batch, key)[1]
    kept = tf.sequence_mask(before, tf.shape(value)[1])
    if clip:
        kept &= (ends[0] < 1) & (ends[1] < 1) & (ends[2] > 0) & (ends[3] > 0)
    count = tf.reduce_sum(tf.cast(kept, tf.int32), axis=1)
    places = tf.range(tf.shape(value)[1])
    order = tf.argsort(tf.where(kept, places, places + tf.size(places)), axis=1)
    for name in (key, *note.tie.along) if clip else (key,):
        old, own = value if name == key else batch[name], note_of(batch, name)
        # PadOrTrim may have given this list another width than that of the boxes.
        width, sizes = tf.shape(old)[1], padding.real_sizes(batch, name)
        problem = f"{name!r} is shorter than the boxes {key!r}. Give both one length in PadOrTrim."
        old = checked(old, tf.reduce_all(sizes[1] >= before), problem)
        picks = tf.minimum(tf.pad(order, [[0, 0], [0, width]])[:, :width], width - 1)
        sizes[1] = count
        fill = tf.constant(own.fill, old.dtype) if own.fill else None
        new = filled(tf.ensure_shape(tf.gather(old, picks, batch_dims=1), old.shape), sizes, fill)
        batch = padding.put(batch, name, new, sizes, tie=own.tie, fill=own.fill or 0, marked=False)
    return batch
