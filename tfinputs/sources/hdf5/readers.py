"""The base of the readers, and the simplest: contiguous rows, and h5py itself."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import h5py
import numpy as np

from tfinputs._process import check_cancelled
from tfinputs.dense.arrays import zeros
from tfinputs.dense.gathering import take_rows
from tfinputs.errors import DamageError, DataError
from tfinputs.sources.array_features import as_rows
from tfinputs.sources.hdf5 import filters, heaps, tree
from tfinputs.sources.hdf5.columnar import Datasets, NamedFiles
from tfinputs.sources.hdf5.datasets import StoredDataset, check_links
from tfinputs.sources.hdf5.opening import FAILURES, cause, phil, pinned, raise_if_io
from tfinputs.sources.read_plans import ArrayReader, runs
from tfinputs.storage.paths import is_remote

FEW_ROWS = 8  # In a chunk that is decoded anew for each row.

_OBJECT_ROWS, _CONTIGUOUS_ROWS = 2**12, 2**16  # What stands in for a slab where chunks do not.
_OBJECT_OVERHEAD = 16  # A small array takes this many times the bytes of a pointer to it.
_POINTS = 16  # Rows of up to this many elements are selected as one list of points.
# HDF5 puts a variable-length fill value in a heap whenever it reads an unwritten chunk.
_NEEDS_WRITING = "no write intent"
_RUNS = 256  # In one selection.


def aligned_zeros(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Returns padding on a 64-byte boundary, which TensorFlow adopts without a copy."""
    if dtype.hasobject:
        return zeros(shape, dtype)
    spare = np.zeros(math.prod(shape) * dtype.itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, spare.data, -spare.ctypes.data % 64)


def chunk_damage(
    dataset: StoredDataset, corner: Sequence[int], offset: int, why: str
) -> DamageError:
    last = min(corner[0] + dataset.chunks[0], dataset.entry.shape[0]) - 1
    return DamageError(
        f"{dataset.holder} is damaged: in {dataset.path!r}, the chunk at {tuple(corner)} (rows "
        f"{corner[0]} to {last}, offset {offset:,}) cannot be read, as {why}. Copy or write the "
        'file again, or pass on_error="skip".'
    )


@contextlib.contextmanager
def _unchanged(files: NamedFiles, paths: Iterable[str]) -> Iterator[None]:
    # Each request for a remote file is for the version that was pinned.
    numbers = [files.numbers[path] for path in paths if not is_remote(path)]
    for number in numbers:
        files.check_unchanged(number)
    try:
        yield
    finally:  # Also after an error: a change is not damage, and must not be skipped.
        for number in numbers:
            files.check_unchanged(number)


def each_in_h5py(
    datasets: Datasets, which: Iterable[int], visit: Callable[[int, StoredDataset, Any], None]
) -> None:
    """Calls `visit` with each place, its dataset, and that in h5py. Raises if a file changed."""
    files, pairs = datasets.files, ((i, datasets[i]) for i in which)
    for path, run in itertools.groupby(pairs, lambda pair: pair[1].file):
        with _unchanged(files, [path]), pinned(files, files.numbers[path]) as file:
            for i, dataset in run:
                check_cancelled()
                filters.load_plugins(dataset.filters)  # This may be a new process.
                if not dataset.raw_chunks:
                    filters.require(dataset.filters, str(dataset))
                with _unchanged(files, set(dataset.files) - {path}):
                    check_links(file, dataset)
                    with heaps.guarded(file[tree.encoded(dataset.path)]) as stored:
                        visit(i, dataset, stored)


class DatasetReader(ArrayReader):
    """Reads datasets that are stored alike as one array, their rows end to end."""

    def __init__(self, datasets: Datasets) -> None:
        self.datasets, self.files = datasets, datasets.files
        first, sizes = datasets[0], datasets.shapes[:, 0]
        height = first.chunks[0] if first.chunks else _CONTIGUOUS_ROWS
        if first.entry.dtype.hasobject:
            height = _OBJECT_ROWS
        elif first.chunks and first.entry.row_bytes:
            self.is_tall = min(height, int(sizes.max())) > FEW_ROWS
        super().__init__(datasets.path, first.entry, sizes, height)
        self._holders = datasets.holders

    def identity(self) -> Any:
        return [self.datasets.digest(), self.files.digest]

    def describe(self) -> dict[str, Any]:
        first = self.datasets[0]
        return {
            "dtype": tree.dtype_text(first.entry.dtype),
            "chunks": list(first.chunks) or None,
            "filters": [step.name for step in first.filters],
        }

    def kept_bytes(self) -> int | None:
        if not self.entry.dtype.hasobject:
            return self.size
        if any(template.others for template in self.datasets.templates):
            return None
        # The bytes of objects are not recorded, but heaps are never compressed: files bound them.
        return self.file_bytes() + self.size * _OBJECT_OVERHEAD

    def file_bytes(self) -> int:
        return sum(self.files.sizes[file] for file in np.unique(self._holders))


class Contiguous(DatasetReader):
    """Gathers rows straight from the files."""

    plan = "contiguous"

    def read(self, indices: np.ndarray) -> np.ndarray:
        which, rows = self.place(indices) if len(self.datasets) > 1 else (0, indices)
        size = self.entry.row_bytes
        raw = self.files.gather(
            self._holders[which], self.datasets.offsets[which] + rows * size, size
        )
        return as_rows(raw, len(indices), self.entry)


def read_box(dataset: h5py.Dataset, corner: Sequence[int], shape: Sequence[int]) -> np.ndarray:
    """Returns a block of a dataset, cut at its edges."""
    return dataset[tuple(slice(at, at + size) for at, size in zip(corner, shape, strict=True))]


class ThroughH5py(DatasetReader):
    """Asks h5py for sorted rows: slower than the others, and right for every dataset."""

    plan = "h5py"

    def read(self, indices: np.ndarray) -> np.ndarray:
        ascending, back = np.unique(indices, return_inverse=True)
        # Zeros, as h5py has: HDF5 leaves unwritten rows alone if they have no fill value.
        out = np.zeros((len(ascending), *self.entry.shape[1:]), self.entry.dtype)
        which, rows = self.place(ascending)
        spans = {int(which[run.start]): run for run in runs(which) if out.size}

        def read(i: int, dataset: StoredDataset, stored: h5py.Dataset) -> None:
            run, how = spans[i], _read_transposed if dataset.transposed else _read_sorted
            try:
                try:
                    how(stored, rows[run], out[run])
                except OSError as error:
                    if _NEEDS_WRITING not in str(error) or not _has_string_chunks(dataset):
                        raise
                    _read_written(stored, rows[run], out[run])
            except FAILURES as error:
                raise damage(dataset, stored, rows[run], error) from None

        each_in_h5py(self.datasets, spans, read)
        _mend_byte_order(out, self.entry.dtype.base)
        return out if np.array_equal(ascending, indices) else take_rows(out, back)


@functools.cache
def _mislabels_lists() -> bool:
    """Returns whether h5py gives lists stored in the other byte order unswapped, as native."""
    with h5py.File("tfinputs-probe", "w", driver="core", backing_store=False) as file:
        swapped = np.dtype(np.int32).newbyteorder()
        dataset = file.create_dataset("lists", (1,), h5py.vlen_dtype(swapped))
        dataset[0] = np.array([1, 2], swapped)
        return dataset[0][0] != 1


def _mend_byte_order(rows: np.ndarray, dtype: np.dtype) -> None:
    for name in dtype.names or ():
        _mend_byte_order(rows[name], dtype[name].base)
    inner = h5py.check_vlen_dtype(dtype)
    if isinstance(inner, np.dtype) and not inner.isnative and rows.ndim == 1:
        with phil:  # Two probes at once would clash.
            if _mislabels_lists():
                rows[:] = np.fromiter((row.view(inner) for row in rows), object, len(rows))


def _has_string_chunks(dataset: StoredDataset) -> bool:
    is_text = h5py.check_string_dtype(dataset.entry.dtype)
    return bool(is_text and dataset.chunks) and not (dataset.transposed or dataset.others)


def _read_written(dataset: h5py.Dataset, rows: np.ndarray, out: np.ndarray) -> None:
    """Reads strings chunk by chunk, and gives the fill value for chunks that are not stored."""
    chunks, out[...] = dataset.chunks[1:], dataset.fillvalue
    starts = [range(0, size, step) for size, step in zip(dataset.shape[1:], chunks, strict=True)]
    for (i, row), *corner in itertools.product(enumerate(rows.tolist()), *starts):
        box = [slice(at, at + step) for at, step in zip(corner, chunks, strict=True)]
        try:  # Asking where the chunk lies would not do: see `unwritten.lists_chunks_right`.
            out[(i, *box)] = dataset[(row, *box)]
        except OSError as error:
            if _NEEDS_WRITING not in str(error):
                raise


def _read_transposed(dataset: h5py.Dataset, rows: np.ndarray, out: np.ndarray) -> None:
    """Reads rows that lie along the last stored axis, which is quick only for runs of them."""
    for span in runs(rows, 1):
        out[span] = dataset[..., rows[span.start] : rows[span.stop - 1] + 1].T


def _read_sorted(dataset: h5py.Dataset, rows: np.ndarray, out: np.ndarray) -> None:
    row_shape, memory_type = dataset.shape[1:], h5py.h5t.py_create(dataset.dtype)
    if dataset.id.get_type().get_class() == h5py.h5t.OPAQUE:  # HDF5 converts no tag to another.
        memory_type = dataset.id.get_type()
    space, spans = dataset.id.get_space(), runs(rows, 1)

    def read(target: np.ndarray) -> None:
        memory = h5py.h5s.create_simple((len(target), *row_shape))
        dataset.id.read(memory, space, target, memory_type)

    if math.prod(row_shape) <= _POINTS and len(spans) > 1 and not dataset.is_virtual:
        points = np.indices((len(rows), *row_shape), np.uint64).reshape(dataset.ndim, -1).T.copy()
        points[:, 0] = rows[points[:, 0]]
        space.select_elements(points)
        read(out)
        return
    # One selection costs time for each chunk between its ends, and for each pair of its runs. So
    # runs share one only within a slab, whose chunks would otherwise be decoded again for each.
    height = dataset.chunks[0] if dataset.chunks else len(dataset)
    numbers, origin = rows.tolist(), (0,) * len(row_shape)
    for _, group in itertools.groupby(spans, lambda span: numbers[span.start] // height):
        while near := list(itertools.islice(group, _RUNS)):
            space.select_none()
            for span in near:
                start, shape = (numbers[span.start], *origin), (span.stop - span.start, *row_shape)
                space.select_hyperslab(start, (1,) * len(shape), None, shape, h5py.h5s.SELECT_OR)
            read(out[near[0].start : near[-1].stop])


def damage(
    dataset: StoredDataset, stored: h5py.Dataset, rows: np.ndarray, error: Exception
) -> DataError:
    """Returns the error for a failed read, with the chunk at fault if one can be found."""
    raise_if_io(error)
    if "conversion path" in str(error):
        return DataError(
            f"{dataset} has a type that HDF5 cannot convert for NumPy, such as a compound with a "
            "tagged opaque field. Store its fields as datasets of their own."
        )
    if _NEEDS_WRITING in str(error):
        return DataError(
            f"{dataset} has variable-length values that were never written, and HDF5 cannot give "
            "their fill value without changing the file. Write all of its values."
        )
    if (chunks := dataset.chunks) and not dataset.transposed:
        for slab in np.unique(rows // chunks[0]).tolist():
            for place in np.ndindex(dataset.grid[1:]):
                corner = tuple(i * size for i, size in zip((slab, *place), chunks, strict=True))
                try:
                    read_box(stored, corner, chunks)
                except FAILURES as again:
                    raise_if_io(again)
                    offset = stored.id.get_chunk_info_by_coord(corner).byte_offset
                    return chunk_damage(dataset, corner, offset or 0, f'HDF5 says "{cause(error)}"')
    return DamageError(
        f"{dataset.holder} is damaged: in {dataset.path!r}, a row from {rows[0]} to {rows[-1]} "
        f'cannot be read ({cause(error)}). Copy or write the file again, or pass on_error="skip".'
    )
