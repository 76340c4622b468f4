"""What the contenders on all formats share: the work itself, and the peers' usual set-up."""

from __future__ import annotations

import os
import pathlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from benchmarks import data
from benchmarks.harness import Checker, Contender, example_keys, one_epoch_of

BATCH = 256
CORES = len(os.sched_getaffinity(0))
OURS = (
    "tensorflow",
    "tfinputs.input_fn",
    "tfinputs.sources.arrays",
    "tfinputs.sources.hdf5.source",
    "tfinputs.sources.tfrecord.source",
)
# As for data beyond memory, every image is read and decoded anew in every epoch. Labels fit, and
# the peers keep theirs in memory too.
SMALL_MEMORY = 8 * 2**20
UNKEPT = "tfinputs, no images kept"


def ours(source: Any, batch_size: int = BATCH, before: Iterable[Any] = (), **arguments: Any) -> Any:
    """Returns the work of every workload: shuffled batches of (image scaled to [0, 1], label)."""
    import tfinputs

    ops = [*before, tfinputs.ops.Rescale("image", 0.0, 1.0)]
    return tfinputs.InputFn(
        source, batch_size=batch_size, training=True, label="label", ops=ops, **arguments
    ).keras()


def both(
    make: Callable[[pathlib.Path, Any], Any], imports: Iterable[str] = OURS
) -> list[Contender]:
    """Returns `make(folder, resources)` as it comes, and without a memory of rows."""
    import tfinputs

    return [
        Contender(name, lambda folder, given=given: make(folder, given), tuple(imports))
        for name, given in (
            ("tfinputs", tfinputs.Resources()),
            (UNKEPT, tfinputs.Resources(memory=SMALL_MEMORY)),
        )
    ]


def scaled(images: Any, labels: Any) -> tuple[Any, Any]:
    import tensorflow as tf

    return tf.cast(images, tf.float32) * (1 / 255), labels


def scaled_batches(dataset: Any) -> Any:
    import tensorflow as tf

    return dataset.map(scaled, num_parallel_calls=tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)


def keys(batch: Any) -> list[int]:
    images, labels = batch
    if images.dtype != np.float32:
        raise AssertionError(f"The images are {images.dtype}, not float32.")
    return example_keys(np.rint(images * 255).astype(np.uint8), labels)


def fashion_checker(folder: pathlib.Path) -> Checker:
    return one_epoch_of(example_keys(*data.fashion()), keys)


def permutations(size: int, batch_size: int) -> Iterable[np.ndarray]:
    """Yields batches of indices, shuffled anew each epoch, for ever."""
    rng = np.random.default_rng(0)
    pending = np.empty(0, np.int64)
    while True:
        while len(pending) < batch_size:
            pending = np.concatenate([pending, rng.permutation(size)])
        yield pending[:batch_size]
        pending = pending[batch_size:]


def ceiling(folder: pathlib.Path) -> Any:
    """The same batches with no file and no Python: gathered from tensors in memory."""
    import tensorflow as tf

    images, labels = map(tf.constant, data.fashion())
    rng = np.random.default_rng(0)
    order = np.concatenate([rng.permutation(len(labels)) for _ in range(8)]).reshape(-1, BATCH)
    return (
        tf.data.Dataset.from_tensor_slices(order)
        .repeat()
        .map(
            lambda rows: scaled(tf.gather(images, rows), tf.gather(labels, rows)),
            num_parallel_calls=tf.data.AUTOTUNE,
        )
        .prefetch(tf.data.AUTOTUNE)
    )


def grain_batches(
    rows: Any, to_pair: Callable[[Any], Any], batch_size: int = BATCH
) -> Iterable[Any]:
    """Grain as its performance guide advises for CPU-bound work: a process for each core."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    dataset = (
        grain.MapDataset.source(rows).seed(0).shuffle().repeat().map(to_pair).batch(batch_size)
    )
    batches = dataset.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    # Scaled here: uint8 is a quarter of the bytes to pass between processes.
    for images, labels in batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=CORES)):
        yield np.multiply(images, np.float32(1 / 255), dtype=np.float32), labels
