"""Windows of rows that lie inside one episode, such as the clips of videos stored end to end."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from tfinputs import hashing
from tfinputs._tf import tf
from tfinputs.sources.base import Source, check_indices
from tfinputs.sources.wrapper import Derived
from tfinputs.spec import Arrays, Batch, Feature, Spec

_START_SALT = -3  # Users' runs depend on this number.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Windows(Derived):
    """Each feature of `source`, which must have a fixed shape, with a first axis of `length` rows.

    An episode is a run of consecutive rows. The caller leaves out those that hold no window.

    Attributes:
        firsts: The first row of each episode.
        counts: How many windows each episode offers. They start at its first rows.
        length: The rows in a window.
        stride: The step from one row of a window to the next.
        choose: With "all", every window is an example. Otherwise an episode is one example: its
            "first" window, or a "random" one in training and the first in evaluation.
    """

    firsts: np.ndarray = dataclasses.field(repr=False)
    counts: np.ndarray = dataclasses.field(repr=False)
    length: int
    stride: int = 1
    choose: Literal["all", "first", "random"] = "first"

    @functools.cached_property
    def _ends(self) -> np.ndarray:
        """The number of examples in each episode and all those before it."""
        return np.cumsum(self.counts if self.choose == "all" else np.ones_like(self.counts))

    def __len__(self) -> int:
        return int(self._ends[-1])

    def locate(self, indices: np.ndarray, seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each example's episode, and the start of its window within that episode."""
        indices = check_indices(self, indices)
        if self.choose == "first":
            return indices, np.zeros_like(indices)
        if self.choose == "random":
            return indices, hashing.randint(seeds, self.counts[indices], _START_SALT)
        episodes = np.searchsorted(self._ends, indices, side="right")
        return episodes, indices - self._ends[episodes] + self.counts[episodes]

    def _stacked(self, spec: Spec) -> Spec:
        return {name: Feature((self.length, *f.shape), f.dtype) for name, f in spec.items()}

    @property
    def spec(self) -> Spec:
        return self._stacked(self.source.spec)

    @property
    def stored_spec(self) -> Spec:
        return self._stacked(self.source.stored_spec)

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        episodes, starts = self.locate(indices, seeds)
        rows = (self.firsts[episodes] + starts)[:, None] + self.stride * np.arange(self.length)
        flat = self.source.read(rows.reshape(-1), np.repeat(seeds, self.length))
        return {name: array.reshape(*rows.shape, *array.shape[1:]) for name, array in flat.items()}

    def decode(self, batch: Batch) -> Batch:
        stored = self.source.stored_spec.items()
        flat = self.source.decode({n: tf.reshape(batch[n], [-1, *f.shape]) for n, f in stored})
        decoded = self.source.spec.items()
        return {n: tf.reshape(flat[n], [-1, self.length, *f.shape]) for n, f in decoded}

    @property
    def decodes(self) -> bool:
        return self.source.decodes

    def parent_rows(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # A first row stands for its episode, so that a partition keeps the episode on one side.
        # Windows of one episode are alike even if they share no row.
        return np.arange(len(indices)), self.firsts[self.locate(indices, indices)[0]]

    def for_evaluation(self) -> Source:
        choose = "first" if self.choose == "random" else self.choose
        return dataclasses.replace(self, source=self.source.for_evaluation(), choose=choose)

    def narrowed(self, names: Sequence[str]) -> Source:
        return self.over(self.source.narrowed(names))

    def cuts(self) -> str:
        """Returns a hash of where the episodes lie, for fingerprints."""
        return hashlib.sha256(self.firsts.tobytes() + self.counts.tobytes()).hexdigest()[:16]

    def cache_identity(self) -> Any:
        rows = self.source.cache_identity()
        return rows and [rows, self.cuts(), self.length, self.stride, self.choose]
