"""Blocks of rows in memory: all of them for good, or each until its rows have been delivered."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tfinputs._process import log, parallel_map
from tfinputs.dense import sizing
from tfinputs.dense.gathering import picked
from tfinputs.errors import DamageError
from tfinputs.spec import Arrays
from tfinputs.storage.budget import Budget

Read = Callable[[np.ndarray], Arrays]

# How many reads of blocks run at a time, and the bytes of each. On slow storage they mostly wait,
# so the cores do not limit them. A bucket is asked for many blocks at once by each read; larger
# reads are no faster, and glibc would keep their memory for each thread.
_SERIAL_READS, _CONCURRENT_READS = (8, 2**22), (2, 2**24)
_NO_ROOM = (
    "Not all blocks in use fit in memory, so some rows are read one by one, which is slower. Raise "
    "Resources(memory=...) to hold 2 x lanes x window x size rows of %s bytes, or give Blocks a "
    "smaller window."
)


class KeptRows:
    """Room for `size` rows in `blocks` blocks, where each block stays once it has been added.

    Blocks lie end to end in the order of their arrival, so memory is taken only as it is needed.
    `rows` gives the shape and dtype of one row of each array.
    """

    def __init__(self, size: int, blocks: int, rows: dict[str, tuple[Any, np.dtype]]) -> None:
        self.lock = threading.Lock()
        self._rows = {name: np.empty((size, *row[0]), row[1]) for name, row in rows.items()}
        # The place of each block's first row, counted from 1. A block that is not here has 0.
        self._places = np.zeros(blocks, np.int32 if size < 2**31 else np.int64)
        self._size, self._used = size, 0

    def missing(self, blocks: np.ndarray) -> np.ndarray:
        """Returns those of `blocks` that are not here, ascending and without repeats."""
        if self._used == self._size:
            return blocks[:0]
        return np.unique(blocks[self._places[blocks] == 0])

    def add(self, blocks: np.ndarray, sizes: np.ndarray, parts: Iterable[Arrays | int]) -> None:
        """Keeps missing `blocks` of `sizes` rows. The caller holds `lock`.

        `parts` yields their rows in order, or a number of rows to leave blank. If it raises,
        nothing is kept, so rows whose checksum comes last are never seen unverified.
        """
        end = self._used
        for part in parts:
            start = end
            end += part if isinstance(part, int) else len(part[next(iter(self._rows))])
            if not isinstance(part, int):
                for name, kept in self._rows.items():
                    kept[start:end] = part[name]
        self._places[blocks] = self._used + np.cumsum(sizes) - sizes + 1
        self._used = end

    def take(self, blocks: np.ndarray, offsets: np.ndarray | int = 0) -> Arrays:
        """Returns the row at each of `offsets` in each of `blocks`."""
        return picked(self._rows, self._places[blocks] + (offsets - 1))


class _Block:
    def __init__(self, indices: np.ndarray) -> None:
        self.indices, self.undelivered = indices, len(indices)
        self.is_unbroken = indices[-1] - indices[0] < len(indices)
        self.lock = threading.Lock()
        self.tried = False
        self.group: _Group | None = None  # Stays None if the block holds damage.
        self.start = 0  # Its first row's place in `group`.


class _Group:
    """The rows of blocks that were read together. They are freed with the last of those."""

    def __init__(self, rows: Arrays, budget: Budget) -> None:
        self.rows, self.size = rows, sizing.nbytes(rows.values())
        budget.charge(self.size)
        weakref.finalize(self, budget.charge, -self.size).atexit = False


class KeptBlocks:
    """Reads whole blocks, and keeps each until every row of it has been asked for once.

    Args:
        most: How many blocks may wait. One that is shared with another host, or was half used
            before a resume, is never used up, and so the oldest are dropped.
        memory: The bytes that they may take. Rows of blocks that do not fit are read singly.
        row_bytes: The bytes of a row, or 0 if unknown. Each block that is read corrects it.
        concurrent: Whether one read fetches all its ranges at once.
    """

    def __init__(self, most: int, memory: int, row_bytes: int, concurrent: bool) -> None:
        self._threads, self._read_bytes = _CONCURRENT_READS if concurrent else _SERIAL_READS
        self.row_bytes, self._most, self._budget = row_bytes, most, Budget(memory)
        self._lock = threading.Lock()
        self._waiting: dict[int, _Block] = {}
        self._has_warned = False

    def _claim(self, number: int, count: int, members: Callable[[int], np.ndarray]) -> _Block:
        block = self._waiting.pop(number, None) or _Block(members(number))
        block.undelivered -= count
        if block.undelivered > 0:
            self._waiting[number] = block
        return block

    def _load(self, blocks: Sequence[_Block], read_block: Read, read_rows: Read) -> None:
        """Reads ascending blocks in one call, so that a bucket gets all requests at once."""
        with contextlib.ExitStack() as stack:
            for block in blocks:
                stack.enter_context(block.lock)
            wanted = []
            for block in (block for block in blocks if not block.tried):
                if self._budget.take(expected := self.row_bytes * len(block.indices)):
                    stack.callback(self._budget.charge, -expected)
                    wanted.append(block)
                elif not self._has_warned:
                    self._has_warned = True
                    log.warning(_NO_ROOM, f"{self.row_bytes:,}")
            # A block with gaps is left to `read_block`, which reads across them.
            if len(wanted) > 1 and all(block.is_unbroken for block in wanted):
                self._keep(wanted, read_rows)
            for block in wanted:
                if block.group is None:
                    self._keep([block], read_block)
                block.tried = True

    def _keep(self, blocks: Sequence[_Block], read: Read) -> None:
        with contextlib.suppress(DamageError):
            group, end = _Group(read(np.concatenate([b.indices for b in blocks])), self._budget), 0
            for block in blocks:
                block.group, block.start, end = group, end, end + len(block.indices)
            self.row_bytes = group.size // end

    def read(
        self,
        indices: np.ndarray,
        numbers: np.ndarray,
        offsets: np.ndarray,
        members: Callable[[int], np.ndarray],
        read_block: Read,
        read_rows: Read,
    ) -> tuple[list[Arrays], list[np.ndarray]]:
        """Returns batches of the rows at `indices`, and the positions in `indices` of each.

        `numbers` has the block of each row, and `offsets` its place there. `members(number)` gives
        a block's indices, ascending, and `read_block` takes those. `read_rows` serves where a block
        is damaged or does not fit.
        """
        distinct, own, counts = np.unique(numbers, return_inverse=True, return_counts=True)
        with self._lock:
            pairs = zip(distinct.tolist(), counts.tolist(), strict=True)
            blocks = [self._claim(number, count, members) for number, count in pairs]
            while len(self._waiting) > self._most:
                del self._waiting[next(iter(self._waiting))]
        untried = [block for block in blocks if not block.tried]
        # Several at a time only once the size of a row is known, and they are sure to be small.
        fitting = self._read_bytes // (self.row_bytes * len(blocks[0].indices) or self._read_bytes)
        step = max(min(-(-len(untried) // self._threads), fitting), 1)
        loads = [untried[start : start + step] for start in range(0, len(untried), step)]
        parallel_map(
            lambda load: self._load(load, read_block, read_rows), loads, max(self._threads, 4)
        )
        groups: dict[_Group | None, int] = {}
        holders = np.array([groups.setdefault(block.group, len(groups)) for block in blocks])[own]
        places = np.array([block.start for block in blocks])[own] + offsets
        order = np.argsort(holders.astype(np.min_scalar_type(len(groups))), kind="stable")
        shares = np.split(order, np.cumsum(np.bincount(holders))[:-1])
        parts = [
            read_rows(indices[these]) if group is None else picked(group.rows, places[these])
            for group, these in zip(groups, shares, strict=True)
        ]
        return parts, shares
