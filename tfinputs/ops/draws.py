"""Random numbers from row seeds, in TensorFlow: the twin of `tfinputs.hashing`, bit for bit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfinputs import hashing
from tfinputs._tf import tf
from tfinputs.errors import check_int
from tfinputs.ops.base import MOST_VALUES, unconverted

_LANES = 8  # The float64 values in the widest vector register.


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _shift_right(values: tf.Tensor, bits: int) -> tf.Tensor:
    # int64 has kernels everywhere and wraps like uint64, but its shift copies the sign bit.
    return tf.bitwise.bitwise_and(tf.bitwise.right_shift(values, bits), 2 ** (64 - bits) - 1)


def fold(seeds: tf.Tensor, value: Any) -> tf.Tensor:
    """Returns new int64 seeds from `seeds` and an int or int64 tensor, broadcast."""
    if isinstance(value, int):
        state = seeds + _signed((value + 1) * hashing.GAMMA)
    else:
        state = seeds + (value + 1) * _signed(hashing.GAMMA)
    state = tf.bitwise.bitwise_xor(state, _shift_right(state, 30)) * _signed(hashing.FIRST)
    state = tf.bitwise.bitwise_xor(state, _shift_right(state, 27)) * _signed(hashing.SECOND)
    return tf.bitwise.bitwise_xor(state, _shift_right(state, 31))


def _bits(seeds: tf.Tensor, shape: Sequence[int], draw: int) -> tf.Tensor:
    """Returns `shape` hashes for each seed. The one at flat position i folds in i * 2^32 + draw."""
    seeds = tf.convert_to_tensor(seeds, tf.int64)
    draw = check_int("draw", draw, least=0, most=2**63 - 1)
    if not isinstance(shape, (list, tuple)):
        shape = [shape]  # type: ignore[list-item]
    shape = [check_int(f"An axis of the drawn shape {shape}", size, least=0) for size in shape]
    check_int("The number of values to draw", math.prod(shape), least=0, most=MOST_VALUES)
    if not shape:
        return fold(seeds, draw)
    counters = tf.reshape(tf.range(math.prod(shape), dtype=tf.int64) * 2**32 + draw, shape)
    return fold(seeds[(..., *[None] * len(shape))], counters)


@unconverted
def uniform(seeds: tf.Tensor, shape: Sequence[int] = (), *, draw: int = 0) -> tf.Tensor:
    """Returns float32 values in [0, 1): for each seed, an array of `shape`.

    The same seeds give the same values. Within one op, give each call its own `draw` number.
    """
    return tf.cast(_shift_right(_bits(seeds, shape, draw), 40), tf.float32) * 2.0**-24


@unconverted
def normal(seeds: tf.Tensor, shape: Sequence[int] = (), *, draw: int = 0) -> tf.Tensor:
    """Returns float32 values of mean 0 and variance 1. The arguments are those of `uniform`."""
    bits = _shift_right(_bits(seeds, shape, draw), 12)
    count = tf.size(bits)
    # Values left over after the last whole vector would take another routine, which may round
    # differently, and which values those are depends on the batch size.
    flat = tf.pad(tf.reshape(bits, [-1]), [[0, -count % _LANES]])
    quantiles = tf.math.ndtri((tf.cast(flat, tf.float64) + 0.5) * 2.0**-52)
    result = tf.reshape(tf.cast(quantiles, tf.float32)[:count], tf.shape(bits))
    result.set_shape(bits.shape)
    return result


@unconverted
def integers(
    seeds: tf.Tensor, count: Any, shape: Sequence[int] = (), *, draw: int = 0
) -> tf.Tensor:
    """Returns int64 values in [0, count). The other arguments are those of `uniform`.

    `count` is a positive int, or a tensor of them that broadcasts against the result.
    """
    if tf.is_tensor(count) or isinstance(count, np.ndarray):
        count = tf.cast(count, tf.int64)
    else:
        count = check_int("count", count, most=2**63 - 1)
    return tf.bitwise.bitwise_and(_bits(seeds, shape, draw), 2**63 - 1) % count
