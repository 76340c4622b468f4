"""The work of a conversion, as numbered tasks that each write one file.

What a task writes depends only on its job and its number. So any process may run it, running it
twice does no harm, and a file that exists is done.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from tfinputs import hashing, order
from tfinputs._tf import as_error, plain, tf
from tfinputs.conversion import encoding
from tfinputs.sources import base, inference, sequential, sizing
from tfinputs.sources.base import Parts, Source
from tfinputs.sources.tfrecord.streaming import RECORD
from tfinputs.sources.tfrecord.writing import RecordWriter
from tfinputs.spec import Spec

_BATCH_ROWS = 512
_SAMPLES_AT_ONCE = 8


def write_records(
    path: str, batches: Iterable[Sequence[bytes]], report: Callable[[int], object] = int
) -> int:
    """Writes a file, reports the length of each batch, and returns the number of records."""
    with RecordWriter(path) as writer:
        for records in batches:
            for record in records:
                writer.write(record)
            report(len(records))
    return writer.count


@dataclasses.dataclass(frozen=True)
class Spill:
    """Copies each part of a streamed source to a file that can be read by index."""

    source: Source
    spec: Spec
    folder: str
    parts: Parts

    @functools.cached_property
    def paths(self) -> list[str]:
        return [os.path.join(self.folder, f"part-{i}") for i in range(len(self.parts.sizes))]

    def batches(self, task: int) -> Iterator[list[bytes]]:
        source, parts = self.source, self.parts
        with tf.__internal__.eager_context.eager_mode():
            # Numbered, or tf.data would spread a chunk that is a tuple over several arguments.
            chunks = sequential.whole_part(parts, task).enumerate()
            decoded = chunks.map(plain(lambda _, rows: source.decode(parts.parse(rows))))
            try:
                for batch in decoded.as_numpy_iterator():
                    yield encoding.serialized(batch, source.spec, self.spec)
            except tf.errors.OpError as error:
                raise as_error(error) from None


@dataclasses.dataclass(frozen=True)
class Serializer:
    """An indexed source as records. Without `spec`, it is a spill and holds them already."""

    source: Source
    spec: Spec | None
    seed: int

    def at(self, indices: np.ndarray) -> list[bytes]:
        batch = base.load(self.source, indices, hashing.fold(self.seed, 1, indices))
        if self.spec is None:
            return batch[RECORD].tolist()
        return encoding.serialized(batch, self.source.spec, self.spec)

    def sample(self) -> tuple[str, int]:
        """Returns a hash of records from all over the source, and their mean size."""
        indices = inference.sample_indices(len(self.source))
        digest, size = hashlib.sha256(), 0
        for start in range(0, len(indices), _SAMPLES_AT_ONCE):
            for record in self.at(indices[start : start + _SAMPLES_AT_ONCE]):
                digest.update(record)
                size += len(record)
        return digest.hexdigest(), max(size // len(indices), 1)


@dataclasses.dataclass(frozen=True)
class Shards:
    """Cuts one permutation of all rows into `count` files, whose lengths differ by at most 1."""

    rows: Serializer
    shuffle: bool
    record_bytes: int
    count: int
    prefix: str

    @functools.cached_property
    def paths(self) -> list[str]:
        return [f"{self.prefix}{task:05d}-of-{self.count:05d}" for task in range(self.count)]

    @functools.cached_property
    def bounds(self) -> list[int]:
        size = len(self.rows.source)
        return [size * task // self.count for task in range(self.count + 1)]

    def batches(self, task: int) -> Iterator[list[bytes]]:
        start, end = self.bounds[task : task + 2]
        step = min(sizing.rows_per_chunk(self.record_bytes), _BATCH_ROWS)
        size, key = len(self.rows.source), hashing.fold(self.rows.seed, 0)
        for first in range(start, end, step):
            positions = np.arange(first, min(first + step, end))
            yield self.rows.at(order.permute(positions, size, key) if self.shuffle else positions)


Job = Spill | Shards  # Each has the file of each task in `paths`, and its records in `batches`.
Task = tuple[int, int]  # A job's place in a list, and a task's number in that job.
