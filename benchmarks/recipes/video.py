"""Random clips from videos of BAIR's size, against the loop that one would write with h5py."""

from __future__ import annotations

import itertools
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.harness import Checker, Contender, Ratio, Workload, made, one_epoch_of

VIDEOS, FRAMES, SIDE = 1024, 30, 64
CLIP, BATCH = 16, 32
SHAPE = (3, CLIP, SIDE, SIDE)


def prepare(folder: pathlib.Path) -> pathlib.Path:
    """Noise, in which each frame's first pixel holds the numbers of its video and of itself."""

    def write(path: pathlib.Path) -> None:
        import h5py

        rng = np.random.default_rng(0)
        with h5py.File(path, "w") as file:
            file["train_idx"] = np.arange(VIDEOS) * FRAMES
            data = file.create_dataset("train_data", (VIDEOS * FRAMES, SIDE, SIDE, 3), np.uint8)
            for video in range(VIDEOS):
                frames = rng.integers(256, size=(FRAMES, SIDE, SIDE, 3), dtype=np.uint8)
                frames[:, 0, 0] = [(*divmod(video, 256), time) for time in range(FRAMES)]
                data[video * FRAMES : (video + 1) * FRAMES] = frames

    return made(folder / "videos.hdf5", write)


def ours(folder: pathlib.Path) -> Any:
    from tfinputs.recipes import video

    return video.HDF5Dataset(prepare(folder), CLIP).input_fn(batch_size=BATCH)()


def plain(folder: pathlib.Path) -> Any:
    """The frames have the wanted size already, so neither contender resizes."""
    import h5py
    import tensorflow as tf

    def clips() -> Iterator[dict[str, np.ndarray]]:
        rng = np.random.default_rng(0)
        with h5py.File(prepare(folder)) as file:
            data = file["train_data"]
            bounds = np.append(file["train_idx"][:], len(data))
            for _ in itertools.count():
                for video in rng.permutation(VIDEOS):
                    start = rng.integers(bounds[video], bounds[video + 1] - CLIP + 1)
                    clip = data[start : start + CLIP].astype(np.float32) / 255
                    yield {"video": clip.transpose(3, 0, 1, 2) - 0.5}

    signature = {"video": tf.TensorSpec(SHAPE, tf.float32)}
    dataset = tf.data.Dataset.from_generator(clips, output_signature=signature)
    return dataset.batch(BATCH, drop_remainder=True).prefetch(tf.data.AUTOTUNE)


def checker(folder: pathlib.Path) -> Checker:
    """Each video comes once an epoch, and each clip equals a run of its stored frames."""
    import h5py

    def videos(batch: Any) -> list[int]:
        found = []
        with h5py.File(prepare(folder)) as file:
            for clip in batch["video"]:
                high, low, start = np.rint((clip[:, 0, 0, 0] + 0.5) * 255).astype(int).tolist()
                found.append(high * 256 + low)
                frames = file["train_data"][found[-1] * FRAMES : (found[-1] + 1) * FRAMES]
                expected = frames[start : start + CLIP].transpose(3, 0, 1, 2) / 255 - 0.5
                np.testing.assert_allclose(clip, expected, atol=1e-6)
        return found

    return one_epoch_of(range(VIDEOS), videos)


WORKLOADS = [
    Workload(
        "video",
        f"Video: clips of {CLIP} frames of {SIDE} x {SIDE}, channels first, batch {BATCH}",
        prepare,
        [
            Contender("tfinputs", ours, ("tensorflow", "tfinputs.recipes.video")),
            Contender("h5py loop", plain, ("tensorflow", "h5py")),
        ],
        checker=checker,
        targets=[Ratio(3, over=["h5py loop"])],
    )
]
