"""Ways to run ops in tests."""

import io

import numpy as np
import tensorflow as tf
from PIL import Image

import tfinputs
from tfinputs import spec
from tfinputs._tf import as_error
from tfinputs.dense import arrays
from tfinputs.ops.run import run_ops


def padded(**features):
    """Returns lists of arrays as a dense batch. The axes on which they differ vary."""
    batch = {}
    for name, rows in features.items():
        rows = [np.asarray(row) for row in rows]
        shape = [
            s[0] if len(set(s)) == 1 else None for s in zip(*(r.shape for r in rows), strict=True)
        ]
        batch |= arrays.stack(name, tfinputs.Feature(shape, rows[0].dtype), rows)
    return batch


def _signature(name, batch):
    """Returns what a pipeline knows of a feature: the axes that its lengths describe are open."""
    shape = list(batch[name].shape)
    lengths = batch.get(spec.length_key(name), np.zeros((1, 0)))
    axis = 0
    for column in lengths.reshape(len(lengths), -1).T:
        axis = shape.index(column.max(), axis + 1)
        shape[axis] = None
    return tf.TensorSpec(shape, tf.as_dtype(batch[name].dtype))


def traced(ops, batch, *, training=True):
    """Returns `ops` as a graph function of a batch like `batch`, and seeds."""
    signature = {name: _signature(name, batch) for name in batch}
    seeds = tf.TensorSpec([len(next(iter(batch.values())))], tf.int64)
    function = tf.function(
        lambda b, s: dict(run_ops(ops, b, s, training=training)), autograph=False
    )
    return function.get_concrete_function(signature, seeds)


def run(ops, batch, *, training=True, seeds=None):
    """Returns a NumPy batch after `ops`, traced as in a pipeline. Row i has the seed i."""
    batch = {name: np.asarray(value) for name, value in batch.items()}
    seeds = np.arange(len(next(iter(batch.values())))) if seeds is None else seeds
    function = traced(ops, batch, training=training)
    tensors = {name: tf.constant(v, tf.as_dtype(v.dtype)) for name, v in batch.items()}
    try:
        result = function(tensors, tf.constant(seeds, tf.int64))
    except tf.errors.OpError as error:
        raise as_error(error) from None
    for name, value in result.items():
        assert function.structured_outputs[name].shape.is_compatible_with(value.shape)
    return {name: value.numpy() for name, value in result.items()}


def static_shape(ops, batch, name, **arguments):
    return traced(ops, batch, **arguments).structured_outputs[name].shape.as_list()


def strings(*values):
    return np.array(values, object)


def picture(height, width, seed=0):
    """Returns smooth RGB, which JPEG keeps well, and which differs from place to place."""
    y, x = np.mgrid[:height, :width]
    waves = [np.sin(y / (5 + c) + seed) + np.cos(x / (9 - c) + c) for c in range(3)]
    return (127.5 + 60 * np.stack(waves, -1)).astype(np.uint8)


def encode(pixels, kind="JPEG", mode="RGB"):
    file = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(file, kind, quality=98, subsampling=0)
    return file.getvalue()


def decode(file, mode="RGB"):
    return np.asarray(Image.open(io.BytesIO(file)).convert(mode))


def bilinear(image, height, width):
    """Resizes [..., height, width, channels] in NumPy: half-pixel centres, no antialiasing."""
    image = image.astype(np.float64)
    for axis, new in ((-3, height), (-2, width)):
        old = image.shape[axis]
        centres = np.clip((np.arange(new) + 0.5) * old / new - 0.5, 0, old - 1)
        weights = np.maximum(1 - np.abs(centres[:, None] - np.arange(old)), 0)
        image = np.moveaxis(np.tensordot(weights, image, (1, axis)), 0, axis)
    return image
