"""An object in a bucket as a file for h5py, which fetches only the blocks that HDF5 asks for."""

from __future__ import annotations

import contextlib
import contextvars
import gc
import io
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from h5py._objects import phil

from tfinputs.sources.hdf5 import heaps
from tfinputs.storage.files import Files
from tfinputs.storage.paths import is_remote

BLOCK_BYTES = 2**16
_MOST_BLOCKS = 2**9  # Kept at a time.
_MOST_AHEAD = 2**6

# While this is set, its files open as in a bucket, and note the offset and size of each read.
watched: contextvars.ContextVar[dict[str, list[tuple[int, int]]]] = contextvars.ContextVar("reads")

_collecting: set[int] = set()  # The thread in which the garbage collector is running.


def _note_collection(phase: str, info: Any) -> None:
    (_collecting.add if phase == "start" else _collecting.discard)(threading.get_ident())


gc.callbacks.append(_note_collection)
os.register_at_fork(after_in_child=_collecting.clear)


@contextlib.contextmanager
def locked() -> Iterator[None]:
    """Holds h5py's lock such that the holder may wait for a request.

    Freeing an object of h5py takes that lock. If the collector did so on the thread that makes the
    requests, each would wait for the other. So it is off meanwhile.
    """
    while True:
        with phil:
            was_on = gc.isenabled()
            gc.disable()
            try:
                if not _collecting - {threading.get_ident()}:
                    yield
                    return
            finally:
                if was_on:
                    gc.enable()
        time.sleep(0.001)


def first_blocks(files: Files, numbers: range) -> list[np.ndarray]:
    """Returns the first block of each of some files, all fetched at once."""
    sizes = np.minimum(files.sizes[numbers.start : numbers.stop], BLOCK_BYTES)
    data = files.gather(np.array(numbers), np.zeros_like(sizes), sizes)
    return np.split(data, np.cumsum(sizes)[:-1])


class RemoteFile(io.RawIOBase):
    """One of `files`. It checks each heap that is read, as `heaps` does for local files.

    Attributes:
        failure: What a request raised. HDF5 would take it for damage, so the opener raises it.
        width: The bytes that the file gives to sizes, once it is open.
    """

    def __init__(self, files: Files, number: int, first: np.ndarray | None = None) -> None:
        self._files, self._number, self.size = files, number, files.sizes[number]
        self._blocks = {} if first is None else {0: first}
        self._at, self._next, self._ahead = 0, -1, 1
        self.failure: BaseException | None = None
        self.width = 8
        self._reads = watched.get({}).get(files.paths[number])

    def __repr__(self) -> str:
        """h5py makes this the file's name, by whose scheme its readers know it for remote."""
        path = self._files.paths[self._number]
        return path if is_remote(path) else f"watched://{path}"

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self.size)[whence]
        return self._at

    def _block(self, number: int, last: int) -> np.ndarray:
        if number not in self._blocks:
            # Headers that lie end to end, as those of many small groups do, come in growing reads.
            self._ahead = min(2 * self._ahead, _MOST_AHEAD) if number == self._next else 1
            self._next = max(number + self._ahead, last + 1)
            start, end = number * BLOCK_BYTES, min(self._next * BLOCK_BYTES, self.size)
            data = self._files.read(self._number, start, end - start)
            for old in list(self._blocks)[:-_MOST_BLOCKS]:
                del self._blocks[old]
            for at in range(0, len(data), BLOCK_BYTES):
                self._blocks[number + at // BLOCK_BYTES] = data[at : at + BLOCK_BYTES].copy()
        self._blocks[number] = self._blocks.pop(number)  # The least recently used go first.
        return self._blocks[number]

    def bytes_at(self, offset: int, size: int) -> bytes:
        """Returns a range, cut at the end of the file."""
        if (end := min(offset + size, self.size)) <= offset:
            return b""
        if self._reads is not None:
            self._reads.append((offset, end - offset))
        first, last = offset // BLOCK_BYTES, (end - 1) // BLOCK_BYTES
        blocks = [self._block(number, last) for number in range(first, last + 1)]
        data = blocks[0] if first == last else np.concatenate(blocks)
        return data[offset - first * BLOCK_BYTES :][: end - offset].tobytes()

    def readinto(self, buffer: Any) -> int:
        view, data = memoryview(buffer).cast("B"), b""
        try:
            data = b"" if self.failure else self.bytes_at(self._at, len(view))
            if data.startswith(heaps.SIGNATURE):
                heaps.check(self.bytes_at, self.size, self._at, self.width)
        except heaps.BadHeapError:
            raise
        except BaseException as error:  # It cannot pass through HDF5, which gets zeros instead.
            self.failure, data = error, b""
        view[:] = data.ljust(len(view), b"\0")
        self._at += len(view)
        return len(view)
