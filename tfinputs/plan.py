"""From a caller's batch numbers to rows: their indices, their seeds and which are padding."""

from __future__ import annotations

import abc
import dataclasses
from typing import Any

import numpy as np

from tfinputs import hashing, order
from tfinputs.errors import ConfigError
from tfinputs.share import Share

# What a pipeline's seed is folded with, for each use of it.
ORDER, TRAINING_SEEDS, EVALUATION_SEEDS, BUCKETS = range(4)


@dataclasses.dataclass(frozen=True)
class Rows:
    """One or more consecutive batches, end to end."""

    indices: np.ndarray
    seeds: np.ndarray
    real: np.ndarray | None = None  # In evaluation, False for padding.
    length: int | None = None  # What a bucket pads to.

    def only(self, these: Any) -> Rows:
        """Returns a copy of the rows that a slice or mask picks."""
        real = None if self.real is None else self.real[these]
        return Rows(self.indices[these].copy(), self.seeds[these].copy(), real, self.length)


class Plan(abc.ABC):
    """One caller's batches, numbered from 0 at step 0."""

    share: Share
    steps: int | None = None  # None: endless.

    @abc.abstractmethod
    def rows(self, first: int, count: int) -> Rows:
        """Returns the rows of `count` batches."""

    @abc.abstractmethod
    def substitutes(self, first: int, seeds: np.ndarray) -> np.ndarray:
        """Returns, for each seed, an index that can stand in for a damaged row of batch `first`."""


def slots(share: Share, first: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the step, and the place in its global batch, of each row of `count` batches."""
    own = np.arange(first * share.rows_per_batch, (first + count) * share.rows_per_batch)
    step = own // share.rows_per_step
    return step, own + (share.index - step) * share.rows_per_step


def check_lanes(blocks: order.Blocks, global_batch: int, hosts: int) -> None:
    if global_batch % blocks.lanes or blocks.lanes % hosts:
        raise ConfigError(
            f"{blocks!r}: lanes must divide the batch size ({global_batch}) and be a multiple of "
            f"the number of hosts ({hosts}). Choose such a number."
        )


class Training(Plan):
    """The endless stream, cut into global batches."""

    def __init__(
        self, share: Share, size: int, groups: Any, seed: int, shuffle: bool | order.Blocks
    ) -> None:
        self.share, self._size, self._seed = share, size, seed
        self._key = hashing.fold(seed, ORDER)
        self._blocks = shuffle if isinstance(shuffle, order.Blocks) else None
        members, weights = groups or ([range(size)], [1.0])
        self._draws = order.Draws(members, weights, self._key, bool(shuffle))
        if self._blocks is not None:
            check_lanes(self._blocks, share.global_batch, share.count)

    def rows(self, first: int, count: int) -> Rows:
        step, slot = slots(self.share, first, count)
        start = step * self.share.global_batch
        seeds = hashing.fold(self._seed, TRAINING_SEEDS, start + slot)
        if self._blocks is None:
            return Rows(self._draws.at(start + slot), seeds)
        # A lane's rows stand together in the batch, so that a host's slice is whole lanes.
        lane, turn = np.divmod(slot, self.share.global_batch // self._blocks.lanes)
        positions = start + turn * self._blocks.lanes + lane
        return Rows(order.block_epochs(positions, self._size, self._key, self._blocks), seeds)

    def substitutes(self, first: int, seeds: np.ndarray) -> np.ndarray:
        return self._draws.at(hashing.randint(seeds, self._size))


class Evaluation(Plan):
    """Stored order, once, padded with the last row to whole global steps."""

    def __init__(self, share: Share, size: int, seed: int) -> None:
        self.share, self._size, self._seed = share, size, seed
        self.steps = -(-size // share.global_batch)

    def rows(self, first: int, count: int) -> Rows:
        step, slot = slots(self.share, first, count)
        positions = step * self.share.global_batch + slot
        indices = np.minimum(positions, self._size - 1)
        seeds = hashing.fold(self._seed, EVALUATION_SEEDS, indices)
        return Rows(indices, seeds, positions < self._size)

    def substitutes(self, first: int, seeds: np.ndarray) -> np.ndarray:
        return hashing.randint(seeds, self._size)

    def real_rows(self) -> int:
        """Returns how many of this caller's rows are real. They come before its padding."""
        share = self.share
        steps, rest = divmod(self._size, share.global_batch)
        own = min(max(rest - share.index * share.rows_per_step, 0), share.rows_per_step)
        return steps * share.rows_per_step + own
