"""Reads variable-length rows, such as JPEGs, off h5py's lock: those of a batch all at once.

The dataset itself holds only a reference for each row: a length, the address of a global heap, and
the number of an object in it. h5py would fetch those heaps one after another.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from h5py.h5t import py_create

from tfinputs._process import PerProcess
from tfinputs.errors import DataError
from tfinputs.sources.hdf5 import filters, heaps
from tfinputs.sources.hdf5.chunk_table import CHUNK, list_chunks
from tfinputs.sources.hdf5.columnar import Datasets, NamedFiles
from tfinputs.sources.hdf5.datasets import StoredDataset
from tfinputs.sources.hdf5.memo import Memo
from tfinputs.sources.hdf5.readers import ThroughH5py, each_in_h5py
from tfinputs.sources.read_plans import runs
from tfinputs.spec import Arrays

_KIND = "hdf5-references-v1"
_CACHED_FROM = 2048  # Rows.
_REFERENCE = np.dtype([("length", "<u4"), ("heap", "<i8"), ("number", "<u4")])
_UNKNOWN = np.uint8(255)  # Each byte of a reference that is left to h5py.
_SHARED_BYTES = 2**16  # HDF5 lets no heap of several objects grow beyond this.
_BYTES_AT_ONCE = 2**24
_LONG_ROW = 2**10  # On a disk, HDF5 finds shorter rows sooner, as their heaps hold many objects.


def item_of(dataset: StoredDataset) -> np.dtype | None:
    """Returns the type of the items of a row, if each row is one string or one list of numbers."""
    dtype = dataset.entry.dtype
    if len(dataset.entry.shape) != 1 or not dtype.hasobject:
        return None
    if h5py.check_string_dtype(dtype):
        return np.dtype("S1")
    item = h5py.check_vlen_dtype(dtype)
    return item if isinstance(item, np.dtype) and item.kind in "iuf" and item.isnative else None


def _stored_references(files: NamedFiles, dataset: StoredDataset, stored: Any) -> np.ndarray:
    """Returns the bytes of the references of a dataset, and of any padding after them."""
    holder, size = files.numbers[dataset.holder], _REFERENCE.itemsize
    if not dataset.chunks:
        size, offset = size * len(stored), stored.id.get_offset()
        is_there = offset and stored.id.get_storage_size() == size
        return files.read(holder, offset, size) if is_there else np.full(size, _UNKNOWN)
    table, size = np.zeros(dataset.grid, CHUNK), size * dataset.chunks[0]
    with contextlib.suppress(DataError):  # A damaged index may still lead h5py to other rows.
        list_chunks(dataset, stored, table)
    offsets, sizes = table["offset"], table["size"].astype(np.int64)
    fits = (offsets > 0) & (offsets + sizes <= files.sizes[holder]) & (sizes <= 2 * size + 1024)
    found = np.full((len(table), size), _UNKNOWN)
    for skipped in np.unique(table["skipped"][fits]).tolist():
        these = fits & (table["skipped"] == skipped)
        steps = filters.applied(dataset.filters, skipped)
        if filters.can_decode(steps):
            raw = files.gather(holder, offsets[these], sizes[these])
            with contextlib.suppress(filters.BadChunkError):
                found[these] = filters.decode(raw, sizes[these], steps, size)
    return found.ravel()


class HeapRows(ThroughH5py):
    """Leaves to h5py short rows on a disk, and any row that is unwritten, unusual or damaged."""

    def __init__(self, datasets: Datasets, memo: Memo, item: np.dtype) -> None:
        super().__init__(datasets)
        self._memo, self._item, self._state = memo, item, PerProcess[np.ndarray]()
        self._shortest = _LONG_ROW * self.files.store.is_local
        if self.file_bytes() >= self._shortest * self.count:
            self.plan, self.index_bytes = "heaps", self.count * _REFERENCE.itemsize

    def _build(self) -> Arrays:
        raw = np.full(self.count * _REFERENCE.itemsize, _UNKNOWN)

        def visit(i: int, dataset: StoredDataset, stored: h5py.Dataset) -> None:
            creation = h5py.h5i.get_file_id(stored.id).get_create_plist()
            if stored.is_virtual or dataset.others or creation.get_sizes() != (8, 8):
                return
            if self._item.kind == "S" or stored.id.get_type().get_super() == py_create(self._item):
                own = raw.view(_REFERENCE)[self.starts[i] : self.starts[i + 1]]
                own[:] = _stored_references(self.files, dataset, stored).view(_REFERENCE)[
                    : len(own)
                ]
                own["heap"][own["heap"] > 0] += creation.get_userblock()

        each_in_h5py(self.datasets, range(len(self.datasets)), visit)
        return {"references": raw}

    def references(self) -> np.ndarray:
        def load() -> np.ndarray:
            key, slow = self.datasets.digest(), self.count >= _CACHED_FROM
            found = self._memo.get(_KIND, key, self._build, slow=slow, of_values=True)
            return found["references"].view(_REFERENCE)

        return self._state.get(load)

    def read(self, indices: np.ndarray) -> np.ndarray:
        if self.plan != "heaps":
            return super().read(indices)
        wanted, out = self.references()[indices], np.full(len(indices), None, self.entry.dtype)
        lengths = wanted["length"] * np.int64(self._item.itemsize)
        if lengths.mean() < self._shortest:
            return super().read(indices)
        for row, stored in self._objects(wanted, self._holders[self.place(indices)[0]], lengths):
            if len(stored) != lengths[row]:
                continue
            if self._item.kind == "S":  # As for h5py, a string ends at its first zero byte.
                out[row] = stored.tobytes().partition(b"\0")[0]
            else:
                out[row] = stored.copy().view(self._item)
        if left := [row for row, value in enumerate(out) if value is None]:
            out[left] = super().read(indices[left])
        return out

    def _objects(
        self, wanted: np.ndarray, holders: np.ndarray, lengths: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the place in `wanted`, and the bytes, of each object that is found."""
        rows_in = collections.defaultdict(list)
        for row, heap in enumerate(zip(holders.tolist(), wanted["heap"].tolist(), strict=True)):
            if heap[1] == 0:  # An empty list has no heap.
                yield row, np.empty(0, np.uint8)
            elif 0 < heap[1] < self.files.sizes[heap[0]]:
                rows_in[heap].append(row)
        if not rows_in:
            return
        (files, offsets), rows = np.transpose(list(rows_in)), list(rows_in.values())
        numbers = wanted["number"].tolist()
        needed = np.where(wanted["number"] == 1, 2 * heaps.HEADER_BYTES + lengths, _SHARED_BYTES)
        left = np.take(self.files.sizes, files) - offsets
        sizes = np.minimum([needed[these].max() for these in rows], left)
        for run in runs(np.cumsum(sizes) // _BYTES_AT_ONCE):
            data = self.files.gather(files[run], offsets[run], sizes[run])
            pieces = np.split(data, np.cumsum(sizes[run])[:-1])
            for piece, these in zip(pieces, rows[run], strict=True):
                found = heaps.objects(piece, (numbers[row] for row in these))
                yield from ((row, found[numbers[row]]) for row in these if numbers[row] in found)
