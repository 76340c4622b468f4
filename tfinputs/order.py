"""Which example stands at each position of an endless stream: arithmetic, in constant memory.

Users' saved steps depend on every result here. A change needs a new `VERSION`, with the old
order kept for the resume states that name it.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfinputs import hashing
from tfinputs.errors import check_int

VERSION = 1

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


def block_epochs(positions: np.ndarray, size: int, key: Any, blocks: Blocks) -> np.ndarray:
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
    block = permute(np.where(in_short, 0, block), max(whole, 1), hashing.fold(key, 3))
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


class Draws:
    """An endless stream from groups of indices, by weight. Each group runs its own epochs."""

    def __init__(
        self, groups: Sequence[Any], weights: Sequence[float], key: Any, shuffle: bool
    ) -> None:
        """Takes non-empty groups: consecutive `range`s, which cost no memory, or arrays."""
        self._sizes = np.array([len(group) for group in groups])
        self._members: np.ndarray | None = None
        if all(isinstance(group, range) for group in groups):
            self._starts = np.array([group.start for group in groups])
        else:
            self._members = np.concatenate([as_array(group) for group in groups])
            self._starts = np.cumsum(self._sizes) - self._sizes
        self._keys = hashing.fold(key, 0, np.arange(len(groups)))
        self._schedule = Schedule(weights, hashing.fold(key, 1)) if len(groups) > 1 else None
        self._shuffle = shuffle

    def at(self, positions: np.ndarray) -> np.ndarray:
        """Returns the index at each position."""
        group: Any = 0
        if self._schedule is not None:
            group, positions = self._schedule.at(positions)
        size = self._sizes[group]
        inside = epochs(positions, size, self._keys[group]) if self._shuffle else positions % size
        inside += self._starts[group]
        return inside if self._members is None else self._members[inside].astype(np.int64)


def as_array(group: Any) -> np.ndarray:
    return np.arange(group.start, group.stop, group.step) if isinstance(group, range) else group
