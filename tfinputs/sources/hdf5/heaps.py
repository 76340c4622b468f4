"""Reads variable-length values, such as strings, so that a damaged heap is an error and not a hang.

Those values lie in global heaps. HDF5 steps through a heap by the size of each object in it, and
loops for ever if damage makes a step zero. So they are read through a file object of our own,
which takes the same steps first whenever HDF5 fetches a heap. It cannot serve for all reading,
because HDF5 would look for linked files in the same object.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import struct
from collections.abc import Iterator
from typing import Any

import h5py

_SIGNATURE = b"GCOL\x01"
_HEADER_BYTES = 16  # Of a heap, and of each object in it.
# The number and size of an object, by how many bytes the file gives to sizes.
_OBJECT = {2: struct.Struct("<H6xH"), 4: struct.Struct("<H6xI"), 8: struct.Struct("<H6xQ")}


@functools.lru_cache(maxsize=2**16)
def _check_heap(version: tuple[Any, int, int], offset: int, width: int) -> None:
    """Raises unless stepping through a heap ends. `version` is a path, its size and its ctime."""
    unpack = _OBJECT[width].unpack_from
    with open(version[0], "rb", buffering=0) as file:
        _, size = unpack(os.pread(file.fileno(), _HEADER_BYTES, offset).ljust(_HEADER_BYTES))
        if offset + size > version[1]:  # HDF5 reports that itself.
            return
        heap = os.pread(file.fileno(), size, offset)
    at, last = _HEADER_BYTES, len(heap) - _HEADER_BYTES
    while at <= last:
        number, size = unpack(heap, at)
        # Object 0 is the free space, whose size includes its header. Others are padded to 8 bytes.
        step = _HEADER_BYTES + (size + 7 & -8) if number else size
        if not 0 < step < 2**63:
            raise ValueError(f"the heap at offset {offset:,} has an object of {size:,} bytes")
        at += step


class _CheckingFile(io.FileIO):
    def __init__(self, path: bytes, width: int) -> None:
        super().__init__(path)
        status = os.fstat(self.fileno())
        self._version, self._width = (path, status.st_size, status.st_ctime_ns), width

    def readinto(self, buffer: Any) -> int | None:
        count = super().readinto(buffer)
        if count and memoryview(buffer)[: len(_SIGNATURE)] == _SIGNATURE:
            _check_heap(self._version, self.tell() - count, self._width)
        return count


@contextlib.contextmanager
def _reopened(node: Any) -> Iterator[Any]:
    holder = h5py.h5i.get_file_id(node.id)
    width = min(holder.get_create_plist().get_sizes()[1], 8)
    with _CheckingFile(holder.name, width) as raw, h5py.File(raw, "r") as file:
        yield file[node.ref]


def guarded(dataset: h5py.Dataset) -> contextlib.AbstractContextManager[h5py.Dataset]:
    """Gives `dataset` such that its heaps are checked, unless they lie in other files."""
    needed = dataset.dtype.hasobject and not dataset.is_virtual
    return _reopened(dataset) if needed else contextlib.nullcontext(dataset)


def read_all(dataset: h5py.Dataset) -> Any:
    with guarded(dataset) as checked:
        return checked[()]


def read_attribute(node: Any, name: str) -> Any:
    if not node.attrs.get_id(name).dtype.hasobject:
        return node.attrs[name]
    with _reopened(node) as checked:
        return checked.attrs[name]
