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
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import h5py
import numpy as np

from tfinputs.errors import DataError
from tfinputs.storage.paths import is_remote

SIGNATURE = b"GCOL\x01"
_ROWS = 2**10  # That are read at a time, only to check them.
HEADER_BYTES = 16  # Of a heap, and of each object in it.
# The number and size of an object, by how many bytes the file gives to sizes.
_OBJECT = {2: struct.Struct("<H6xH"), 4: struct.Struct("<H6xI"), 8: struct.Struct("<H6xQ")}


class BadHeapError(ValueError):
    """HDF5 would never get to the end of a heap."""


def _steps(heap: Any, width: int, offset: int) -> Iterator[tuple[int, int, int]]:
    """Yields the number, start and size of each object of the heap at `offset`."""
    unpack, at, last = _OBJECT[width].unpack_from, HEADER_BYTES, len(heap) - HEADER_BYTES
    while at <= last:
        number, size = unpack(heap, at)
        # Object 0 is the free space, whose size includes its header. Others are padded to 8 bytes.
        step = HEADER_BYTES + (size + 7 & -8) if number else size
        if not 0 < step < 2**63:
            raise BadHeapError(f"the heap at offset {offset:,} has an object of {size:,} bytes")
        yield number, at + HEADER_BYTES, size
        at += step


def check(read: Callable[[int, int], bytes], file_size: int, offset: int, width: int) -> None:
    """Raises unless stepping through a heap ends. `read` takes an offset and a size."""
    _, size = _OBJECT[width].unpack_from(read(offset, HEADER_BYTES).ljust(HEADER_BYTES))
    if offset + size <= file_size:  # Else HDF5 reports it.
        for _ in _steps(read(offset, size), width, offset):
            pass


def objects(heap: np.ndarray, numbers: Iterable[int]) -> dict[int, np.ndarray]:
    """Returns those of the numbered objects that lie in these first bytes of a heap."""
    found, left = {}, set(numbers) - {0}
    if len(heap) >= HEADER_BYTES and heap[: len(SIGNATURE)].tobytes() == SIGNATURE:
        heap = heap[: _OBJECT[8].unpack_from(heap.data)[1]]
        with contextlib.suppress(BadHeapError):
            for number, start, size in _steps(heap.data, 8, 0):
                if number in left:
                    found[number] = heap[start : start + size]
                    if len(found) == len(left):
                        break
    return found


@functools.lru_cache(maxsize=2**16)
def _check_local(version: tuple[Any, int, int], offset: int, width: int) -> None:
    """`version` is a path, its size and its ctime."""
    with open(version[0], "rb", buffering=0) as file:
        check(lambda at, size: os.pread(file.fileno(), size, at), version[1], offset, width)


class _CheckingFile(io.FileIO):
    def __init__(self, path: bytes, width: int) -> None:
        super().__init__(path)
        status = os.fstat(self.fileno())
        self._version, self._width = (path, status.st_size, status.st_ctime_ns), width

    def readinto(self, buffer: Any) -> int | None:
        count = super().readinto(buffer)
        if count and memoryview(buffer)[: len(SIGNATURE)] == SIGNATURE:
            _check_local(self._version, self.tell() - count, self._width)
        return count


def in_bucket(node: Any) -> bool:
    return is_remote(os.fsdecode(h5py.h5f.get_name(node.id)))


def width_of(file: h5py.h5f.FileID) -> int:
    return min(file.get_create_plist().get_sizes()[1], 8)


@contextlib.contextmanager
def _checking(node: Any) -> Iterator[h5py.File]:
    holder = h5py.h5i.get_file_id(node.id)
    with _CheckingFile(holder.name, width_of(holder)) as raw, h5py.File(raw, "r") as file:
        yield file


# For each open file, by its name, what returns its checking twin. h5py's lock guards this.
_twins: dict[bytes, Callable[[], h5py.File]] = {}


@contextlib.contextmanager
def one_twin(file: h5py.File) -> Iterator[None]:
    """Within this block, `file` is opened again only once, however many values are read."""
    name = file.id.name
    with contextlib.ExitStack() as stack:
        if name not in _twins:
            _twins[name] = functools.cache(lambda: stack.enter_context(_checking(file)))
            stack.callback(_twins.pop, name)
        yield


@contextlib.contextmanager
def _reopened(node: Any) -> Iterator[Any]:
    if in_bucket(node):  # A `RemoteFile` checks by itself.
        yield node
        return
    name = h5py.h5f.get_name(node.id)
    with contextlib.nullcontext(_twins[name]()) if name in _twins else _checking(node) as file:
        is_file = isinstance(node, h5py.File)
        yield file if is_file else wrapped(h5py.h5r.dereference(node.ref, file.id))


def check_header(group: h5py.Group, path: bytes) -> None:
    """Raises if opening a node would hang. The sources of a virtual dataset lie in a heap."""
    with _reopened(group) as checked:
        try:
            h5py.h5o.open(checked.id, path)
        except (KeyError, OSError, RuntimeError, ValueError) as error:
            if isinstance(error, BadHeapError):  # Opening it for real will report all else.
                raise


def wrapped(opened: Any) -> Any:
    """Returns h5py's object for an identifier, in a third of the time that indexing takes."""
    if isinstance(opened, h5py.h5d.DatasetID):
        return h5py.Dataset(opened, readonly=True)
    return h5py.Group(opened) if isinstance(opened, h5py.h5g.GroupID) else h5py.Datatype(opened)


def not_in_bucket(path: str, name: str) -> DataError:
    """HDF5 would look for each source of such a dataset in the bytes of the file `name` itself."""
    return DataError(
        f"{path!r} in {name} is pieced together from other datasets or files, in a way that is not "
        "followed in a bucket. Give those to HDF5 instead, or copy the files to a disk."
    )


def guarded(dataset: h5py.Dataset) -> contextlib.AbstractContextManager[h5py.Dataset]:
    """Gives `dataset` such that its heaps are checked, unless they lie in other files."""
    if dataset.is_virtual and in_bucket(dataset):
        raise not_in_bucket(dataset.name, dataset.file.filename)
    needed = dataset.dtype.hasobject and not dataset.is_virtual
    return _reopened(dataset) if needed else contextlib.nullcontext(dataset)


def read_all(dataset: h5py.Dataset) -> Any:
    with guarded(dataset) as checked:
        return checked[()]


def check_rows(dataset: h5py.Dataset) -> None:
    """Checks the heaps of a dataset that HDF5 will read by itself, for a virtual dataset."""
    with guarded(dataset) as checked:
        for start in range(0, len(checked) if checked.shape else 0, _ROWS):
            checked[start : start + _ROWS]


def read_attribute(node: Any, name: str | bytes) -> Any:
    name = name.encode("utf-8", "surrogateescape") if isinstance(name, str) else name
    attribute = h5py.h5a.open(node.id, name)
    if (dtype := attribute.dtype).kind in "iuf" and (shape := attribute.shape) is not None:
        attribute.read(values := np.empty(shape, dtype))  # In half the time that `attrs` takes.
        return values[()]
    if not dtype.hasobject:
        return node.attrs[name]
    with _reopened(node) as checked:
        return checked.attrs[name]
