"""Lets the scan read compressed or remote data as a job does: a shard at a time, with no copy."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tfinputs._tf import as_error, plain, tf
from tfinputs.reading.streamed import batched
from tfinputs.sources.base import Parts, Source
from tfinputs.spec import Arrays, Spec


class Window(Source):
    """The rows that were streamed last, unparsed, so that they can be decoded by index."""

    def __init__(self, source: Source, parts: Parts, rows: int) -> None:
        self._source = source
        self._first, self._end = 0, 0
        self._held: Any = None
        self.sizes = parts.sizes

        def batches(part: tf.Tensor) -> tf.data.Dataset:
            whole = (part, tf.constant(0, tf.int64), tf.constant(-1, tf.int64))
            chunks = tf.data.Dataset.from_tensors(whole).flat_map(plain(parts.rows))
            return batched(chunks.unbatch(), rows, whole=False).prefetch(1)

        def decoded(held: Any, places: tf.Tensor) -> Any:
            chosen = tf.nest.map_structure(lambda column: tf.gather(column, places), held)
            return source.decode(parts.parse(chosen))

        # Traced once each; building a dataset anew for each of a thousand shards is slow.
        self._batches = tf.function(batches, autograph=False)
        element = self._batches(tf.constant(0, tf.int64)).element_spec
        signature = [element, tf.TensorSpec([None], tf.int64)]
        self._decoded = tf.function(decoded, input_signature=signature, autograph=False)

    def __len__(self) -> int:
        return self._end

    @property
    def spec(self) -> Spec:
        return self._source.spec

    def advance(self, part: int) -> Iterator[np.ndarray]:
        """Moves through one part, and yields the indices that can be read at each stop."""
        for held in self._batches(tf.constant(part, tf.int64)):
            self._held = held
            self._first, self._end = self._end, self._end + len(tf.nest.flatten(self._held)[0])
            yield np.arange(self._first, self._end)

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        try:
            batch = self._decoded(self._held, indices - self._first)
        except tf.errors.OpError as error:
            raise as_error(error) from None
        return {name: value.numpy() for name, value in batch.items()}
