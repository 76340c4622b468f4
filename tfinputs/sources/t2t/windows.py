"""Videos that are stored one frame to a record, as windows of their first frames."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfinputs._process import log
from tfinputs._tf import tf
from tfinputs.errors import DataError
from tfinputs.sources import base, scan
from tfinputs.sources.base import Source
from tfinputs.sources.t2t.contents import FRAME_NUMBER
from tfinputs.sources.wrapper import Derived
from tfinputs.spec import Arrays, Batch, Feature, Spec


def _frame_numbers(frames: Source) -> np.ndarray:
    numbers, damaged = scan.scan(
        frames,
        "Finding videos",
        lambda batch: batch[FRAME_NUMBER].reshape(-1),
        np.zeros((), np.int32),
        key=FRAME_NUMBER,
        read=lambda indices: frames.read(indices, indices),
    )
    numbers = numbers.copy()
    numbers[damaged] = -1
    # A damaged frame keeps the place that its neighbours give it. Its video is then an error when
    # it is read, or is skipped, and does not vanish.
    for index in damaged[::-1]:
        if index + 1 < len(numbers) and numbers[index + 1] > 0:
            numbers[index] = numbers[index + 1] - 1
    for index in damaged[numbers[damaged] < 0]:
        numbers[index] = numbers[index - 1] + 1 if index else 0
    return numbers


def find_starts(frames: Source, length: int, too_short: str = "error") -> tuple[np.ndarray, int]:
    """Returns where each video of at least `length` frames starts, and how many have fewer.

    Those are an error, unless `too_short` is "skip".
    """
    numbers = _frame_numbers(frames.narrowed([FRAME_NUMBER]))
    starts = np.flatnonzero(numbers == 0)
    run_ends = np.append(np.flatnonzero(np.diff(numbers) != 1) + 1, len(numbers))
    counts = run_ends[np.searchsorted(run_ends, starts, side="right")] - starts
    whole = counts >= length
    if not whole.any():
        raise DataError(
            f"No video of {frames} has {length} frames in a row from frame 0. Lower "
            "input_frames or target_frames."
        )
    if short := int(np.count_nonzero(~whole)):
        problem = (
            f"{short:,} of the {len(starts):,} videos of {frames} have fewer than "
            f"{length} frames in a row"
        )
        if too_short != "skip":
            raise DataError(
                f"{problem}; the shortest has {counts.min()}. Lower input_frames or "
                "target_frames, or pass too_short='skip'."
            )
        log.warning("%s, and are left out.", problem)
    return starts[whole], short


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Windows(Derived):
    """Each feature `x` of the frames from each start on, as `input_x` and then `target_x`."""

    starts: np.ndarray = dataclasses.field(repr=False)
    input_frames: int
    target_frames: int

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def _length(self) -> int:
        return self.input_frames + self.target_frames

    @property
    def spec(self) -> Spec:
        return {
            f"{side}_{name}": Feature((count, *feature.shape), feature.dtype)
            for name, feature in self.source.spec.items()
            for side, count in (("input", self.input_frames), ("target", self.target_frames))
        }

    @property
    def stored_spec(self) -> Spec:
        stored = self.source.stored_spec.items()
        return {name: Feature((self._length, *f.shape), f.dtype) for name, f in stored}

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        starts = self.starts[base.check_indices(self, indices)]
        rows = (starts[:, None] + np.arange(self._length)).reshape(-1)
        frames = self.source.read(rows, np.repeat(seeds, self._length))
        return {n: a.reshape(len(starts), self._length, *a.shape[1:]) for n, a in frames.items()}

    def decode(self, batch: Batch) -> Batch:
        stored = self.source.stored_spec
        frames = {name: tf.reshape(batch[name], [-1, *f.shape]) for name, f in stored.items()}
        frames, windows = self.source.decode(frames), {}
        for name, feature in self.source.spec.items():
            window = tf.reshape(frames[name], [-1, self._length, *feature.shape])
            sides = tf.split(window, [self.input_frames, self.target_frames], axis=1)
            windows[f"input_{name}"], windows[f"target_{name}"] = sides
        return windows

    def parent_rows(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(len(indices)), self.starts[indices]  # A first frame stands for its video.

    def fingerprint(self) -> str:
        return f"{self.source.fingerprint()}({self.input_frames}+{self.target_frames})"

    def cache_identity(self) -> Any:
        frames = self.source.cache_identity()
        return None if frames is None else [frames, self.input_frames, self.target_frames]

    def narrowed(self, names: Sequence[str]) -> Source:
        return self.over(self.source.narrowed([name.partition("_")[2] for name in names]))
