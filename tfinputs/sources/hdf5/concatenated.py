"""The datasets of one path in all parts, as one array."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs.resources import Resources
from tfinputs.sources.array_features import MAX_ROW_BYTES, ArrayColumn, features_of
from tfinputs.sources.array_source import NamedArray
from tfinputs.sources.hdf5 import readers
from tfinputs.sources.hdf5.boxes import BoxReader
from tfinputs.sources.hdf5.chunk_table import ChunkTable
from tfinputs.sources.hdf5.chunks import RawChunks
from tfinputs.sources.hdf5.columnar import Datasets
from tfinputs.sources.hdf5.heap_rows import HeapRows, item_of
from tfinputs.sources.hdf5.memo import Memo
from tfinputs.sources.hdf5.sparse import SparseRows
from tfinputs.sources.read_plans import Plans, owners, runs, starts_of
from tfinputs.spec import Arrays

# Each reader costs a batch about 0.1 ms. Beyond so many, one `BoxReader` is faster, unless chunks
# are tall: only readers of like datasets have the plans that decode those once.
_MOST_READERS = 8


def _alike(datasets: Datasets) -> list[np.ndarray]:
    """Returns the places of datasets that are stored alike, in the order of their first ones."""
    known: dict[Any, int] = {}
    kinds = [
        known.setdefault(
            (t.entry, repr(t.entry.dtype.metadata), t.filters, t.raw_chunks, t.sparse), len(known)
        )
        for t in datasets.templates
    ]
    keys = [datasets.of_kinds(kinds), datasets.offsets < 0, *datasets.shapes.T[1:]]
    keys = [key for key in (*keys, *datasets.chunks.T) if (key != key[0]).any()]
    if not keys:
        return [np.arange(len(datasets))]
    order = np.lexsort(keys)
    cuts = np.flatnonzero(np.any([key[order][1:] != key[order][:-1] for key in keys], axis=0))
    return sorted(np.split(order, cuts + 1), key=lambda members: members[0])


def _scattered(count: int, parts: Sequence[tuple[Any, Arrays]]) -> Arrays:
    """Returns one dense batch from batches and the places of their rows."""
    batch = {}
    for name, first in parts[0][1].items():
        shape = [max(sizes) for sizes in zip(*{part[name].shape[1:] for _, part in parts})]  # noqa: B905
        batch[name] = out = readers.aligned_zeros((count, *shape), first.dtype)
        for places, part in parts:
            out[(places, *map(slice, part[name].shape[1:]))] = part[name]
    return batch


class Concatenated(NamedArray):
    """Datasets end to end. Those that are stored alike share one of the `readers`.

    `members` has the `data`, `indices` and `indptr` of those that are sparse.
    """

    def __init__(
        self, datasets: Datasets, members: Sequence[Datasets], memo: Memo, resources: Resources
    ) -> None:
        self.tables = [ChunkTable(each, memo) for each in (datasets, *members)]
        pairs = zip(members, self.tables[1:], strict=True)
        self._members = [BoxReader(each, table, resources) for each, table in pairs]
        self.datasets = datasets = datasets.take(np.flatnonzero(datasets.shapes[:, 0]))
        self._memo, self._resources = memo, resources
        self._starts = starts_of(datasets.shapes[:, 0])
        self.readers: list[readers.DatasetReader] = []
        self._boxes: BoxReader | None = None
        if not len(datasets):
            return
        groups, first = _alike(datasets), datasets[0]
        if first.whole:
            is_plain = len(groups) == 1 and first.offset is not None
            is_ragged = not is_plain or first.entry.row_bytes > MAX_ROW_BYTES
        else:
            is_tall = np.minimum(datasets.chunks[:, 0], datasets.shapes[:, 0]) > readers.FEW_ROWS
            is_odd = any(t.sparse or t.entry.dtype.hasobject for t in datasets.templates)
            is_ragged = len(groups) > _MOST_READERS and not (is_odd or is_tall.any())
        if is_ragged:
            self.readers.append(self._in_boxes())
            return
        self.readers += [self._reader(datasets.take(places)) for places in groups]
        if len(groups) > 1:
            self._reader_of, self._shifts = np.zeros((2, len(datasets)), np.int64)
            for number, (places, reader) in enumerate(zip(groups, self.readers, strict=True)):
                self._reader_of[places] = number
                self._shifts[places] = reader.starts[:-1] - self._starts[places]

    def _reader(self, datasets: Datasets) -> readers.DatasetReader:
        first = datasets[0]
        if first.sparse:
            return SparseRows(datasets, self._members)
        if first.offset is not None:
            return readers.Contiguous(datasets)
        if self.tables[0].listed[datasets.numbers].all():
            return RawChunks(datasets, self.tables[0], self._resources)
        # More rows than bytes are mostly unwritten, and a table of them could be of any size.
        is_dense = datasets.shapes[:, 0].sum(dtype=float) <= sum(datasets.files.sizes)
        if is_dense and (item := item_of(first)) is not None:
            return HeapRows(datasets, self._memo, item)
        return readers.ThroughH5py(datasets)

    def locate_rows(self) -> None:
        """Finds where all rows lie, which the first read would."""
        for table in self.tables:
            if table.listed.any():
                table.load()
        for reader in self.readers:
            if isinstance(reader, HeapRows):
                reader.references()

    def _in_boxes(self) -> BoxReader:
        self._boxes = self._boxes or BoxReader(self.datasets, self.tables[0], self._resources)
        return self._boxes

    def _rows(self, reader: Any, indices: np.ndarray, plans: Plans) -> np.ndarray:
        if isinstance(reader, SparseRows):
            return reader.read(indices, plans[reader].kept_chunks())
        return plans[reader].read(indices)

    def read(self, indices: np.ndarray, wanted: Mapping[str, ArrayColumn], plans: Plans) -> Arrays:
        first, parts = self.readers[0], list[tuple[Any, np.ndarray]]()
        if isinstance(first, BoxReader):
            rows = first.rows(indices, plans[first].kept_chunks())
            parts = [(slice(i, i + 1), row) for i, row in enumerate(rows)]
        elif len(self.readers) == 1:
            return features_of(self._rows(first, indices, plans), wanted, indices)
        else:
            which = owners(self._starts, indices)
            numbers, shifted = self._reader_of[which], indices + self._shifts[which]
            order = np.argsort(numbers, kind="stable")
            for places in (order[run] for run in runs(numbers[order])):
                reader = self.readers[numbers[places[0]]]
                parts.append((places, self._rows(reader, shifted[places], plans)))
        batches = [(places, features_of(rows, wanted, indices[places])) for places, rows in parts]
        return batches[0][1] if len(batches) == 1 else _scattered(len(indices), batches)

    def shapes(self, indices: np.ndarray, column: ArrayColumn) -> np.ndarray | None:
        is_plain = all(  # The axes of the feature are then just the later axes of the datasets.
            not template.sparse
            and template.entry.dtype.kind in "biufc"
            and len(template.entry.shape) == 1 + len(column.feature.shape)
            for template in self.datasets.templates
        )
        return self.datasets.shapes[owners(self._starts, indices), 1:] if is_plain else None

    def read_boxes(
        self,
        indices: np.ndarray,
        corners: np.ndarray,
        sizes: np.ndarray,
        column: ArrayColumn,
        plans: Plans,
    ) -> list[np.ndarray] | None:
        if any(plans[reader].name in ("memory", "disk") for reader in self.readers):
            return None
        reader = self._in_boxes()
        which, rows = reader.place(indices)
        corners, sizes = np.column_stack([rows, corners]), np.insert(sizes, 0, 1, axis=1)
        kept = plans[reader].kept_chunks() if reader in plans else None
        return [
            features_of(box, {"": column}, indices[i : i + 1])[""][0]
            for i, box in enumerate(reader.boxes(which, corners, sizes, kept))
        ]
