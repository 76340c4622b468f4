"""The EXIF orientation of JPEG, PNG and WebP files, read in TensorFlow for a batch at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tfinputs._tf import tf
from tfinputs.dense.graph import in_dry_run
from tfinputs.dense.tensors import as_numbers, bytes_at, has_at

_ORIENTATION, _ENTRY_BYTES = 0x0112, 12
_MOST_ENTRIES = 64  # They are sorted by tag, and fewer than 30 tags come before ours.

# For each orientation: whether to swap the axes, and then to mirror the height and the width.
_TURNS = np.array(
    [[0, 0, 0]] * 2 + [[0, 0, 1], [0, 1, 1], [0, 1, 0], [1, 0, 0], [1, 0, 1], [1, 1, 1], [1, 1, 0]],
    bool,
)


def turns(files: tf.Tensor) -> tf.Tensor:
    """Returns [files, 3] bools that say how each is made upright. A broken tag counts as none."""
    start = _tiff_start(files)
    little = has_at(files, start, b"II")

    def number(data: tf.Tensor) -> tf.Tensor:
        return tf.where(little[(..., *[None] * (data.shape.rank - 2))], *as_numbers(data))

    offset = number(bytes_at(files, start + 4, 4))
    table = bytes_at(files, start + offset, 2 + _MOST_ENTRIES * _ENTRY_BYTES)
    entries = tf.reshape(table[:, 2:], [-1, _MOST_ENTRIES, _ENTRY_BYTES])
    ours = tf.equal(number(entries[:, :, :2]), _ORIENTATION)
    ours &= tf.sequence_mask(number(table[:, :2]), _MOST_ENTRIES)
    long = tf.equal(number(entries[:, :, 2:4]), 4)  # Some writers use 32 bits, not 16.
    values = tf.where(long, number(entries[:, :, 8:]), number(entries[:, :, 8:10]))
    return tf.gather(_TURNS, tf.reduce_max(values * tf.cast(ours & (values < 9), tf.int64), 1))


def upright(
    decode: Callable[[Any], tf.Tensor], turn: tf.Tensor, sides: Any, box: tf.Tensor | None
) -> tf.Tensor:
    """Returns an upright image of `sides`, or its `box`. `decode` takes a box as it is stored."""
    swap, mirror = turn[0], turn[1:]
    if box is not None:
        corner, size = box[:2], box[2:]
        box = tf.concat([tf.where(mirror, tf.stack(sides) - corner - size, corner), size], 0)
        box = tf.where(swap, tf.gather(box, [1, 0, 3, 2]), box)
    stored = decode(box)
    image = tf.transpose(stored, tf.where(swap, [1, 0, 2], [0, 1, 2]))
    image = tf.reverse(image, tf.where(mirror)[:, 0])
    image.set_shape([None, None, stored.shape[2]])
    return image


def _tiff_start(files: tf.Tensor) -> tf.Tensor:
    """Returns where each file's EXIF data starts, or else its end."""
    ends = tf.cast(tf.strings.length(files), tf.int64)
    zero = tf.zeros_like(ends)
    jpeg, png = has_at(files, zero, b"\xff\xd8"), has_at(files, zero, b"\x89PNG")

    def step(at: tf.Tensor, found: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Looks at one segment or chunk of each file."""
        head = bytes_at(files, at, 8)
        is_exif = tf.where(
            jpeg,
            has_at(files, at, b"\xff\xe1") & has_at(files, at + 4, b"Exif\0\0"),
            tf.where(png, has_at(files, at + 4, b"eXIf"), has_at(files, at, b"EXIF")),
        )
        webp_size = as_numbers(head[:, 4:])[0]
        size = tf.where(
            jpeg,
            tf.where(has_at(files, at, b"\xff\xff"), zero + 1, 2 + as_numbers(head[:, 2:4])[1]),
            tf.where(png, 12 + as_numbers(head[:, :4])[1], 8 + webp_size + webp_size % 2),
        )
        pixels = jpeg & (has_at(files, at, b"\xff\xda") | (head[:, 0] < 255))
        data = at + tf.where(jpeg, zero + 4, zero + 8)
        data += 6 * tf.cast(has_at(files, data, b"Exif\0\0"), tf.int64)
        return tf.where(is_exif | pixels, ends, at + size), tf.where(is_exif, data, found)

    if in_dry_run():
        return ends
    others = tf.where(has_at(files, zero, b"RIFF"), zero + 12, ends)
    starts = tf.where(jpeg, zero + 2, tf.where(png, zero + 8, others))
    return tf.while_loop(lambda at, _: tf.reduce_any(at < ends), step, (starts, ends))[1]
