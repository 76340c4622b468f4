"""From a caller's batch numbers to rows: their indices, their seeds and which are padding."""

from __future__ import annotations

import abc
import bisect
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfinputs import hashing, order, schedules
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
    batch_rows: int | None = None  # None: batches differ in size, and are planned one at a time.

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
    """The endless stream, cut into global batches.

    Args:
        weights: The groups to draw from, by the number of examples from which on they hold.
            Empty for a source without weights.
        sizes: The global batch size, by the step from which on it holds.
    """

    def __init__(
        self,
        share: Share,
        size: int,
        seed: int,
        shuffle: bool | order.Blocks,
        *,
        weights: Mapping[int, order.Groups],
        sizes: Mapping[int, int],
    ) -> None:
        self.share, self._size, self._seed, self._sizes = share, size, seed, sizes
        self.batch_rows = share.rows_per_batch if len(sizes) == 1 else None
        self._key, self._weighted = hashing.fold(seed, ORDER), bool(weights)
        self._blocks = shuffle if isinstance(shuffle, order.Blocks) else None
        self._steps, self._shares = list(sizes), list(map(share.resized, sizes.values()))
        groups = weights.get(0, ([range(size)], [1.0]))
        self._draws = order.Draws(
            *groups, self._key, shuffle if weights else bool(shuffle), weights
        )
        for global_batch in sizes.values() if self._blocks else ():
            check_lanes(self._blocks, global_batch, share.count)  # type: ignore[arg-type]

    def _start_of(self, batch: int) -> tuple[Share, int]:
        """Returns the share at a batch's step, and that step's first position in the stream."""
        step = batch // self.share.batches_per_step
        share = self._shares[bisect.bisect(self._steps, step) - 1]
        return share, schedules.examples_before(self._sizes, step)

    def rows(self, first: int, count: int) -> Rows:
        share, position = self._start_of(first)
        step, slot = slots(share, first, count)
        start = position + (step - step[0]) * share.global_batch
        seeds = hashing.fold(self._seed, TRAINING_SEEDS, start + slot)
        if self._blocks is None:
            return Rows(self._draws.at(start + slot), seeds)
        # A lane's rows stand together in the batch, so that a host's slice is whole lanes.
        lane, turn = np.divmod(slot, share.global_batch // self._blocks.lanes)
        positions = start + turn * self._blocks.lanes + lane
        if self._weighted:
            return Rows(self._draws.at(positions), seeds)
        return Rows(order.block_epochs(positions, self._size, self._key, self._blocks), seeds)

    def substitutes(self, first: int, seeds: np.ndarray) -> np.ndarray:
        return self._draws.like(self._start_of(first)[1], hashing.randint(seeds, self._size))


class Evaluation(Plan):
    """Stored order, once, padded with the last row to whole global steps."""

    def __init__(self, share: Share, size: int, seed: int) -> None:
        self.share, self._size, self._seed = share, size, seed
        self.steps, self.batch_rows = -(-size // share.global_batch), share.rows_per_batch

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
