"""Finds the masks and coordinates that an op on images would spoil, or leave behind.

What is surely wrong is refused at once. What is wrong only as a label gets a `Note.doubt`, which
`Transform` raises once it knows the labels.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from tfinputs._tf import tf
from tfinputs.dense.roles import CLASSES, PICTURE, POINTS, role_of
from tfinputs.ops import ranges
from tfinputs.ops.base import BuiltIn
from tfinputs.ops.images import Images
from tfinputs.ops.notes import note_of, replaced
from tfinputs.spec import Batch

_MOST_COORDINATES = 5  # A box and its class.
_MOST_CLASSES = 32  # In one mask. A photograph has more levels, even a small one.
_MOST_EDGES = 0.25  # The share of a mask's pixels that differ from their neighbour.
_SAMPLED = 4  # Images by which a mask is told from a photograph.


def holds_points(key: str, value: tf.Tensor) -> bool:
    """Returns whether a feature's name and shape both say that it holds coordinates."""
    if role_of(key) != POINTS or value.dtype in (tf.string, tf.bool) or not value.shape.rank:
        return False
    if re.search("(?<![a-z])(id|score|count|confidence|visibility)s?$", key):
        return False
    last = value.shape[-1] if value.shape.rank > 1 else None
    if last is None or last < 2:
        return bool(re.search("[xy]_?(min|max)", key))
    return value.shape.rank < 4 or last <= _MOST_COORDINATES


def require_pictures(op: BuiltIn, batch: Batch, keys: Sequence[str]) -> None:
    """Refuses boxes and keypoints among `keys`, whose numbers would be moved as pixels are."""
    shapes = [op._ranked(batch, key).shape[1:].as_list() for key in keys]
    large = [s for s in shapes if sum(n is None or n > _MOST_COORDINATES for n in s) > 1]
    for key, shape in zip(keys, shapes, strict=True):
        table = len(shape) == 2 and 1 < (shape[1] or 0) <= _MOST_COORDINATES and not role_of(key)
        # So narrow a picture is believed only if it has the sides of the other keys.
        apart = table and not all(_has_plane(shape, other) for other in large)
        if apart or holds_points(key, batch[key]) or note_of(batch, key).tie:
            raise op._refuse(
                f"{key!r}, of shape {tuple(shape)}, seems to hold boxes or keypoints, and this op "
                "moves only pixels. Leave it out of keys, and declare boxes with ops.Boxes before, "
                "or move both in one ops.ApplyPerExample. If it is an image, name it so with "
                "ops.Rename."
            )


def left_behind(op: BuiltIn, batch: Batch, keys: Sequence[str], *, masks: bool = False) -> Batch:
    """Returns `batch` with a doubt on what no longer matches `keys` once `op` has moved them."""
    require_pictures(op, batch, keys)
    for key, value in batch.items():
        if key in keys or key.startswith("_"):
            continue
        if tie := note_of(batch, key).tie:
            if (tie.stale and tie.of in keys) or not {tie.of, *tie.along} <= {*batch}:
                raise op._refuse(
                    f"since ops.Boxes, an op has changed the boxes {key!r} or renamed what belongs "
                    "to them. Declare them again with ops.Boxes, or put that op after this one."
                )
            continue
        if holds_points(key, value):
            problem = (
                f"the boxes or keypoints {key!r} would no longer match {keys[0]!r}. Declare boxes "
                "with ops.Boxes before, or move both in one ops.ApplyPerExample, or leave "
                f"{key!r} out with ops.Select."
            )
        elif masks and _is_mask(key, value, batch[keys[0]]):
            remedy = "Name both in keys" if hasattr(op, "keys") else "Leave this op out"
            problem = (
                f"the mask {key!r} would no longer match {keys[0]!r}. {remedy}. If it is "
                "an image of its own, name it so with ops.Rename."
            )
        else:
            continue
        batch = replaced(batch, key, value, doubt=str(op._refuse(problem)))
    return batch


def lasting_doubt(batch: Batch, key: str, value: tf.Tensor) -> str | None:
    """Returns the doubt on a mask that a user's op has made into `value`, as by renumbering it."""
    if key not in batch or holds_points(key, batch[key]):  # The op may have moved coordinates.
        return None
    old = batch[key]
    is_mask = role_of(key) == CLASSES or not old.dtype.is_floating
    return note_of(batch, key).doubt if is_mask and (value.shape.rank or 0) > 2 else None


def resized_beside(op: BuiltIn, batch: Batch, image: str) -> Batch:
    """Returns `batch` with a doubt on coordinates, which resizing spoils if they count pixels."""
    for key, value in batch.items():
        tie = note_of(batch, key).tie
        if not key.startswith("_") and holds_points(key, value) and (not tie or tie.stale):
            refusal = op._refuse(
                f"the boxes or keypoints {key!r} count pixels, and would no longer match "
                f"{image!r}. Divide them by the image's sides in ops.ApplyPerExample, or leave "
                "them out with ops.Select."
            )
            batch = replaced(batch, key, value, doubt_in_pixels=str(refusal))
    return batch


def _has_plane(plane: Sequence[int | None], shape: Sequence[int | None]) -> bool:
    """Returns whether two neighbouring axes of `shape` have the sizes of `plane`."""
    return any(list(shape[axis : axis + 2]) == list(plane) for axis in range(len(shape) - 1))


def _is_mask(key: str, value: tf.Tensor, image: tf.Tensor) -> bool:
    """Returns whether a feature seems to hold a class or a number for each pixel of `image`."""
    if (value.shape.rank or 0) < 3:
        return False
    shape, role = value.shape.as_list()[1:], role_of(key)
    if image.dtype == tf.string:
        return role == CLASSES
    plane = shape[:2] if shape[0] != 1 else shape[-2:]
    one_channel = shape in (plane, [1, *plane], [*plane, 1])
    fits = role == CLASSES or (role is None and one_channel)
    return fits and _has_plane(plane, image.shape.as_list()[1:])


def interpolated(op: Any, batch: Batch, images: Images, keys: Sequence[str]) -> dict[str, Any]:
    """Returns the changes to the note on `images`, which `op` resamples with its other `keys`.

    What seems to be a mask is refused, unless the op's `nearest` or `interpolate` names it.
    """
    key, dtype, role = images.key, batch[images.key].dtype, role_of(images.key)
    if key in op.nearest:
        return {}
    changes = {"blended": images.note.blended or images.dtype.is_integer}
    signs = role == CLASSES, images.grey  # Floats are seldom classes, so they must show both.
    if key in op.interpolate or role == PICTURE or not (all if dtype.is_floating else any)(signs):
        return changes
    refusal = op._refuse(
        f"the {dtype.name} feature {key!r} may hold classes, and interpolation would make up new "
        f"ones. Give nearest={key!r} to keep its values, or interpolate={key!r} for intensities."
    )
    if not dtype.is_floating:
        unusual = dtype.name not in ("uint8", "int16", "uint16", "string")
        if role == CLASSES or len({*keys} - {*op.nearest}) > 1 or unusual:
            raise refusal
        ranges.record(ranges.Suspicion(str(refusal), lambda: _are_patchy(images), batch[key]))
    return {**changes, "doubt": images.note.doubt or str(refusal)}


def _are_patchy(images: Images) -> tf.Tensor:
    """Returns whether the first images are patches of a few values, as masks are."""
    counts, edges = [], []
    for row in range(_SAMPLED):
        pixels = tf.reshape(tf.cast(images.row(row % images.rows), tf.int64), [-1])
        counts.append(tf.size(tf.unique(pixels)[0]))
        edges.append(tf.cast(tf.not_equal(pixels[1:], pixels[:-1]), tf.float32))
    most = tf.reduce_max(counts)
    return (
        (tf.reduce_mean(tf.concat(edges, 0)) < _MOST_EDGES) & (most > 1) & (most <= _MOST_CLASSES)
    )
