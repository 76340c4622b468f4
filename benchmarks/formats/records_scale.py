"""TFRecords with ten times the features, and in ten times the files."""

from __future__ import annotations

import functools
import itertools
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.formats.common import BATCH, OURS
from benchmarks.harness import Checker, Contender, Ratio, Workload, made, one_epoch_of

_ROWS = 512
_WIDTHS, _FILES = (200, 2000), (1000, 10_000)


def _write(path: pathlib.Path, rows: Any) -> None:
    from tfinputs.sources.tfrecord.writing import RecordWriter, serialize_example

    with RecordWriter(path) as writer:
        for row in rows:
            writer.write(serialize_example(row))


def _table(folder: pathlib.Path, width: int) -> pathlib.Path:
    """Half floats and half integers of varying bytes, so that no two records have one layout."""
    rng = np.random.default_rng(0)

    def row(number: int) -> dict[str, Any]:
        floats = {f"f{i}": x for i, x in enumerate(rng.random(width // 2, np.float32))}
        integers = {f"n{i}": n for i, n in enumerate(rng.integers(0, 1000, width // 2))}
        return {**floats, **integers, "n0": number}

    return made(folder / f"wide-{width}.tfrecord", lambda p: _write(p, map(row, range(_ROWS))))


def _shards(folder: pathlib.Path, count: int) -> pathlib.Path:
    def make(path: pathlib.Path) -> None:
        path.mkdir()
        for file in range(count):
            _write(path / f"train-{file:05}-of-{count:05}", [{"n0": 2 * file + i} for i in (0, 1)])

    return made(folder / f"shards-{count}", make)


def _read(width: int, folder: pathlib.Path) -> Iterator[Any]:
    import tfinputs

    source = tfinputs.TFRecords(_table(folder, width))
    for indices in itertools.cycle(np.arange(_ROWS).reshape(-1, BATCH)):
        yield source.read(indices, indices)


def _parse_example(width: int, folder: pathlib.Path) -> Iterator[Any]:
    import tensorflow as tf

    features = {
        f"{letter}{i}": tf.io.FixedLenFeature((), dtype)
        for letter, dtype in (("f", tf.float32), ("n", tf.int64))
        for i in range(width // 2)
    }
    for records in tf.data.TFRecordDataset(str(_table(folder, width))).repeat().batch(BATCH):
        yield tf.io.parse_example(records, features)


def _first_batch(count: int, folder: pathlib.Path) -> Iterator[Any]:
    """Lists, opens and indexes the files, with no cache."""
    import tempfile

    import tfinputs

    with tempfile.TemporaryDirectory() as cache:
        resources = tfinputs.Resources(cache_dir=cache)
        source = tfinputs.TFRecords(_shards(folder, count), resources=resources)
        indices = np.arange(BATCH)
        yield source.read(indices, indices)


def _checker(rows: int, folder: pathlib.Path) -> Checker:
    return one_epoch_of(range(rows), lambda batch: batch["n0"].tolist())


WORKLOADS = [
    Workload(
        "tfrecord-wide",
        "TFRecord, reading and parsing 200 and 2,000 scalar features",
        lambda folder: [_table(folder, width) for width in _WIDTHS],
        [
            Contender(f"{name}, {width:,}", functools.partial(batches, width), OURS)
            for name, batches in (("tfinputs", _read), ("tf.io.parse_example", _parse_example))
            for width in _WIDTHS
        ],
        checker=functools.partial(_checker, _ROWS),
        targets=[
            Ratio(1 / 15, ["tfinputs, 200"], "tfinputs, 2,000"),
            Ratio(0.9, ["tf.io.parse_example, 2,000"], "tfinputs, 2,000"),
        ],
    ),
    Workload(
        "tfrecord-many-files",
        "TFRecord, the first batch of a first run on 1,000 and 10,000 files",
        lambda folder: [_shards(folder, count) for count in _FILES],
        [Contender(f"{n:,} files", functools.partial(_first_batch, n), OURS[1:]) for n in _FILES],
        checker=functools.partial(_checker, BATCH),
        targets=[Ratio(1 / 15, ["1,000 files"], "10,000 files", measure="first")],
        once=True,
    ),
]
