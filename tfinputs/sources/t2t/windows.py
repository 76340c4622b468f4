"""Videos that are stored one frame to a record, as windows of their first frames."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfinputs._process import log, parallel_map, progress
from tfinputs._tf import tf
from tfinputs.errors import DamageError, DataError
from tfinputs.resources import thread_count
from tfinputs.sources import base
from tfinputs.sources.base import Derived, Source
from tfinputs.sources.damage import damaged_rows
from tfinputs.sources.t2t.contents import FRAME_NUMBER
from tfinputs.spec import Arrays, Batch, Feature, Spec
from tfinputs.storage import cache


def _scan(frames: Source) -> Arrays:
    numbers = np.full(len(frames), -1, np.int32)

    def fill(indices: np.ndarray) -> None:
        bar.update(len(indices))
        try:
            numbers[indices] = frames.read(indices, indices)[FRAME_NUMBER]
        except DamageError:
            sound = np.delete(indices, list(damaged_rows(frames, indices, indices)))
            numbers[sound] = frames.read(sound, sound)[FRAME_NUMBER]

    with progress("Finding videos", len(frames), "frames") as bar:
        parallel_map(fill, base.index_batches(len(frames), 1024), thread_count(frames._resources))
    # A damaged frame keeps the place that its neighbours give it. Its video is then an error when
    # it is read, or is skipped, and does not vanish.
    damaged = np.flatnonzero(numbers < 0)
    for index in damaged[::-1]:
        if index + 1 < len(numbers) and numbers[index + 1] > 0:
            numbers[index] = numbers[index + 1] - 1
    for index in damaged[numbers[damaged] < 0]:
        numbers[index] = numbers[index - 1] + 1 if index else 0
    return {"numbers": numbers}


def find_starts(frames: Source, length: int) -> tuple[np.ndarray, int]:
    """Returns where each video of at least `length` frames starts, and how many have fewer."""
    frames = frames._only([FRAME_NUMBER])
    scan, key = functools.partial(_scan, frames), frames._identity()
    found = cache.cached_arrays(frames._resources, "frames-v1", key, scan) if key else scan()
    numbers = found["numbers"]
    starts = np.flatnonzero(numbers == 0)
    run_ends = np.append(np.flatnonzero(np.diff(numbers) != 1) + 1, len(numbers))
    whole = run_ends[np.searchsorted(run_ends, starts, side="right")] - starts >= length
    if not whole.any():
        raise DataError(
            f"No video of {frames._describe()} has {length} frames in a row from frame 0. Lower "
            "input_frames or target_frames."
        )
    if short := int(np.count_nonzero(~whole)):
        log.warning(
            "%s of the %s videos of %s have fewer than %d frames in a row, and are left out.",
            *(f"{short:,}", f"{len(starts):,}", frames._describe(), length),
        )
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

    def fingerprint(self) -> str:
        return f"{self.source.fingerprint()}({self.input_frames}+{self.target_frames})"

    def _identity(self) -> Any:
        frames = self.source._identity()
        return None if frames is None else [frames, self.input_frames, self.target_frames]

    def _only(self, names: Sequence[str]) -> Source:
        return self._over(self.source._only([name.partition("_")[2] for name in names]))
