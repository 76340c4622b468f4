"""Record files read from start to end by TensorFlow's own ops, with errors that name the place."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tfinputs._process import callback
from tfinputs._tf import check, marked, plain, tf
from tfinputs.errors import Error
from tfinputs.sources.stream_parts import Parts
from tfinputs.sources.tfrecord import framing
from tfinputs.sources.tfrecord.remote import is_native
from tfinputs.sources.tfrecord.shards import Forward, Shard, record_bytes
from tfinputs.spec import Batch

RECORD = "record"
PLACE = "_place"  # One int64 for each row; see `place`.
BLOCK = 64  # Records in a row from one file. The order of a stream depends on this number.

_RECORDS_PER_FILE = 2**40
_CHUNK_BYTES = 2**20  # A block of larger records is read in several chunks.
_MOST_BLOCKS = 16  # Of smaller records, in one chunk. Checking a chunk costs as much as reading 64.
_BUFFER_BYTES = 2**20


def place(file: Any, number: Any) -> Any:
    """Returns a file's position and a record's number as one int64: cheaper to shuffle than two."""
    return file * _RECORDS_PER_FILE + number


def where(files: Sequence[str], places: tf.Tensor) -> tf.Tensor:
    """Returns "PATH, record N" for each place."""
    starts = tf.constant([os.fsencode(file) + b", record " for file in files])
    numbers = tf.strings.as_string(places % _RECORDS_PER_FILE)
    return tf.strings.join([tf.gather(starts, places // _RECORDS_PER_FILE), numbers])


def _fetched_records(shard: Shard) -> Iterator[np.ndarray]:
    """Yields a file's records, many at a time, up to the first that is damaged."""
    stream, offset, size = Forward(shard.pieces()), 0, _BUFFER_BYTES // 16
    while True:
        try:
            with callback():
                block = stream.read(offset, size)
        except Error as error:
            raise ValueError(marked(str(error))) from None
        records, end = framing.intact_records(block)
        if records:
            yield np.array(records, object)
            offset, size = offset + end, max(min(4 * size, _BUFFER_BYTES), len(records[-1]) * 2)
            continue
        frame = framing.claimed_length(block) + framing.OVERHEAD
        if not (framing.is_header(block) and len(block) == size < frame <= framing.MAX_RECORD):
            return
        size = frame


def _opened(path: tf.Tensor, size: tf.Tensor) -> tf.data.Dataset:
    """Returns no chunks, but raises if the file has another size or cannot be opened.

    TFRecordDataset repeats such an error at every call, so `ignore_errors` would loop for ever.
    """
    variant = tf.raw_ops.FixedLengthRecordDatasetV2(
        filenames=path,
        header_bytes=0,
        record_bytes=2**62,
        footer_bytes=size,
        buffer_size=1,
        compression_type="",
    )
    return tf.data.experimental.from_variant(variant, tf.TensorSpec((), tf.string)).batch(1)


def _readable_records(path: tf.Tensor, compression: tf.Tensor) -> tf.data.Dataset:
    """Returns a file's records up to the first that cannot be read."""
    variant = tf.raw_ops.TFRecordDataset(
        filenames=path, compression_type=compression, buffer_size=_BUFFER_BYTES
    )
    records = tf.data.experimental.from_variant(variant, tf.TensorSpec((), tf.string))
    return records.ignore_errors(log_warning=True)


@dataclasses.dataclass(frozen=True)
class RecordParts(Parts):
    """Record files as the parts of a stream. A chunk is a dict of RECORD and PLACE.

    TensorFlow's errors name no file, and it takes some cuts for the end of one. So its errors
    are dropped, and each file must instead yield the records or bytes that it is known to hold.
    """

    shards: Sequence[Shard]
    declared_counts: Sequence[int] | None
    scanned_counts: Callable[[], Sequence[int]]
    parser: Callable[[Batch], Batch]
    # If parts are not whole files: each part's file, the records before it, and its own records.
    runs: np.ndarray | None = None

    @property
    def sizes(self) -> Sequence[int]:
        sizes = [0 if shard.empty else shard.size for shard in self.shards]
        if self.runs is None:
            return sizes
        counts = self._file_counts()
        return [sizes[file] * take // counts[file] for file, _, take in self.runs.tolist()]

    @property
    def declared(self) -> bool:
        return self.declared_counts is not None

    @property
    def compressed(self) -> bool:
        return any(shard.compression for shard in self.shards)

    @property
    def remote(self) -> bool:
        return not all(shard.is_local for shard in self.shards)

    @property
    def needs_download(self) -> bool:
        return any(shard.indexed is None and not shard.is_local for shard in self.shards)

    @functools.cached_property
    def record_bytes(self) -> int:
        return record_bytes(self.shards)

    @property
    def _chunk_records(self) -> int:
        """A power of two."""
        fitting = max(_CHUNK_BYTES // (self.record_bytes + 1), 1)
        return min(2 ** (fitting.bit_length() - 1), _MOST_BLOCKS * BLOCK)

    @property
    def block_length(self) -> int:
        return max(BLOCK // self._chunk_records, 1)

    def counts(self, parts: Sequence[int]) -> list[int]:
        counts = self.runs[:, 2] if self.runs is not None else self._file_counts()
        return [int(counts[part]) for part in parts]

    def _file_counts(self) -> Sequence[int]:
        return self.declared_counts or self.scanned_counts()

    def _in_file(self, *piece: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns a part, `skip` and `take` as a file and the same numbers within that."""
        part, skip, take = (tf.cast(number, tf.int64) for number in piece)
        if self.runs is None:
            return part, skip, take
        file, before, length = tf.unstack(tf.gather(self.runs, part))
        return file, before + skip, tf.where(take < 0, length - skip, take)

    def blocks(self, part: tf.Tensor, skip: tf.Tensor, take: tf.Tensor) -> tf.data.Dataset:
        chunks = self.rows(part, skip, take)
        if self._chunk_records <= BLOCK:
            return chunks
        # Blocks are counted from the start of the file, so the first may be short.
        _, skip, take = self._in_file(part, skip, take)
        most = tf.where(take < 0, np.int64(max(self.sizes) // framing.OVERHEAD), take) // BLOCK + 1
        others = tf.fill([tf.where(skip % BLOCK > 0, most, 0)], np.int64(BLOCK))
        variant = tf.raw_ops.RebatchDatasetV2(
            input_dataset=tf.data.experimental.to_variant(chunks),
            batch_sizes=tf.concat([[BLOCK - skip % BLOCK], others], 0),
            drop_remainder=False,
            **chunks._flat_structure,
        )
        return tf.data.experimental.from_variant(variant, chunks.element_spec)

    def rows(self, part: tf.Tensor, skip: tf.Tensor, take: tf.Tensor) -> tf.data.Dataset:
        shards, span = self.shards, max(self._chunk_records, BLOCK)
        part, skip, take = self._in_file(part, skip, take)
        # A count of -1 means that the file's size says when it is complete.
        counts = self._file_counts() if self.declared or self.compressed else [-1] * len(shards)
        path = tf.gather([os.fsencode(shard.path) for shard in shards], part)
        compression = tf.gather([shard.compression for shard in shards], part)
        size = tf.gather(np.array([shard.size for shard in shards], np.int64), part)
        count = tf.gather(np.array(counts, np.int64), part)
        stop = tf.where(take < 0, count, skip + take)  # -1: wherever the bytes end.

        def step(state: Any, chunk: tf.Tensor) -> Any:
            first, offset, number = state
            length = tf.size(chunk, tf.int64)
            complete = tf.where(stop < 0, tf.equal(offset, size), tf.equal(first, stop))
            readable = check(
                (length > 0) | complete,
                *(path, ", record ", first, " (offset ", offset, ") is damaged or could not "),
                "be read; TensorFlow's log has the cause. After an I/O error, start the job again. "
                "If the file is truncated or corrupt, copy or write it again, or give InputFn "
                "read='indexed' and on_error='skip'.",
            )
            expected = check(
                (count < 0) | (first + length <= count),
                *(path, " holds more than the ", count, " records that were declared or counted. "),
                "It has changed; copy or write it again.",
            )
            with tf.control_dependencies([readable, expected]):
                unwanted = tf.clip_by_value(skip - first, 0, length)
                places = place(part, tf.range(first + unwanted, first + length))
                stored = tf.reduce_sum(tf.cast(tf.strings.length(chunk), tf.int64))
                state = first + length, offset + stored + framing.OVERHEAD * length, number + 1
                start = number // self.block_length * span
                has_rows = (skip < start + span) & (start < first + length)
                return state, (has_rows, {RECORD: chunk[unwanted:], PLACE: places})

        if is_streamed_natively := all(is_native(shard.path) for shard in shards):
            records = _readable_records(path, compression)
        else:
            records = tf.data.Dataset.from_generator(
                lambda file: _fetched_records(shards[file]),
                output_signature=tf.TensorSpec([None], tf.string),
                args=[part],
            ).unbatch()
        # One more than a whole file is asked for, to learn whether it has more.
        records = records.take(tf.where(tf.equal(stop, count) & (count >= 0), stop + 1, stop))
        chunks = records.batch(self._chunk_records)
        if is_streamed_natively:
            chunks = _opened(path, size).concatenate(chunks)
        # Empty chunks mark the end, and fill the last block so that all blocks have as many chunks.
        end = tf.data.Dataset.from_tensors(tf.constant([], tf.string)).repeat(self.block_length)
        scanned = chunks.concatenate(end).scan((tf.constant(0, tf.int64),) * 3, plain(step))
        return scanned.filter(plain(lambda has_rows, _: has_rows)).map(plain(lambda _, rows: rows))

    def parse(self, rows: Any) -> Batch:
        return self.parser(rows)

    def places(self, rows: Any) -> tf.Tensor:
        return where([shard.path for shard in self.shards], rows[PLACE])
