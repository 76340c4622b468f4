"""Where the chunks of some datasets lie in their files."""

from __future__ import annotations

import math
from typing import Any

import h5py
import numpy as np

from tfinputs._process import PerProcess, check_cancelled, progress
from tfinputs.errors import DamageError, DataError
from tfinputs.sources.hdf5.columnar import Datasets
from tfinputs.sources.hdf5.datasets import StoredDataset
from tfinputs.sources.hdf5.memo import Memo
from tfinputs.sources.hdf5.opening import FAILURES, cause, raise_if_io
from tfinputs.sources.hdf5.readers import chunk_damage, each_in_h5py, read_box
from tfinputs.sources.read_plans import owners, starts_of
from tfinputs.spec import Arrays

MAX_CHUNKS = 2**26  # In a table, at 16 bytes each.

CHUNK = np.dtype([("offset", "<i8"), ("size", "<u4"), ("skipped", "<u4")])
UNWRITTEN, _UNFILTERED = -1, 2**32 - 1
_CACHED_FROM = 2048  # Chunks. Fewer are listed faster than a cache is opened.
_OPENING = 128  # Chunks that are listed in the time that opening a dataset takes.


def list_chunks(dataset: StoredDataset, stored: h5py.Dataset, table: np.ndarray) -> None:
    """Fills `table`, which has the shape of the dataset's grid."""
    found: list[Any] = []

    def enter() -> None:
        corners, skipped, offsets, sizes = zip(*found, strict=True)
        places = np.array(corners, np.uint64) // np.array(dataset.chunks, np.uint64)
        entries = np.empty(len(found), CHUNK)
        entries["offset"] = np.minimum(np.array(offsets, np.uint64), 2**62)
        entries["size"], entries["skipped"] = np.minimum(sizes, 2**32 - 1), skipped
        inside = (places < np.array(table.shape, np.uint64)).all(axis=1)
        table[tuple(places[inside].astype(np.int64).T)] = entries[inside]
        found.clear()

    def visit(chunk: Any) -> None:
        found.append(chunk)
        if len(found) == 2**16:
            check_cancelled()
            enter()

    try:
        stored.id.chunk_iter(visit)
    except FAILURES as error:  # Not a DamageError: no row of it could stand in for another.
        raise_if_io(error)
        raise DataError(
            f"The chunk index of {dataset} is damaged ({cause(error)}). Copy or write it again."
        ) from None
    if found:
        enter()


def _mark_unfiltered_edges(dataset: StoredDataset, stored: h5py.Dataset, table: np.ndarray) -> None:
    """Marks partial chunks if the writer chose not to filter them, which h5py does not tell."""
    chunks, dtype = dataset.chunks, dataset.entry.dtype
    partial = np.zeros(table.shape, bool)
    for axis, (size, step) in enumerate(zip(dataset.entry.shape, chunks, strict=True)):
        np.moveaxis(partial, axis, 0)[-1] |= size % step != 0
    partial &= table["offset"] != UNWRITTEN
    if not partial.any() or (table["size"][partial] != math.prod(chunks) * dtype.itemsize).any():
        return
    for place in np.argwhere(partial):
        corner = tuple((place * chunks).tolist())
        try:
            values = read_box(stored, corner, chunks)
        except FAILURES as error:
            raise_if_io(error)
            return
        raw = np.ndarray(chunks, dtype, stored.id.read_direct_chunk(corner)[1])
        if raw[tuple(map(slice, values.shape))].tobytes() != values.tobytes():
            return
    table["skipped"][partial] = _UNFILTERED


class ChunkTable:
    """The chunks of all of `datasets` that can be decoded without h5py, listed when first needed.

    Attributes:
        starts: The number of each dataset's first chunk, and then their count.
        listed: Whether each dataset's chunks are here.
    """

    def __init__(self, datasets: Datasets, memo: Memo) -> None:
        self._datasets, self._memo = datasets, memo
        self._state: PerProcess[tuple[np.ndarray, np.ndarray]] = PerProcess()
        self._file_sizes = np.array(datasets.files.sizes)
        counts = datasets.of_kinds([float(template.raw_chunks) for template in datasets.templates])
        if counts.any():
            chunks = datasets.chunks
            grids = np.where(chunks > 0, -(-datasets.shapes // np.maximum(chunks, 1)), 1)
            counts *= grids.prod(axis=1, dtype=np.float64)
            counts *= counts.sum() <= MAX_CHUNKS
        self.starts, self.listed = starts_of(counts.astype(np.int64)), counts > 0

    def _build(self) -> Arrays:
        table = np.zeros(self.starts[-1], CHUNK)
        table["offset"] = UNWRITTEN
        width = max(template.entry.dtype.itemsize for template in self._datasets.templates)
        fills: dict[int, bytes] = {}

        def visit(i: int, dataset: StoredDataset, stored: h5py.Dataset) -> None:
            dataset = dataset.as_stored()
            own = table[self.starts[i] : self.starts[i + 1]].reshape(dataset.grid)
            list_chunks(dataset, stored, own)
            if dataset.filters:
                _mark_unfiltered_edges(dataset, stored, own)
            place = np.unravel_index(own["offset"].argmin(), own.shape)
            if own["offset"][place] == UNWRITTEN:  # Whatever h5py reads there is the fill.
                corner = np.multiply(place, dataset.chunks).tolist()
                fills[i] = read_box(stored, corner, [1] * own.ndim).tobytes().ljust(width, b"\0")
            bar.update(own.size)

        with progress("Listing chunks", len(table), "chunks") as bar:
            each_in_h5py(self._datasets, np.flatnonzero(self.listed).tolist(), visit)
        every = np.zeros((len(self._datasets) if fills else 0, width), np.uint8)
        for i, fill in fills.items():
            every[i] = np.frombuffer(fill, np.uint8)
        return {"table": table.view(np.uint8), "fills": every}

    def _load(self) -> tuple[np.ndarray, np.ndarray]:
        slow = self.starts[-1] + _OPENING * int(self.listed.sum()) >= _CACHED_FROM
        arrays = self._memo.get("hdf5-chunks-v2", self._datasets.digest(), self._build, slow=slow)
        return arrays["table"].view(CHUNK), arrays["fills"]

    def load(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the chunks, and the bytes of each dataset's fill value if any is needed."""
        return self._state.get(self._load)

    def places(self, numbers: np.ndarray, holders: Any, least: Any, most: Any) -> Any:
        """Returns the offsets, sizes and skipped filters of chunks of `least` to `most` bytes."""
        entries = self.load()[0][numbers]
        offsets, sizes = entries["offset"], entries["size"].astype(np.int64)
        # Before reading, or a damaged index could ask for gigabytes.
        wrong = (sizes < least) | (sizes > most) | (offsets + sizes > self._file_sizes[holders])
        if wrong.any() and (wrong := wrong & (offsets != UNWRITTEN)).any():
            i = wrong.argmax()
            raise self.damage(numbers[i], f"its {sizes[i]:,} bytes do not fit the file or chunk")
        return offsets, sizes, entries["skipped"]

    def damage(self, number: int, why: str) -> DamageError:
        which = owners(self.starts, number)
        dataset = self._datasets[which].as_stored()
        place = np.unravel_index(number - self.starts[which], dataset.grid)
        offset = int(self.load()[0]["offset"][number])
        return chunk_damage(dataset, np.multiply(place, dataset.chunks).tolist(), offset, why)
