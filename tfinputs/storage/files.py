"""Local files, pinned as they were when first seen, and read many ranges at a time."""

from __future__ import annotations

import contextlib
import errno
import itertools
import math
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import deflate
import numpy as np

from tfinputs._process import PerProcess
from tfinputs.errors import ConfigError, DamageError, DataError
from tfinputs.storage import ranges

try:
    import resource
except ModuleNotFoundError:
    raise ConfigError("tfinputs does not support Windows. Run it under WSL 2.") from None

MAX_SUMMED_BYTES = 2**30  # Of all of a source's files, which pickling reads once to sum them.

_BLOCK_BYTES = 2**22


def open_file_limit() -> int:
    """Returns how many files the process may have open, or a negative number for no limit."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


class _Descriptor:
    """Closes with its last reference, so the pool can drop a file that a thread still reads."""

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number).atexit = False


class _Pool:
    """The open files of all sources: at most half of what the process may open."""

    def __init__(self) -> None:
        limit = open_file_limit()
        self.capacity = 4096 if limit < 0 else min(max(limit // 4, 8), 4096)
        self.open: dict[tuple[int, int], _Descriptor] = {}
        self.lock = threading.RLock()
        # A wide read holds `group` files at a time, and four such reads may run together.
        self.group = self.capacity // 4
        self.wide_reads = threading.Semaphore(4)

    def get(self, key: tuple[int, int], path: str) -> _Descriptor:
        descriptor = self.open.get(key)
        if descriptor is None:
            descriptor = _Descriptor(path)
            with self.lock:
                if len(self.open) >= self.capacity:
                    del self.open[next(iter(self.open))]
                self.open[key] = descriptor
        return descriptor


_pool: PerProcess[_Pool] = PerProcess()
_owners = itertools.count()


def _forget(owner: int) -> None:
    pool = _pool.get(_Pool)
    with pool.lock:
        for key in list(pool.open):
            if key[0] == owner:
                pool.open.pop(key, None)


def is_io_error(error: BaseException | None) -> bool:
    """Returns whether the system failed to read. Seeking to a damaged offset does not count."""
    return isinstance(error, OSError) and error.errno not in (None, errno.EINVAL, errno.EOVERFLOW)


def unreadable(path: str, why: str | None) -> DataError:
    """Returns the error for a failure that may pass, and so is never skipped or remembered."""
    return DataError(f"Cannot read {path}: {why}. Check the path, its permissions and its disk.")


def _checksum(path: str, status: tuple[int, int]) -> int | None:
    """Returns the CRC of a file, if it has this size and mtime both before and after."""
    with open(path, "rb", buffering=0) as file:
        crc, before = 0, os.fstat(file.fileno())
        while before.st_size == status[0] and (block := file.read(_BLOCK_BYTES)):
            crc = deflate.crc32(block, crc)
        seen = {(now.st_size, now.st_mtime_ns) for now in (before, os.fstat(file.fileno()))}
    return crc if seen == {status} else None


class Files:
    """Files that are read as they were at construction, or not at all.

    A file that is changed in place is an error at the next read. One that is replaced goes on
    being read as it was while it stays open, and is an error after that. Safe to share among
    threads, to fork and to pickle. A pickle carries checksums, so that it also opens on another
    machine's copies of the files, whatever their mtimes.
    """

    def __init__(self, paths: Sequence[str | os.PathLike[str]]) -> None:
        self.paths = [os.path.abspath(path) for path in paths]
        self.sizes: list[int] = []
        # What a cache of a file's contents is keyed by. It holds the ctime, as `cp -p` and rsync
        # keep the mtime; reads do not compare the ctime, which a chmod or a new link moves too.
        self.identities: list[tuple[str, int, int, int]] = []
        for path in self.paths:
            try:
                status = os.stat(path)
            except OSError as error:
                raise unreadable(path, error.strerror) from None
            self.sizes.append(status.st_size)
            self.identities.append((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        self._owner: PerProcess[int] = PerProcess()
        self._checksums: dict[int, int | None] = {}
        # The mtime that each file has here. After a pickle, a file has none until its first check.
        self._mtimes = {file: identity[2] for file, identity in enumerate(self.identities)}

    def __getstate__(self) -> dict[str, Any]:
        if sum(self.sizes) <= MAX_SUMMED_BYTES:
            for file, (path, size, mtime, _) in enumerate(self.identities):
                if file not in self._checksums:
                    with contextlib.suppress(OSError):  # Reading it will say what is wrong.
                        self._checksums[file] = _checksum(path, (size, mtime))
        return {**self.__dict__, "_mtimes": {}}

    def _register(self) -> int:
        owner = next(_owners)
        weakref.finalize(self, _forget, owner).atexit = False
        return owner

    def check_unchanged(self, file: int, descriptor: int | None = None) -> None:
        """Raises if the file at the path, or the one open as `descriptor`, is not as pinned."""
        path, size, mtime, _ = self.identities[file]
        try:
            status = os.stat(path if descriptor is None else descriptor)
            now, known = (status.st_size, status.st_mtime_ns), self._checksums.get(file)
            is_first = file not in self._mtimes and status.st_size == size
            if is_first and (
                now[1] == mtime or (known is not None and _checksum(path, now) == known)
            ):
                self._mtimes[file] = status.st_mtime_ns
        except OSError as error:
            raise unreadable(path, error.strerror) from None
        if now != (size, self._mtimes.get(file)):
            copy = " If it is a copy, keep its mtime (cp -p), or make the source where it is read."
            raise DataError(
                f"{path} changed while it was being read ({size:,} bytes then, {status.st_size:,} "
                "now). Finish writing it, then start the job again."
                + copy
                * (is_first and known is None)
            )

    def read(self, file: int, offset: int, size: int) -> np.ndarray:
        """Returns one range of one file as uint8."""
        return self.gather(file, np.array([offset]), size)

    def gather(self, files: Any, offsets: np.ndarray, sizes: Any) -> np.ndarray:
        """Returns the given ranges end to end as one uint8 array.

        `files` (positions in `paths`) and `sizes` are arrays like `offsets`, or single numbers.
        Ranges that follow one another in a file are read as one.
        """
        files, offsets, sizes = np.broadcast_arrays(
            *(np.asarray(values, np.int64) for values in (files, offsets, sizes))
        )
        if not len(offsets):
            return np.empty(0, np.uint8)
        ends = np.cumsum(sizes)
        out, starts = aligned_empty(int(ends[-1])), ends - sizes
        same_file = files[1:] == files[:-1]
        follows = same_file & (offsets[1:] == offsets[:-1] + sizes[:-1])
        if follows.any():
            first = np.flatnonzero(np.concatenate([[True], ~follows]))
            files, offsets, starts = files[first], offsets[first], starts[first]
            sizes = np.add.reduceat(sizes, first)
        if same_file.all():
            self._fill([int(files[0])], np.zeros_like(files), offsets, sizes, out, starts)
            return out
        pool = _pool.get(_Pool)
        distinct, slots = np.unique(files, return_inverse=True)
        with pool.wide_reads if len(distinct) > 2 else contextlib.nullcontext():
            for low in range(0, len(distinct), pool.group):
                these = np.flatnonzero((slots >= low) & (slots < low + pool.group))
                group = distinct[low : low + pool.group].tolist()
                self._fill(
                    group, slots[these] - low, offsets[these], sizes[these], out, starts[these]
                )
        return out

    def _fill(
        self,
        group: list[int],
        slots: np.ndarray,
        offsets: np.ndarray,
        sizes: np.ndarray,
        out: np.ndarray,
        starts: np.ndarray,
    ) -> None:
        pool, owner = _pool.get(_Pool), self._owner.get(self._register)
        try:
            held = [pool.get((owner, file), self.paths[file]) for file in group]
            numbers = np.array([descriptor.number for descriptor in held], np.int64)
            done = ranges.read_ranges(numbers[slots], offsets, sizes, out, starts)
        except OSError as error:
            _forget(owner)  # A stale descriptor of a network disk would fail for ever.
            raise unreadable(error.filename or self.paths[group[0]], error.strerror) from None
        # After the read, so that no byte written meanwhile is ever delivered.
        for file, descriptor in zip(group, held, strict=True):
            self.check_unchanged(file, descriptor.number)
        for i in np.flatnonzero(done < sizes)[:1]:
            file = group[slots[i]]
            if offsets[i] + sizes[i] <= self.sizes[file]:
                raise unreadable(self.paths[file], "a read ended before the file does")
            raise DamageError(
                f"{self.paths[file]} is truncated: {sizes[i]:,} bytes are needed at offset "
                f"{offsets[i]:,}, but it ends at {self.sizes[file]:,}. Copy or write it again."
            )


def aligned_empty(size: int) -> np.ndarray:
    """Returns `size` bytes on a 64-byte boundary, which TensorFlow adopts without a copy."""
    spare = np.empty(size + 64, np.uint8)
    start = -spare.ctypes.data % 64
    return spare[start : start + size]


def take_rows(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Returns `array[indices]`, for indices known to be in range, quickly and aligned."""
    if array.dtype.hasobject or not array.flags.c_contiguous:  # `take` would copy the whole array.
        return array[indices]
    shape = (len(indices), *array.shape[1:])
    out = aligned_empty(math.prod(shape) * array.itemsize).view(array.dtype).reshape(shape)
    return array.take(indices, axis=0, out=out, mode="clip")  # "raise" would copy twice.
