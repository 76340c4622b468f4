"""Trains a small autoencoder on dSprites, and tests it on an orientation that it never saw.

    python examples/factors.py [--path=dsprites_ndarray_co1sh3sc6or40x32y32_64x64.npz]

Without a path, it draws a small set of sprites in the same layout.
"""

from __future__ import annotations

import itertools
import pathlib
import tempfile

import numpy as np
from absl import app, flags

import tfinputs
from tfinputs.recipes import factors


def write_sprites(folder: pathlib.Path) -> pathlib.Path:
    """Writes 3,072 boxes and ellipses of 16 x 16 pixels."""
    places = np.linspace(0, 1, 8)
    grid = [1], [1, 2], [0.5, 0.75, 1], np.linspace(0, np.pi, 8, endpoint=False), places, places
    values = np.array(list(itertools.product(*grid)))
    classes = np.array(list(np.ndindex(*map(len, grid))))
    _, shape, scale, angle, x, y = values.T[..., None, None]
    pixels = np.arange(16) + 1j * np.arange(16)[:, None]
    own = (pixels - (4 + 7 * x) - 1j * (4 + 7 * y)) * np.exp(-1j * angle) / scale
    along, across = np.abs(own.real) / 4, np.abs(own.imag) / 3
    inside = np.where(shape == 1, np.maximum(along, across), np.hypot(along, across)) <= 1
    path = folder / "sprites.npz"
    np.savez_compressed(path, imgs=np.uint8(inside), latents_classes=classes, latents_values=values)
    return path


def train(data: factors.DSprites) -> tuple[list[float], float]:
    """Returns the training loss after each hundred steps, and the loss on held-out images."""
    import tensorflow as tf

    orientations = len(data.metadata["latents_possible_values"]["orientation"])
    seen = data.subset(classes={"orientation": np.delete(np.arange(orientations), 1)})
    unseen = data.subset(classes={"orientation": 1})
    pixels = int(np.prod(data.observation_shape))
    flatten = [tfinputs.ops.Reshape("image", (pixels,))]
    fit = tfinputs.InputFn(seen, batch_size=64, training=True, ops=flatten)
    test = tfinputs.InputFn(unseen, batch_size=100, training=False, ops=flatten)

    tf.keras.utils.set_random_seed(0)
    dense = tf.keras.layers.Dense
    model = tf.keras.Sequential([dense(64, "relu"), dense(10), dense(64, "relu"), dense(pixels)])
    model.compile(
        tf.keras.optimizers.Adam(3e-3), tf.keras.losses.BinaryCrossentropy(from_logits=True)
    )
    batches = fit.keras(x="image", y="image", model=model)
    history = model.fit(batches, epochs=5, steps_per_epoch=100, shuffle=False, verbose=2)
    return history.history["loss"], model.evaluate(test.keras(x="image", y="image"), verbose=0)


def main(argv: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        data = factors.DSprites(flags.FLAGS.path or write_sprites(pathlib.Path(folder)))
        losses, held_out_loss = train(data)
    print(f"Loss {losses[0]:.3f} -> {losses[-1]:.3f}; on a new orientation {held_out_loss:.3f}")


if __name__ == "__main__":
    flags.DEFINE_string("path", None, "The dSprites .npz or .hdf5 file. Default: drawn sprites.")
    app.run(main)
