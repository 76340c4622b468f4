"""What all files of serialized records have in common, whatever their format."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from tfinputs.sources.base import Source
from tfinputs.sources.tfrecord.streaming import RECORD
from tfinputs.spec import STRING, Feature, Spec


class RecordContainer(Source):
    """The records of `files`, which hold `counts` of them, as the one feature "record"."""

    files: Sequence[str]
    counts: Sequence[int] | None

    @functools.cached_property
    def firsts(self) -> np.ndarray:
        """The index of each file's first record, and the number of all."""
        return np.cumsum([0, *(self.counts or ())])

    def __len__(self) -> int:
        return int(self.firsts[-1])

    @property
    def spec(self) -> Spec:
        return {RECORD: Feature((), STRING)}

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each index's file, as a position in `files`, and its record number there."""
        files = np.searchsorted(self.firsts, indices, side="right") - 1
        return files, indices - self.firsts[files]

    def where(self, index: int) -> str:
        """Returns "PATH, record N", for messages."""
        file, number = self.locate(np.array(index))
        return f"{self.files[int(file)]}, record {number}"

    def __str__(self) -> str:
        more = len(self.files) - 1
        return f"{self.files[0]} and {more:,} more" if more else self.files[0]
