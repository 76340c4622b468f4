"""Which example stands at each position of an endless stream: arithmetic, in constant memory.

Users' saved steps depend on every result here. A change needs a new `VERSION`, with the old
order kept for the resume states that name it.
"""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs import hashing
from tfinputs.errors import check_int

VERSION = 1

Groups = tuple[Sequence[Any], Sequence[float]]  # Groups of indices, and the weight of each.

_ROUNDS = 8
_SMALL = 64  # On a grid this small, a Feistel network is measurably uneven.
_U = np.uint64
_HALF = _U(32)


def permute(positions: np.ndarray, size: Any, key: Any) -> np.ndarray:
    """Returns where `key`'s permutation of range(size) sends each position.

    `size` and `key` are single numbers, or arrays like `positions`.
    """
    size, key = np.asarray(size, np.int64), np.asarray(key, np.int64)
    if (size > _SMALL).all():
        return _feistel(positions, size, key)
    positions, size, key = np.broadcast_arrays(positions, size, key)
    result, small = np.empty_like(positions), size <= _SMALL
    result[small] = _rank_by_hash(positions[small], size[small], key[small])
    result[~small] = _feistel(positions[~small], size[~small], key[~small])
    return result


def _rank_by_hash(positions: np.ndarray, size: np.ndarray, key: np.ndarray) -> np.ndarray:
    everyone = np.arange(size.max(initial=0))
    before = hashing.fold(key[:, None], everyone) < hashing.fold(key, positions)[:, None]
    return (before & (everyone < size[:, None])).sum(axis=1)


def _feistel(positions: np.ndarray, size: np.ndarray, key: np.ndarray) -> np.ndarray:
    """A Feistel network on a near-square grid just larger than `size`: few need a second try."""
    width = np.ceil(np.sqrt(size)).astype(np.int64)
    radix, other = (-(-size // width)).astype(_U), width.astype(_U)
    row = positions // width
    left, right = row.astype(_U), (positions - row * width).astype(_U)
    for number in range(_ROUNDS):
        mixed = right + (np.atleast_1d(key).view(_U) + _U((number + 1) * hashing.GAMMA % 2**64))
        mixed *= _U(hashing.FIRST)
        mixed ^= mixed >> _HALF
        mixed *= _U(hashing.SECOND)
        mixed >>= _HALF
        mixed *= radix
        mixed >>= _HALF
        mixed += left
        # Modulo radix: below it, the difference wraps around to a huge number.
        left, right = right, np.minimum(mixed, mixed - radix)
        radix, other = other, radix
    result = left.view(np.int64) * width + right.view(np.int64)
    outside = np.flatnonzero(result >= size)
    if len(outside):
        size, key = (np.broadcast_to(values, result.shape)[outside] for values in (size, key))
        result[outside] = _feistel(result[outside], size, key)
    return result


def epochs(positions: np.ndarray, size: Any, key: Any) -> np.ndarray:
    """Returns the index at each position of one new permutation of range(size) after another."""
    epoch = positions // size
    # Hashed, not added: with seed + epoch, seed 1 would begin with seed 0's second epoch.
    return permute(positions - epoch * size, size, hashing.fold(key, epoch))


@dataclasses.dataclass(frozen=True)
class Blocks:
    """A shuffle that reads whole blocks of consecutive rows, for slow storage and huge data.

    Each epoch the blocks are permuted and dealt to `lanes` lanes, and each lane mixes `window`
    blocks at a time. A global batch takes equally from every lane, and hosts own whole lanes.

    Attributes:
        size: Rows in a block.
        lanes: Must divide the batch size, and be a multiple of every number of hosts in use.
        window: Blocks that a lane mixes. Memory holds about lanes x window x size rows.
    """

    size: int = 256
    _: dataclasses.KW_ONLY
    lanes: int = 8
    window: int = 16

    def __post_init__(self) -> None:
        for name in ("size", "lanes", "window"):
            check_int(
                f"Blocks.{name}", getattr(self, name), most=2**24 if name == "size" else 2**16
            )


def block_epochs(positions: np.ndarray, size: Any, key: Any, blocks: Blocks) -> np.ndarray:
    """Like `epochs` for a block order, in which the lanes take turns, position by position."""
    epoch, offset = np.divmod(positions, size)
    key = hashing.fold(key, epoch)
    turn, lane = np.divmod(offset, blocks.lanes)
    # Lay the permuted blocks end to end; a lane owns one stretch of that line.
    shortest, longer = divmod(size, blocks.lanes)
    lane_start = lane * shortest + np.minimum(lane, longer)
    lane_rows = shortest + (lane < longer)
    span = blocks.size * blocks.window
    window, inside = np.divmod(turn, span)
    window_rows = np.minimum(span, lane_rows - window * span)
    place = lane_start + window * span
    place += permute(inside, window_rows, hashing.fold(key, 1, lane, window))
    # The short last block goes in at a random seam between the whole ones.
    whole, rest = divmod(size, blocks.size)
    seam = hashing.randint(key, whole + 1, 2) * blocks.size
    in_short = (place >= seam) & (place < seam + rest)
    block, row = np.divmod(np.where(place < seam, place, place - rest), blocks.size)
    block = permute(np.where(in_short, 0, block), np.maximum(whole, 1), hashing.fold(key, 3))
    return np.where(in_short, whole * blocks.size + place - seam, block * blocks.size + row)


class Schedule:
    """An endless sequence of choices that follows `weights` closely over any stretch."""

    def __init__(self, weights: Sequence[float], key: Any) -> None:
        largest = max(weights)
        # Whole numbers from here on, so that no rounding differs between machines.
        whole = [max(round(weight / largest * 2**52), weight > 0) for weight in weights]
        self._sums = (0, *itertools.accumulate(whole))
        self._key = int(np.ravel(key)[0])
        self._period = max(2**14, 16 * len(weights))

    def at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the choice at each position, and how often it was made before."""
        periods, offsets = np.divmod(positions, self._period)
        choice, before = np.empty_like(positions), np.empty_like(positions)
        for period in np.unique(periods).tolist():
            these = periods == period
            table = _period_table(self._sums, self._key, period * self._period, self._period)
            choice[these], before[these] = table[:, offsets[these]]
        return choice, before

    def counts(self, total: int) -> np.ndarray:
        """Returns how often each choice is made in the first `total` positions."""
        start = total - total % self._period
        choices = _period_table(self._sums, self._key, start, self._period)[0, : total - start]
        return _apportion(start, self._sums) + np.bincount(choices, minlength=len(self._sums) - 1)


def _apportion(total: int, sums: Sequence[int]) -> list[int]:
    """Splits `total` by cumulative weights. No share ever shrinks as `total` grows."""
    if len(sums) == 2:
        return [total]
    half = len(sums) // 2
    weight = max(sums[-1] - sums[0], 1)
    left = (2 * total * (sums[half] - sums[0]) + weight) // (2 * weight)
    return _apportion(left, sums[: half + 1]) + _apportion(total - left, sums[half:])


@functools.lru_cache(maxsize=32)
def _period_table(sums: tuple[int, ...], key: int, start: int, length: int) -> np.ndarray:
    before = np.array(_apportion(start, sums))
    counts = np.array(_apportion(start + length, sums)) - before
    choice = np.repeat(np.arange(len(counts)), counts)
    rank = np.arange(length) - (np.cumsum(counts) - counts)[choice]
    # A choice's n-th turn falls at random within the n-th of its equal stretches of the period.
    jitter = hashing.fold(key, start, choice, rank) & (2**32 - 1)
    order = np.argsort(((rank << 32) + jitter) // counts[choice], kind="stable")
    return np.stack([choice, before[choice] + rank])[:, order]


@dataclasses.dataclass(frozen=True)
class _Phase:
    """A stretch of the stream that has one set of weights."""

    start: int
    groups: np.ndarray  # The numbers of the groups that it draws from.
    before: np.ndarray  # How often each of them was drawn in earlier phases.
    schedule: Schedule

    def at(self, turns: np.ndarray) -> tuple[Any, np.ndarray]:
        """Returns the group at each turn of the stream, and how often it was drawn before."""
        if len(self.groups) == 1:
            return self.groups[0], turns - (self.start - self.before[0])
        choice, before = self.schedule.at(turns - self.start)
        return self.groups[choice], self.before[choice] + before


class Draws:
    """An endless stream from groups of indices, by weight. Each group runs its own epochs.

    Args:
        groups: Non-empty and disjoint: consecutive `range`s, which cost no memory, or arrays.
        shuffle: With `Blocks`, each group has its own, and all lanes take one group at a turn.
        changes: Other groups and weights, by the position from which they hold. A group goes on
            where it was.
    """

    def __init__(
        self,
        groups: Sequence[Any],
        weights: Sequence[float],
        key: Any,
        shuffle: bool | Blocks,
        changes: Mapping[int, Groups] | None = None,
    ) -> None:
        self._shuffle, self._lanes = shuffle, getattr(shuffle, "lanes", 1)
        self._phases: list[_Phase] = []
        # Groups are numbered as they first appear, so no later change can alter an earlier draw.
        number_of: dict[int, int] = {}
        known: list[Any] = []
        drawn = np.zeros(0, np.int64)
        for position, phase in {0: (groups, weights), **(changes or {})}.items():
            start = -(-position // self._lanes)
            if self._phases:
                last = self._phases[-1]
                drawn[last.groups] += last.schedule.counts(start - last.start)
            for group in phase[0]:
                if number_of.setdefault(int(group[0]), len(known)) == len(known):
                    known.append(group)
            drawn = np.pad(drawn, (0, len(known) - len(drawn)))
            numbers = np.array([number_of[int(group[0])] for group in phase[0]])
            schedule = Schedule(phase[1], hashing.fold(key, 1 + len(self._phases)))
            self._phases.append(_Phase(start, numbers, drawn[numbers], schedule))
        self._first_turns = [phase.start for phase in self._phases]
        self._sizes = np.array([len(group) for group in known])
        self._members: np.ndarray | None = None
        if all(isinstance(group, range) for group in known):
            self._starts = np.array([group.start for group in known])
        else:
            self._members = np.concatenate([as_array(group) for group in known])
            self._starts = np.cumsum(self._sizes) - self._sizes
        self._keys = hashing.fold(key, 0, np.arange(len(known)))

    def at(self, positions: np.ndarray) -> np.ndarray:
        """Returns the index at each position."""
        if len(self._phases) == 1:
            return self._in_phase(self._phases[0], positions)
        numbers = np.searchsorted(self._first_turns, positions // self._lanes, "right") - 1
        indices = np.empty_like(positions)
        for number in np.unique(numbers):
            these = numbers == number
            indices[these] = self._in_phase(self._phases[number], positions[these])
        return indices

    def like(self, position: int, offsets: np.ndarray) -> np.ndarray:
        """Returns an index for each offset, drawn by the weights that hold at `position`."""
        phase = self._phases[bisect.bisect(self._first_turns, position // self._lanes) - 1]
        return self._in_phase(phase, phase.start * self._lanes + offsets)

    def _in_phase(self, phase: _Phase, positions: np.ndarray) -> np.ndarray:
        if isinstance(self._shuffle, Blocks):
            turns, lanes = np.divmod(positions, self._lanes)
            group, before = phase.at(turns)
            size, key = self._sizes[group], self._keys[group]
            inside = block_epochs(before * self._lanes + lanes, size, key, self._shuffle)
        else:
            group, before = phase.at(positions)
            size, key = self._sizes[group], self._keys[group]
            inside = epochs(before, size, key) if self._shuffle else before % size
        inside += self._starts[group]
        return inside if self._members is None else self._members[inside].astype(np.int64)


def as_array(group: Any) -> np.ndarray:
    return np.arange(group.start, group.stop, group.step) if isinstance(group, range) else group
