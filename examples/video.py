"""Learns to predict the next frame of a bouncing square, from folders of frames.

    python examples/video.py [--data_file=FILE]

Without a file, it draws the frames and writes one first.
"""

from __future__ import annotations

import pathlib
import tempfile
from typing import Any

import numpy as np
from absl import app, flags
from PIL import Image

from tfinputs import ops
from tfinputs.recipes import video


def draw_videos(folder: pathlib.Path, count: int, rng: np.random.Generator) -> None:
    """Draws videos of 8 to 15 frames, a folder for each."""
    room = np.array([24, 32]) - 6
    for number in range(count):
        (folder / str(number)).mkdir(parents=True)
        start, speed = rng.integers(room), rng.choice([-2, 2], 2)
        colour = rng.integers(128, 256, 3)
        for time in range(rng.integers(8, 16)):
            top, left = room - np.abs((start + speed * time) % (2 * room) - room)
            frame = np.zeros((24, 32, 3), np.uint8)
            frame[top : top + 6, left : left + 6] = colour
            Image.fromarray(frame).save(folder / str(number) / f"{time}.png")


def past_and_next(batch: dict[str, Any]) -> dict[str, Any]:
    """Splits clips into their last frame and the others, which are stacked as channels."""
    import tensorflow as tf

    *past, last = tf.unstack(batch["video"], axis=1)
    return {"past": tf.concat(past, axis=-1), "next": last}


def train_and_test(data_file: pathlib.Path) -> tuple[float, float]:
    """Returns the mean squared error on every test window, before and after training."""
    import tensorflow as tf

    clips = {"sequence_length": 3, "resolution": 24, "channels_first": False}
    split = ops.Apply(past_and_next)
    train = video.HDF5Dataset(data_file, **clips).input_fn(
        batch_size=16, label="next", ops=[ops.RandomFlip("video"), split]
    )
    test = video.HDF5Dataset(data_file, train=False, every_window=True, **clips).input_fn(
        batch_size=64, label="next", ops=[split]
    )

    tf.keras.utils.set_random_seed(0)
    model = tf.keras.Sequential(
        [
            tf.keras.layers.Conv2D(16, 5, padding="same", activation="relu"),
            tf.keras.layers.Conv2D(3, 3, padding="same"),
        ]
    )
    model.compile(tf.keras.optimizers.Adam(3e-3), "mse")
    before = model.evaluate(test.keras(), verbose=0)
    model.fit(train.keras(model=model), epochs=3, steps_per_epoch=50, shuffle=False, verbose=2)
    return before, model.evaluate(test.keras(), verbose=0)


def main(argv: list[str]) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        data_file = pathlib.Path(flags.FLAGS.data_file or folder / "squares.hdf5")
        if not flags.FLAGS.data_file:
            rng = np.random.default_rng(0)
            draw_videos(folder / "train", 64, rng)
            draw_videos(folder / "test", 8, rng)
            video.write_videos(folder, data_file)
        before, after = train_and_test(data_file)
    print(f"Test loss fell from {before:.4f} to {after:.4f}")


if __name__ == "__main__":
    flags.DEFINE_string("data_file", None, "An HDF5 file of videos. Default: bouncing squares.")
    app.run(main)
