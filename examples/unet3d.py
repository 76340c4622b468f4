"""Trains a small 3D U-Net on random patches, and stitches its predictions on tiles back together.

    python examples/unet3d.py [--volumes='scans/*.h5']

Each file holds one volume: `raw` and a binary `label`, both (depth, height, width). Without files,
it draws some with balls in noise first.
"""

from __future__ import annotations

import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from absl import app, flags

import tfinputs
from tfinputs import ops

PATCH, STRIDE = (16, 16, 16), (12, 12, 12)
BOTH, AXES = ["raw", "label"], (0, 1, 2)


def draw_volumes(folder: pathlib.Path, count: int) -> None:
    rng = np.random.default_rng(0)
    for number in range(count):
        shape = rng.integers(24, 40, 3)
        places = np.moveaxis(np.indices(shape), 0, -1)
        balls = [np.linalg.norm(places - rng.integers(shape), axis=-1) < 6 for _ in range(4)]
        label = np.any(balls, axis=0).astype(np.uint8)
        with h5py.File(folder / f"{number}.h5", "w") as file:
            raw = label + rng.normal(size=shape).astype(np.float32) / 2
            file.create_dataset("raw", data=raw, compression="gzip")
            file.create_dataset("label", data=label, compression="gzip")


def unet() -> Any:
    import tensorflow as tf

    layers = tf.keras.layers
    raw = layers.Input(PATCH)
    fine = layers.Conv3D(4, 3, padding="same", activation="relu")(layers.Reshape((*PATCH, 1))(raw))
    coarse = layers.Conv3D(8, 3, padding="same", activation="relu")(
        layers.AveragePooling3D(2)(fine)
    )
    both = layers.Concatenate()([fine, layers.UpSampling3D()(coarse)])
    return tf.keras.Model(raw, layers.Reshape(PATCH)(layers.Conv3D(1, 1)(both)))


def stitched(model: Any, volumes: tfinputs.Source, steps: list[Any]) -> Iterator[np.ndarray]:
    """Yields each volume's predicted mask. Where tiles overlap, their logits are added."""
    for number in range(len(volumes)):
        tiles = volumes.select([number]).narrowed(["raw"]).tiles("raw", size=PATCH, stride=STRIDE)
        logits = np.zeros(tiles[-1]["corner"] + PATCH, np.float32)  # The last is flush.
        for batch in tfinputs.InputFn(tiles, batch_size=8, training=False, ops=steps).numpy():
            for corner, tile in zip(batch["corner"], np.asarray(model(batch["raw"])), strict=True):
                logits[tuple(map(slice, corner, corner + PATCH))] += tile
        yield logits > 0


def train_and_test(paths: str) -> float:
    """Returns the mean Dice score of the held-out volumes."""
    import tensorflow as tf

    volumes = tfinputs.HDF5(paths, features=BOTH, whole=True)
    training, held_out = volumes.partition(0.75)
    patches = training.patches(BOTH, size=PATCH, count=50, foreground="label")

    raw = tfinputs.InputFn(patches).statistics("raw")["raw"]
    normalize = ops.Normalize("raw", raw.mean.mean(), raw.std.mean())
    augment = [
        ops.RandomFlip(BOTH, axes=AXES),
        ops.RandomAffine(BOTH, degrees=15, axes=AXES, nearest="label"),
    ]
    train = tfinputs.InputFn(patches, batch_size=4, training=True, ops=[normalize, *augment])

    tf.keras.utils.set_random_seed(0)
    model = unet()
    model.compile(tf.keras.optimizers.Adam(2e-2), tf.keras.losses.BinaryCrossentropy(True))
    batches = train.keras("raw", "label", model=model)
    model.fit(batches, epochs=2, steps_per_epoch=train.steps(), shuffle=False, verbose=2)

    scores = []
    for predicted, volume in zip(stitched(model, held_out, [normalize]), held_out, strict=True):
        label = volume["label"] > 0
        scores.append(2 * (predicted & label).sum() / max(predicted.sum() + label.sum(), 1))
    return float(np.mean(scores))


def main(argv: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if not flags.FLAGS.volumes:
            draw_volumes(pathlib.Path(folder), 6)
        score = train_and_test(flags.FLAGS.volumes or folder)
    print(f"Dice score of the held-out volumes: {score:.3f}")


if __name__ == "__main__":
    flags.DEFINE_string("volumes", None, "A glob of HDF5 files. Default: drawn volumes.")
    app.run(main)
