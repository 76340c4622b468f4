"""Tells from their sizes that Examples hold nothing but the features that were parsed.

Looking at their keys takes longer than parsing does, as TensorFlow copies each record three times.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tfinputs._tf import tf

_VARINT_STEPS = [0.0, *(2.0**bits for bits in range(7, 63, 7))]


def _varint_bytes(numbers: tf.Tensor) -> tf.Tensor:
    """Returns the size of each number's varint, or 0 for a negative one."""
    return tf.cast(tf.raw_ops.Bucketize(input=numbers, boundaries=_VARINT_STEPS), tf.int64)


def _framed(sizes: tf.Tensor) -> tf.Tensor:
    """Returns the sizes of protobuf fields with such contents: those, a tag and a length."""
    return sizes + 1 + _varint_bytes(sizes)


def _list_bytes(parsed: tf.RaggedTensor) -> tf.Tensor:
    values = parsed.values
    if values.dtype == tf.string:
        sizes = _framed(tf.cast(tf.strings.length(values), tf.int64))
    elif values.dtype == tf.int64:
        sizes = _varint_bytes(values) + 10 * tf.cast(values < 0, tf.int64)
    else:
        return _framed(4 * parsed.row_lengths())
    ends = tf.gather(tf.pad(tf.cumsum(sizes), [[1, 0]]), parsed.row_splits)
    totals = ends[1:] - ends[:-1]
    return totals if values.dtype == tf.string else _framed(totals)  # Numbers are packed.


def accounted_for(records: tf.Tensor, parsed: Mapping[str, tf.RaggedTensor]) -> tf.Tensor:
    """Returns whether every record is as long as protobuf would write its `parsed` features."""
    lists = tf.stack([_list_bytes(values) for values in parsed.values()])
    present = tf.stack([values.row_lengths() for values in parsed.values()]) > 0
    keys = np.array([[len(key.encode())] for key in parsed], np.int64)
    entries = _framed(_framed(tf.constant(keys)) + _framed(_framed(lists)))
    sizes = _framed(tf.reduce_sum(entries * tf.cast(present, tf.int64), axis=0))
    return tf.reduce_all(tf.equal(sizes, tf.cast(tf.strings.length(records), tf.int64)))
