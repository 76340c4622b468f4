"""Lets an op that decodes one file for each example decode a window of them."""

from __future__ import annotations

from tfinputs._tf import tf
from tfinputs.dense.graph import checked, sizes_of
from tfinputs.ops import padding, rendering
from tfinputs.ops.base import BuiltIn
from tfinputs.ops.notes import note_of
from tfinputs.spec import Batch, length_key, valid_key


def is_window(batch: Batch, key: str) -> bool:
    """Returns whether each example holds a fixed number of files, and more than one."""
    files = batch.get(key)
    is_list = files is not None and files.dtype == tf.string and files.shape.rank == 2
    return is_list and (batch[key].shape[1] or 0) > 1


def decoded(op: BuiltIn, batch: Batch, key: str, seeds: tf.Tensor) -> Batch:
    """Returns `batch` with the files `key` as (frames, height, width, channels), by `op`."""
    files = batch[key]
    shape = sizes_of(files)
    # A window that was padded with zeros has empty strings there, which become black frames.
    real = tf.not_equal(files, b"") | batch.get(valid_key(key), tf.constant(True))
    places = tf.cast(tf.where(real), tf.int32)
    with rendering.of_rows(places[:, 0]):
        flat = op({key: tf.gather_nd(files, places)}, tf.gather(seeds, places[:, 0]))
    value = tf.scatter_nd(places, flat[key], [*shape, *sizes_of(flat[key])[1:]])
    value.set_shape([*files.shape, *flat[key].shape[1:]])
    sizes = {}
    if length_key(key) in flat:
        each = tf.scatter_nd(places, flat[length_key(key)], [*shape, 2])
        sides = tf.reduce_max(each, axis=1)
        alike = tf.reduce_all(tf.equal(each, sides[:, None]) | ~real[..., None])
        sides = checked(sides, alike, f"{op!r}: a window's frames differ in size. Give size=.")
        sizes = {2: sides[:, 0], 3: sides[:, 1]}
    note = note_of(flat, key)
    changes = {"range": note.range, "blended": note.blended, "doubt": note.doubt}
    return padding.put(batch, key, value, sizes, plane=(2, 3), **changes)
