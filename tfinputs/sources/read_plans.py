"""Chooses how each stored array is read: in place, or decoded once into memory or onto disk.

A slab is the rows that must be decoded together: those that share chunks, or a whole zip member.
Every plan gives the same rows.
"""

from __future__ import annotations

import abc
import collections
import dataclasses
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tfinputs._process import PerProcess, check_cancelled
from tfinputs.dense.gathering import merged
from tfinputs.errors import DamageError, DataError
from tfinputs.resources import Resources
from tfinputs.sources.array_features import Entry, as_rows
from tfinputs.spec import Arrays
from tfinputs.storage.budget import Budget
from tfinputs.storage.kept import KeptBlocks, KeptRows
from tfinputs.storage.row_cache import RowCache

PASS_BYTES = 2**28  # A slab with more is decoded in several passes, each keeping this much.
CHUNK_OVERHEAD = 512  # The bytes of Python's objects for one kept chunk.

PLANS = {
    "contiguous": "gather rows straight from the file",
    "chunks": "read raw chunks and decode them on all cores",
    "memory": "decode once into memory, then gather",
    "disk": "decode once into a row-major cache on disk, then gather",
    "boxes": "read what a batch needs of each dataset, and keep decoded chunks as memory allows",
    "sparse": "gather the stored values of each row, and spread them into dense rows",
    "heaps": "fetch the heaps that hold the variable-length values of a batch, all at once",
    "library": "ask the array's own library, in sorted batches",
    "h5py": "h5py itself, in sorted batches",
}

_STEP_BYTES = 2**23  # Small slabs are decoded this much at a time,
_STEP_ROWS = 2**20  # and no more rows than this, whose indices take memory too.
_NARROW_BYTES = 2**26
_NARROW_SHARE = 32  # A narrow array has at most one part in this many of all the bytes.


def starts_of(sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    """Returns where each of `sizes` starts, and then their sum."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def owners(starts: np.ndarray, indices: Any, rank: int = 1) -> Any:
    """Returns which of the spans that begin at `starts` holds each index, with `rank` axes."""
    return (starts.searchsorted(indices, "right") - 1).reshape(
        np.shape(indices) + (1,) * (rank - 1)
    )


def runs(values: np.ndarray, step: int = 0) -> list[slice]:
    """Cuts `values` wherever they do not go on by `step`."""
    cuts = (np.flatnonzero(np.diff(values) != step) + 1).tolist()
    return list(map(slice, [0, *cuts], [*cuts, len(values)]))


class ArrayReader(abc.ABC):
    """Reads arrays of `sizes` rows, stored alike in slabs of `height` rows, as one array.

    Attributes:
        plan: The name of the plan that only calls `read`, or None if there can be none.
        is_tall: Whether one row costs about as much to read as its whole slab.
        index_bytes: The memory that `read` needs for finding rows.
        chunk_bytes: The most that `read` can use for decoded chunks, if it takes a `KeptChunks`.
        damage: Why each slab that was found damaged cannot be read.
    """

    plan: str | None
    is_tall = False
    index_bytes = 0
    chunk_bytes = 0

    def __init__(self, name: str, entry: Entry, sizes: Any, height: int) -> None:
        self.name, self.entry, self.height = name, entry, height
        self.starts = starts_of(sizes)
        self.first_slabs = starts_of(-(-np.diff(self.starts) // height))
        self.count = int(self.starts[-1])
        self.size = self.count * entry.row_bytes
        self.damage: dict[int, str] = {}

    @abc.abstractmethod
    def read(self, indices: np.ndarray) -> np.ndarray:
        """Returns rows in the stored dtype. There is at least one index."""

    def identity(self) -> Any:
        """Returns JSON that changes with the contents. With None, they get no copy on disk."""
        return None

    def describe(self) -> dict[str, Any]:
        """Returns what `inspect` shows of how it is stored."""
        return {"dtype": str(self.entry.dtype), "chunks": None, "filters": []}

    def read_boxes(
        self, indices: np.ndarray, corners: np.ndarray, sizes: np.ndarray
    ) -> Sequence[np.ndarray] | None:
        """Returns a box of each row, or None if whole rows must be read anyway."""
        return None

    def kept_bytes(self) -> int | None:
        """Returns the memory that all rows take, or None if that cannot be known."""
        return self.size

    def place(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the array of each row, and its number there."""
        which = owners(self.starts, indices)
        return which, indices - self.starts[which]

    def slabs_of(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the slab of each row, and its number there."""
        which, rows = self.place(indices) if len(self.starts) > 2 else (0, indices)
        slabs = rows // self.height
        return self.first_slabs[which] + slabs, rows - slabs * self.height

    def slab_start(self, slabs: Any) -> Any:
        """Returns the first row of a slab, or of each in an array of them."""
        which = owners(self.first_slabs, slabs)
        return self.starts[which] + (slabs - self.first_slabs[which]) * self.height

    def decode(self, first: int, end: int) -> Iterator[np.ndarray | int]:
        """Yields the rows of slabs `first` to `end` in order; for damaged ones, their number."""
        step = max(1, min(_STEP_BYTES // self.entry.row_bytes, _STEP_ROWS) // self.height)
        for low in range(first, end, step):
            yield from self._decode_together(low, min(low + step, end))

    def _decode_together(self, first: int, end: int) -> Iterator[np.ndarray | int]:
        start, stop = int(self.slab_start(first)), int(self.slab_start(end))
        step = max(1, min(PASS_BYTES // self.entry.row_bytes, 4 * _STEP_ROWS))
        for low in range(start, stop, step):
            check_cancelled()
            try:
                yield self.read(np.arange(low, min(low + step, stop)))
            except DamageError as error:
                if end - first == 1:
                    self.damage[first] = str(error)
                    yield stop - low
                else:  # Several slabs are always one pass, so nothing was yielded yet.
                    yield from self._decode_together(first, (first + end) // 2)
                    yield from self._decode_together((first + end) // 2, end)
                return

    def read_damaged(self, indices: np.ndarray) -> np.ndarray:
        """Returns rows of slabs that could not be decoded whole, or raises for them."""
        slabs = set(self.slabs_of(indices)[0].tolist())
        if self.is_tall and (known := slabs & self.damage.keys()):  # Trying again would be slow.
            raise DamageError(self.damage[min(known)])
        try:
            return self.read(indices)
        except DamageError as error:
            if len(slabs) == 1:
                self.damage[slabs.pop()] = str(error)
            raise


class KeptChunks:
    """Decoded chunks of up to `memory` bytes in all. The least recently used go first."""

    def __init__(self, memory: int) -> None:
        self._left, self._lock = memory, threading.Lock()
        self._chunks: collections.OrderedDict[Any, np.ndarray] = collections.OrderedDict()

    def get(self, key: Any) -> np.ndarray | None:
        with self._lock:
            if (chunk := self._chunks.get(key)) is not None:
                self._chunks.move_to_end(key)
            return chunk

    def add(self, key: Any, chunk: np.ndarray) -> None:
        with self._lock:
            if key not in self._chunks:
                self._chunks[key] = chunk
                self._left -= chunk.nbytes + CHUNK_OVERHEAD
            while self._left < 0:
                self._left += self._chunks.popitem(last=False)[1].nbytes + CHUNK_OVERHEAD


@dataclasses.dataclass(eq=False)
class ReadPlan:
    """Reads an array in place. Its subclasses keep rows, in `memory` or `disk` bytes."""

    name: str
    reader: ArrayReader
    memory: int = 0
    disk: int = 0
    note: str | None = None
    _kept: PerProcess = dataclasses.field(default_factory=PerProcess)

    def read(self, indices: np.ndarray) -> np.ndarray:
        return self.reader.read(indices)

    def kept_chunks(self) -> KeptChunks:
        """Returns where a reader that has `chunk_bytes` keeps them."""
        return self._kept.get(lambda: KeptChunks(self.memory))

    def describe(self) -> dict[str, Any]:
        reader = self.reader
        return {
            "dataset": reader.name,
            "shape": [reader.count, *reader.entry.shape[1:]],
            **reader.describe(),
            "plan": self.name,
            "memory": self.memory + reader.index_bytes,
            "disk": self.disk,
            "how": PLANS[self.name],
        }


Plans = dict[ArrayReader, ReadPlan]


class _InMemory(ReadPlan):
    """Decodes a slab when one of its rows is first asked for, and keeps it."""

    def _allocate(self) -> KeptRows:
        reader, entry = self.reader, self.reader.entry
        return KeptRows(reader.count, reader.first_slabs[-1], {"": (entry.shape[1:], entry.dtype)})

    def read(self, indices: np.ndarray) -> np.ndarray:
        reader, kept = self.reader, self._kept.get(self._allocate)
        slabs, offsets = reader.slabs_of(indices)
        if len(kept.missing(slabs)):
            with kept.lock:  # Held while decoding, so that no slab is decoded twice.
                wanted = kept.missing(slabs)
                for run in runs(wanted, 1) if len(wanted) else ():
                    first, end = int(wanted[run.start]), int(wanted[run.stop - 1]) + 1
                    sizes = np.diff(reader.slab_start(np.arange(first, end + 1)))
                    parts = reader.decode(first, end)
                    kept.add(
                        wanted[run], sizes, (p if isinstance(p, int) else {"": p} for p in parts)
                    )
        rows = kept.take(slabs, offsets)[""]
        if reader.damage and (blank := np.isin(slabs, list(reader.damage))).any():
            rows[blank] = reader.read_damaged(indices[blank])
        return rows


class _OnDisk(ReadPlan):
    """Decodes everything into the cache folder on the first read, and gathers from there."""

    def __init__(self, reader: ArrayReader, resources: Resources) -> None:
        super().__init__("disk", reader, 4 * reader.count, _copy_bytes(reader))
        key, size = reader.identity(), reader.entry.row_bytes
        self._copy = RowCache(resources, key, reader.count, size, name=reader.name)

    def _produce(self) -> Iterator[np.ndarray | int]:
        for rows in self.reader.decode(0, int(self.reader.first_slabs[-1])):
            yield rows if isinstance(rows, int) else rows.reshape(len(rows), -1).view(np.uint8)
            del rows  # Before the next are decoded.

    def read(self, indices: np.ndarray) -> np.ndarray:
        raw, blank = self._copy.read(indices, self._produce)
        rows = as_rows(raw, len(indices), self.reader.entry)
        if blank.any():  # Perhaps another process built the copy; the file itself says why.
            rows[blank] = self.reader.read_damaged(indices[blank])
        return rows


class _SlabBySlab(ReadPlan):
    """For tall slabs that fit nowhere: keeps the latest one, so that stored order stays fast."""

    def _rows(self, indices: np.ndarray) -> Arrays:
        return {"": self.reader.read(indices)}

    def _slab(self, number: int) -> np.ndarray:
        return np.arange(*self.reader.slab_start(np.array([number, number + 1])))

    def read(self, indices: np.ndarray) -> np.ndarray:
        slabs, offsets = self.reader.slabs_of(indices)
        if len(runs(slabs)) > 2:
            return self.reader.read(indices)
        # The count of one slab is its limit. Those that reads still hold are working memory.
        kept = self._kept.get(
            lambda: KeptBlocks(most=1, memory=2**62, row_bytes=0, concurrent=False)
        )
        return merged(*kept.read(indices, slabs, offsets, self._slab, self._rows, self._rows))[""]


def _copy_bytes(reader: ArrayReader) -> int:
    return reader.size + 4 * reader.count  # Each row has a checksum.


def _without_room(reader: ArrayReader, memory: Budget) -> ReadPlan:
    """Returns the plan for a tall array that fits neither budget."""
    if reader.plan is None:
        raise DataError(
            f"{reader} must be unpacked before its rows can be read, and its {reader.size:,} bytes "
            "fit neither budget. Raise Resources(disk=...), or save it uncompressed and in C order."
        )
    budget = "disk" if reader.identity() else "memory"
    note = (
        f"{reader.name!r} has chunks of {reader.height:,} rows, and its {reader.size:,} bytes fit "
        f"neither budget, so a full shuffle is slow. Raise Resources({budget}=...), or train with "
        f"shuffle=tfinputs.Blocks({reader.height}) and a window that fits memory."
    )
    if memory.take(slab := reader.height * reader.entry.row_bytes):
        return _SlabBySlab(reader.plan, reader, slab, note=note)
    return ReadPlan(reader.plan, reader, note=note)


def choose_plans(readers: Sequence[ArrayReader], memory: Budget, resources: Resources) -> Plans:
    """Gives the budgets to tall arrays, objects, narrow rows and chunks in turn. Reads nothing."""
    memory.charge(sum(reader.index_bytes for reader in readers))
    disk, plans = Budget(resources.disk), {}
    # A label costs as much to fetch as the small image beside it.
    narrow = min(_NARROW_BYTES, sum(reader.size for reader in readers) // _NARROW_SHARE)
    for reader in sorted(
        readers, key=lambda r: (not r.is_tall, not r.entry.dtype.hasobject, r.size)
    ):
        is_narrow = reader.plan == "contiguous" and reader.size <= narrow
        # Objects lie in heaps, which HDF5 parses whole to get at one.
        gains = reader.size and (reader.is_tall or reader.entry.dtype.hasobject or is_narrow)
        plan: ReadPlan
        if gains and (size := reader.kept_bytes()) and memory.take(size):
            plan = _InMemory("memory", reader, size)
        elif reader.is_tall and reader.identity() and disk.take(_copy_bytes(reader)):
            plan = _OnDisk(reader, resources)
            memory.charge(plan.memory)
        elif reader.is_tall or reader.plan is None:
            plan = _without_room(reader, memory)
        else:
            plan = ReadPlan(reader.plan, reader)
        plans[reader] = plan
    # Each gets the same share of its chunks, since a batch needs them all.
    wanted, left = sum(reader.chunk_bytes for reader in readers), max(memory.left, 0)
    for reader in (reader for reader in readers if reader.chunk_bytes):
        plans[reader].memory = reader.chunk_bytes * min(left, wanted) // wanted
        memory.charge(plans[reader].memory)
    return plans
