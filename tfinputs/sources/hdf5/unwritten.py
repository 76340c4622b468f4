"""Finds rows that were never written, for which HDF5 gives the fill value in silence."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import h5py
import numpy as np

from tfinputs.sources.hdf5.opening import FAILURES, opened, raise_if_io
from tfinputs.sources.hdf5.tree import encoded

_SAMPLES = 32  # Rows that show how usual a blank one is.
_STEP_BYTES = 2**24
_FEWEST_VALUES = 8  # In a row. A few zeros, such as a label, are ordinary.
_CHANCE = 0.05  # Blank rows at the end are reported if so many are less likely than this.


def declares_fill(dataset: h5py.Dataset) -> bool:
    """Returns whether the writer chose what unwritten values are, as for a sparse mask."""
    defined = dataset.id.get_create_plist().fill_value_defined()
    return defined == h5py.h5d.FILL_VALUE_USER_DEFINED


def lists_chunks_right(dataset: h5py.Dataset) -> bool:
    """HDF5 lists chunks at the wrong coordinates if a later axis alone can grow."""
    return dataset.maxshape[0] is None or dataset.maxshape.count(None) != 1


def written(dataset: h5py.Dataset) -> list[range]:
    """Returns the runs of rows of which anything is stored. Lists all chunks."""
    rows, creation = len(dataset), dataset.id.get_create_plist()
    if not dataset.size or dataset.is_virtual or creation.get_external_count():
        return [range(rows)]
    if dataset.chunks is None:
        return [range(rows)] if dataset.id.get_storage_size() else []
    if not lists_chunks_right(dataset):
        return [range(rows)] if dataset.id.get_num_chunks() else []
    height, starts = dataset.chunks[0], set[int]()
    dataset.id.chunk_iter(lambda chunk: starts.add(chunk.chunk_offset[0]))
    ordered = np.array(sorted(start for start in starts if start < rows), np.int64)
    runs = np.split(ordered, np.flatnonzero(np.diff(ordered) > height) + 1) if starts else []
    return [range(int(run[0]), min(int(run[-1]) + height, rows)) for run in runs if len(run)]


def _has_last_chunk(dataset: h5py.Dataset) -> bool:
    """Looks up one chunk. `get_chunk_info_by_coord` would walk the whole index."""
    corner = (len(dataset) - 1) // dataset.chunks[0] * dataset.chunks[0], *[0] * (dataset.ndim - 1)
    with contextlib.suppress(OSError, RuntimeError):
        try:
            dataset.id.read_direct_chunk(corner, out=bytearray())
        except ValueError:  # It is there, and so does not fit into no bytes.
            return True
    return False


def stopped_at(dataset: h5py.Dataset) -> int | None:
    """Returns the first unwritten row, if the writer seems to have stopped there.

    A dataset with gaps before its last stored row, or a fill value of its own, is sparse by design.
    """
    if not dataset.size or declares_fill(dataset) or (dataset.chunks and _has_last_chunk(dataset)):
        return None
    try:
        first, *others = written(dataset) or [range(0)]
    except FAILURES as error:  # The first read reports a damaged index.
        raise_if_io(error)
        return None
    return None if others or first.start or first.stop == len(dataset) else first.stop


def _blank(dataset: h5py.Dataset, rows: slice | list[int]) -> np.ndarray:
    """Returns whether each of `rows` holds nothing but the fill value."""
    values = dataset[rows]
    fill = np.frombuffer(np.array(dataset.fillvalue, values.dtype).tobytes(), np.uint8)
    return (values.view(np.uint8).reshape(len(values), -1, len(fill)) == fill).all(axis=(1, 2))


def _blank_from(dataset: h5py.Dataset) -> int:
    """Returns where the blank rows at the end begin. Reads little more than those."""
    end, step = len(dataset), 1
    while end:
        blank = _blank(dataset, slice(max(end - step, 0), end))
        if not blank.all():
            return end - int(blank[::-1].argmin())
        end -= len(blank)
        step = min(2 * step, max(1, _STEP_BYTES * len(dataset) // dataset.nbytes))
    return 0


def _blank_end(datasets: list[h5py.Dataset]) -> int | None:
    """Returns the row from which all `datasets` are blank, if that is unlikely to be chance.

    HDF5 does not record which rows of a contiguous dataset, or of a stored chunk, were written.
    """
    rows = len(datasets[0])
    if sum(dataset.size for dataset in datasets) < _FEWEST_VALUES * rows:
        return None
    start = max(map(_blank_from, datasets))
    if start in (0, rows):
        return None
    sample = np.unique(np.linspace(0, start - 1, _SAMPLES).astype(int)).tolist()
    blank = np.all([_blank(dataset, sample) for dataset in datasets], axis=0)
    return start if ((blank.sum() + 1) / (len(sample) + 2)) ** (rows - start) < _CHANCE else None


def findings(file: str, paths: list[str]) -> Iterator[tuple[int, str]]:
    """Yields the first unwritten row and an account of it."""
    with opened(file) as root:
        datasets = {path: root[encoded(path)] for path in paths}
        runs = {path: written(dataset) for path, dataset in datasets.items()}
        rows = {path: sum(map(len, found)) for path, found in runs.items()}
        # A sparse mask is by design if it declares its fill value and its examples exist.
        exist = any(rows[path] == len(datasets[path]) for path in paths)
        for path, dataset in datasets.items():
            if rows[path] < len(dataset) and not (exist and declares_fill(dataset)):
                first = runs[path][0].stop if runs[path] and not runs[path][0].start else 0
                missing = f"{(n := len(dataset) - rows[path]):,} row{'s' * (n > 1)}"
                yield first, f"{path!r} in {file} has {missing} never written, first row {first}"
                return
        numbers = [d for d in datasets.values() if d.dtype.kind in "biufc" and d.size]
        if len(set(map(len, numbers))) != 1:
            return
        # A writer may store all the labels first, and then stop among the images.
        largest = max(numbers, key=lambda dataset: dataset.nbytes)
        alone = len(numbers) > 1 and not declares_fill(largest)
        for what, these in [
            (file, numbers),
            *[(f"{largest.name[1:]!r} in {file}", [largest])] * alone,
        ]:
            if (start := _blank_end(these)) is not None:
                yield start, f"{what} is blank from row {start} to its end, as if never written"
                return
