"""Batches of arrays of unequal shape inside a graph: building, mapping and nesting them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from tfinputs._tf import tf
from tfinputs.dense.graph import checked, row_count
from tfinputs.dense.rows import map_rows
from tfinputs.dense.tensors import Padded, Shape, split_rows
from tfinputs.errors import DataError
from tfinputs.spec import Batch, Spec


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
    fits = tf.reduce_all(_fits(shapes, shape)) & tf.equal(tf.reduce_prod(shapes, axis=1), counts)
    shapes = require(fits, shapes, misfit(name))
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
    fits = tf.equal(lengths, size) if size is not None else lengths >= 0
    fits &= tf.equal(tf.reduce_sum(lengths), tf.shape(items.values)[0])
    lengths = require(fits, lengths, misfit(name))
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

    def one(row: tf.Tensor) -> list[tf.Tensor]:
        result = function({key: items.at(row) for key, items in inputs.items()})
        # A decoder's `set_shape` checks nothing, and `tf.shape` would believe it.
        shapes = {key: tf.raw_ops.Shape(input=result[key]) for key in outputs}
        return [
            require(_fits(shapes[key], feature.shape), result[key], misfit(name))
            for key, feature in outputs.items()
        ]

    count = row_count(next(iter(inputs.values())).values)
    try:
        return dict(zip(outputs, map_rows(one, count, list(outputs.values())), strict=True))
    except ValueError as error:  # How `set_shape` fails on an eager tensor.
        raise DataError(f"A record's {name!r} cannot be decoded as declared: {error}") from None
