"""Readers that decode each slab of tall chunks once and keep the rows: in memory or on disk."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import numpy as np

from tfinputs._process import PerProcess
from tfinputs.errors import DamageError
from tfinputs.resources import Resources
from tfinputs.sources.columns import as_rows
from tfinputs.sources.hdf5.readers import Reader, runs, starts_of
from tfinputs.storage.files import take_rows
from tfinputs.storage.row_cache import RowCache

# A slab with more is decoded in several passes, each keeping this much.
PASS_BYTES = 2**28

_STEP_BYTES = 2**23  # Small slabs are decoded this much at a time,
_STEP_ROWS = 2**20  # and no more rows than this, whose indices take memory too.
_OBJECT_ROWS = 4096
_CONTIGUOUS_ROWS = 2**16  # What stands in for a slab where there are no chunks.


class _Slabs:
    """A reader's rows, by the slabs in which they are stored. Remembers the damaged ones."""

    def __init__(self, reader: Reader) -> None:
        self.reader, self.height = reader, (reader.datasets[0].chunks or [_CONTIGUOUS_ROWS])[0]
        self._firsts = starts_of([-(-d.entry.shape[0] // self.height) for d in reader.datasets])
        self.count = int(self._firsts[-1])
        self.damage: dict[int, str] = {}

    def of(self, indices: np.ndarray) -> np.ndarray:
        which = np.searchsorted(self.reader.starts, indices, side="right") - 1
        return self._firsts[which] + (indices - self.reader.starts[which]) // self.height

    def start(self, slab: int) -> int:
        which = np.searchsorted(self._firsts, slab, side="right") - 1
        return int(self.reader.starts[which] + (slab - self._firsts[which]) * self.height)

    def check(self, slabs: np.ndarray) -> None:
        if self.damage:
            for slab in np.intersect1d(slabs, list(self.damage))[:1].tolist():
                raise DamageError(self.damage[slab])

    def decode(self, first: int, end: int) -> Iterator[np.ndarray | int]:
        """Yields the rows of slabs `first` to `end` in order; for damaged ones, their number."""
        row_bytes = self.reader.entry.row_bytes
        step = max(1, min(_STEP_BYTES // row_bytes, _STEP_ROWS) // self.height)
        for low in range(first, end, step):
            yield from self._decode(low, min(low + step, end))

    def _decode(self, first: int, end: int) -> Iterator[np.ndarray | int]:
        start, stop = self.start(first), self.start(end)
        step = max(1, min(PASS_BYTES // self.reader.entry.row_bytes, 4 * _STEP_ROWS))
        for low in range(start, stop, step):
            try:
                yield self.reader.read(np.arange(low, min(low + step, stop)))
            except DamageError as error:
                if end - first == 1:
                    self.damage[first] = str(error)
                    yield stop - low
                else:  # Several slabs are always one pass, so nothing was yielded yet.
                    yield from self._decode(first, (first + end) // 2)
                    yield from self._decode((first + end) // 2, end)
                return


class InMemory:
    """Decodes a slab when one of its rows is first asked for, and keeps it."""

    def __init__(self, reader: Reader) -> None:
        self._slabs = _Slabs(reader)
        self._state: PerProcess[tuple[np.ndarray, np.ndarray, threading.Lock]] = PerProcess()

    def _allocate(self) -> tuple[np.ndarray, np.ndarray, threading.Lock]:
        reader = self._slabs.reader
        rows = np.zeros((reader.count, *reader.entry.shape[1:]), reader.entry.dtype)
        return rows, np.zeros(self._slabs.count, bool), threading.Lock()

    def read(self, indices: np.ndarray) -> np.ndarray:
        rows, tried, lock = self._state.get(self._allocate)
        slabs = self._slabs.of(indices)
        if not tried[slabs].all():
            with lock:
                wanted = np.unique(slabs[~tried[slabs]])
                for run in runs(wanted, 1) if len(wanted) else ():
                    first, end = int(wanted[run.start]), int(wanted[run.stop - 1]) + 1
                    at = self._slabs.start(first)
                    for block in self._slabs.decode(first, end):
                        if not isinstance(block, int):
                            rows[at : at + len(block)] = block
                        at += block if isinstance(block, int) else len(block)
                    tried[first:end] = True
        self._slabs.check(slabs)
        return take_rows(rows, indices)


class Objects:
    """Keeps rows of varying length. They lie in heaps, which HDF5 parses whole to get at one."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._state: PerProcess[tuple[np.ndarray, np.ndarray, set[int]]] = PerProcess()

    def _allocate(self) -> tuple[np.ndarray, np.ndarray, set[int]]:
        count, entry = self._reader.count, self._reader.entry
        return np.empty((count, *entry.shape[1:]), entry.dtype), np.zeros(count, bool), set()

    def read(self, indices: np.ndarray) -> np.ndarray:
        rows, known, tried = self._state.get(self._allocate)
        for start in np.unique(indices[~known[indices]] // _OBJECT_ROWS * _OBJECT_ROWS).tolist():
            if start not in tried:
                tried.add(start)
                block = np.arange(start, min(start + _OBJECT_ROWS, len(rows)))
                with contextlib.suppress(DamageError):  # Below, only the damaged rows fail.
                    rows[block], known[block] = self._reader.read(block), True
        if len(rest := indices[~known[indices]]):
            rows[rest], known[rest] = self._reader.read(rest), True
        return rows[indices]


class OnDisk:
    """Decodes everything into the cache folder on the first read, and gathers from there."""

    def __init__(self, reader: Reader, resources: Resources) -> None:
        self._reader, self._slabs = reader, _Slabs(reader)
        name, size = reader.datasets[0].path, reader.entry.row_bytes
        self._cache = RowCache(resources, reader.identity(), reader.count, size, name=name)

    def _produce(self) -> Iterator[np.ndarray | int]:
        def as_bytes(rows: np.ndarray | int) -> np.ndarray | int:
            return rows if isinstance(rows, int) else rows.reshape(len(rows), -1).view(np.uint8)

        return map(as_bytes, self._slabs.decode(0, self._slabs.count))

    def read(self, indices: np.ndarray) -> np.ndarray:
        raw, absent = self._cache.read(indices, self._produce)
        rows = as_rows(raw, len(indices), self._reader.entry)
        if absent.any():  # Perhaps another process built the copy; the file itself says why.
            slabs = self._slabs.of(indices)
            self._slabs.check(slabs)
            for slab in np.unique(slabs[absent]).tolist():
                try:
                    rows[slabs == slab] = self._reader.read(indices[slabs == slab])
                except DamageError as error:
                    self._slabs.damage[slab] = str(error)
                    raise
        return rows


class LastSlab:
    """For tall chunks that fit nowhere: keeps one slab, so that stored order stays fast."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._slabs = reader, _Slabs(reader)
        self._state: PerProcess[tuple[dict[int, np.ndarray], threading.Lock]] = PerProcess()

    def read(self, indices: np.ndarray) -> np.ndarray:
        slabs = self._slabs.of(indices)
        spans = runs(slabs)
        if len(spans) > 2:
            return self._reader.read(indices)
        kept, lock = self._state.get(lambda: ({}, threading.Lock()))
        out = np.empty((len(indices), *self._reader.entry.shape[1:]), self._reader.entry.dtype)
        with lock:
            for span in spans:
                slab = int(slabs[span.start])
                start = self._slabs.start(slab)
                if slab not in kept:
                    kept.clear()
                    kept[slab] = self._reader.read(np.arange(start, self._slabs.start(slab + 1)))
                out[span] = kept[slab][indices[span] - start]
        return out
