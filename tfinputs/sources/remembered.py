"""Sources that keep stored rows in memory: all of a small dataset, or the blocks now in use."""

from __future__ import annotations

import dataclasses
import math
import threading

import numpy as np

from tfinputs._process import PerProcess, parallel_map
from tfinputs.dense.arrays import join, trimmed
from tfinputs.errors import DamageError
from tfinputs.order import Blocks
from tfinputs.sources.base import Source, Traits
from tfinputs.sources.wrapper import Derived, with_stored
from tfinputs.spec import STRING, Arrays, Spec
from tfinputs.storage.files import take_rows

_BLOCK_READS = 8  # At a time. On slow storage they mostly wait, so the cores do not limit them.


def remembering(source: Source) -> Source:
    """Returns `source`, reading each row of fixed size only once if all fit its memory budget."""

    def remember(stored: Source) -> Source:
        features = stored.stored_spec.values()
        if stored.traits.in_memory or any(None in f.shape or f.dtype == STRING for f in features):
            return stored
        row_bytes = sum(math.prod(s or 0 for s in f.shape) * f.dtype.itemsize for f in features)
        fits = len(stored) * (row_bytes + 4) <= stored.traits.resources.memory
        return _Remembered(stored) if fits else stored

    return with_stored(source, remember)


def in_blocks(source: Source, blocks: Blocks, hosts: int) -> Source:
    """Returns `source`, reading whole blocks and keeping each until its rows are used up."""
    # Two windows a lane, each of which can straddle one more block, and reads that run ahead.
    capacity = 2 * max(blocks.lanes // hosts, 1) * (blocks.window + 2) + 2**14 // blocks.size

    def wrap(stored: Source) -> Source:
        same_rows = len(stored) == len(source) and not stored.traits.in_memory
        return _InBlocks(stored, size=blocks.size, capacity=capacity) if same_rows else stored

    return with_stored(source, wrap)


@dataclasses.dataclass(frozen=True, eq=False)
class _Memory(Derived):
    _state: PerProcess = dataclasses.field(default_factory=PerProcess, init=False, repr=False)

    def __str__(self) -> str:
        return str(self.source)

    @property
    def traits(self) -> Traits:
        return Traits(stored=True, resources=self.source.traits.resources)


class _Shelf:
    """Rows in the order of their arrival, so that memory is taken only as it is needed."""

    def __init__(self, size: int, spec: Spec) -> None:
        self.rows = {
            name: np.empty((size, *feature.shape), feature.dtype)  # type: ignore[type-var]
            for name, feature in spec.items()
        }
        self.places = np.zeros(size, np.min_scalar_type(size))  # From 1; 0 is "not here".
        self.count = 0
        self._lock = threading.Lock()

    def add(self, indices: np.ndarray, batch: Arrays) -> None:
        """Keeps the rows of distinct `indices`."""
        with self._lock:
            these = np.flatnonzero(self.places[indices] == 0)  # Another thread may have been first.
            end = self.count + len(these)
            for name, kept in self.rows.items():
                batch[name].take(these, axis=0, out=kept[self.count : end], mode="clip")
            self.places[indices[these]] = np.arange(self.count, end) + 1
            self.count = end


class _Remembered(_Memory):
    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        shelf = self._state.get(lambda: _Shelf(len(self), self.stored_spec))
        if shelf.count < len(shelf.places) and (new := shelf.places[indices] == 0).any():
            wanted = np.unique(indices[new])
            shelf.add(wanted, self.source.read(wanted, np.zeros_like(wanted)))
        places = shelf.places[indices] - 1
        return {name: take_rows(kept, places) for name, kept in shelf.rows.items()}


class _Block:
    def __init__(self, indices: np.ndarray) -> None:
        self.indices = indices
        self.unserved = len(indices)
        self.lock = threading.Lock()
        self.loaded = False
        self.rows: Arrays | None = None  # Stays None if the block holds damage.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _InBlocks(_Memory):
    size: int
    capacity: int

    def _claim(self, numbers: list[int], counts: list[int]) -> list[_Block]:
        """Returns the blocks, and forgets those that have now served all their rows."""
        lock, held = self._state.get(lambda: (threading.Lock(), {}))
        blocks = []
        with lock:
            for number, count in zip(numbers, counts, strict=True):
                start = number * self.size
                block = held.pop(number, None) or _Block(
                    np.arange(start, min(start + self.size, len(self)))
                )
                block.unserved -= count
                if block.unserved > 0:
                    held[number] = block
                blocks.append(block)
            # A block shared with another host, or half used before a resume, is never used up.
            while len(held) > self.capacity:
                del held[next(iter(held))]
        return blocks

    def _load(self, block: _Block) -> None:
        with block.lock:
            if not block.loaded:
                try:
                    block.rows = self.source.read(block.indices, np.zeros_like(block.indices))
                except DamageError:
                    block.rows = None
                block.loaded = True

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        order = np.argsort(indices, kind="stable")
        ascending = indices[order]
        numbers, firsts, counts = np.unique(
            ascending // self.size, return_index=True, return_counts=True
        )
        blocks = self._claim(numbers.tolist(), counts.tolist())
        parallel_map(self._load, [block for block in blocks if not block.loaded], _BLOCK_READS)
        parts = []
        for block, wanted in zip(blocks, np.split(ascending, firsts[1:]), strict=True):
            if block.rows is None:  # Row by row, so that only the damaged ones fail.
                parts.append(self.source.read(wanted, np.zeros_like(wanted)))
            else:
                inside = wanted - block.indices[0]
                parts.append({name: rows[inside] for name, rows in block.rows.items()})
        back = np.argsort(order)
        batch = {name: take_rows(rows, back) for name, rows in join(parts).items()}
        return trimmed(self.stored_spec, batch)
