"""Batches of arrays of unequal shape inside a graph: building, mapping and nesting them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from tfinputs._tf import tf
from tfinputs.dense.arrays import stack
from tfinputs.dense.graph import checked
from tfinputs.dense.tensors import Padded, Shape, split_rows, unpadded
from tfinputs.errors import DataError
from tfinputs.spec import Batch, Feature, Spec, length_key, varying_axes


def require(condition: tf.Tensor, value: tf.Tensor, message: str) -> tf.Tensor:
    """Returns `value`, which fails with `message` unless all of `condition` holds."""
    return checked(value, tf.reduce_all(condition), message)


def misfit(name: str) -> str:
    return f"A record's {name!r} does not fit its declared shape. Prepare the data again."


def whole_items(counts: tf.Tensor, each: int, name: str) -> tf.Tensor:
    """Returns int32 `counts / each`, or fails if one does not divide."""
    counts = tf.cast(counts, tf.int32)
    if each <= 1:
        return counts
    return require(tf.equal(counts % each, 0), counts // each, misfit(name))


def from_flat(values: tf.Tensor, counts: tf.Tensor, shape: Shape, name: str) -> Padded:
    """Returns items with one varying axis from their `values` end to end, `counts` for each."""
    axis = shape.index(None)
    fixed = [size for size in shape if size is not None]
    before, after = math.prod(fixed[:axis]), math.prod(fixed[axis:])
    lengths = whole_items(counts, before * after, name)
    runs = lengths if before == 1 else tf.reshape(tf.tile(lengths[:, None], [1, before]), [-1])
    rows = split_rows(tf.reshape(values, [tf.reduce_sum(runs), after]), runs)
    full = [tf.size(lengths), *fixed[:axis], tf.shape(rows)[1], *fixed[axis:]]
    return Padded(tf.reshape(rows, full), shape, lengths[:, None])


def from_shapes(
    values: tf.Tensor, counts: tf.Tensor, shapes: tf.Tensor, shape: Shape, name: str
) -> Padded:
    """Like `from_flat` for any number of varying axes, given each item's int32 shape."""
    sound = tf.reduce_all(_fits(shapes, shape)) & tf.equal(tf.reduce_prod(shapes, axis=1), counts)
    shapes = require(sound, shapes, misfit(name))
    longest = tf.maximum(tf.reduce_max(shapes, axis=0), [size or 0 for size in shape])
    whole = values
    for axis in reversed(range(len(shape))):  # Pad the innermost runs, then runs of those.
        runs = tf.repeat(shapes[:, axis], tf.reduce_prod(shapes[:, :axis], axis=1))
        whole = split_rows(whole, runs, longest[axis])
    axes = [axis for axis, size in enumerate(shape) if size is None]
    return Padded(whole, shape, tf.gather(shapes, axes, axis=1) if axes else None)


def _fits(shapes: tf.Tensor, shape: Shape) -> tf.Tensor:
    declared = tf.constant([-1 if size is None else size for size in shape], tf.int32)
    return tf.where(declared < 0, shapes >= 0, tf.equal(shapes, declared))


def nested(items: Padded, lengths: tf.Tensor, size: int | None, name: str) -> Padded:
    """Returns sequences of `lengths` consecutive items each; `size` is their length, if fixed."""
    sound = tf.equal(lengths, size) if size is not None else lengths >= 0
    sound &= tf.equal(tf.reduce_sum(lengths), tf.shape(items.values)[0])
    lengths = require(sound, lengths, misfit(name))
    sizes = [lengths[:, None]] if size is None else []
    if items.sizes is not None:
        sizes.append(tf.maximum(tf.reduce_max(split_rows(items.sizes, lengths), axis=1), 0))
    values = split_rows(items.values, lengths, size)
    values.set_shape([None, size, *items.shape])
    return Padded(values, (size, *items.shape), tf.concat(sizes, axis=1) if sizes else None)


def map_items(
    function: Callable[[Batch], Batch], inputs: Mapping[str, Padded], outputs: Spec, name: str
) -> dict[str, Padded]:
    """Returns `function` of each item, which it gets without padding, padded to the largest."""
    tensors = {key: (items.values, items.sizes) for key, items in inputs.items()}
    flat = [tensor for pair in tensors.values() for tensor in pair if tensor is not None]

    def one(*arguments: tf.Tensor) -> list[tf.Tensor]:
        given = iter(arguments)
        item = {
            key: unpadded(next(given), items.shape, None if items.sizes is None else next(given))
            for key, items in inputs.items()
        }
        result = function(item)
        return [result[key] for key in outputs]

    features = list(outputs.values())
    if tf.executing_eagerly():
        results = _in_python(one, flat, features, name)
    elif any(None in feature.shape for feature in features):
        results = _of_any_shape(one, flat, features, name)
    else:
        results = _of_one_shape(one, flat, features)
    return dict(zip(outputs, results, strict=True))


def _in_python(one: Any, flat: list[tf.Tensor], features: list[Feature], name: str) -> list[Padded]:
    try:
        rows = [one(*item) for item in zip(*map(tf.unstack, flat), strict=True)]
    except ValueError as error:  # How `set_shape` fails on an eager tensor.
        raise DataError(f"A record's {name!r} cannot be decoded as declared: {error}") from None
    results = []
    for i, feature in enumerate(features):
        dense = stack("x", feature, [row[i].numpy() for row in rows])
        sizes = dense.get(length_key("x"))
        if sizes is not None:
            sizes = tf.constant(sizes.reshape(-1, feature.shape.count(None)))
        results.append(Padded(tf.constant(dense["x"], feature.dtype), feature.shape, sizes))
    return results


def _unless_empty(items: tf.Tensor, run: Any, features: list[Feature]) -> list[tf.Tensor]:
    """Returns `run()`, or no items if there are none, as in a batch of empty sequences."""

    def nothing() -> list[tf.Tensor]:
        return [tf.zeros([0, *(size or 0 for size in f.shape)], f.dtype) for f in features]

    if items.shape[0]:
        return list(run())
    return tf.nest.flatten(tf.cond(tf.shape(items)[0] > 0, lambda: list(run()), nothing))


def _of_one_shape(one: Any, flat: list[tf.Tensor], features: list[Feature]) -> list[Padded]:
    signature = [tf.TensorSpec(tensor.shape[1:], tensor.dtype) for tensor in flat]
    body = tf.function(one, autograph=False).get_concrete_function(*signature)

    def run() -> list[tf.Tensor]:
        # One kernel for the batch. For small images it costs under half of `tf.map_fn`'s loop or
        # of a nested dataset, and unlike unrolling it is traced at once. It checks the shapes.
        return tf.raw_ops.MapDefun(
            arguments=flat,
            captured_inputs=body.captured_inputs,
            output_types=[tf.as_dtype(feature.dtype) for feature in features],
            output_shapes=[feature.shape for feature in features],
            f=body,
        )

    values = _unless_empty(flat[0], run, features)
    return [Padded(value, f.shape) for value, f in zip(values, features, strict=True)]


def _of_any_shape(
    one: Any, flat: list[tf.Tensor], features: list[Feature], name: str
) -> list[Padded]:
    @tf.autograph.experimental.do_not_convert
    def with_shapes(*item: tf.Tensor) -> tuple[tf.Tensor, ...]:
        values = one(*item)
        return (*values, *(tf.raw_ops.Shape(input=value) for value in values))

    def run() -> Any:
        items = tf.data.Dataset.from_tensor_slices(tuple(flat)).map(with_shapes)
        return items.padded_batch(tf.shape(flat[0], tf.int64)[0]).get_single_element()

    shapes = [Feature((len(feature.shape),), "int32") for feature in features]
    both = _unless_empty(flat[0], run, features + shapes)
    results = []
    for feature, values, real in zip(features, both, both[len(features) :], strict=False):
        # Padding would hide an item that is too small along a fixed axis.
        values = require(_fits(real, feature.shape), values, misfit(name))
        axes = varying_axes(feature)
        sizes = tf.gather(real, axes, axis=1) if axes else None
        results.append(Padded(values, feature.shape, sizes))
    return results
