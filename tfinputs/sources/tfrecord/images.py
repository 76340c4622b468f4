"""Decodes the features that a schema declares as images."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tfinputs._tf import check, tf
from tfinputs.ops.decoding import PNG, Decoder
from tfinputs.sources.tfrecord.schema import Field
from tfinputs.spec import Batch, length_key, varying_axes


def _decoder(field: Field) -> Decoder:
    shape, deep = field.feature.shape, field.feature.dtype.itemsize == 2
    channels = shape[-1] if len(shape) > 2 else None
    return Decoder(field.name, channels or 1, "uint16" if deep else None)


def _subject(field: Field, place: tf.Tensor) -> tuple[Any, ...]:
    return place, f": the feature {field.name!r}"


def _decoded(field: Field, encoded: tf.Tensor, kind: Any, place: tf.Tensor) -> tf.Tensor:
    """Returns one image in its declared shape."""
    shape = field.feature.shape[-3:]
    image = _decoder(field).pixels(encoded, kind, _subject(field, place))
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
    rows = encoded, _decoder(field).kinds(encoded, _subject(field, places)), places
    if tf.executing_eagerly() or len(field.feature.shape) == 4:  # Frames may number 0.
        return tf.map_fn(lambda row: _decoded(field, *row), rows, fn_output_signature=spec)

    def each(function: Callable[..., tf.Tensor]) -> tf.Tensor:
        # One kernel for the batch: for small images, a loop costs as much as decoding.
        signature = [tf.TensorSpec((), part.dtype) for part in rows]
        return tf.raw_ops.MapDefun(
            arguments=rows,
            captured_inputs=[],
            output_types=[spec.dtype],
            output_shapes=[spec.shape],
            f=tf.function(function, autograph=False).get_concrete_function(*signature),
        )[0]

    # Small images are mostly plain PNGs, and a branch for each would add a sixth to their cost.
    return tf.cond(
        tf.reduce_all(tf.equal(rows[1], PNG)),
        lambda: each(lambda file, _, place: _decoded(field, file, PNG, place)),
        lambda: each(lambda file, kind, place: _decoded(field, file, kind, place)),
    )


def _of_any_size(field: Field, encoded: tf.Tensor, places: tf.Tensor) -> Batch:
    shape, count = field.feature.shape, tf.size(encoded)
    kinds = _decoder(field).kinds(encoded, _subject(field, places))

    def decode(row: tf.Tensor, images: tf.TensorArray, sizes: tf.TensorArray) -> tuple:
        image = _decoded(field, encoded[row], kinds[row], places[row])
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
