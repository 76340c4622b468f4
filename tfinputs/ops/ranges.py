"""The range of a feature's values, for ops that take 0 to 255 unless they are told another."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tfinputs._tf import tf
from tfinputs.dense.graph import checked
from tfinputs.ops import padding
from tfinputs.ops.base import Assumed, BuiltIn
from tfinputs.ops.notes import note_of, replaced
from tfinputs.spec import Batch


class Assumption(NamedTuple):
    """Floats that an op has taken to run from 0 to 255, and its `argument` for another range."""

    op: BuiltIn
    key: str
    argument: str
    values: tf.Tensor


class Suspicion(NamedTuple):
    """A `refusal` to raise if `test()`, a bool in the graph of `values`, holds for a sample."""

    refusal: str
    test: Callable[[], tf.Tensor]
    values: tf.Tensor


_RECORD: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("assumptions")


def record(doubt: Assumption | Suspicion) -> None:
    _RECORD.get([]).append(doubt)


@contextlib.contextmanager
def recorded() -> Iterator[list[Assumption | Suspicion]]:
    """Gives a list that gains all that ops on this thread leave for a sample to settle."""
    token = _RECORD.set([])
    try:
        yield _RECORD.get()
    finally:
        _RECORD.reset(token)


def of_input(op: Any, batch: Batch, *, by_channel: bool = False) -> tuple[Batch, Any]:
    """Returns the batch, and the range of an op's `key`: its `value_range`, or else the known one.

    If none is known, that is 0 to 255, and the batch is checked. Only `by_channel` may the ends be
    arrays, with a number for each channel.
    """
    op._numeric(batch, key := op.key)
    if not isinstance(op.value_range, Assumed):
        return batch, op.value_range
    if (ends := note_of(batch, key).range) is None:
        return replaced(batch, key, as_bytes(op, batch, key, "value_range")), (0, 255)
    if by_channel:
        return batch, ends
    if np.ptp(ends[0]) or np.ptp(ends[1]):
        raise op._refuse(
            f"after ops.Normalize, each channel of {key!r} has a range of its own, so no "
            "value_range fits. Put this op before that one."
        )
    return batch, (float(np.min(ends[0])), float(np.max(ends[1])))


def as_bytes(op: BuiltIn, batch: Batch, key: str, argument: str) -> tf.Tensor:
    """Returns a feature of unknown range, which `op` takes to run from 0 to 255.

    Integers are checked in each batch. Floats are only recorded, since one batch of dark images
    looks like values from 0 to 1. `tfinputs.value_ranges` judges them from a sample.
    """
    value, real = batch[key], padding.zeroed(batch, key)
    if value.dtype.is_floating:
        record(Assumption(op, key, argument, real))
        return value
    low, high = (tf.cast(end(real), tf.float32) for end in (tf.reduce_min, tf.reduce_max))
    return checked(
        value,
        (low >= 0) & (high <= 255),
        *(f"{op!r}: a batch of the {value.dtype.name} feature {key!r} runs from ", low, " to "),
        *(high, f", which does not look like 0 to 255. Give its range as {argument}."),
    )
