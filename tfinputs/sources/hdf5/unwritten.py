"""Finds rows that were never written, for which HDF5 gives the fill value in silence."""

from __future__ import annotations

import contextlib
from typing import Any

import h5py
import numpy as np

from tfinputs.sources.hdf5.opening import FAILURES, raise_if_io


def declares_fill(dataset: h5py.Dataset) -> bool:
    """Returns whether the writer chose what unwritten values are, as for a sparse mask."""
    defined = dataset.id.get_create_plist().fill_value_defined()
    return defined == h5py.h5d.FILL_VALUE_USER_DEFINED


def written(dataset: h5py.Dataset) -> list[range]:
    """Returns the runs of rows of which anything is stored. Lists all chunks."""
    rows, creation = len(dataset), dataset.id.get_create_plist()
    if not dataset.size or dataset.is_virtual or creation.get_external_count():
        return [range(rows)]
    if dataset.chunks is None:
        return [range(rows)] if dataset.id.get_storage_size() else []
    # HDF5 lists chunks at the wrong coordinates if a later axis alone can grow.
    if dataset.maxshape[0] and None in dataset.maxshape:
        return [range(rows)] if dataset.id.get_num_chunks() else []
    height, starts = dataset.chunks[0], set[int]()

    def visit(chunk: Any) -> None:
        starts.add(chunk.chunk_offset[0])

    dataset.id.chunk_iter(visit)
    ordered = np.array(sorted(start for start in starts if start < rows), np.int64)
    runs = np.split(ordered, np.flatnonzero(np.diff(ordered) > height) + 1) if starts else []
    return [range(int(run[0]), min(int(run[-1]) + height, rows)) for run in runs if len(run)]


def _has_last_chunk(dataset: h5py.Dataset) -> bool:
    """Looks up one chunk. `get_chunk_info_by_coord` would walk the whole index."""
    corner = (
        (len(dataset) - 1) // dataset.chunks[0] * dataset.chunks[0],
        *[0] * (dataset.ndim - 1),
    )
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
