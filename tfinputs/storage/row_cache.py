"""A decoded copy of an array in the cache folder, row after row, with a checksum for each row.

The file holds the rows and then one little-endian uint32 for each. Every read is verified, and
a copy that fails is built again, so damage to the cache costs time and never changes a batch.
"""

from __future__ import annotations

import contextlib
import functools
import pathlib
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tfinputs import hashing
from tfinputs._process import PerProcess, log, progress
from tfinputs.errors import DataError
from tfinputs.resources import Resources
from tfinputs.storage import cache
from tfinputs.storage.files import Files

# Yields consecutive rows as uint8 [rows, bytes], or a number of rows that could not be decoded.
Producer = Callable[[], Iterable[np.ndarray | int]]

_KIND = "rows-v1"
_ABSENT = 0xAB5E4701  # Odd, where checksums are even.


@functools.cache
def _weights(count: int) -> np.ndarray:
    """Returns odd numbers, so that a change to any one word changes a weighted sum."""
    return (hashing.fold(0, np.arange(count)) | 1).view(np.uint64)


def _checksums(rows: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Returns a hash of each row and its number, as one product for all rows."""
    whole, rest = divmod(rows.shape[1], 8)
    weights = _weights(whole + rest)
    sums = rows[:, : 8 * whole].view("<u8") @ weights[:whole]
    if rest:
        sums += rows[:, 8 * whole :] @ weights[whole:]
    return hashing.fold(sums.view(np.int64), numbers).astype("<u4") & np.uint32(0xFFFFFFFE)


class RowCache:
    """`count` rows of `row_bytes`, built on the first read. `key` is as for `cache.entry_path`.

    If `count` is None, the producer shows its own progress, and the last row has the index -1.
    """

    def __init__(
        self, resources: Resources, key: Any, count: int | None, row_bytes: int, *, name: str
    ) -> None:
        self._resources, self._name = resources, name
        self._key, self._count, self._row_bytes = [key, count, row_bytes], count, row_bytes
        self._copy: PerProcess[tuple[Files, np.ndarray, threading.Lock]] = PerProcess()

    def _write(self, produce: Producer, path: pathlib.Path) -> None:
        sums, done = [], 0
        total = (self._count or 0) * self._row_bytes
        # By `write`: through a memory map, a full disk would be a bus error.
        with path.open("wb") as file, progress(f"Decoding {self._name}", total, "B") as bar:
            for rows in produce():
                if isinstance(rows, int):
                    sums.append(np.full(rows, _ABSENT, "<u4"))
                else:
                    sums.append(_checksums(rows, done + np.arange(len(rows))))
                    file.write(rows.data)
                done += len(sums[-1])
                file.seek(done * self._row_bytes)
                if total:
                    bar.update(len(sums[-1]) * self._row_bytes)
                del rows  # Before the next are decoded.
            assert self._count in (None, done)
            file.writelines(part.data for part in sums)

    def _open(self, produce: Producer) -> tuple[Files, np.ndarray, threading.Lock]:
        write = functools.partial(self._write, produce)
        size = self._count and self._count * (self._row_bytes + 4)
        files = Files([cache.cached_file(self._resources, _KIND, self._key, write, size=size)])
        count = files.sizes[0] // (self._row_bytes + 4)
        return (
            files,
            files.read(0, count * self._row_bytes, 4 * count).view("<u4"),
            threading.Lock(),
        )

    def read(self, indices: np.ndarray, produce: Producer) -> tuple[np.ndarray, np.ndarray]:
        """Returns uint8 rows, and a mask of those that `produce` could not give."""
        for _ in range(2):
            files, sums, lock = (copy := self._copy).get(lambda: self._open(produce))
            at = indices if self._count else np.where(indices < 0, len(sums) - 1, indices)
            with contextlib.suppress(DataError, IndexError):
                expected = sums[at]
                rows = files.gather(0, at * self._row_bytes, self._row_bytes)
                rows, absent = rows.reshape(len(at), self._row_bytes), expected == _ABSENT
                if (absent | (_checksums(rows, at) == expected)).all():
                    return rows, absent
            with lock:
                if self._copy is copy:  # Else another thread was first.
                    log.warning(
                        "The cache %s is damaged or gone; building it again.", files.paths[0]
                    )
                    with contextlib.suppress(OSError):
                        pathlib.Path(files.paths[0]).unlink()
                    self._copy = PerProcess()
        raise DataError(
            f"The cache {files.paths[0]} does not read back as it was written. Check that disk, "
            "or choose another folder with XDG_CACHE_HOME or Resources(cache_dir=...)."
        )
