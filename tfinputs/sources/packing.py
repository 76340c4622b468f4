"""Decides which examples share a row. Saved steps depend on the result, as on those of `order`."""

from __future__ import annotations

import math
import operator

import numpy as np

from tfinputs import order
from tfinputs.spec import Arrays

_GONE = 2**31  # Larger than any room.
_SMALLEST_CELL = 512  # Below this, a NumPy call costs more than its arithmetic.
_REMEMBERED = 2**16


def _cells(sizes: np.ndarray, kinds: np.ndarray, room: np.ndarray, most: int) -> list[np.ndarray]:
    """Returns `kinds` as the leaves of a k-d tree: ascending groups that have similar sizes."""
    if len(kinds) <= most:
        return [np.sort(kinds)]
    own = sizes[kinds]
    kinds = kinds[np.argsort(own[:, np.argmax(np.ptp(own, axis=0) / room)], kind="stable")]
    return [cell for half in np.array_split(kinds, 2) for cell in _cells(sizes, half, room, most)]


class _BestFit:
    """Finds the kind of example that best fills some free room, without looking at every kind.

    The best has the highest score: it is the largest in the features that have the most room left,
    and among equals it is the first. The kinds are grouped in cells, and the extremes of a cell
    bound its scores, so that a search opens only a few cells.
    """

    def __init__(self, sizes: np.ndarray, room: np.ndarray) -> None:
        # Whole numbers, so that the choice is the same on every machine.
        self._scale = np.maximum((room.max() * 32 // room) ** 2 // 32, 1)
        most = max(2 * math.isqrt(len(sizes)), _SMALLEST_CELL)
        self._kinds = _cells(sizes, np.arange(len(sizes)), room, most)
        self._sizes = [sizes[kinds].T.copy() for kinds in self._kinds]
        self._low = np.stack([own.min(axis=1) for own in self._sizes], axis=1)
        self._high = np.stack([own.max(axis=1) for own in self._sizes], axis=1)
        self._cell_of = np.empty(len(sizes), np.int64)
        for cell, kinds in enumerate(self._kinds):
            self._cell_of[kinds] = cell
        self._removed = bytearray(len(sizes) + 1)  # The last place serves the answer -1.
        self._answers: dict[tuple[int, ...], int] = {}
        # Every row starts empty, so for that one question the kinds are ranked in advance.
        self._room = tuple(room.tolist())
        self._ranked = np.argsort(-(sizes @ (room * self._scale)), kind="stable")[::-1].tolist()

    def find(self, free: tuple[int, ...]) -> int:
        """Returns the best kind that fits in `free`, or -1 if none does."""
        if free == self._room:
            while self._ranked and self._removed[self._ranked[-1]]:
                self._ranked.pop()
            return self._ranked[-1] if self._ranked else -1
        # Kinds are only ever removed, so an answer holds for as long as its kind is there.
        if (kind := self._answers.get(free)) is None or self._removed[kind]:
            if len(self._answers) >= _REMEMBERED:
                self._answers.clear()
            kind = self._answers[free] = self._search(np.array(free))
        return kind

    def _search(self, free: np.ndarray) -> int:
        weights, column = free * self._scale, free[:, None]
        bounds = weights @ np.minimum(self._high, column)
        bounds[(self._low > column).any(axis=0)] = -1
        best, best_score = -1, 0
        while bounds[cell := bounds.argmax()] >= best_score:
            bounds[cell] = -1
            scores = weights @ self._sizes[cell]
            scores[(self._sizes[cell] > column).any(axis=0)] = -1
            place = scores.argmax()
            kind, score = int(self._kinds[cell][place]), int(scores[place])
            if score > best_score or (score == best_score and not 0 <= best < kind):
                best, best_score = kind, score
        return best

    def remove(self, kind: int) -> None:
        self._removed[kind] = True
        cell = self._cell_of[kind]
        kept = self._kinds[cell] != kind
        self._kinds[cell], own = self._kinds[cell][kept], self._sizes[cell].compress(kept, axis=1)
        self._sizes[cell] = own
        self._low[:, cell] = own.min(axis=1, initial=_GONE)
        self._high[:, cell] = own.max(axis=1, initial=0)


def pack(sizes: np.ndarray, room: np.ndarray) -> Arrays:
    """Returns the `members` of all rows, end to end, and the `starts` of the rows among them.

    Examples with equal sizes are one kind. A row is filled greedily, the best fit first, and is
    then repeated as often as its kinds last.
    """
    mixed = order.permute(np.arange(len(sizes)), len(sizes), 0)  # Parts neighbours of one kind.
    queue = mixed[np.lexsort(sizes[mixed].T[::-1])]
    firsts = np.flatnonzero(np.diff(sizes[queue], axis=0, prepend=-1).any(axis=1))
    kinds = sizes[queue[firsts]].astype(np.int64)
    fit, empty, size_of = _BestFit(kinds, room), tuple(room.tolist()), kinds.tolist()
    nexts, left = firsts.tolist(), np.diff(firsts, append=len(queue)).tolist()
    members, counts, placed = np.empty_like(queue), [0], 0
    while placed < len(queue):
        taken: dict[int, int] = {}
        free = empty
        while (kind := fit.find(free)) >= 0:
            taken[kind] = taken.get(kind, 0) + (1 if any(size_of[kind]) else left[kind])
            free = tuple(map(operator.sub, free, size_of[kind]))
            if taken[kind] == left[kind]:
                fit.remove(kind)
        rows, width = min(left[kind] // count for kind, count in taken.items()), sum(taken.values())
        block, column = members[placed : placed + rows * width].reshape(rows, width), 0
        for kind, count in taken.items():
            these = queue[nexts[kind] : nexts[kind] + rows * count]
            block[:, column : column + count] = these.reshape(rows, count)
            column += count
            nexts[kind] += len(these)
            left[kind] -= len(these)
            if rows > 1 and not left[kind]:
                fit.remove(kind)
        counts += [width] * rows
        placed += block.size
    return {"members": members, "starts": np.cumsum(counts)}
