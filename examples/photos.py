"""Trains a small convolutional network from a folder with one subfolder of images for each class.

    python examples/photos.py [--folder=pets] [--size=32] [--steps=300]

Without a folder, it draws JPEGs of dots and stripes. A fifth of each class is held out.
"""

from __future__ import annotations

import pathlib
import tempfile

import numpy as np
from absl import app, flags
from PIL import Image

import tfinputs
from tfinputs import ops


def write_patterns(folder: pathlib.Path) -> pathlib.Path:
    """Writes 60 JPEGs of each class, in random sizes and colours."""
    rng = np.random.default_rng(0)
    for number in range(60):
        y, x = np.sin(np.indices(rng.integers(48, 80, 2)) * rng.uniform(0.4, 0.6)) > 0
        for name, pattern in {"columns": x, "dots": x & y, "rows": y}.items():
            colors = rng.integers([[0], [156]], [[100], [256]], (2, 3), np.uint8)
            (folder / name).mkdir(exist_ok=True)
            Image.fromarray(colors[pattern.astype(int)]).save(folder / name / f"{number}.jpg")
    return folder


def train(folder: str | pathlib.Path, size: int = 32, steps: int = 300) -> float:
    """Returns the accuracy on the held-out images."""
    import tensorflow as tf

    photos = tfinputs.ImageFolder(folder)
    classes = len(photos.metadata["class_names"])
    seen, unseen = photos.partition(0.8, stratify="label")
    # One list serves both: evaluation takes the central crop and leaves the rest out.
    recipe = [
        ops.RandomResizedCrop("image", size, scale=(0.3, 1), orient=True),
        ops.RandomFlip("image"),
        ops.RandAugment("image"),
        ops.Rescale("image", -1, 1),
        ops.RandomErase("image"),
        ops.OneHot("label", classes, smoothing=0.1),
        ops.Mix("image", "label"),
    ]
    fit = tfinputs.InputFn(seen, batch_size=32, training=True, ops=recipe)
    test = tfinputs.InputFn(unseen, batch_size=32, training=False, ops=recipe)

    tf.keras.utils.set_random_seed(0)
    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [
            *(layers.Conv2D(width, 3, 2, "same", activation="relu") for width in (16, 32, 64)),
            layers.GlobalAveragePooling2D(),
            layers.Dense(classes, "softmax"),
        ]
    )
    model.compile(tf.keras.optimizers.Adam(3e-3), "categorical_crossentropy", metrics=["accuracy"])
    batches = fit.keras(x="image", y="label", model=model)
    model.fit(batches, steps_per_epoch=steps, shuffle=False, verbose=2)
    return model.evaluate(test.keras(x="image", y="label", model=model), verbose=0)[1]


def main(argv: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = flags.FLAGS.folder or write_patterns(pathlib.Path(scratch))
        accuracy = train(folder, flags.FLAGS.size, flags.FLAGS.steps)
    print(f"Accuracy on the held-out images: {accuracy:.1%}")


if __name__ == "__main__":
    flags.DEFINE_string("folder", None, "The folder of class folders. Default: drawn patterns.")
    flags.DEFINE_integer("size", 32, "The side of the crops.")
    flags.DEFINE_integer("steps", 300, "The number of training steps.")
    app.run(main)
