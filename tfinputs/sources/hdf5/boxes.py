"""Reads any box of any of some datasets, however their shapes and chunks differ."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np

from tfinputs._process import parallel_map
from tfinputs.errors import DataError
from tfinputs.resources import Resources, thread_count
from tfinputs.sources.array_features import MAX_ROW_BYTES
from tfinputs.sources.hdf5 import filters
from tfinputs.sources.hdf5.chunk_table import CHUNK, UNWRITTEN, ChunkTable
from tfinputs.sources.hdf5.columnar import Datasets
from tfinputs.sources.hdf5.datasets import StoredDataset
from tfinputs.sources.hdf5.opening import FAILURES
from tfinputs.sources.hdf5.readers import DatasetReader, damage, each_in_h5py, read_box
from tfinputs.sources.read_plans import CHUNK_OVERHEAD, KeptChunks, runs
from tfinputs.storage import row_major

_GROUP_BYTES = 2**25  # Of chunks that are fetched together.
_TASK_BYTES = 2**19  # Of chunks that one thread decodes at a time.

# For each chunk, by its dataset and number: the arrays that need it, and what goes where in each.
_Uses = dict[tuple[int, int], list[tuple[np.ndarray, Any, Any]]]


class _Box(NamedTuple):
    dataset: int
    corner: list[int]
    size: list[int]


class BoxReader(DatasetReader):
    """Only the ranges or chunks that a box touches are read. Its rows differ in shape."""

    plan = "boxes"

    def __init__(self, datasets: Datasets, table: ChunkTable, resources: Resources) -> None:
        super().__init__(datasets)
        self._table, self._resources, self.is_tall = table, resources, False
        self._dtypes = [template.entry.dtype for template in datasets.templates]
        self._ranks = [len(template.entry.shape) for template in datasets.templates]
        sizes, counts = datasets.stored_bytes(), np.diff(table.starts)[datasets.numbers]
        self.size, self.index_bytes = int(sizes.sum()), int(counts.sum()) * CHUNK.itemsize
        packed = (counts > 0) & datasets.of_kinds([bool(t.filters) for t in datasets.templates])
        items = datasets.of_kinds([dtype.itemsize for dtype in self._dtypes])[packed]
        each = datasets.chunks[packed].clip(1).prod(axis=1) * items + CHUNK_OVERHEAD
        self.chunk_bytes = int((counts[packed] * each).sum())

    def kept_bytes(self) -> None:
        return None

    def read(self, indices: np.ndarray) -> np.ndarray:
        raise NotImplementedError("The rows differ in shape; ask `rows` for them.")

    def rows(self, indices: np.ndarray, kept: KeptChunks | None) -> list[np.ndarray]:
        """Returns each row, with a first axis of 1."""
        which, rows = self.place(indices)
        sizes = self.datasets.shapes[which]
        corners = np.zeros_like(sizes)
        corners[:, 0], sizes[:, 0] = rows, 1
        return self.boxes(which, corners, sizes, kept)

    def boxes(
        self, which: np.ndarray, corners: np.ndarray, sizes: np.ndarray, kept: KeptChunks | None
    ) -> list[np.ndarray]:
        """Returns a box of each of the datasets `which`, in its stored dtype. Some are views."""
        datasets, out = self.datasets, list[Any]([None] * len(which))
        ways: tuple[dict[int, _Box], ...] = {}, {}, {}
        chosen = np.where(datasets.offsets[which] >= 0, 0, 2 - self._is_listed(which))
        columns = which, datasets.kinds[which], corners, sizes, chosen
        for i, (dataset, kind, corner, size, way) in enumerate(
            zip(*(column.tolist() for column in columns), strict=True)
        ):
            box = _Box(dataset, corner[: self._ranks[kind]], size[: self._ranks[kind]])
            if (count := math.prod(box.size) * self._dtypes[kind].itemsize) > MAX_ROW_BYTES:
                raise DataError(
                    f"{datasets[dataset]} has {count:,} bytes, above the limit of "
                    f"{MAX_ROW_BYTES:,} for an example. Cut it with source.patches or source.tiles."
                )
            if count:
                ways[way][i] = box
            else:
                out[i] = np.empty(box.size, self._dtypes[kind])
        if ways[0]:
            self._from_ranges(ways[0], out)
        if ways[1]:
            self._from_chunks(ways[1], out, kept)
        if ways[2]:
            self._from_h5py(ways[2], out)
        return out

    def _is_listed(self, which: np.ndarray) -> np.ndarray:
        return self._table.listed[self.datasets.numbers[which]]

    def _from_ranges(self, boxes: dict[int, _Box], out: list[Any]) -> None:
        which = [box.dataset for box in boxes.values()]
        offsets, kinds, shapes = (
            column[which].tolist()
            for column in (self.datasets.offsets, self.datasets.kinds, self.datasets.shapes)
        )
        places = (
            (offset, self._dtypes[kind], shape[: len(box.size)], box.corner, box.size)
            for offset, kind, shape, box in zip(offsets, kinds, shapes, boxes.values(), strict=True)
        )
        found = row_major.read_boxes(
            lambda owners, *ranges: self.files.gather(self._holders[which][owners], *ranges),
            places,
            row_major.LOCAL_GAP if self.files.store.is_local else row_major.REMOTE_GAP,
        )
        for i, values in zip(boxes, found, strict=True):
            out[i] = values

    def _from_chunks(self, boxes: dict[int, _Box], out: list[Any], kept: KeptChunks | None) -> None:
        datasets = self.datasets
        uses: _Uses = collections.defaultdict(list)
        for i, (dataset, corner, size) in boxes.items():
            shape, chunks = datasets.shapes[dataset].tolist(), datasets.chunks[dataset].tolist()
            found: list[Any] = [(0, (), ())]
            for whole, step, at, count in zip(shape, chunks, corner, size, strict=False):
                across, pieces = -(-whole // step), []
                for n in range(at // step, (at + count - 1) // step + 1):
                    low, high = max(at, n * step), min(at + count, n * step + step)
                    inner = slice(low - n * step, high - n * step)
                    pieces.append((n, inner, slice(low - at, high - at)))
                found = [
                    (number * across + n, (*source, inner), (*target, outer))
                    for number, source, target in found
                    for n, inner, outer in pieces
                ]
            first = int(self._table.starts[datasets.numbers[dataset]])
            out[i] = np.empty(size, self._dtypes[datasets.kinds[dataset]])
            for number, source, target in found:
                uses[dataset, first + number].append((out[i], source, target))
        self._fill(uses, kept)

    def _fill(self, uses: _Uses, kept: KeptChunks | None) -> None:
        datasets, missing = self.datasets, []
        for key, wanted in uses.items():
            if (chunk := kept.get((datasets.path, key)) if kept else None) is None:
                missing.append(key)
            else:
                _paste(chunk, wanted)
        if missing:
            which, numbers = np.array(sorted(missing)).T
            items = np.array([dtype.itemsize for dtype in self._dtypes])[datasets.kinds[which]]
            sizes = datasets.chunks[which].clip(1).prod(axis=1) * items
            for run in runs(np.cumsum(sizes) // _GROUP_BYTES):
                self._decode(which[run], numbers[run], sizes[run], uses, kept)

    def _decode(
        self,
        which: np.ndarray,
        numbers: np.ndarray,
        decoded: np.ndarray,
        uses: _Uses,
        kept: KeptChunks | None,
    ) -> None:
        """Fetches chunks that decode to these sizes, and pastes them where they are used."""
        datasets, holders = self.datasets, self._holders[which]
        offsets, sizes, skipped = self._table.places(numbers, holders, 0, 2 * decoded + 1024)
        sizes[offsets == UNWRITTEN] = 0
        raw, ends = self.files.gather(holders, offsets.clip(0), sizes), np.cumsum(sizes)

        def one(i: int) -> None:
            key = dataset, number = int(which[i]), int(numbers[i])
            kind = datasets.templates[datasets.kinds[dataset]]
            dtype, shape = kind.entry.dtype, datasets.chunks[dataset, : len(kind.entry.shape)]
            if offsets[i] == UNWRITTEN:
                fill = self._table.load()[1][datasets.numbers[dataset], : dtype.itemsize]
                return _paste(np.broadcast_to(fill.view(dtype), shape), uses[key])
            steps = filters.applied(kind.filters, int(skipped[i]))
            stored = raw[ends[i] - sizes[i] : ends[i]]
            try:
                data = filters.decode(stored, sizes[i : i + 1], steps, int(decoded[i]))
            except filters.BadChunkError as error:
                raise self._table.damage(number, str(error)) from None
            # A view of `raw` would keep all of it.
            data = data.copy() if kept and kind.filters and np.may_share_memory(data, raw) else data
            chunk = np.ndarray(shape, dtype, data.data)
            if kept and kind.filters:
                kept.add((datasets.path, key), chunk)
            return _paste(chunk, uses[key])

        tasks = [range(run.start, run.stop) for run in runs(np.cumsum(decoded) // _TASK_BYTES)]
        threads = thread_count(self._resources) if self.chunk_bytes else 1
        parallel_map(lambda task: list(map(one, task)), tasks, threads)

    def _from_h5py(self, boxes: dict[int, _Box], out: list[Any]) -> None:
        wanted = collections.defaultdict(list)
        for i, box in boxes.items():
            wanted[box.dataset].append(i)

        def read(number: int, dataset: StoredDataset, stored: h5py.Dataset) -> None:
            for i in wanted[number]:
                step = -1 if dataset.transposed else 1
                corner, size = (sizes[dataset.whole :][::step] for sizes in boxes[i][1:])
                try:
                    values = read_box(stored, corner, size)
                except FAILURES as error:
                    rows = np.array([corner[0], corner[0] + size[0] - 1] if size else [0])
                    raise damage(dataset.as_stored(), stored, rows, error) from None
                out[i] = np.empty(boxes[i].size, dataset.entry.dtype)
                if size:
                    out[i][...] = values.T if dataset.transposed else values
                else:  # One object, which may itself be an array.
                    out[i][0] = values

        each_in_h5py(self.datasets, sorted(wanted), read)

    def runs(
        self, which: np.ndarray, starts: np.ndarray, counts: np.ndarray, kept: KeptChunks | None
    ) -> np.ndarray:
        """Returns runs of values of one-dimensional datasets, end to end."""
        datasets, kinds = self.datasets, self.datasets.kinds[which]
        if (kinds != kinds[0]).any():
            out = np.empty(counts.sum(), np.result_type(*self._dtypes))
            for these in (kinds == kind for kind in np.unique(kinds)):
                out[these.repeat(counts)] = self.runs(
                    which[these], starts[these], counts[these], kept
                )
            return out
        kind = datasets.templates[kinds[0]]
        dtype, item = kind.entry.dtype, kind.entry.dtype.itemsize
        if (datasets.offsets[which] >= 0).all():
            offsets = datasets.offsets[which] + starts * item
            return self.files.gather(self._holders[which], offsets, counts * item).view(dtype)
        if not self._is_listed(which).all():
            return np.concatenate(self.boxes(which, starts[:, None], counts[:, None], kept))
        steps = datasets.chunks[which, 0]  # Each run is cut into pieces where chunks end.
        pieces = np.where(counts > 0, (starts + counts - 1) // steps - starts // steps + 1, 0)
        run = np.arange(len(which)).repeat(pieces)
        which, steps, holders = which[run], steps[run], self._holders[which[run]]
        chunks = starts[run] // steps + np.arange(len(run)) - (np.cumsum(pieces) - pieces)[run]
        low = np.maximum(starts[run] - chunks * steps, 0)
        high = np.minimum((starts + counts)[run] - chunks * steps, steps)
        numbers = self._table.starts[datasets.numbers[which]] + chunks
        if not kind.filters:
            offsets = self._table.places(numbers, holders, steps * item, steps * item)[0]
            if (offsets != UNWRITTEN).all():
                raw = self.files.gather(holders, offsets + low * item, (high - low) * item)
                return raw.view(dtype)
        out, at = np.empty(counts.sum(), dtype), 0
        uses: _Uses = collections.defaultdict(list)
        for dataset, number, start, end in np.transpose([which, numbers, low, high]).tolist():
            uses[dataset, number].append(
                (out, slice(start, end), slice(at, at := at + end - start))
            )
        self._fill(uses, kept)
        return out


def _paste(chunk: np.ndarray, uses: Sequence[tuple[np.ndarray, Any, Any]]) -> None:
    for out, source, target in uses:
        out[target] = chunk[source]
