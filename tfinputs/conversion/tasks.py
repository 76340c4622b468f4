"""The work of a conversion, as tasks that each write one file.

A task writes the same bytes wherever it runs. So any process may run it, running it twice does no
harm, and a file that exists is done.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from tfinputs import hashing, order
from tfinputs._tf import as_error, plain, tf
from tfinputs.conversion import encoding
from tfinputs.dense import sizing
from tfinputs.sources import base, inference, sequential
from tfinputs.sources.base import Source
from tfinputs.sources.stream_parts import Parts
from tfinputs.sources.tfrecord.streaming import RECORD
from tfinputs.sources.tfrecord.writing import RecordWriter
from tfinputs.spec import Spec

MOST_SHARDS = 99_999  # A shard's name has five digits.

_SHARD_BYTES = 2**26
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
class Task:
    """Writes `batches()` to `path`. `rows` is their number of records, or 0 if that is unknown."""

    path: str
    batches: Callable[[], Iterable[Sequence[bytes]]]
    rows: int = 0

    def run(self, report: Callable[[int], object] = int) -> int:
        return write_records(self.path, self.batches(), report)


def _part(source: Source, spec: Spec, parts: Parts, part: int) -> Iterator[list[bytes]]:
    with tf.__internal__.eager_context.eager_mode():
        # Numbered, or tf.data would spread a chunk that is a tuple over several arguments.
        chunks = sequential.whole_part(parts, part).enumerate()
        decoded = chunks.map(plain(lambda _, rows: source.decode(parts.parse(rows))))
        try:
            for batch in decoded.as_numpy_iterator():
                yield encoding.serialized(batch, source.spec, spec)
        except tf.errors.OpError as error:
            raise as_error(error) from None


def spills(source: Source, spec: Spec, folder: str) -> list[Task]:
    """Returns tasks that copy a stream to files to be read by index; none for any other source."""
    if (parts := sequential.sequential_parts(source)) is None:
        return []
    return [
        Task(f"{folder}/part-{part}", functools.partial(_part, source, spec, parts, part))
        for part in range(len(parts.sizes))
    ]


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

    def _batches(self, start: int, end: int, step: int, shuffle: bool) -> Iterator[list[bytes]]:
        size, key = len(self.source), hashing.fold(self.seed, 0)
        for first in range(start, end, step):
            positions = np.arange(first, min(first + step, end))
            yield self.at(order.permute(positions, size, key) if shuffle else positions)

    def shards(self, prefix: str, count: int | None, shuffle: bool) -> list[Task]:
        """Returns tasks that cut one permutation of all rows into files of even lengths."""
        size, record_bytes = len(self.source), self.sample()[1]
        count = count or min(-(-size * record_bytes // _SHARD_BYTES), size, MOST_SHARDS)
        step = min(sizing.rows_per_chunk(record_bytes), _BATCH_ROWS)
        batches = functools.partial(self._batches, step=step, shuffle=shuffle)
        spans = itertools.pairwise(size * shard // count for shard in range(count + 1))
        return [
            Task(f"{prefix}{shard:05d}-of-{count:05d}", functools.partial(batches, a, b), b - a)
            for shard, (a, b) in enumerate(spans)
        ]
