"""Decodes the features that a schema declares as images."""

from __future__ import annotations

import functools

from tfinputs._tf import check, tf
from tfinputs.sources.tfrecord.schema import Field
from tfinputs.spec import Batch, length_key, varying_axes


def _decoded(field: Field, encoded: tf.Tensor, place: tf.Tensor) -> tf.Tensor:
    """Returns one image in its declared shape."""
    shape = field.feature.shape[-3:]
    start = tf.strings.substr(encoded, 0, 3)
    known = tf.reduce_any(tf.equal(start, [b"\xff\xd8\xff", b"\x89PN"]))
    with tf.control_dependencies([check(known, *field.misfit(place, "no JPEG or PNG"))]):
        image = tf.raw_ops.DecodeImage(
            contents=encoded,
            channels=shape[2] if len(shape) == 3 else 1,
            dtype=tf.as_dtype(field.feature.dtype),
            expand_animations=False,
        )
    sizes = tf.unstack(tf.shape(image), 3)
    fits = tf.reduce_all(
        [True] + [tf.equal(size, want) for size, want in zip(sizes, shape, strict=False) if want]
    )
    found = "the shape (", sizes[0], ", ", sizes[1], ", ", sizes[2], ")"
    with tf.control_dependencies([check(fits, *field.misfit(place, *found))]):
        return tf.identity(image) if len(shape) == 3 else image[:, :, 0]


def _of_one_size(field: Field, encoded: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    spec = tf.TensorSpec(field.feature.shape[-3:], field.feature.dtype)
    # Eagerly, map_fn cannot shape a result of no rows, and warns about running in parallel.
    if tf.executing_eagerly() and not len(encoded):
        return tf.zeros([0, *spec.shape], spec.dtype)
    if not tf.executing_eagerly() and len(field.feature.shape) < 4:  # Frames may number 0.
        # One kernel for the batch: for small images, the loop below costs as much as decoding.
        one = tf.function(functools.partial(_decoded, field), autograph=False)
        body = one.get_concrete_function(*[tf.TensorSpec((), tf.string)] * 2)
        return tf.raw_ops.MapDefun(
            arguments=[encoded, places],
            captured_inputs=[],
            output_types=[spec.dtype],
            output_shapes=[spec.shape],
            f=body,
        )[0]
    return tf.map_fn(
        lambda pair: _decoded(field, *pair), (encoded, places), fn_output_signature=spec
    )


def _of_any_size(field: Field, encoded: tf.Tensor, places: tf.Tensor) -> Batch:
    shape, count = field.feature.shape, tf.size(encoded)

    def decode(row: tf.Tensor, images: tf.TensorArray, sizes: tf.TensorArray) -> tuple:
        image = _decoded(field, encoded[row], places[row])
        return row + 1, images.write(row, image), sizes.write(row, tf.shape(image))

    _, images, sizes = tf.while_loop(
        lambda row, *_: row < count,
        decode,
        (
            0,
            tf.TensorArray(tf.as_dtype(field.feature.dtype), count, infer_shape=False),
            tf.TensorArray(tf.int32, count, element_shape=[len(shape)]),
        ),
    )
    sizes = sizes.stack()
    largest = tf.reduce_max(sizes, axis=0)

    def padded(row: tf.Tensor) -> tf.Tensor:
        lacking = largest - sizes[row]
        return tf.pad(images.read(row), tf.stack([tf.zeros_like(lacking), lacking], axis=1))

    dense = tf.map_fn(padded, tf.range(count), fn_output_signature=images.dtype)
    axes = varying_axes(field.feature)
    lengths = tf.gather(sizes, axes[0] if len(axes) == 1 else axes, axis=1)
    return {field.name: dense, length_key(field.name): lengths}


def decode(field: Field, batch: Batch, places: tf.Tensor) -> Batch:
    """Returns the feature's images as a dense batch. `places` name the records, for errors."""
    encoded, shape = batch[field.name], field.feature.shape
    if len(shape) < 4 and None in shape:
        return _of_any_size(field, encoded, places)
    if len(shape) < 4:
        return {field.name: _of_one_size(field, encoded, places)}
    rows, frames = tf.unstack(tf.shape(encoded))
    lengths = batch[length_key(field.name)] if field.varies else tf.fill([rows], frames)
    real = tf.cast(tf.where(tf.sequence_mask(lengths, frames)), tf.int32)
    images = _of_one_size(field, tf.gather_nd(encoded, real), tf.gather(places, real[:, 0]))
    return {field.name: tf.scatter_nd(real, images, [rows, frames, *shape[1:]])}
