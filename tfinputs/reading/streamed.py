"""Streamed reading: native ops only, so that the graph can run on another machine."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfinputs import hashing, plan
from tfinputs._tf import plain, tf
from tfinputs.errors import DataError
from tfinputs.ops import draws
from tfinputs.reading import Start, starting
from tfinputs.reading.shuffle_buffer import shuffled, shuffled_in_bulk
from tfinputs.share import Share
from tfinputs.sources.stream_parts import Parts
from tfinputs.spec import MASK, Batch
from tfinputs.transform import PLACES, SEEDS

Piece = tuple[int, int, int]  # A part, the rows to skip, and the rows to take (-1: all).

_UNEVEN_BYTES = 1.02  # How far hosts' bytes may differ when whole files are dealt to them.
# Shuffling in bulk copies each record several times, and holds several buffers of them.
_BULK_RECORD_BYTES, _BULK_BUFFER_BYTES = 2**11, 2**25


def _range_of(counts: Sequence[int], share: Share) -> list[Piece]:
    """Returns this caller's consecutive range of all rows."""
    total = sum(counts)
    low, high = (total * host // share.count for host in (share.index, share.index + 1))
    pieces, start = [], 0
    for part, count in enumerate(counts):
        skip, stop = max(low - start, 0), min(high - start, count)
        if skip < stop:
            pieces.append((part, skip, stop - skip))
        start += count
    return pieces


def training_pieces(parts: Parts, share: Share, unevenness: float = 0.0) -> list[Piece]:
    """Returns this caller's rows: whole files where that is even, else a range of rows.

    Every host takes as many rows at each step, so one that owns fewer would favour them. Hosts may
    differ by one row, or by the fraction `unevenness`.
    """
    own = [(part, 0, -1) for part in range(share.index, len(parts.sizes), share.count)]
    if share.count == 1 and not parts.declared:
        return own
    counts = parts.counts(range(len(parts.sizes)))
    sizes, rows = (
        [sum(values[host :: share.count]) for host in range(share.count)]
        for values in (parts.sizes, counts)
    )
    even = min(rows) > 0 and max(rows) <= min(rows) + max(1, unevenness * min(rows))
    if even and not parts.declared and max(sizes) <= _UNEVEN_BYTES * min(sizes):
        return own
    if sum(counts) < share.count:
        raise DataError(
            f"{sum(counts)} examples cannot be streamed to {share.count} hosts, each with its own. "
            "Use read='indexed', or fewer hosts."
        )
    return _range_of(counts, share)


def parsed(parts: Parts, rows: Any) -> Batch:
    """Returns `parse` of a batch, with its records' places for an op to name in an error."""
    places = parts.places(rows)
    return parts.parse(rows) if places is None else {**parts.parse(rows), PLACES: places}


def interleaved(
    pieces: Sequence[Piece],
    read: Callable[..., tf.data.Dataset],
    block_length: int,
    seed: tf.Tensor,
    *,
    shuffle: bool,
    cycle_length: int,
    threads: int,
    group: Any = 0,
    groups: int = 1,
) -> tf.data.Dataset:
    """Returns the chunks that `read` gives for one epoch, or for one of its `groups` of pieces."""
    files = _as_dataset(pieces)
    if not shuffle:
        start, stop = ((group + side) * len(pieces) // groups for side in (0, 1))
        return files.take(stop).skip(start).flat_map(plain(read))
    cycle_length = min(cycle_length, len(pieces))
    # `Dataset.interleave` would open three times as many files, and read further ahead.
    module = importlib.import_module("tensorflow.python.data.ops.interleave_op")
    return module._ParallelInterleaveDataset(
        shuffled(files, len(pieces), seed).shard(groups, group),
        plain(read),
        cycle_length,
        block_length,
        min(cycle_length, threads),
        buffer_output_elements=2,
        prefetch_input_elements=0,
        deterministic=True,
    )


def batched(rows: tf.data.Dataset, size: int, *, whole: bool = True) -> tf.data.Dataset:
    if all(spec.shape.is_fully_defined() for spec in tf.nest.flatten(rows.element_spec)):
        return rows.batch(size, drop_remainder=whole)
    return rows.padded_batch(size, drop_remainder=whole)


def _as_dataset(pieces: Sequence[Piece]) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensor_slices(tuple(np.array(pieces, np.int64).reshape(-1, 3).T))


class Stream(NamedTuple):
    """Batches as they were read, and `stored`, which turns one into what `decode` takes."""

    batches: tf.data.Dataset
    stored: Callable[..., Batch]


def training(
    parts: Parts,
    share: Share,
    pieces: Sequence[Piece],
    *,
    seed: int,
    start_step: Start,
    together: int = 1,
    shuffle: bool,
    cycle_length: int,
    buffer_size: int,
    threads: int,
) -> Stream:
    """Returns the rows of `pieces`, shuffled anew each epoch, for ever.

    Each element is `together` batches, end to end.
    """
    size = together * share.rows_per_batch
    key = int(hashing.fold(seed, plan.ORDER, share.index)[0])
    if parts.remote:
        threads *= 4
    largest = min(_BULK_RECORD_BYTES, _BULK_BUFFER_BYTES // buffer_size - 64)
    in_bulk = shuffle and parts.record_bytes is not None and parts.record_bytes <= largest

    def seed_of(epoch: tf.Tensor) -> tf.Tensor:
        return draws.fold(tf.constant(key, tf.int64), epoch)

    def chunks_of(epoch: tf.Tensor) -> tf.data.Dataset:
        return interleaved(
            *(pieces, parts.blocks, parts.block_length, seed_of(epoch)),
            shuffle=shuffle,
            cycle_length=cycle_length,
            threads=threads,
        )

    def rows_of(epoch: tf.Tensor) -> tf.data.Dataset:
        rows = chunks_of(epoch).unbatch()
        return shuffled(rows, buffer_size, seed_of(epoch) + 1) if shuffle else rows

    def place(step: int) -> list[int]:
        """Returns the epoch of a step, the rows of that epoch before it, and all rows before it."""
        if not step:  # Which needs no count.
            return [0, 0, 0]
        uncounted = [part for part, _, take in pieces if take < 0]
        owned = sum(parts.counts(uncounted)) + sum(max(take, 0) for _, _, take in pieces)
        return [*divmod(step * share.rows_per_step, owned), step * share.rows_per_step]

    def batches_from(at: Any) -> tf.data.Dataset:
        epochs = tf.data.Dataset.range(at[0], 2**62)
        if in_bulk:
            batches = shuffled_in_bulk(
                epochs, chunks_of, lambda epoch: seed_of(epoch) + 1, buffer_size, at[1], size
            )
        else:
            rows = epochs.flat_map(plain(rows_of))
            if tf.is_tensor(at) or at[1]:  # Even skipping none costs time for each row.
                rows = rows.skip(at[1])
            batches = batched(rows, size)
        return tf.data.Dataset.zip(tf.data.Dataset.range(at[2], 2**62, size), batches)

    batches = starting(start_step, place, batches_from)
    seeds_key = int(hashing.fold(seed, plan.TRAINING_SEEDS)[0])

    def stored(first: tf.Tensor, rows: Any) -> Batch:
        own = first + tf.range(size, dtype=tf.int64)
        others = own // share.rows_per_step * (share.count - 1) + share.index
        seeds = draws.fold(tf.constant(seeds_key, tf.int64), own + others * share.rows_per_step)
        return {**parsed(parts, rows), SEEDS: tf.ensure_shape(seeds, [size])}

    return Stream(batches.apply(tf.data.experimental.assert_cardinality(-1)), stored)


def evaluation(
    parts: Parts, share: Share, *, seed: int, start_step: int, pad: bool, masked: bool
) -> Stream:
    """Returns this caller's range of rows once; with `pad`, in as many steps as every other's."""
    counts = parts.counts(range(len(parts.sizes)))
    total, pieces = sum(counts), _range_of(counts, share)
    low, real = total * share.index // share.count, sum(take for _, _, take in pieces)
    rows = _as_dataset(pieces).flat_map(plain(parts.rows)).prefetch(2).unbatch()
    rows = rows.apply(tf.data.experimental.assert_cardinality(real))
    padding = -(-total // share.global_batch) * share.rows_per_step - real
    if pad and padding:
        first = _as_dataset([(np.flatnonzero(counts)[0], 0, 1)]).flat_map(plain(parts.rows))
        copies = first.unbatch().cache().repeat(padding)
        rows = rows.concatenate(copies.apply(tf.data.experimental.assert_cardinality(padding)))
    whole = pad or real % share.rows_per_batch == 0
    batches = batched(rows, share.rows_per_batch, whole=whole).enumerate()
    seeds_key = int(hashing.fold(seed, plan.EVALUATION_SEEDS)[0])

    def stored(number: tf.Tensor, rows: Any) -> Batch:
        size = share.rows_per_batch if whole else tf.shape(tf.nest.flatten(rows)[0], tf.int64)[0]
        own = number * share.rows_per_batch + tf.range(size, dtype=tf.int64)
        own.set_shape([share.rows_per_batch if whole else None])
        seeds = draws.fold(tf.constant(seeds_key, tf.int64), low + own)
        return {**parsed(parts, rows), SEEDS: seeds, **({MASK: own < real} if masked else {})}

    return Stream(batches.skip(start_step * share.batches_per_step), stored)
