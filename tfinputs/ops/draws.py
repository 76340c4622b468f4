"""Random numbers from row seeds, in TensorFlow: the twin of `tfinputs.hashing`, bit for bit."""

from __future__ import annotations

from typing import Any

from tfinputs import hashing
from tfinputs._tf import tf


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
