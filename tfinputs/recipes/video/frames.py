"""Resizes and scales frames in NumPy, so that forked workers need no TensorFlow."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfinputs import ConfigError
from tfinputs.recipes.toolkit import check_int


def square(video: np.ndarray, resolution: int) -> np.ndarray:
    """Returns what `ops.ResizeShortSide` with a square crop makes of (T, H, W, C)."""
    short = min(video.shape[1:3])
    for axis in (1, 2):
        old = video.shape[axis]
        new = -(-old * resolution // short)
        first = (new - resolution) // 2
        if new == old:
            video = video[(*[slice(None)] * axis, slice(first, first + resolution))]
            continue
        centres = np.clip(
            (np.arange(first, first + resolution) + 0.5) * old / new - 0.5, 0, old - 1
        )
        below = centres.astype(np.int64)
        weights = (centres - below).astype(np.float32).reshape(-1, *[1] * (3 - axis))
        low = video.take(below, axis).astype(np.float32)
        video = low + (video.take(np.minimum(below + 1, old - 1), axis) - low) * weights
    return video


def preprocess(
    video: Any, resolution: int, sequence_length: int | None = None, *, channels_first: bool = True
) -> np.ndarray:
    """Returns (T, H, W, C) of 0 to 255 as float32 (C, T, R, R) of -0.5 to 0.5.

    The short side is resized to R, the `resolution`, and the centre is kept. With
    `sequence_length`, so are only that many leading frames.
    """
    video, resolution = np.asarray(video), check_int("resolution", resolution)
    if video.ndim != 4 or not video.size or video.dtype.kind not in "iuf":
        raise ConfigError(
            f"The video is {video.dtype} of shape {video.shape}. Give numbers from 0 to 255 of "
            "the shape (frames, height, width, channels)."
        )
    if sequence_length is not None:
        if check_int("sequence_length", sequence_length) > len(video):
            raise ConfigError(
                f"sequence_length is {sequence_length}, but the video has {len(video)} frames. "
                "Ask for no more than that."
            )
        video = video[:sequence_length]
    video = square(video, resolution)
    video = (video.transpose(3, 0, 1, 2) if channels_first else video).astype(np.float32, order="C")
    video /= 255
    video -= 0.5
    return video
