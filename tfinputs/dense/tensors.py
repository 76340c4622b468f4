"""Pads and unpads dense batches in TensorFlow, and reads bytes as numbers."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tfinputs._tf import tf
from tfinputs.dense.graph import sizes_of
from tfinputs.spec import Batch, Feature, length_key, varying_axes

Sizes = dict[int, Any]  # From an axis of the batch to an int32 tensor: each row's size along it.
Shape = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class Padded:
    """Items of `shape` along a first axis, zero-padded.

    `sizes` is int32 (items, varying axes), or None if no axis varies.
    """

    values: tf.Tensor
    shape: Shape
    sizes: tf.Tensor | None = None

    def at(self, row: tf.Tensor) -> tf.Tensor:
        """Returns one item without its padding."""
        sizes = None if self.sizes is None else tf.gather(self.sizes, row)
        return unpadded(tf.gather(self.values, row), self.shape, sizes)

    def named(self, name: str) -> Batch:
        """Returns the items as one feature of a dense batch."""
        if self.sizes is None:
            return {name: self.values}
        lengths = self.sizes[:, 0] if self.shape.count(None) == 1 else self.sizes
        return {name: self.values, length_key(name): lengths}


def filled(value: tf.Tensor, sizes: Sizes, filler: Any = None) -> tf.Tensor:
    """Returns `value` with zeros, or with `filler`, wherever it is padding."""
    if not sizes:
        return value
    shape, real = sizes_of(value), None
    for axis, lengths in sizes.items():
        places = tf.reshape(tf.range(shape[axis]), [-1] + [1] * (len(shape) - axis - 1))
        inside = places < lengths[(..., *[None] * (len(shape) - lengths.shape.rank))]
        real = inside if real is None else real & inside
    result = tf.where(real, value, tf.zeros([], value.dtype) if filler is None else filler)
    result.set_shape(value.shape)
    return result


def padded_to(value: tf.Tensor, sizes: Mapping[int, Any], filler: Any = None) -> tf.Tensor:
    """Returns `value` with zeros, or `filler`, added up to `sizes` along their axes."""
    shape = sizes_of(value)
    widths = [[0, sizes[axis] - have if axis in sizes else 0] for axis, have in enumerate(shape)]
    filler = tf.zeros([], value.dtype) if filler is None else filler
    result = tf.pad(value, widths, constant_values=filler)
    wanted = [sizes.get(axis, have) for axis, have in enumerate(shape)]
    result.set_shape([size if isinstance(size, int) else None for size in wanted])
    return result


def unpadded(value: tf.Tensor, shape: Sequence[int | None], sizes: tf.Tensor | None) -> tf.Tensor:
    """Returns one row cut to its real `sizes`, one for each None in `shape`."""
    if sizes is None:
        return value
    real = iter(tf.unstack(sizes, shape.count(None)))
    return value[tuple(slice(next(real) if size is None else None) for size in shape)]


def split_rows(values: tf.Tensor, lengths: tf.Tensor, size: Any = None) -> tf.Tensor:
    """Returns `values` cut into rows of `lengths`, padded to `size` or else to the longest."""
    splits = tf.concat([[0], tf.cumsum(lengths)], axis=0)
    return tf.raw_ops.RaggedTensorToTensor(
        shape=tf.concat([[-1, -1 if size is None else size], tf.shape(values)[1:]], axis=0),
        values=values,
        default_value=tf.zeros([], values.dtype),
        row_partition_tensors=[splits],
        row_partition_types=["ROW_SPLITS"],
    )


def trimmed(spec: Mapping[str, Feature], batch: Batch) -> Batch:
    """Returns a dense batch padded no further than its own longest rows."""
    batch = dict(batch)
    for name, feature in spec.items():
        if axes := varying_axes(feature):
            longest = tf.reduce_max(tf.reshape(batch[length_key(name)], [-1, len(axes)]), axis=0)
            shape = [-1, *feature.shape]  # The axis of rows is kept whole, as a fixed one is.
            batch[name] = unpadded(batch[name], shape, longest)
    return batch


def decode_raw(strings: tf.Tensor, dtype: tf.DType, length: Any = None) -> tf.Tensor:
    """Returns the little-endian numbers whose memory is `strings`, as one vector.

    The strings must be equally long, or else each is padded with zeros to `length` bytes.
    """
    # Read as uint8 first, because TensorFlow's kernel lacks several types, such as uint32.
    data = tf.io.decode_raw(strings, tf.uint8, fixed_length=length)
    if dtype == tf.bool:
        return tf.reshape(tf.not_equal(data, 0), [-1])
    return tf.bitcast(tf.reshape(data, [-1] + [dtype.size] * (dtype.size > 1)), dtype)


def text_at(strings: tf.Tensor, start: Any, count: int) -> tf.Tensor:
    """Returns up to `count` bytes of each string, from one `start` or from one for each.

    A single `start` beyond a string's end is an error.
    """
    if not (tf.is_tensor(start) and start.shape.rank):
        return tf.strings.substr(strings, start, count)
    start = tf.minimum(start, tf.cast(tf.strings.length(strings), start.dtype))
    pieces = tf.strings.substr(strings, start, tf.zeros_like(start) + count)
    return tf.ensure_shape(pieces, strings.shape)


def has_at(strings: tf.Tensor, start: Any, text: bytes) -> tf.Tensor:
    return tf.equal(text_at(strings, start, len(text)), text)


def bytes_at(strings: tf.Tensor, start: Any, count: int) -> tf.Tensor:
    """Returns `text_at` as uint8 along a new last axis, with zeros beyond a string's end."""
    data = tf.io.decode_raw(text_at(strings, start, count), tf.uint8, fixed_length=count)
    data.set_shape(strings.shape.concatenate([count]))
    return data


def as_numbers(data: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the bytes on the last axis as a little-endian and as a big-endian int64."""
    data, weights = tf.cast(data, tf.int64), [256**place for place in range(data.shape[-1])]
    return tf.reduce_sum(data * weights, -1), tf.reduce_sum(data * weights[::-1], -1)
