"""Real photographs: the JPEGs in the folder $TFINPUTS_PHOTOS, which `--photos` sets.

Generated pictures would flatter every loader, as they have less detail to decode.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.formats import common, photo_peers
from benchmarks.formats.photo_peers import BATCH, SIDE
from benchmarks.formats.tfrecord import jpeg_crops, unordered
from benchmarks.harness import Checker, Contender, Limit, Ratio, Workload, made

TUNED, KERAS = "tuned tf.data", "tuned tf.data with Keras's layers"
INDEXED, FOLDER = "tfinputs, index --images", "tfinputs, ImageFolder"
PREDECODED, IN_MEMORY = "tfinputs, predecode", "tfinputs, predecode in memory"
SHRUNK, WITHOUT = "tfinputs, predecode to a short side of 192", "tfinputs, no compiled module"
FFCV_RAW, FFCV_SHRUNK = "FFCV, raw pixels", "FFCV, raw to a long side of 256"

_SHARDS, _CLASSES = 8, 1000
_MEAN, _STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]  # As in configs/imagenet.toml.
_measures: dict[str, float] = {}  # Of the contender in this process.


@functools.cache
def _paths() -> list[str]:
    files = pathlib.Path(os.environ["TFINPUTS_PHOTOS"]).expanduser().resolve().rglob("*")
    return sorted(str(file) for file in files if file.suffix.lower() in (".jpg", ".jpeg"))


def records(folder: pathlib.Path) -> pathlib.Path:
    def write(out: pathlib.Path) -> None:
        import tensorflow as tf

        out.mkdir()
        for shard in range(_SHARDS):
            with tf.io.TFRecordWriter(str(out / f"train-{shard}")) as writer:
                for number, path in list(enumerate(_paths()))[shard::_SHARDS]:
                    example = tf.train.Example()
                    features = example.features.feature
                    features["image"].bytes_list.value.append(pathlib.Path(path).read_bytes())
                    features["label"].int64_list.value.append(number % _CLASSES)
                    writer.write(example.SerializeToString())

    return made(folder / f"photos-{hashlib.sha256(repr(_paths()).encode()).hexdigest()[:8]}", write)


@contextlib.contextmanager
def _preparing(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields an empty folder, and notes how long the block takes and what it leaves there."""
    name = folder / "photos-prepared" / str(os.getpid())
    name.mkdir(parents=True)
    start = time.perf_counter()
    yield name
    _measures["Preparation, s"] = time.perf_counter() - start
    _measures["Prepared MB"] = sum(f.stat().st_size for f in name.rglob("*") if f.is_file()) / 1e6


def prepare(folder: pathlib.Path) -> None:
    shutil.rmtree(folder / "photos-prepared", ignore_errors=True)
    records(folder)


def _crops(source: Any, *after: Any) -> Any:
    import tfinputs
    from tfinputs import ops

    after = after or (ops.RandomFlip("image"), ops.Rescale("image", 0.0, 1.0))
    steps = [ops.RandomResizedCrop("image", SIDE), *after]
    return tfinputs.InputFn(source, batch_size=BATCH, training=True, ops=steps)()


def _source(folder: pathlib.Path, index: Any = None, **resources: Any) -> Any:
    import tfinputs

    limits = tfinputs.Resources(**resources)
    return tfinputs.TFRecords(records(folder), index=index, resources=limits)


def ours(folder: pathlib.Path) -> Any:
    return _crops(_source(folder))


def ours_in_folder(folder: pathlib.Path) -> Any:
    import tfinputs

    return _crops(tfinputs.ImageFolder(os.environ["TFINPUTS_PHOTOS"]))


def ours_without_module(folder: pathlib.Path) -> Any:
    sys.modules["tfinputs.dense._native"] = None  # type: ignore[assignment]
    return ours(folder)


def ours_indexed(folder: pathlib.Path) -> Any:
    import tfinputs

    with _preparing(folder) as out:
        path = tfinputs.index(_source(folder), out=out / "photos.index", images="image")
    _measures["Index, % of data"] = (
        100 * os.path.getsize(path) / sum(map(os.path.getsize, _paths()))
    )
    return _crops(_source(folder, path))


def ours_predecoded(folder: pathlib.Path, memory: int = 0, short_side: int | None = None) -> Any:
    with _preparing(folder) as out:
        source = _source(folder, memory=memory, cache_dir=out)
        source = source.predecode("image", short_side=short_side)
    return _crops(source)


def ours_jittered(folder: pathlib.Path) -> Any:
    from tfinputs import ops

    jitter = ops.ColorJitter("image", 0.4, 0.4, 0.4)
    return _crops(
        _source(folder), jitter, ops.RandomFlip("image"), ops.Normalize("image", _MEAN, _STD)
    )


def ours_augmented(folder: pathlib.Path) -> Any:
    from tfinputs import ops

    augment = ops.RandomFlip("image"), ops.RandAugment("image"), ops.Rescale("image", 0.0, 1.0)
    return _crops(
        _source(folder), *augment, ops.OneHot("label", _CLASSES), ops.Mix("image", "label")
    )


def _tuned_crops(folder: pathlib.Path, then: Callable[[Any], Any]) -> Any:
    return jpeg_crops(records(folder), min(len(_paths()), 2048), then)


def tuned(folder: pathlib.Path) -> Any:
    return unordered(_tuned_crops(folder, lambda image: image * (1 / 255)))


def tuned_jittered(folder: pathlib.Path) -> Any:
    import tensorflow as tf

    def jitter(image: Any) -> Any:
        # Blends with black, the mean and grey, which is much faster than tf.image's way by HSV.
        brightness, contrast, saturation = tf.unstack(tf.random.uniform([3], 0.6, 1.4))
        luma = tf.constant([[0.299] * 3, [0.587] * 3, [0.114] * 3])
        matrix = brightness * contrast * (saturation * (tf.eye(3) - luma) + luma)
        pixels = tf.reshape(image, [-1, 3])
        mean = tf.reduce_sum(tf.reduce_mean(pixels, 0) * luma[:, 0])
        pixels = tf.clip_by_value(pixels @ matrix + brightness * (1 - contrast) * mean, 0, 255)
        # By whole lines, as broadcasting along an axis of 3 is slow.
        lines = tf.reshape(pixels, [SIDE, -1]) - np.tile(_MEAN, SIDE).astype(np.float32)
        return tf.reshape(
            lines * np.tile(np.reciprocal(_STD), SIDE).astype(np.float32), image.shape
        )

    return unordered(_tuned_crops(folder, jitter))


def tuned_augmented(folder: pathlib.Path) -> Any:
    import keras
    import tensorflow as tf

    augment = keras.layers.RandAugment((0, 255), num_ops=2, factor=0.3)
    mixes = keras.layers.MixUp(0.8), keras.layers.CutMix(1.0)

    def recipe(images: Any, labels: Any) -> Any:
        batch = {"images": augment(images) * (1 / 255), "labels": tf.one_hot(labels, _CLASSES)}
        branches = [functools.partial(lambda mix: mix(dict(batch)), mix) for mix in mixes]
        batch = tf.cond(tf.random.uniform(()) < 0.5, *branches)
        return batch["images"], batch["labels"]

    crops = _tuned_crops(folder, lambda image: image)
    return unordered(crops.map(recipe, num_parallel_calls=tf.data.AUTOTUNE))


def ffcv(folder: pathlib.Path, mode: str, long_side: int | None = None) -> Any:
    photo_peers.import_ffcv()
    with _preparing(folder) as out:
        photo_peers.write_ffcv(_paths(), out / "photos.beton", mode, long_side)
    return photo_peers.ffcv(out / "photos.beton", len(_paths()))


def sampled(make: Callable[[pathlib.Path], Any], folder: pathlib.Path) -> Any:
    """Has py-spy sample which share of the CPU time holds the GIL."""
    batches, rate = iter(make(folder)), 250
    next(batches)
    with tempfile.NamedTemporaryFile("r") as samples:
        flags = f"record --gil --nonblocking --format=raw --duration=3 --rate={rate}".split()
        spy = subprocess.Popen(["py-spy", *flags, f"--pid={os.getpid()}", "-o", samples.name])
        start, cpu, images = time.perf_counter(), time.process_time(), 0
        while spy.poll() is None:
            images += len(next(batches)["image"])
        seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
        held = sum(int(line.split()[-1]) for line in samples) / (3 * rate) * seconds
    _measures.update({"GIL, % of CPU": 100 * held / cpu, "GIL, µs an image": 1e6 * held / images})
    return batches


def checker(folder: pathlib.Path, lowest: float = 0.0, highest: float = 1.0) -> Checker:
    """The crops are random, so this checks their form. tests/images checks ours by value."""
    left = iter(range(4, 0, -1))

    def check(batch: Any) -> bool:
        images = batch["image"] if isinstance(batch, dict) else batch
        images = images[0] if isinstance(images, tuple) else images
        if images.shape != (BATCH, SIDE, SIDE, 3) or images.dtype != np.float32:
            raise AssertionError(f"The images are {images.dtype} {images.shape}.")
        spans = images.max() - images.min() > (highest - lowest) / 2
        if not (spans and lowest - 0.01 <= images.min() and images.max() <= highest + 0.01):
            raise AssertionError(f"The images do not run from {lowest} to {highest}.")
        return next(left) == 1

    return check


def _workloads() -> list[Workload]:
    def mine(name: str, make: Any, **arguments: Any) -> Contender:
        return Contender(name, functools.partial(make, **arguments), common.OURS)

    def peer(name: str, modules: str, make: Callable[[pathlib.Path], Any]) -> list[Contender]:
        imports = () if modules == "ffcv" else modules.split()  # FFCV must first be set up.
        found = all(map(importlib.util.find_spec, modules.split()))
        return [Contender(name, make, imports)] if found else []

    def workload(name: str, title: str, contenders: Any, targets: Any, **more: Any) -> Workload:
        names = {contender.name for contender in contenders}
        targets = [target for target in targets if {*getattr(target, "over", ())} <= names]
        more = {"checker": checker, "targets": targets, "extra": lambda: _measures, **more}
        return Workload(name, f"Real photographs, {title}", prepare, contenders, **more)

    as_stored = [
        Contender(TUNED, tuned),
        *peer("DALI on the CPU", "nvidia nvidia.dali", lambda _: photo_peers.dali(_paths())),
        *peer("Grain with OpenCV", "grain cv2", lambda _: photo_peers.grain(_paths())),
        *peer("torchvision", "torchvision", lambda _: photo_peers.torchvision(_paths())),
    ]
    encoded_again = peer("FFCV, JPEG", "ffcv", lambda folder: ffcv(folder, "jpg"))
    others = [contender.name for contender in (*as_stored[1:], *encoded_again)]
    workloads = [
        workload(
            "photos-stored",
            "a random resized crop to 224 and a flip, as float32",
            [
                mine("tfinputs", ours),
                mine(FOLDER, ours_in_folder),
                mine(WITHOUT, ours_without_module),
                *as_stored,
            ],
            [Ratio(1.3, [TUNED]), *(Ratio(1, [name]) for name in others)],
        ),
        workload(
            "photos-prepared",
            "the same after preparation",
            [
                mine(INDEXED, ours_indexed),
                mine(PREDECODED, ours_predecoded),
                mine(IN_MEMORY, ours_predecoded, memory=2**33),
                mine(SHRUNK, ours_predecoded, memory=2**33, short_side=192),
                as_stored[0],
                *encoded_again,
                *peer(FFCV_RAW, "ffcv", lambda folder: ffcv(folder, "raw")),
                *peer(FFCV_SHRUNK, "ffcv", lambda folder: ffcv(folder, "raw", 256)),
            ],
            [
                Ratio(1.7, [TUNED], INDEXED),
                Limit("Index, % of data", most=5, of=INDEXED),
                *(Ratio(5, [TUNED], name) for name in (PREDECODED, IN_MEMORY)),
                Ratio(1, ["FFCV, JPEG"], INDEXED),
                Ratio(1, [FFCV_RAW], PREDECODED),
                Ratio(1, [FFCV_SHRUNK], SHRUNK),
            ],
        ),
        workload(
            "photos-jitter",
            "the ops of configs/imagenet.toml",
            [mine("tfinputs", ours_jittered), Contender(TUNED, tuned_jittered)],
            [Ratio(1.3, [TUNED])],
            checker=functools.partial(checker, lowest=-2.2, highest=2.7),
        ),
        workload(
            "photos-augment",
            "with RandAugment and Mix",
            [mine("tfinputs", ours_augmented), Contender(KERAS, tuned_augmented)],
            [Ratio(3, [KERAS])],
        ),
    ]
    if shutil.which("py-spy"):
        ways = {
            "tfinputs": ours,
            FOLDER: ours_in_folder,
            INDEXED: ours_indexed,
            PREDECODED: ours_predecoded,
        }
        spied = [mine(name, functools.partial(sampled, make)) for name, make in ways.items()]
        workloads.append(workload("photos-gil", "the time that holds the GIL", spied, [], rounds=1))
    return workloads


WORKLOADS = _workloads() if os.environ.get("TFINPUTS_PHOTOS") else []
