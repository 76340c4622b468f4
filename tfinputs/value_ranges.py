"""Judges from a sample of the source what tracing the ops leaves open, such as a float's range."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tfinputs import hashing
from tfinputs._tf import plain, tf
from tfinputs.dense.graph import row_count
from tfinputs.errors import ConfigError, Error
from tfinputs.ops import mixing, ranges
from tfinputs.sources.base import Source
from tfinputs.spec import Batch, with_lengths
from tfinputs.transform import Transform

_BATCHES = 32  # At most. The first settles it, unless its values are dark or on another scale.
_BATCH_ROWS, _BATCH_BYTES = 32, 2**24
_VARYING_BYTES = 2**19  # What a feature of unknown size counts for.

# Bad data is left to the job itself, which raises or skips as the user has asked. A TypeError says
# that an op has captured a tensor of Estimator's graph, outside which it cannot run.
_UNREADABLE = Error, UnicodeDecodeError, TypeError

Measure = Callable[[Batch], Any]


def check(transform: Transform, *, streamed: bool) -> None:
    """Raises if floats that an op takes for 0 to 255 are on another scale throughout a sample.

    Also raises if the sample's first batch bears out a `ranges.Suspicion`.

    The sample depends on the data alone, so all hosts and all restarts of a job agree. Running it
    starts TensorFlow's devices, so it must wait until a dataset is asked for.
    """
    source = transform.source
    assumptions, suspicions = list[ranges.Assumption](), list[ranges.Suspicion]()
    row_bytes = sum(feature.nbytes or _VARYING_BYTES for feature in source.spec.values())
    rows = min(max(_BATCH_BYTES // row_bytes, 2), _BATCH_ROWS)
    transform = dataclasses.replace(transform, ops=list(map(mixing.unmixed, transform.ops)))

    def measure(stored: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        batch = transform.decoded(stored, None)
        seeds = tf.range(rows, dtype=tf.int64)
        # A short batch is repeated, since ops may count on a static number of rows.
        picks = tf.range(rows) % row_count(next(iter(batch.values())))
        batch = {name: tf.gather(value, picks) for name, value in batch.items()}
        with ranges.recorded() as found:
            transform.after_decoding(batch, seeds, None)
        # What lies within a loop or branch of a user's op cannot be reached from here.
        found = [each for each in found if each.values.graph is seeds.graph]
        assumptions[:] = [each for each in found if isinstance(each, ranges.Assumption)]
        suspicions[:] = [each for each in found if isinstance(each, ranges.Suspicion)]
        extremes = tf.reshape([_extremes(each.values) for each in assumptions], [-1, 2])
        return extremes, tf.convert_to_tensor([each.test() for each in suspicions], tf.bool)

    seen: list[np.ndarray] = []
    lows = highs = np.zeros(0)
    with tf.__internal__.eager_context.eager_mode(), tf.device("CPU"):
        for extremes, confirmed in (_streamed if streamed else _indexed)(source, rows, measure):
            if not seen and confirmed.numpy().any():
                raise ConfigError(suspicions[confirmed.numpy().argmax()].refusal)
            seen.append(extremes.numpy())
            lows, highs = np.min(seen, axis=0)[:, 0], np.max(seen, axis=0)[:, 1]
            if all(highs > 0) and all(map(_like_bytes, lows, highs)):
                return
    for (op, key, argument, values), low, high in zip(assumptions, lows, highs, strict=False):
        if not _like_bytes(low, high):
            raise ConfigError(
                f"{op!r}: the {values.dtype.name} feature {key!r} runs from {low:g} to {high:g} in "
                f"a sample, which does not look like 0 to 255. Give its range as {argument}."
            )


def _extremes(values: tf.Tensor) -> list[tf.Tensor]:
    finite = tf.cast(values[tf.math.is_finite(values)], tf.float64)
    return [tf.reduce_min(finite), tf.reduce_max(finite)]


def _like_bytes(low: float, high: float) -> bool:
    # Noise and cubic resizing overshoot, so only what is clearly on another scale is refused:
    # values of up to about 1, values about a mean of 0, and values of more than 8 bits.
    return not (0 < high < 2 or low < -abs(high) / 2 or high > 511)


def _indexed(source: Source, rows: int, measure: Measure) -> Iterator[Any]:
    """Yields the `measure` of batches of rows from all over the source."""
    signature = {
        name: tf.TensorSpec([None, *feature.shape], tf.as_dtype(feature.dtype))
        for name, feature in with_lengths(source.stored_spec).items()
    }
    function = tf.function(measure, input_signature=[signature], autograph=False)
    size = len(source)
    sample = np.random.default_rng(0).choice(size, min(size, rows * _BATCHES), replace=False)
    for indices in np.split(sample, range(rows, len(sample), rows)):
        with contextlib.suppress(*_UNREADABLE, tf.errors.OpError):
            stored = source.read(indices, hashing.fold(0, indices))
            yield function({name: stored[name] for name in signature})


def _streamed(source: Source, rows: int, measure: Measure) -> Iterator[Any]:
    """Yields the `measure` of batches from the starts of parts all over the source."""
    parts = source.stream_parts()
    assert parts is not None
    step = -(-len(parts.sizes) // _BATCHES)

    def batches(part: tf.Tensor) -> tf.data.Dataset:
        chunks = parts.rows(part, *tf.unstack(tf.constant([0, -1], tf.int64)))
        return chunks.unbatch().padded_batch(rows).take(max(_BATCHES // len(parts.sizes), 1))

    with contextlib.suppress(*_UNREADABLE, tf.errors.OpError):
        sample = tf.data.Dataset.range(0, len(parts.sizes), step).flat_map(plain(batches))
        sample = sample.enumerate()  # Or `map` would unpack a chunk that is a tuple.
        yield from sample.map(plain(lambda _, chunk: measure(parts.parse(chunk))))
