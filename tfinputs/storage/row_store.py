"""Rows of bytes that vary in size, made once and kept in memory or in the cache folder.

A row has one or more cells. The store is one run of bytes: all cells end to end, then each row's
offset (int64) and the sizes of its cells (int32), and at the very end a `_Trailer`. In the cache
folder that run is cut into pages, which `RowCache` verifies. So a row costs no memory, and a part
of a long row can be read without the rest.
"""

from __future__ import annotations

import struct
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tfinputs._process import PerProcess, progress
from tfinputs.errors import ConfigError, DataError
from tfinputs.resources import Resources
from tfinputs.storage.row_cache import RowCache

# Yields some rows end to end as one bytes-like object, and the sizes of their cells as (rows,) or
# (rows, cells). The sizes of a row that could not be made are -1.
Producer = Callable[[], Iterable[tuple[Any, Any]]]

_VERSION = "row-store-v1"
_PAGE = 4096
_TRAILER = struct.Struct("<5q")
_BLOCK_BYTES = 2**24
_SHORT = 48  # Below this many bytes a range, an index for each byte is faster than slices.


class _Trailer(NamedTuple):
    rows: int
    cells: int
    data_bytes: int
    first_absent: int  # Or -1.
    index_crc: int


def counting_up(counts: np.ndarray, starts: Any = 0) -> np.ndarray:
    """Returns `count` consecutive numbers from `start` for each of them, end to end."""
    return np.arange(counts.sum()) + np.repeat(starts - (np.cumsum(counts) - counts), counts)


def _merged(starts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the same bytes as fewer ranges, by joining those that follow one another."""
    if len(starts) < 2:
        return starts, sizes
    first = np.flatnonzero(np.append(True, starts[1:] != starts[:-1] + sizes[:-1]))
    return starts[first], np.add.reduceat(sizes, first)


def end_to_end(buffer: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Returns a copy of the given ranges of a vector, one after another."""
    if sizes.sum() <= _SHORT * len(sizes):
        return buffer[counting_up(sizes, starts)]
    if (sizes == sizes[0]).all():
        return np.lib.stride_tricks.sliding_window_view(buffer, sizes[0])[starts].reshape(-1)
    ranges = zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
    return np.concatenate([buffer[start:stop] for start, stop in ranges])


class RowStore:
    """The rows that `produce` yields. It is called on first use, unless the cache has them.

    Args:
        resources: Says where the cache is, and how large the store may be.
        key: JSON that covers all that the rows depend on. None keeps them in memory.
        produce: Must give the same rows if it is called again, as it is for a damaged cache.
        name: What messages call the rows.
        advice: A sentence for when they exceed the budget.
        count: The number of rows, if it is known. The excess is then seen early.
    """

    def __init__(
        self,
        resources: Resources,
        key: Any,
        produce: Producer,
        *,
        name: str,
        advice: str = "",
        count: int | None = None,
    ) -> None:
        self._resources, self._produce, self._count = resources, produce, count
        self._name, self._advice = name, advice
        self._pages = None
        if key is not None:
            self._pages = RowCache(resources, [_VERSION, key], None, _PAGE, name=name)
        self._end: PerProcess[np.ndarray] = PerProcess()

    def _check_fits(self, size: int, rows: int) -> None:
        budget = "disk" if self._pages else "memory"
        limit = getattr(self._resources, budget)
        whole = size * (self._count or rows) // max(rows, 1)
        # An estimate counts only once it rests on much data, and is far beyond the limit.
        if size > limit or (size > limit // 32 and whole > 4 * limit and rows > 1000):
            amount = f"about {whole:,}" if self._count else f"over {size:,}"
            raise ConfigError(
                f"To keep {self._name} takes {amount} bytes, and Resources.{budget} allows "
                f"{limit:,}. Raise Resources({budget}=...). {self._advice}".strip()
            )

    def _bytes(self) -> Iterator[Any]:
        """Yields the whole store in pieces, which add up to whole pages."""
        rows, cells, size, first_absent, crc = 0, 1, 0, -1, 0
        with (
            tempfile.SpooledTemporaryFile(_BLOCK_BYTES) as index,
            progress(f"Keeping {self._name}", self._count) as bar,
        ):
            for data, sizes in self._produce():
                if not len(sizes := np.asarray(sizes, np.int64)):
                    continue
                sizes = sizes.reshape(len(sizes), -1)
                if sizes.max() >= 2**31:
                    raise DataError(f"A row of {self._name} is over the limit of 2 GiB. Split it.")
                if first_absent < 0 and (sizes < 0).any():
                    first_absent = rows + int((sizes[:, 0] < 0).argmax())
                totals = np.maximum(sizes, 0).sum(axis=1)
                offsets = (size + np.cumsum(totals) - totals).astype("<i8")
                entries = np.hstack([offsets[:, None].view("<i4"), sizes.astype("<i4")]).tobytes()
                index.write(entries)
                rows, cells, size = rows + len(sizes), sizes.shape[1], size + int(totals.sum())
                crc = zlib.crc32(entries, crc)
                self._check_fits(size + index.tell(), rows)
                yield data
                bar.update(len(sizes))
            padding = -(size + index.tell() + _TRAILER.size) % _PAGE
            index.seek(0)
            yield from iter(lambda: index.read(_BLOCK_BYTES), b"")
        yield bytes(padding) + _TRAILER.pack(rows, cells, size, first_absent, crc)

    def _whole_pages(self) -> Iterator[np.ndarray]:
        rest = b""
        for piece in self._bytes():
            data = b"".join([rest, piece])
            whole = len(data) - len(data) % _PAGE
            yield np.frombuffer(data, np.uint8, whole).reshape(-1, _PAGE)
            rest = data[whole:]

    def _open(self) -> np.ndarray:
        """Returns bytes that end with the trailer: the last page, or all if they are in memory."""
        if self._pages:
            return self._pages.read(np.array([-1]), self._whole_pages)[0][0]
        data = bytearray()
        for piece in self._bytes():
            data.extend(piece)
        return np.frombuffer(memoryview(data).toreadonly(), np.uint8)

    @property
    def _trailer(self) -> _Trailer:
        return _Trailer(*_TRAILER.unpack(self._end.get(self._open)[-_TRAILER.size :].tobytes()))

    def __len__(self) -> int:
        return self._trailer.rows

    @property
    def first_absent(self) -> int | None:
        """The first row that could not be made, if there is one."""
        return None if self._trailer.first_absent < 0 else self._trailer.first_absent

    def fetch(self, offsets: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns a buffer that holds these ranges of the store, and where each starts in it."""
        end = self._end.get(self._open)
        if not self._pages:
            return end, offsets
        starts, lengths = _merged(offsets, sizes)
        first = starts // _PAGE
        pages = np.unique(counting_up((starts + lengths - 1) // _PAGE + 1 - first, first))
        buffer = self._pages.read(np.append(pages, -1), self._whole_pages)[0]
        if buffer[-1].tobytes() != end.tobytes():
            raise DataError(
                f"The cache of {self._name} was built again while it was being read, and came "
                "out different. Start the job again."
            )
        return buffer.reshape(-1), pages.searchsorted(offsets // _PAGE) * _PAGE + offsets % _PAGE

    def gather(self, offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Returns ranges of the store, such as parts of cells, end to end as uint8."""
        offsets, sizes = _merged(offsets, sizes)
        return end_to_end(*self.fetch(offsets, sizes), sizes)

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the offsets and the sizes of some rows' cells, as int64 (rows, cells)."""
        trailer = self._trailer
        width = 8 + 4 * trailer.cells
        entries = self.gather(trailer.data_bytes + indices * width, np.full(len(indices), width))
        entries = entries.view([("offset", "<i8"), ("sizes", "<i4", (trailer.cells,))])
        sizes = entries["sizes"].astype(np.int64)
        real = np.maximum(sizes, 0)
        return entries["offset"][:, None] + np.cumsum(real, axis=1) - real, sizes

    def read(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns a uint8 buffer, and the starts in it and the sizes of these rows' cells."""
        offsets, sizes = self.locate(indices)
        buffer, starts = self.fetch(offsets[:, 0], np.maximum(sizes, 0).sum(axis=1))
        return buffer, offsets + (starts - offsets[:, 0])[:, None], sizes
