"""Training straight from a bucket: the tests' server on loopback, with 30 ms added to each request.

The server shares the machine's cores with the contender. Each round is a new process with an empty
cache folder, as on a new machine.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import importlib.util
import itertools
import json
import os
import pathlib
import shutil
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

import tfinputs
from benchmarks import data
from benchmarks.formats import common, tfrecord
from benchmarks.harness import Contender, Limit, Ratio, Workload, example_keys, made, one_epoch_of
from examples import fashion_mnist
from tests.stores import server

DELAY, REQUESTS = 0.030, 64
RECORDS, RECORD_BYTES, SHARDS, BATCH = 8192, 110_000, 1024, 64
COPIES = 10  # Of Fashion-MNIST, for the small records.
FAULTS = {"failing": 0.05, "slow": 0.01}
PACE, SHARE, CONVERSION = "ms per 1,000, once under way", "Bytes / data", "Conversion, s"
BARE, DOWNLOAD = f"bare obstore loop, {REQUESTS} in flight", "sequential download"
SAME, FAILING = f"tfinputs, {REQUESTS} in flight", "tfinputs, 5% failing and 1% taking 2 s"

_running, _measured = contextlib.ExitStack(), dict[str, float]()


def _payload(number: int) -> bytes:
    return np.random.default_rng(number).bytes(RECORD_BYTES)


def _write_large(path: pathlib.Path) -> None:
    import tensorflow as tf

    path.mkdir()
    for shard, numbers in enumerate(np.split(np.arange(RECORDS), SHARDS)):
        with tf.io.TFRecordWriter(str(path / f"train-{shard:05d}-of-{SHARDS:05d}")) as writer:
            for number in numbers.tolist():
                image, label = {"value": [_payload(number)]}, {"value": [number]}
                features = {"image": {"bytes_list": image}, "label": {"int64_list": label}}
                writer.write(tf.train.Example(features={"feature": features}).SerializeToString())


def _large_examples(root: pathlib.Path) -> Iterator[dict[str, Any]]:
    for batch in tfinputs.InputFn(tfinputs.TFRecords(root / "large"), batch_size=BATCH).numpy(
        mode="eval"
    ):
        for image, label in zip(batch["image"], batch["label"].tolist(), strict=True):
            yield {"image": image, "label": label}


def _write_litdata(root: pathlib.Path, path: pathlib.Path) -> None:
    from litdata.streaming import Cache

    path.mkdir()
    cache = Cache(str(path), chunk_bytes="64MB")
    for number, example in enumerate(_large_examples(root)):
        cache[number] = example
    cache.done()
    cache.merge()


def _write_array_records(root: pathlib.Path, path: pathlib.Path) -> None:
    """As Grain advises for random access: each record in a chunk of its own, in a few files."""
    import tensorflow as tf
    from array_record.python.array_record_module import ArrayRecordWriter

    path.mkdir()
    shards = np.split(np.array(sorted(map(str, (root / "large").glob("train-*")))), 8)
    for number, files in enumerate(shards):
        writer = ArrayRecordWriter(
            str(path / f"{number}.array_record"), "group_size:1,uncompressed"
        )
        for record in tf.data.TFRecordDataset(files).as_numpy_iterator():
            writer.write(record)
        writer.close()


def _write_hdf5(path: pathlib.Path) -> None:
    path.mkdir()
    images = np.stack(list(data.pictures(16_384, 64, 64)))
    layout = {"chunks": (1, 64, 64, 3), "compression": "gzip"}
    fashion_mnist.write_hdf5(path / "rows.h5", images, np.arange(len(images)), **layout)


def _write_lists(path: pathlib.Path) -> None:
    """The large records as HDF5 rows of varying length, as JPEGs are stored."""
    import h5py

    path.mkdir()
    with h5py.File(path / "lists.h5", "w") as file:
        file["label"] = np.arange(RECORDS)
        images = file.create_dataset("image", (RECORDS,), h5py.vlen_dtype(np.uint8))
        for number in range(RECORDS):
            images[number] = np.frombuffer(_payload(number), np.uint8)


def _serve(name: str, folder: pathlib.Path) -> None:
    """Makes and indexes a dataset, and serves it to the contenders, which inherit the variables."""
    (root := folder / "buckets" / name).mkdir(parents=True, exist_ok=True)

    def timed(subfolder: str, convert: Callable[[pathlib.Path], Any]) -> None:
        if not (note := root / f"{subfolder}.json").exists():
            start = time.perf_counter()
            convert(root / subfolder)
            note.write_text(json.dumps(time.perf_counter() - start))

    write = {
        "large": _write_large,
        "small": lambda path: fashion_mnist.write_tfrecords(path, *data.fashion(COPIES)),
        "hdf5": _write_hdf5,
    }
    made(root / name, write[name])
    timed(name, lambda path: tfinputs.index(tfinputs.open(path)))
    if name == "large":
        made(root / "lists", _write_lists)
        timed("lists", lambda path: tfinputs.index(tfinputs.open(path)))
        timed("grain", lambda path: made(path, functools.partial(_write_array_records, root)))
    if name == "large" and importlib.util.find_spec("litdata"):
        importlib.import_module("litdata")  # Before the clock starts.
        timed("litdata", lambda path: made(path, functools.partial(_write_litdata, root)))
    _running.close()
    os.environ.update(_running.enter_context(server.in_own_process(root)).environment)


def _empty_cache(folder: pathlib.Path) -> None:
    shutil.rmtree(folder / "buckets" / "cache", ignore_errors=True)


def _bucket() -> server.Remote:
    return server.Remote(os.environ["AWS_ENDPOINT_URL"])


def _measuring(
    name: str,
    dataset: str,
    batches: Callable[[pathlib.Path], Iterable[Any]],
    *,
    rows: int = 0,
    imports: Iterable[str] = common.OURS,
    check: bool = True,
    **faults: float,
) -> Contender:
    """Returns a contender that takes `rows` examples, or one batch, and counts what is served."""

    def run(folder: pathlib.Path) -> Iterator[Any]:
        os.environ["XDG_CACHE_HOME"] = str(folder / "buckets" / "cache")
        home = next((folder / "buckets").glob(f"*/{dataset}"))
        _bucket().reset(**{"delay": DELAY, "failing": 0, "slow": 0, **faults})
        marks = [(0, 0.0)]
        for batch in batches(home):
            marks.append((marks[-1][0] + len(batch[0]), time.perf_counter()))
            # Counted as the last batch arrives. Reading goes on while that one is checked.
            counts = _bucket().counts() if marks[-1][0] >= rows else {}
            yield batch
            if counts:
                break
        counts, size = counts or _bucket().counts(), sum(p.stat().st_size for p in home.iterdir())
        _measured.update({"Requests": counts["requests"], SHARE: counts["bytes"] / size})
        if rows:
            (first, start), (last, end) = marks[len(marks) // 4], marks[-1]
            _measured[PACE] = (end - start) / (last - first) * 1e6
            _measured[CONVERSION] = json.loads(home.with_suffix(".json").read_text())
        else:
            _measured["In series"] = counts["in_series"]

    return Contender(name, run, tuple(imports), check)


def _large(home: pathlib.Path, requests: int | None = None, **order: Any) -> tfinputs.InputFn:
    resources = tfinputs.Resources(requests=requests)
    source = tfinputs.TFRecords(_bucket().url("large/train-*"), resources=resources)
    return tfinputs.InputFn(source, batch_size=BATCH, training=True, **order)


def _pairs(batches: Iterable[Any]) -> Iterator[Any]:
    return ((batch["image"], batch["label"]) for batch in batches)


def _opened(home: pathlib.Path) -> Iterator[Any]:
    train = _large(home)
    assert train.steps() == RECORDS // BATCH
    yield [np.array([train.state(0).step])]


def _resumed(home: pathlib.Path, step: int) -> Iterator[Any]:
    train = _large(home)
    train = train.resume(train.state(step, hosts=1), hosts=4) if step else train
    return _pairs(train.numpy(shard=(3, 4)))


def _same_batches(home: pathlib.Path, requests: int | None = None) -> Iterator[Any]:
    """Yields the bucket's batches, once each is known to have the rows of the plain order."""
    order = tfinputs.Arrays({"label": np.arange(RECORDS)})
    expected = tfinputs.InputFn(order, batch_size=BATCH, training=True).numpy()
    for (images, labels), rows in zip(
        _pairs(_large(home, requests).numpy()), expected, strict=True
    ):
        np.testing.assert_array_equal(labels, rows["label"])
        yield images, labels


def _large_blocks(home: pathlib.Path) -> Iterator[Any]:
    """A block is a shard, and 64 of them are mixed at a time: 56 MB, as in a chunk of LitData."""
    return _pairs(_large(home, shuffle=tfinputs.Blocks(RECORDS // SHARDS, window=8)).numpy())


def _lists(home: pathlib.Path) -> Iterator[Any]:
    source = tfinputs.HDF5(_bucket().url("lists/lists.h5"))
    for images, labels in _pairs(tfinputs.InputFn(source, batch_size=BATCH, training=True).numpy()):
        yield list(map(memoryview, images)), labels


def _store() -> Any:
    import obstore

    return obstore.store.S3Store(server.BUCKET)


def _bare(home: pathlib.Path) -> Iterator[Any]:
    """Ranges of a record's size at random, neither checked nor parsed, and in any order."""
    import obstore

    store, loop = _store(), asyncio.new_event_loop()
    names = sorted(f"large/{path.name}" for path in home.glob("train-*"))
    numbers, done = (
        iter(np.random.default_rng(0).integers(RECORDS, size=10**6)),
        asyncio.Queue[Any](),
    )

    async def fetch() -> None:
        for number in numbers:
            name, start = names[number % SHARDS], int(number) // SHARDS * RECORD_BYTES
            done.put_nowait(
                await obstore.get_range_async(store, name, start=start, length=RECORD_BYTES)
            )

    async def batch() -> Any:
        return [[await done.get() for _ in range(BATCH)]]

    _running.callback(list, [loop.create_task(fetch()) for _ in range(REQUESTS)])  # Keeps them.
    while True:
        yield loop.run_until_complete(batch())


def _litdata(home: pathlib.Path) -> Iterator[Any]:
    import litdata

    # It has no setting for a server without TLS.
    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    dataset = litdata.StreamingDataset(
        _bucket().url("litdata"),
        cache_dir=os.environ["XDG_CACHE_HOME"],
        shuffle=True,
        storage_options={"endpoint_url": _bucket().endpoint},
    )
    return _pairs(litdata.StreamingDataLoader(dataset, batch_size=BATCH, num_workers=common.CORES))


def _grain(home: pathlib.Path, threads: int) -> Iterator[Any]:
    import grain
    import tensorflow as tf
    from absl import flags

    flags.FLAGS(["", "--grain_reuse_gcs_readers"], known_only=True)

    def parse(record: bytes) -> Any:
        features = tf.train.Example.FromString(record).features.feature
        return features["image"].bytes_list.value[0], features["label"].int64_list.value[0]

    source = grain.sources.ArrayRecordDataSource(
        [_bucket().url(f"grain/{path.name}", "gs") for path in sorted(home.iterdir())],
    )
    examples = grain.MapDataset.source(source).seed(0).shuffle().repeat().map(parse)
    ahead = examples.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=512))
    return iter(ahead.batch(BATCH, batch_fn=lambda pairs: list(zip(*pairs, strict=True))))


def _large_checker(folder: pathlib.Path) -> Callable[[Any], None]:
    def check(batch: Any) -> None:
        if any(image != _payload(int(label)) for image, label in zip(*batch, strict=True)):
            raise AssertionError("A record has other bytes than were written.")

    return check


def _small(mixed: bool) -> tfinputs.Source:
    globs = ["data-0000[0-3]-*", "data-0000[4-7]-*"] if mixed else ["data-*"]
    sources = [tfinputs.TFRecords(_bucket().url(f"small/{glob}")) for glob in globs]
    return tfinputs.Mixture(sources, weights=[1, 1]) if mixed else sources[0]


def _in_blocks(home: pathlib.Path, mixed: bool, size: int, hosts: int = 1) -> Iterator[Any]:
    """Yields one epoch, of each of the hosts in turn."""
    ops = [tfinputs.ops.DecodeRaw("image", "uint8", tfrecord.FASHION)]
    blocks = tfinputs.Blocks(size, window=4096 // size)  # The default holds as many rows.
    for host in range(hosts):
        train = tfinputs.InputFn(
            _small(mixed), batch_size=256, training=True, shuffle=blocks, ops=ops
        )
        with train.numpy(shard=(host, hosts)) as batches:
            yield from _pairs(itertools.islice(batches, train.steps()))


def _downloaded(home: pathlib.Path) -> Iterator[Any]:
    """The shards in turn, each in one request, neither checked nor parsed."""
    import obstore

    store, names = _store(), sorted(path.name for path in home.glob("data-*"))
    for name in names:
        for _ in obstore.get(store, f"small/{name}").stream(min_chunk_size=2**22):
            pass
        yield [range(60_000 * COPIES // len(names))]


def _first_rows(home: pathlib.Path) -> Iterator[Any]:
    source = tfinputs.HDF5(_bucket().url("hdf5/rows.h5"))
    return _pairs(tfinputs.InputFn(source, batch_size=BATCH, training=True).numpy())


def _picture_checker(folder: pathlib.Path) -> Callable[[Any], Any]:
    local = tfinputs.HDF5(folder / "buckets/hdf5/hdf5/rows.h5")

    def check(batch: Any) -> None:
        for image, label in zip(*batch, strict=True):
            if zlib.crc32(image) != zlib.crc32(local[label]["image"]):
                raise AssertionError("A row differs from the file's.")

    return check


def _workload(name: str, title: str, dataset: str, *contenders: Contender, **more: Any) -> Workload:
    checker = more.pop("checker", _large_checker)
    prepare = functools.partial(_serve, dataset)
    options = {"once": True, "before": _empty_cache, "extra": lambda: _measured, **more}
    return Workload(f"bucket-{name}", title, prepare, contenders, checker=checker, **options)


def _small_checker(folder: pathlib.Path) -> Callable[[Any], Any]:
    return one_epoch_of(example_keys(*data.fashion()) * COPIES, lambda b: example_keys(*b))


_SMALL = {
    f"tfinputs{', a mixture' * mixed}{larger}": functools.partial(
        _in_blocks, mixed=mixed, size=size
    )
    for size, larger in [(256, ""), (1024, ", Blocks(1024, window=4)")]
    for mixed in (False, True)
}
_GRAIN = {f"Grain on ArrayRecord, {threads} threads": threads for threads in (REQUESTS, 192)}
_LARGE = functools.partial(_measuring, rows=RECORDS)

WORKLOADS = [
    _workload(
        "open",
        f"From a bucket: open {SHARDS:,} indexed shards, steps() and state()",
        "large",
        _measuring("tfinputs", "large", _opened, check=False),
        targets=[Limit("Requests", most=100), Limit("In series", most=10), Limit(SHARE, most=0.03)],
        rounds=1,
    ),
    _workload(
        "shuffled",
        "From a bucket: one epoch of 110 kB records. Blocks and LitData do not shuffle fully",
        "large",
        _LARGE("tfinputs", "large", _same_batches),
        _LARGE(SAME, "large", functools.partial(_same_batches, requests=REQUESTS)),
        _LARGE(FAILING, "large", _same_batches, **FAULTS),
        _LARGE("tfinputs, Blocks(8)", "large", _large_blocks),
        _LARGE("tfinputs, HDF5 rows of varying length", "lists", _lists),
        _LARGE(BARE, "large", _bare, imports=["obstore"], check=False),
        *(
            _LARGE(
                name, "grain", functools.partial(_grain, threads=n), imports=["tensorflow", "grain"]
            )
            for name, n in _GRAIN.items()
        ),
        *(
            [_LARGE("LitData", "litdata", _litdata, imports=["litdata"])]
            if importlib.util.find_spec("litdata")
            else []
        ),
        targets=[
            Ratio(0.8, [BARE], SAME, PACE),
            Ratio(0.7, ["tfinputs"], FAILING, PACE),
            Ratio(1, list(_GRAIN), "tfinputs", PACE),
        ],
        rounds=3,
    ),
    _workload(
        "resume",
        "From a bucket: the first batch of one of four hosts",
        "large",
        _measuring("at step 0", "large", functools.partial(_resumed, step=0)),
        _measuring("at step 1,000,000", "large", functools.partial(_resumed, step=10**6)),
        targets=[Ratio(0.5, ["at step 0"], "at step 1,000,000", "first")],
    ),
    _workload(
        "blocks",
        "From a bucket: one epoch of 784-byte records in block order",
        "small",
        *(_measuring(name, "small", epoch, rows=600_000) for name, epoch in _SMALL.items()),
        _measuring(DOWNLOAD, "small", _downloaded, rows=600_000, imports=["obstore"], check=False),
        checker=_small_checker,
        targets=[Ratio(0.9, [DOWNLOAD], name, PACE) for name in _SMALL],
        rounds=5,
    ),
    _workload(
        "hosts",
        "From a bucket: the same epoch, by four hosts in turn",
        "small",
        *(
            _measuring(name, "small", functools.partial(epoch, hosts=4), rows=600_000)
            for name, epoch in _SMALL.items()
        ),
        checker=_small_checker,
        targets=[Limit(SHARE, most=1.2, of=name) for name in _SMALL],
        rounds=1,
    ),
    _workload(
        "hdf5",
        "From a bucket: the first batch of gzip HDF5 with a chunk for each row, indexed",
        "hdf5",
        _measuring("tfinputs", "hdf5", _first_rows),
        checker=_picture_checker,
        targets=[Limit(SHARE, most=0.01)],
        rounds=1,
    ),
]
