"""A cold page cache, slow storage, and how well the block order shuffles."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import pathlib
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

import tfinputs
from benchmarks import data
from benchmarks.formats import common, hdf5, scale, tfrecord
from benchmarks.formats.common import BATCH
from benchmarks.harness import (
    Checker,
    Contender,
    Limit,
    Ratio,
    Workload,
    example_keys,
    one_epoch_of,
)
from tfinputs.storage import ranges

LATENCY = 0.010
BLOCKS = tfinputs.Blocks()
BUFFER = BLOCKS.size * BLOCKS.lanes * BLOCKS.window  # The rows that the block order holds.
AMPLIFICATION = "Bytes read / data"
SPRITES = "Distinct sprites in a batch"
SKEW = "Skew of shape and scale"

_measured: dict[str, float] = {}


def _evict(folder: pathlib.Path) -> None:
    for path in [data.fashion_hdf5(folder), *data.fashion_records(folder).iterdir()]:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _epoch(batches: Iterable[Any]) -> Iterator[Any]:
    return itertools.islice(batches, 60_000 // BATCH)


def _slow_down() -> list[int]:
    """Makes each read of a byte range wait first. Returns a list that collects the bytes read."""
    read_ranges, sizes_read = ranges.read_ranges, []

    def slowly(contexts: Any, wanted: ranges.Ranges, out: np.ndarray) -> np.ndarray:
        time.sleep(LATENCY * len(wanted.sizes))
        sizes_read.append(int(wanted.sizes.sum()))
        return read_ranges(contexts, wanted, out)

    ranges.read_ranges = slowly
    return sizes_read


def _far_source(folder: pathlib.Path, **resources: Any) -> tfinputs.Source:
    given = tfinputs.Resources(memory=common.SMALL_MEMORY, **resources)
    return tfinputs.HDF5(data.fashion_hdf5(folder, 10), resources=given)


def _on_slow_storage(folder: pathlib.Path, shuffle: Any, **resources: Any) -> Iterator[Any]:
    _slow_down()
    return iter(common.ours(_far_source(folder, **resources), shuffle=shuffle))


def _one_host(folder: pathlib.Path, host: int) -> tuple[int, list[int]]:
    sizes_read, source = _slow_down(), _far_source(folder)
    train = tfinputs.InputFn(source, batch_size=240, training=True, label="label", shuffle=BLOCKS)
    keys = []
    for features, labels in itertools.islice(train.numpy(shard=(host, 4)), len(source) // 240):
        keys += example_keys(features["image"], labels)
    return sum(sizes_read), keys


def _four_hosts(folder: pathlib.Path) -> Iterator[Any]:
    with multiprocessing.get_context("spawn").Pool(4) as pool:
        shares = pool.starmap(_one_host, [(folder, host) for host in range(4)], chunksize=1)
    _measured[AMPLIFICATION] = sum(read for read, _ in shares) / (600_000 * (784 + 8))
    yield np.concatenate([keys for _, keys in shares])


def _judged(batches: Iterable[Any]) -> Iterator[np.ndarray]:
    """Yields an epoch of dSprites' row numbers, and measures how mixed its batches are."""
    rows = np.stack(list(itertools.islice(batches, data.DSPRITES_ROWS // BATCH)))
    sprites = rows // (32 * 32)
    _measured[SPRITES] = np.mean([len(np.unique(batch)) for batch in sprites])
    # Total variation distance from the even spread over 18 classes: 0 is even, 0.94 one class.
    shares = np.stack([np.bincount(batch // 40, minlength=18) for batch in sprites]) / BATCH
    _measured[SKEW] = np.abs(shares - 1 / 18).sum(axis=1).mean() / 2
    yield rows.reshape(-1)


def _our_order(shuffle: Any) -> Iterator[np.ndarray]:
    source = tfinputs.Arrays({"row": np.arange(data.DSPRITES_ROWS)})
    train = tfinputs.InputFn(source, batch_size=BATCH, training=True, shuffle=shuffle)
    return _judged(batch["row"] for batch in train.numpy())


def _buffered_order(folder: pathlib.Path) -> Iterator[np.ndarray]:
    import tensorflow as tf

    rows = tf.data.Dataset.range(data.DSPRITES_ROWS).shuffle(BUFFER, seed=0)
    return _judged(rows.batch(BATCH).as_numpy_iterator())


def _all_of(reference: Iterable[int]) -> Checker:
    check = one_epoch_of(reference, np.ndarray.tolist)

    def whole(batch: np.ndarray) -> bool:
        if not check(batch):
            raise AssertionError("Examples are missing from the epoch.")
        return True

    return whole


WORKLOADS = [
    Workload(
        "storage-cold",
        "One epoch of Fashion-MNIST from a cold page cache",
        lambda folder: (
            data.fashion_hdf5(folder),
            len(tfinputs.TFRecords(data.fashion_records(folder))),
        ),
        [
            Contender(
                "tfinputs, HDF5",
                lambda folder: _epoch(common.ours(tfinputs.HDF5(data.fashion_hdf5(folder)))),
                common.OURS,
            ),
            Contender(
                f"HDF5, {hdf5.PEERS[0]}",
                lambda folder: _epoch(hdf5.sorted_batches(hdf5.Rows(data.fashion_hdf5(folder)))),
            ),
            *(
                Contender(
                    name,
                    lambda folder, make=make: _epoch(
                        make(data.fashion_records(folder), tfrecord.FASHION, BATCH)
                    ),
                    common.OURS,
                )
                for name, make in (
                    ("tfinputs, TFRecord", tfrecord.ours),
                    ("TFRecord, tuned tf.data", tfrecord.tuned),
                )
            ),
        ],
        checker=common.fashion_checker,
        once=True,
        before=_evict,
    ),
    Workload(
        "storage-slow",
        "Simulated slow storage, 10 ms a read: 600,000 rows of contiguous HDF5",
        lambda folder: data.fashion_hdf5(folder, 10),
        [
            Contender(
                "block order",
                lambda folder: itertools.islice(_on_slow_storage(folder, BLOCKS), 1024),
                common.OURS,
            ),
            Contender(
                "row reads, 8 threads",
                # One call's batches from each thread, so that nothing is read in vain.
                lambda folder: itertools.islice(_on_slow_storage(folder, True, threads=8), 8 * 32),
                common.OURS,
            ),
        ],
        checker=scale.checker,
        targets=[Ratio(20, ["row reads, 8 threads"], "block order")],
        once=True,
        rounds=1,
    ),
    Workload(
        "storage-hosts",
        "The same storage: one epoch in block order, by four processes",
        lambda folder: data.fashion_hdf5(folder, 10),
        [Contender("tfinputs", _four_hosts, ())],
        checker=lambda folder: _all_of(example_keys(*data.fashion()) * 10),
        targets=[Limit(AMPLIFICATION, most=1.2)],
        once=True,
        rounds=1,
        extra=lambda: _measured,
    ),
    Workload(
        "storage-shuffle",
        "Shuffle quality on dSprites' factor-sorted order, batch 256",
        lambda folder: None,
        [
            Contender("full shuffle", lambda folder: _our_order(True), common.OURS),
            Contender(
                f"block order, {BUFFER:,} rows held", lambda folder: _our_order(BLOCKS), common.OURS
            ),
            Contender(f"shuffle buffer of {BUFFER:,}", _buffered_order),
        ],
        checker=lambda folder: _all_of(range(data.DSPRITES_ROWS)),
        once=True,
        rounds=1,
        extra=lambda: _measured,
    ),
]
