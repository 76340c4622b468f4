"""The range of a feature's values, for ops that take 0 to 255 unless they are told another."""

from __future__ import annotations

from collections.abc import Sequence

from tfinputs._tf import tf
from tfinputs.dense.graph import checked
from tfinputs.dense.tensors import filled
from tfinputs.ops import padding
from tfinputs.ops.base import BuiltIn
from tfinputs.ops.notes import note_of
from tfinputs.spec import Batch


class Assumed(tuple[int, int]):
    """The type of a range that the user did not give.

    None would not do as the default: resume states hold that default to be (0, 255).
    """


BYTES: Sequence[float] = Assumed((0, 255))


def as_bytes(op: BuiltIn, batch: Batch, key: str, argument: str) -> tf.Tensor:
    """Returns a feature of unknown range, checked to look like values from 0 to 255."""
    value = real = batch[key]
    if note_of(batch, key).fill != 0:
        real = filled(value, padding.real_sizes(batch, key))
    low, high = (tf.cast(end(real), tf.float32) for end in (tf.reduce_min, tf.reduce_max))
    if value.dtype.is_floating:
        # Noise and cubic resizing overshoot, so only what is clearly on another scale is refused:
        # values of up to about 1, values about a mean of 0, and values of more than 8 bits.
        wrong = ((high > 0) & (high < 2)) | (low < -tf.abs(high) / 2) | (high > 511)
    else:
        wrong = (low < 0) | (high > 255)
    return checked(
        value,
        ~wrong | tf.equal(tf.size(value), 0),
        *(f"{op!r}: a batch of the {value.dtype.name} feature {key!r} runs from ", low, " to "),
        *(high, f", which does not look like 0 to 255. Give its range as {argument}."),
    )
