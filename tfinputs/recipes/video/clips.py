"""Cuts clips out of videos that are stored end to end."""

from __future__ import annotations

import dataclasses
import os

import numpy as np

from tfinputs import HDF5, ConfigError, DataError, Error, Feature, Resources, Source, Traits
from tfinputs.recipes.toolkit import Computed, Path, Windows, check_choice, check_int, log, one_file

VERSION_ATTRIBUTE, VERSION = "tfinputs_video_version", 1  # Files from other writers have none.


@dataclasses.dataclass(frozen=True, eq=False)
class Clips(Computed):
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

    source: Windows = dataclasses.field(init=False, repr=False)
    skipped: list[int] = dataclasses.field(init=False, repr=False)
    _numbers: np.ndarray = dataclasses.field(init=False, repr=False)  # Of the kept videos.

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
        if not feature or feature.dtype != np.uint8 or list(map(bool, feature.shape)) != [True] * 3:
            raise DataError(
                f"{self.data_file}: each row of '{self.split}_data' is {feature!r}. Store uint8 of "
                "the shape (frames, height, width, channels)."
            )
        firsts = self._firsts(len(frames))
        lengths = np.diff(firsts, append=len(frames))
        span = (self.sequence_length - 1) * self.stride + 1
        kept = lengths >= span
        if len(short := np.flatnonzero(~kept)):
            self._report(short, lengths, span)
        windows = Windows(
            frames,
            picks={"data": ("data", tuple(range(0, span, self.stride)))},
            firsts=firsts[kept],
            sizes=lengths[kept],
            choose="all" if self.every_window else "random",
        )
        vars(self).update(source=windows, skipped=short.tolist(), _numbers=np.flatnonzero(kept))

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
        if (outside := (firsts < 0) | (firsts >= frames)).any():
            video = outside.argmax()
            raise DataError(
                f"{self.data_file}: {name}[{video}] is {firsts[video]}, but the frames of "
                f"'{self.split}_data' are 0 to {frames - 1}. Store each video's first frame."
            )
        if (descends := firsts[1:] < firsts[:-1]).any():
            video = descends.argmax() + 1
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
    def spec(self) -> dict[str, Feature]:
        number = Feature((), np.int64)
        return {"video": self.source.spec["data"], "index": number, "start": number}

    @property
    def traits(self) -> Traits:
        # An uncompressed clip is one read from the system's page cache, so that keeping the
        # frames as well would take memory and save no time.
        is_raw = not self.storage_layout()["datasets"][0]["filters"]
        return Traits(in_memory=is_raw, resources=self.resources)

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> dict[str, np.ndarray]:
        videos, starts = self.source.locate(indices, seeds)
        clips = self.source.read(indices, seeds)["data"]
        return {"video": clips, "index": self._numbers[videos], "start": starts}

    def fingerprint(self) -> str:
        frames, cuts = self.source.source.fingerprint(), self.source.cuts()
        return f"{frames}.clips({cuts}, {self.stride}, {self.every_window})"

    def __str__(self) -> str:
        return f"the {self.split} clips of {os.path.basename(self.data_file)}"
