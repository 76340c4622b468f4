"""dSprites at its full size: against a plain h5py loop, and the memory of a shuffled epoch."""

from __future__ import annotations

import functools
import pathlib
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import h5py
import numpy as np

import tfinputs
from benchmarks import data
from benchmarks.harness import Checker, Contender, Limit, Ratio, Workload
from tfinputs.recipes.factors import DSprites

BATCH = 256

# A chunk for each row is the compressed layout that suits the plain loop best. With h5py's
# automatic chunks, it would decode 94 MB for every image.
row_chunks = functools.partial(data.dsprites_hdf5, chunks=(1, 64, 64))


def ours(folder: pathlib.Path) -> Any:
    return DSprites(row_chunks(folder)).input_fn(batch_size=BATCH, training=True)()


def plain(folder: pathlib.Path) -> Any:
    import tensorflow as tf

    file = h5py.File(row_chunks(folder), "r")
    images, classes, values = file["imgs"], file["latents/classes"][:], file["latents/values"][:]

    def examples() -> Iterator[dict[str, np.ndarray]]:
        rng = np.random.default_rng(0)
        while True:
            for row in rng.permutation(len(images)):
                image = images[row][..., None].astype(np.float32)
                yield {"image": image, "factors": classes[row], "values": values[row]}

    signature = {
        "image": tf.TensorSpec((64, 64, 1), tf.float32),
        "factors": tf.TensorSpec((6,), tf.int64),
        "values": tf.TensorSpec((6,), tf.float64),
    }
    dataset = tf.data.Dataset.from_generator(examples, output_signature=signature)
    return dataset.batch(BATCH, drop_remainder=True).prefetch(tf.data.AUTOTUNE)


def first_epoch(file_in: Callable[[pathlib.Path], pathlib.Path], folder: pathlib.Path) -> Any:
    """Yields one shuffled epoch, from an empty cache, so that unpacking is measured too."""
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        source = DSprites(file_in(folder), resources=tfinputs.Resources(cache_dir=cache))
        train = source.input_fn(batch_size=BATCH, training=True)
        yield from train().take(train.steps())


def checker(folder: pathlib.Path) -> Checker:
    sprites, seen = data.dsprites_sprites(), np.zeros(data.DSPRITES_ROWS, int)

    def check(batch: dict[str, np.ndarray]) -> bool:
        rows = np.ravel_multi_index(tuple(batch["factors"].T), data.DSPRITES_SIZES)
        np.testing.assert_array_equal(batch["image"][..., 0], data.dsprites_images(sprites, rows))
        for factor, values in enumerate(data.dsprites_values().values()):
            np.testing.assert_array_equal(
                batch["values"][:, factor], values[batch["factors"][:, factor]]
            )
        np.add.at(seen, rows, 1)
        if seen[rows].max() > 1 or (np.diff(rows) == 1).all():
            raise AssertionError("The batches are not a shuffled epoch.")
        return bool(seen.all())

    return check


WORKLOADS = [
    Workload(
        "factors",
        "dSprites' 737,280 images, gzip, as float32 with their factors, batch 256",
        row_chunks,
        [Contender("tfinputs", ours), Contender("h5py loop", plain)],
        checker=checker,
        targets=[Ratio(20, over=["h5py loop"])],
    ),
    *(
        Workload(
            f"factors-memory-{kind}",
            f"A shuffled epoch of dSprites' full size from {what}, unpacking included",
            file_in,
            [Contender("tfinputs", functools.partial(first_epoch, file_in))],
            checker=checker,
            targets=[Limit("memory", most=1000)],
            once=True,
            rounds=1,
        )
        for kind, what, file_in in [
            ("hdf5", "HDF5 with automatic chunks", data.dsprites_hdf5),
            ("npz", "a deflated .npz", data.dsprites_npz),
        ]
    ),
]
