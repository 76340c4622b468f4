"""Preprocessed clips, one by one or as an InputFn."""

from __future__ import annotations

import operator
import random
from typing import Any

import numpy as np

from tfinputs import ConfigError, InputFn, Resources, ops
from tfinputs.recipes.toolkit import Path, PerProcess, check_int, h5py_file, one_file
from tfinputs.recipes.video.clips import Clips
from tfinputs.recipes.video.frames import preprocess


class HDF5Dataset:
    """Item i is `{"video": clip}` of video i: float32 (C, T, R, R) from -0.5 to 0.5.

    With `train`, each visit draws a new start; without, the split is "test" and clips start at
    the first frame. R is the `resolution`. Without `channels_first`, a clip is (T, R, R, C). The
    other arguments are those of `Clips`.

    Attributes:
        source: The stored clips, for a pipeline of your own.
        prefix: The split.
        size: The number of items.
    """

    def __init__(
        self,
        data_file: Path,
        sequence_length: int,
        train: bool = True,
        resolution: int = 64,
        *,
        stride: int = 1,
        every_window: bool = False,
        channels_first: bool = True,
        too_short: str = "error",
        resources: Resources | None = None,
    ) -> None:
        for name, value in (("train", train), ("channels_first", channels_first)):
            if value not in (True, False):
                raise ConfigError(f"{name} is {value!r}; give True or False.")
        self.data_file, self.sequence_length, self.train = data_file, sequence_length, bool(train)
        self.resolution, self.channels_first = check_int("resolution", resolution), channels_first
        self.source = Clips(
            data_file,
            sequence_length=sequence_length,
            split="train" if train else "test",
            stride=stride,
            every_window=every_window,
            too_short=too_short,
            resources=resources or Resources(),
        )
        self.prefix, self.size = self.source.split, len(self.source)
        self._data: PerProcess[Any] = PerProcess()

    @property
    def data(self) -> Any:
        """The `h5py.File`, which each process opens when it first asks."""
        return self._data.get(lambda: h5py_file(one_file(self.data_file)))

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"{index} is outside a dataset of {len(self)} clips.")
        source = self.source if self.train else self.source.for_evaluation()
        # Unlike NumPy's, Python's generator is seeded anew by a fork, so workers do not repeat.
        seed = random.getrandbits(63) if self.train else 0
        clip = source.read(np.array([int(index) % len(self)]), np.array([seed]))["video"][0]
        return {"video": preprocess(clip, self.resolution, channels_first=self.channels_first)}

    def row_origins(self, indices: np.ndarray) -> Any:
        """Lets a partition of `Indexable(self)` keep the clips of a video together."""
        return self.source.row_origins(indices)

    @property
    def skipped(self) -> list[int]:
        """The numbers of the videos that are left out for being too short."""
        return self.source.skipped

    def input_fn(self, **options: Any) -> InputFn:
        """Returns the clips as an InputFn of `{"video": batch}`, each of a static shape.

        `options` are InputFn's. `training` defaults to `train`, and `ops` follow the recipe's.
        """
        size, more = self.resolution, options.pop("ops", ())
        if not isinstance(more, (list, tuple)):
            raise ConfigError(f"ops is {more!r}; give a list of ops, from tfinputs.ops.")
        steps: list[ops.Op] = [ops.Select("video")]
        if size == min(side or 0 for side in self.source.spec["video"].shape[1:3]):
            # A crop leaves the clip uint8, which is cheaper to move.
            steps.append(ops.CenterCrop("video", size))
        else:
            steps.append(ops.ResizeShortSide("video", size, crop=size))
        # Always there, so that the layout does not move the seeds of the ops that follow.
        steps.append(ops.Transpose("video", (3, 0, 1, 2) if self.channels_first else (0, 1, 2, 3)))
        steps.append(ops.Rescale("video", -0.5, 0.5))
        return InputFn(self.source, **{"training": self.train, **options}, ops=[*steps, *more])
