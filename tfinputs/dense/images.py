"""Decodes a feature that a source stores as image files, a batch at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfinputs._tf import tf
from tfinputs.dense import png
from tfinputs.dense.decoder import JPEG, PNG, Decoder, end_as_usual, png_sides
from tfinputs.dense.graph import checked, row_count
from tfinputs.dense.rows import map_rows
from tfinputs.dense.tensors import Padded, has_at
from tfinputs.spec import Batch, Feature, length_key

# Gives the parts of a message, from a record's place and the parts that say what it holds.
Misfit = Callable[..., Sequence[Any]]


def decode(name: str, feature: Feature, batch: Batch, places: tf.Tensor, misfit: Misfit) -> Batch:
    """Returns the files `batch[name]` as a dense batch of `feature`.

    A feature of four axes has a file for each frame. `places` name the records, for errors.
    """
    files, shape = batch[name], feature.shape
    channels = shape[-1] if len(shape) > 2 else None
    decoder = Decoder(name, channels or 1, "uint16" if feature.dtype == np.uint16 else None)
    if len(shape) < 4:
        return decode_files(decoder, files, shape, places, misfit).named(name)
    rows, frames = tf.unstack(tf.shape(files))
    lengths = batch[length_key(name)] if shape[0] is None else tf.fill([rows], frames)
    real = tf.cast(tf.where(tf.sequence_mask(lengths, frames)), tf.int32)
    files, places = tf.gather_nd(files, real), tf.gather(places, real[:, 0])
    images = decode_files(decoder, files, shape[1:], places, misfit).values
    return {name: tf.scatter_nd(real, images, [rows, frames, *shape[1:]])}


def decode_files(
    decoder: Decoder,
    files: tf.Tensor,
    shape: tuple[int | None, ...],
    places: tf.Tensor,
    misfit: Misfit,
) -> Padded:
    """Returns a vector of files as images of `shape`: (height, width), or with channels too."""
    result = tf.TensorSpec(shape, decoder.result_dtype)
    height, width = result.shape[:2]
    if tf.executing_eagerly() and result.dtype == tf.uint8 and all(shape):
        pixels = png.decode(files.numpy(), height, width, decoder.channels)
        if pixels is not None:
            return Padded(tf.constant(pixels.reshape(-1, *shape)), shape)
    subject = f": the feature {decoder.name!r}"

    def unchecked(file: tf.Tensor, kind: Any = PNG, place: Any = "") -> tf.Tensor:
        image = decoder.pixels(file, kind, [place, subject])
        return image if len(shape) == 3 else image[:, :, 0]

    def one(file: tf.Tensor, kind: Any, place: tf.Tensor) -> tf.Tensor:
        # By the header, as a small file can claim a size that would take all memory to decode.
        sides = tf.unstack(decoder.sides(file, kind), 2)
        fits = [tf.equal(side, want) for side, want in zip(sides, shape, strict=False) if want]
        found = "the shape (", sides[0], ", ", sides[1], f", {decoder.channels})"
        file = checked(file, tf.reduce_all([True, *fits]), *misfit(place, *found))
        return unchecked(file, kind, place)

    by_row = tf.executing_eagerly() or None in shape
    kinds: Any = decoder.kinds(files, [places, subject]) if by_row else None
    if tf.executing_eagerly() and all(shape) and set(kinds.numpy()) == {JPEG}:
        # Run eagerly, the branches and checks of `one` cost many times what decoding does.
        fitting = (
            tuple(tf.io.extract_jpeg_shape(f).numpy()[:2]) == shape[:2] for f in files.numpy()
        )
        if all(fitting):
            return Padded(tf.stack([unchecked(file, JPEG) for file in files.numpy()]), shape)
    if by_row:
        rows = map_rows(lambda i: [one(files[i], kinds[i], places[i])], row_count(files), [result])
        return rows[0]

    def each(function: Callable[..., tf.Tensor], *columns: tf.Tensor) -> tf.Tensor:
        # One kernel for the batch, since a step of a loop costs as much as a small image does. It
        # runs on all cores, but a row in progress holds no more than its share of the result.
        signature = [tf.TensorSpec((), column.dtype) for column in columns]
        return tf.raw_ops.MapDefun(
            arguments=columns,
            captured_inputs=[],
            output_types=[result.dtype],
            output_shapes=[result.shape],
            f=tf.function(function, autograph=False).get_concrete_function(*signature),
        )[0]

    def any_files() -> tf.Tensor:
        # Files are mostly of one kind, and a branch or a check for each would add much to a small
        # image's cost. So the sizes of PNGs are compared all at once.
        kinds = decoder.kinds(files, [places, subject])
        branches = [
            lambda: tf.zeros([0, *shape], result.dtype),  # The kernel cannot run on no files.
            lambda: each(lambda file, place: one(file, JPEG, place), files, places),
            lambda: each(unchecked, files),
            lambda: each(one, files, kinds, places),
        ]
        jpegs = tf.reduce_all(tf.equal(kinds, JPEG))
        pngs = tf.reduce_all(tf.equal(kinds, PNG)[:, None] & tf.equal(png_sides(files), shape[:2]))
        branch = tf.where([tf.size(files) < 1, jpegs, pngs, True])[0, 0]
        return tf.switch_case(tf.cast(branch, tf.int32), branches)

    # Even those checks cost a fifth as much as tiny images do. The usual header needs none.
    header = png.header_of(height, width, decoder.channels)
    usual = tf.reduce_all(has_at(files, 0, header) & end_as_usual(files))
    usual &= (tf.size(files) > 0) & (result.dtype == tf.uint8)
    pixels = tf.cond(usual, lambda: each(unchecked, files), any_files)
    return Padded(tf.ensure_shape(pixels, [files.shape[0], *shape]), shape)
