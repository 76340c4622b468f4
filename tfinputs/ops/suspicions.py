"""Faults that a graph does not show, and a sample of the data does. `value_ranges` runs them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tfinputs import hashing
from tfinputs._tf import tf
from tfinputs.ops import ranges
from tfinputs.spec import Batch

_MOST_CLASSES = 32  # In one mask. A photograph has more levels, even a small one.
_MOST_EDGES = 0.25  # The share of a mask's pixels that differ from their neighbour.
_IMAGES = 4
# Rounding may depend on a row's place in its batch, and now and then tips an integer over.
_TOLERANCE, _MOST_DIFFERING = 0.01, 0.02


def of_mask(refusal: str, value: tf.Tensor, image: Callable[[tf.Tensor], tf.Tensor]) -> None:
    """Has `refusal` raised if the rows of `value` are patches of a few values, as masks are."""

    def test() -> tf.Tensor:
        counts, edges = [], []
        for row in range(_IMAGES):
            pixels = tf.reshape(tf.cast(image(row % tf.shape(value)[0]), tf.int64), [-1])
            counts.append(tf.size(tf.unique(pixels)[0]))
            edges.append(tf.cast(tf.not_equal(pixels[1:], pixels[:-1]), tf.float32))
        most = tf.reduce_max(counts)
        patchy = tf.reduce_mean(tf.concat(edges, 0)) < _MOST_EDGES
        return patchy & (most > 1) & (most <= _MOST_CLASSES)

    ranges.record(ranges.Suspicion(refusal, test, value))


def of_mixing(name: str, call: Callable[..., Batch], batch: Batch, seeds: tf.Tensor) -> None:
    """Has the op `name` refused if `call(batch, seeds)` gives a row otherwise among other rows."""

    def test() -> tf.Tensor:
        # A few rows, over and over: other places and neighbours, but the same shapes.
        rows = seeds.shape[0]
        order = hashing.randint(np.arange(rows), min(rows - 1, 3))
        once, differences = call(batch, seeds), []
        for picks in (order, rows - 1 - order):  # One set may happen to hold the batch's extremes.
            again = call({key: _rows(batch[key], picks) for key in batch}, _rows(seeds, picks))
            differences += [_differ(_rows(once[key], picks), again[key]) for key in once]
        return tf.reduce_any(differences)

    refusal = (
        f"Batches would differ with the number of hosts or after resuming, as the op {name} gave a "
        "row another result among other rows. It mixes rows, or draws without `seeds`. Use "
        "ops.ApplyPerExample for what concerns one example, source.map and its rng for Python "
        "code, and ops.Mix for mixup. Else do it in the training step."
    )
    ranges.record(ranges.Suspicion(refusal, test, seeds))


def _rows(value: tf.Tensor, order: Any) -> tf.Tensor:
    return tf.ensure_shape(tf.gather(value, order), value.shape)


def _differ(one: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    # An op that pads to its longest row gives another shape, so only what both have is compared.
    shared = tf.minimum(tf.shape(one), tf.shape(other))
    one, other = (tf.slice(value, 0 * shared, shared) for value in (one, other))
    if one.dtype.is_floating or one.dtype.is_complex:
        one, other = (tf.cast(value, tf.complex128) for value in (one, other))
        size = tf.abs(one) + tf.abs(other)
        usual = tf.reduce_mean(tf.where(tf.math.is_finite(size), size, 0))
        wrong = tf.abs(one - other) > _TOLERANCE * (size + usual) / 4
    else:
        wrong = tf.not_equal(one, other)
    return tf.reduce_mean(tf.cast(wrong, tf.float32)) > _MOST_DIFFERING
