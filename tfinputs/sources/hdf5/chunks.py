"""Reads raw chunks by a table of their offsets, and decodes them off h5py's lock.

A slab is the chunks that hold the same rows. A piece is what one chunk holds of one row.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from tfinputs._process import PerProcess, parallel_map
from tfinputs.dense.gathering import aligned_empty
from tfinputs.resources import Resources, thread_count
from tfinputs.sources.array_features import as_rows
from tfinputs.sources.hdf5 import filters
from tfinputs.sources.hdf5.chunk_table import CHUNK, UNWRITTEN, ChunkTable
from tfinputs.sources.hdf5.columnar import Datasets
from tfinputs.sources.hdf5.datasets import StoredDataset
from tfinputs.sources.hdf5.readers import DatasetReader
from tfinputs.sources.read_plans import owners, runs

_TASK_BYTES = 2**21  # Decoded at a time by one thread: about what its core's cache holds.
_REMOTE_TASKS = 8  # A task in a bucket is this much larger, as its requests go out together.
_THREADED_FROM = 2**13  # With smaller chunks, threads mostly hand the interpreter to and fro.
_SHORT_RUN, _LONGEST_PERMUTATION = 64, 2**20


class _Arranger:
    """Turns rows of pieces, chunk after chunk, into rows in their own order."""

    def __init__(self, dataset: StoredDataset) -> None:
        self._grid, self._piece = dataset.grid[1:], dataset.chunks[1:]
        self._shape, self._item = dataset.entry.shape[1:], dataset.entry.dtype.itemsize
        self._row_bytes = dataset.entry.row_bytes
        # Trailing axes that lie whole in a chunk move together, as one longer item.
        while self._shape and self._piece[-1] == self._shape[-1]:
            self._item *= self._shape[-1]
            self._grid, self._piece, self._shape = (
                sizes[:-1] for sizes in (self._grid, self._piece, self._shape)
            )
        self._order = None
        if self._shape:
            run = math.gcd(self._piece[-1], self._shape[-1])
            self._item *= run
            self._piece = (*self._piece[:-1], self._piece[-1] // run)
            self._shape = (*self._shape[:-1], self._shape[-1] // run)
            items = math.prod(self._grid) * math.prod(self._piece)
            # NumPy transposes slowly when the last axis is short; a permutation does not care.
            if self._item * self._piece[-1] < _SHORT_RUN and items <= _LONGEST_PERMUTATION:
                self._order = self._transposed(np.arange(items)).ravel()

    def _transposed(self, items: np.ndarray) -> np.ndarray:
        rank = len(self._grid)
        axes = [axis for i in range(1, rank + 1) for axis in (i, rank + i)]
        tiles = items.reshape(-1, *self._grid, *self._piece).transpose(0, *axes)
        padded = tiles.reshape(-1, *np.multiply(self._grid, self._piece))
        return padded[(slice(None), *map(slice, self._shape))]

    def __call__(self, pieces: np.ndarray, threads: int) -> np.ndarray:
        """Takes and returns uint8 [rows, bytes]."""
        if not self._shape:
            return pieces
        in_place = pieces.shape[1] == self._row_bytes
        out = pieces if in_place else aligned_empty(len(pieces) * self._row_bytes)
        out = out.reshape(len(pieces), self._row_bytes)
        source, target = pieces.view(f"V{self._item}"), out.view(f"V{self._item}")
        step = max(1, _TASK_BYTES // 2 // pieces.shape[1])

        def arrange(start: int) -> None:
            rows = source[start : start + step]
            if self._order is None:
                target[start : start + step] = self._transposed(rows).reshape(len(rows), -1)
            else:
                target[start : start + step] = rows.take(self._order, axis=1, mode="wrap")

        parallel_map(arrange, range(0, len(pieces), step), threads if len(pieces) > 8 * step else 1)
        return out


class RawChunks(DatasetReader):
    """Reads chunked datasets of one chunk shape and one list of filters."""

    plan = "chunks"

    def __init__(self, datasets: Datasets, table: ChunkTable, resources: Resources) -> None:
        super().__init__(datasets)
        first = datasets[0]
        self._resources, self._chunks, self._filters = resources, first.chunks, first.filters
        self._across = math.prod(first.grid[1:])
        self._piece_bytes = math.prod(first.chunks[1:]) * self.entry.dtype.itemsize
        self._chunk_bytes = self.height * self._piece_bytes
        self._row_is_a_small_chunk = (
            self.height == self._across == 1 and self._chunk_bytes < _THREADED_FROM
        )
        self._gathers_pieces = not first.filters and (
            self._across <= 4 or self.entry.row_bytes >= 1024 * self._across
        )  # Then rows are best read out of their chunks in place, however tall those are.
        self.is_tall &= not self._gathers_pieces
        self.index_bytes = int(self.first_slabs[-1]) * self._across * CHUNK.itemsize
        self._table, self._arranger = table, PerProcess[_Arranger]()
        # What turns the number of a chunk among these datasets into its number in the table.
        self._shifts = table.starts[datasets.numbers] - self.first_slabs[:-1] * self._across
        self._tasks = 1 if self.files.store.is_local else _REMOTE_TASKS

    def _fetch(self, numbers: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """Returns chunks as uint8 [chunks, bytes]; of unfiltered ones, if asked, one row each."""
        which = owners(self.first_slabs, numbers // self._across)
        numbers, holders = numbers + self._shifts[which], self._holders[which]
        size = self._chunk_bytes if rows is None else self._piece_bytes
        bounds = (0, 2 * size + 1024) if rows is None else (self._chunk_bytes,) * 2
        offsets, sizes, skipped = self._table.places(numbers, holders, *bounds)

        def fetch(kind: int, these: Any) -> np.ndarray:
            if kind == UNWRITTEN:
                item, own = self.entry.dtype.itemsize, self.datasets.numbers[which[these]]
                return np.tile(self._table.load()[1][own, :item], size // item)
            if rows is not None:
                raw = self.files.gather(holders[these], offsets[these] + rows[these] * size, size)
                return raw.reshape(-1, size)
            steps = filters.applied(self._filters, kind)
            raw = self.files.gather(holders[these], offsets[these], sizes[these])
            try:
                return filters.decode(raw, sizes[these], steps, size)
            except filters.BadChunkError as error:
                raise self._table.damage(numbers[these][error.position], str(error)) from None

        kinds = np.where(offsets == UNWRITTEN, UNWRITTEN, skipped.astype(np.int64))
        if (kinds == kinds[0]).all():
            return fetch(int(kinds[0]), slice(None))
        out = np.empty((len(numbers), size), np.uint8)
        for kind in np.unique(kinds).tolist():
            out[kinds == kind] = fetch(kind, kinds == kind)
        return out

    def _pieces(self, slabs: np.ndarray, rows: np.ndarray, threads: int) -> np.ndarray:
        """Returns the pieces of rows, given by slab and row in it, decoding each chunk once."""
        piece = np.dtype(f"V{self._piece_bytes}")
        out = aligned_empty(len(rows) * self._across * piece.itemsize)
        pieces = out.view(piece).reshape(len(rows), self._across)
        order = np.argsort(slabs, kind="stable")
        distinct, ranks = np.unique(slabs[order], return_inverse=True)
        at_once = max(1, _TASK_BYTES * self._tasks // self._chunk_bytes)
        width = min(at_once, self._across)

        def decode(task: tuple[slice, int]) -> None:
            run, left = task
            targets, low = order[run], ranks[run.start]
            columns = np.arange(left, min(left + width, self._across))
            numbers = distinct[low : ranks[run.stop - 1] + 1, None] * self._across + columns
            chunks = self._fetch(numbers.ravel()).view(piece).reshape(*numbers.shape, self.height)
            if whole_slab:  # Slices transpose several times as fast as index arrays.
                pieces[:, left : left + width] = chunks[0, :, rows[0] : rows[-1] + 1].T
            else:
                pieces[targets, left : left + width] = chunks[ranks[run] - low, :, rows[targets]]

        whole_slab = len(distinct) == 1 and (np.diff(rows) == 1).all()
        tasks = itertools.product(runs(ranks // (at_once // width)), range(0, self._across, width))
        parallel_map(decode, tasks, threads if self._chunk_bytes >= _THREADED_FROM else 1)
        return out

    def _whole_chunks(self, numbers: np.ndarray) -> np.ndarray:
        """Like `_pieces` where each row is a chunk of its own, with nothing to pick out."""
        out = aligned_empty(len(numbers) * self._chunk_bytes).reshape(len(numbers), -1)
        step = max(1, _TASK_BYTES // self._chunk_bytes)
        for start in range(0, len(numbers), step):
            out[start : start + step] = self._fetch(numbers[start : start + step])
        return out

    def read(self, indices: np.ndarray) -> np.ndarray:
        arrange = self._arranger.get(lambda: _Arranger(self.datasets[0]))
        threads = thread_count(self._resources)
        slabs, rows = self.slabs_of(indices)
        if self._gathers_pieces:
            numbers = slabs[:, None] * self._across + np.arange(self._across)
            pieces = self._fetch(numbers.ravel(), np.repeat(rows, self._across))
        elif self._row_is_a_small_chunk and len(np.unique(slabs)) == len(slabs):
            pieces = self._whole_chunks(slabs)
        else:
            pieces = self._pieces(slabs, rows, threads)
        return as_rows(arrange(pieces.reshape(len(rows), -1), threads), len(rows), self.entry)
