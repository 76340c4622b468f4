"""Starting, resuming, and ten times the data."""

from __future__ import annotations

import itertools
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from benchmarks import data
from benchmarks.formats import common, tfrecord
from benchmarks.formats.common import BATCH
from benchmarks.formats.tfrecord import FASHION
from benchmarks.harness import Contender, Limit, Ratio, Workload, example_keys, one_epoch_of

RESUMED = "tfinputs, from step 1,000,000"
BUFFERED = "classic recipe, buffer of 100,000"
TUNED = "tuned tf.data, buffer of 100,000"

_measured: dict[str, float] = {}


def _first(make: Callable[..., Any], **arguments: Any) -> Callable[[pathlib.Path], Iterator[Any]]:
    return lambda folder: itertools.islice(
        make(data.fashion_records(folder, 10), FASHION, BATCH, **arguments), 1
    )


def _first_large(make: Callable[..., Any], **arguments: Any) -> Callable[[pathlib.Path], Any]:
    return lambda folder: itertools.islice(
        make(data.many_gan_records(folder), tfrecord.GAN, 64, **arguments), 1
    )


def _no_data(folder: pathlib.Path) -> Iterator[Any]:
    """The least that any tf.data pipeline with a map takes to start."""
    import tensorflow as tf

    numbers = tf.data.Dataset.range(BATCH).batch(BATCH)
    return iter(numbers.map(tf.autograph.experimental.do_not_convert(lambda batch: batch + 1)))


def _index(records: pathlib.Path) -> None:
    import tfinputs

    len(tfinputs.TFRecords(sorted(records.iterdir())))


def _unremembered(kind: str, copies: int) -> Callable[[pathlib.Path], Any]:
    def batches(folder: pathlib.Path) -> Any:
        import tfinputs

        resources = tfinputs.Resources(memory=common.SMALL_MEMORY)
        if kind == "HDF5":
            return common.ours(
                tfinputs.HDF5(data.fashion_hdf5(folder, copies), resources=resources)
            )
        return tfrecord.ours(data.fashion_records(folder, copies), FASHION, BATCH, resources)

    return batches


def _ten_epochs(folder: pathlib.Path) -> Iterator[Any]:
    batches, resident = iter(_unremembered("TFRecord", 10)(folder)), []
    for _ in range(10):
        yield from itertools.islice(batches, 600_000 // BATCH)
        resident.append(psutil.Process().memory_info().rss / 1e6)
    _measured["MB gained after epoch 1"] = resident[-1] - resident[0]


def _prepare(folder: pathlib.Path) -> None:
    for copies in (1, 10):
        data.fashion_hdf5(folder, copies)
        data.fashion_records(folder, copies)
    _index(data.fashion_records(folder, 10))


def checker(folder: pathlib.Path) -> Any:
    return one_epoch_of(example_keys(*data.fashion()) * 10, common.keys)


FLOOR = Contender("floor: a range and one map", _no_data, check=False)
_SIZES = {
    (kind, n): f"{kind}, {60_000 * n:,} examples" for kind in ("HDF5", "TFRecord") for n in (1, 10)
}

WORKLOADS = [
    Workload(
        "scale-first-batch",
        "The first batch of a second run: 600,000 small TFRecords",
        _prepare,
        [
            Contender("tfinputs", _first(tfrecord.ours), common.OURS),
            Contender(RESUMED, _first(tfrecord.ours, start_step=1_000_000), common.OURS),
            Contender(BUFFERED, _first(tfrecord.classic, buffer=100_000)),
            Contender(TUNED, _first(tfrecord.tuned, buffer=100_000)),
            FLOOR,
        ],
        checker=checker,
        targets=[
            Ratio(20, [BUFFERED], measure="first"),
            Ratio(0.5, ["tfinputs"], RESUMED, measure="first"),
        ],
        once=True,
    ),
    Workload(
        "scale-first-batch-large",
        "The first batch of a second run: 108,000 raw images of 128 x 128 x 3",
        lambda folder: _index(data.many_gan_records(folder)),
        [
            Contender("tfinputs", _first_large(tfrecord.ours), common.OURS),
            Contender(BUFFERED, _first_large(tfrecord.classic, buffer=100_000)),
            Contender(TUNED, _first_large(tfrecord.tuned, buffer=100_000)),
            FLOOR,
        ],
        checker=lambda folder: one_epoch_of(example_keys(*data.gan_examples()) * 9, common.keys),
        targets=[Ratio(20, [BUFFERED], measure="first")],
        once=True,
    ),
    Workload(
        "scale-ten-times",
        "Ten times the examples, no images kept",
        _prepare,
        [Contender(name, _unremembered(*case), common.OURS) for case, name in _SIZES.items()],
        checker=checker,
        targets=[Ratio(0.8, [_SIZES[kind, 1]], _SIZES[kind, 10]) for kind in ("HDF5", "TFRecord")],
    ),
    Workload(
        "scale-ten-epochs",
        "Ten epochs of 600,000 small TFRecords, no images kept",
        _prepare,
        [Contender("tfinputs", _ten_epochs, common.OURS)],
        checker=checker,
        targets=[Limit("MB gained after epoch 1", least=-float("inf"), most=20)],
        once=True,
        rounds=1,
        extra=lambda: _measured,
    ),
]
