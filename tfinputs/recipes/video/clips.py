"""Cuts clips out of videos that are stored end to end."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfinputs import HDF5, Feature, Resources, Source, hashing
from tfinputs._process import log
from tfinputs.errors import ConfigError, DataError, Error, check_choice, check_int
from tfinputs.recipes._files import one_file
from tfinputs.sources.base import Origin, check_indices
from tfinputs.storage.paths import Path

VERSION_ATTRIBUTE, VERSION = "tfinputs_video_version", 1  # Files from other writers have none.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Videos:
    """The videos that are long enough."""

    frames: Source
    numbers: np.ndarray  # In the file.
    firsts: np.ndarray  # Each one's first frame, among all frames.
    windows: np.ndarray  # How many starts each offers.
    before: np.ndarray  # How many the earlier ones offer.
    skipped: list[int]


@dataclasses.dataclass(frozen=True, eq=False)
class Clips(Source):
    """One clip of each video: from a random start in training, and from the first in evaluation.

    The features are "video", uint8 (frames, height, width, channels) as stored, "index", the
    video's number in the file, and "start", the clip's first frame within the video.

    Attributes:
        data_file: Holds `<split>_data`, all frames end to end, and `<split>_idx`, each video's
            first frame.
        sequence_length: The frames in a clip.
        stride: The step from one frame of a clip to the next.
        every_window: Makes each possible clip an example of its own.
        too_short: "skip" leaves out the videos that hold no clip, and lists them in `skipped`.
    """

    data_file: Path
    _: dataclasses.KW_ONLY
    sequence_length: int
    split: str = "train"
    stride: int = 1
    every_window: bool = False
    too_short: str = "error"
    resources: Resources = dataclasses.field(default_factory=Resources)

    _videos: _Videos = dataclasses.field(init=False, repr=False)
    _fixed: bool = dataclasses.field(init=False, repr=False, default=False)

    def __post_init__(self) -> None:
        for name in ("sequence_length", "stride"):
            object.__setattr__(self, name, check_int(name, getattr(self, name)))
        check_choice("too_short", self.too_short, ("error", "skip"))
        if not isinstance(self.every_window, bool):
            raise ConfigError(f"every_window is {self.every_window!r}; give True or False.")
        frames = self._open("data")
        if (version := frames.metadata.get(VERSION_ATTRIBUTE, VERSION)) != VERSION:
            raise DataError(f"{self.data_file} has the format {version}. Upgrade tfinputs.")
        feature = frames.spec.get("data")
        if (
            not feature
            or feature.dtype != np.uint8
            or len(feature.shape) != 3
            or not all(feature.shape)
        ):
            raise DataError(
                f"{self.data_file}: each row of '{self.split}_data' is {feature!r}. Store uint8 of "
                "the shape (frames, height, width, channels)."
            )
        firsts = self._firsts(len(frames))
        lengths = np.diff(firsts, append=len(frames))
        span = (self.sequence_length - 1) * self.stride + 1
        short, kept = np.flatnonzero(lengths < span), np.flatnonzero(lengths >= span)
        if len(short):
            self._report(short, lengths, span)
        windows = lengths[kept] - span + 1
        before = np.cumsum(windows) - windows
        videos = _Videos(frames, kept, firsts[kept], windows, before, short.tolist())
        object.__setattr__(self, "_videos", videos)

    def _open(self, part: str) -> Source:
        features = {part: f"{self.split}_{part}"}
        return HDF5(one_file(self.data_file), features=features, resources=self.resources)

    def _firsts(self, frames: int) -> np.ndarray:
        source, name = self._open("idx"), f"{self.split}_idx"
        feature = source.spec.get("idx")
        if not feature or feature.shape or feature.dtype.kind not in "iu":
            raise DataError(
                f"{self.data_file}: each row of {name!r} is {feature!r}. Store one integer for "
                "each video: its first frame."
            )
        rows = np.arange(len(source))
        firsts = source.read(rows, rows)["idx"]
        for video in np.flatnonzero((firsts < 0) | (firsts >= frames))[:1]:
            raise DataError(
                f"{self.data_file}: {name}[{video}] is {firsts[video]}, but the frames of "
                f"'{self.split}_data' are 0 to {frames - 1}. Store each video's first frame."
            )
        for video in np.flatnonzero(firsts[1:] < firsts[:-1])[:1] + 1:
            raise DataError(
                f"{self.data_file}: {name}[{video}] is {firsts[video]}, after {firsts[video - 1]}. "
                "Store each video's first frame, in ascending order."
            )
        return firsts.astype(np.int64)

    def _report(self, short: np.ndarray, lengths: np.ndarray, span: int) -> None:
        """Raises, or logs that the `short` videos are skipped."""
        problem = (
            f"{self.data_file}: {len(short):,} of the {len(lengths):,} {self.split} videos have "
            f"fewer than the {span:,} frames that a clip spans; the first is "
            f"{self._name(int(short[0]))}, which has {lengths[short[0]]:,}."
        )
        if len(short) == len(lengths):
            raise DataError(
                f"{problem} Use shorter clips: the longest video has {lengths.max():,}."
            )
        if self.too_short == "error":
            raise DataError(f"{problem} Use shorter clips, or pass too_short='skip'.")
        log.warning("%s They are skipped.", problem)

    def _name(self, video: int) -> str:
        try:
            name = self._open("names")[video]["names"]
        except (Error, LookupError):  # Only our own writer stores names.
            name = None
        named = f" ({name.decode(errors='replace')!r})" if isinstance(name, bytes) else ""
        return f"video {video}{named}"

    @property
    def skipped(self) -> list[int]:
        """The numbers of the videos that are left out for being too short."""
        return list(self._videos.skipped)

    def __len__(self) -> int:
        videos = self._videos
        return (
            int(videos.before[-1] + videos.windows[-1])
            if self.every_window
            else len(videos.numbers)
        )

    @property
    def spec(self) -> dict[str, Feature]:
        frame, number = self._videos.frames.spec["data"], Feature((), np.int64)
        clip = Feature((self.sequence_length, *frame.shape), np.uint8)
        return {"video": clip, "index": number, "start": number}

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self._videos.frames.metadata

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> dict[str, np.ndarray]:
        videos, which = self._videos, check_indices(self, indices)
        if self.every_window:
            which, windows = self._video_of(which), which
            starts = windows - videos.before[which]
        elif self._fixed:
            starts = np.zeros_like(which)
        else:
            starts = hashing.randint(seeds, videos.windows[which], -3)
        steps = self.stride * np.arange(self.sequence_length)
        rows = ((videos.firsts[which] + starts)[:, None] + steps).reshape(-1)
        frames = videos.frames.read(rows, rows)["data"]
        clips = frames.reshape(len(which), len(steps), *frames.shape[1:])
        return {"video": clips, "index": videos.numbers[which], "start": starts}

    def _video_of(self, indices: np.ndarray) -> np.ndarray:
        """Returns each example's place among the videos that are long enough."""
        if not self.every_window:
            return indices
        return np.searchsorted(self._videos.before, indices, side="right") - 1

    def row_origins(self, indices: np.ndarray) -> list[Origin]:
        # A first frame stands for its video: clips of one are alike even if they share no frame.
        return self._videos.frames.row_origins(self._videos.firsts[self._video_of(indices)])

    def check_intact(self) -> None:
        self._videos.frames.check_intact()

    def for_evaluation(self) -> Clips:
        fixed = copy.copy(self)
        object.__setattr__(fixed, "_fixed", True)
        return fixed

    def fingerprint(self) -> str:
        videos = self._videos
        cuts = hashlib.sha256(videos.firsts.tobytes() + videos.windows.tobytes()).hexdigest()[:16]
        return f"{videos.frames.fingerprint()}.clips({cuts}, {self.stride}, {self.every_window})"

    def __str__(self) -> str:
        return f"the {self.split} clips of {os.path.basename(self.data_file)}"
