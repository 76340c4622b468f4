"""NumPy's .npy and .npz files, read without a memory map and without ever unpickling."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import math
import os
import struct
import warnings
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import deflate
import numpy as np

from tfinputs._process import PerProcess, progress
from tfinputs.errors import DamageError, DataError, Error
from tfinputs.resources import Resources
from tfinputs.sources.columns import MAX_ROW_BYTES, Entry, as_rows, plain
from tfinputs.storage import cache
from tfinputs.storage.files import Files, take_rows
from tfinputs.storage.foreign import foreign
from tfinputs.storage.row_cache import RowCache
from tfinputs.storage.store import is_io_error, unreadable

LONE = "data"  # The name of an array that has none.
MAX_HEADER_BYTES = 2**20
PASS_BYTES = 2**27  # Of a column-major array, kept in each pass over it.

_MAGIC, _ZIP_MAGIC = b"\x93NUMPY", b"PK\x03\x04"
_BLOCK_BYTES = 2**22
_SMALL_BYTES = 2**24  # Verified anew in each process, which is quicker than a cache.


def recognises(path: str | os.PathLike[str]) -> bool:
    """Returns whether `path` is a .npy file, or a zip archive that holds one."""
    if not os.path.isfile(path):
        return False
    with contextlib.suppress(OSError), open(path, "rb") as file:
        head = file.read(30)
        if len(head) < 30 or not head.startswith(_ZIP_MAGIC):
            return head.startswith(_MAGIC)
        # The first member's name, which a truncated archive still has.
        if file.read(struct.unpack_from("<H", head, 26)[0]).endswith(b".npy"):
            return True
        with contextlib.suppress(zipfile.BadZipFile, ValueError, NotImplementedError):
            return any(name.endswith(".npy") for name in zipfile.ZipFile(file).namelist())
    return False


@dataclasses.dataclass(frozen=True)
class Member:
    """One array of a file."""

    name: str
    entry: Entry
    column_major: bool = False
    header_bytes: int = 0
    zipped: str | None = None  # Its name in the archive.
    start: int | None = None  # Of its header in the file, unless it is compressed.
    crc: int | None = None

    @property
    def size(self) -> int:
        return math.prod(self.entry.shape) * self.entry.dtype.itemsize


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    major, _ = np.lib.format.read_magic(stream)
    length = int.from_bytes(stream.read(2 if major == 1 else 4), "little")
    if major not in (1, 2, 3) or length > MAX_HEADER_BYTES:
        raise ValueError(f"its header is of version {major} and has {length:,} bytes")
    # Version 3 is version 2 in UTF-8, and NumPy has no public reader for it.
    text = stream.read(length).decode("utf-8" if major == 3 else "latin-1")
    header = text.encode("ascii", "backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That Python 2 wrote it.
        return np.lib.format.read_array_header_2_0(
            io.BytesIO(struct.pack("<I", len(header)) + header), max_header_size=len(header)
        )


def _member(name: str, stream: IO[bytes], available: int, **place: Any) -> Member:
    shape, fortran, dtype = _header(stream)
    if dtype.hasobject:
        problem = "is pickled, and unpickling could run code; save it as numbers or strings"
        return Member(name, Entry(problem=problem))
    column_major = fortran and sum(size > 1 for size in shape) > 1
    member = Member(name, Entry(shape, dtype), column_major, stream.tell(), **place)
    needed = member.header_bytes + member.size
    # A .npy may have more arrays after the first; a member is checked as a whole.
    if min(shape, default=0) < 0 or needed > available or (member.zipped and needed < available):
        raise ValueError(
            f"it is truncated or has a wrong header: {dtype} {shape} needs {needed:,} bytes, and "
            f"it ends at offset {available:,}"
        )
    return member


class File:
    """The arrays of a .npy or .npz file."""

    def __init__(self, path: str) -> None:
        self.name, self.files = path, Files([path])
        self.members: dict[str, Member] = {}
        with self._opened("") as file:
            head = file.read(len(_MAGIC))
            file.seek(0)
            self.is_archive = head.startswith(b"PK")
            if self.is_archive:
                self._list(file)
            elif head == _MAGIC:
                self.members[LONE] = _member(LONE, file, self.files.sizes[0], start=0)
            else:
                raise DataError(
                    foreign(path)
                    or f"{path} is not a .npy or .npz file. Check the path, or let tfinputs.open "
                    f"tell the format."
                )

    @contextlib.contextmanager
    def _opened(self, member: str) -> Iterator[IO[bytes]]:
        try:
            file = open(self.name, "rb")  # noqa: SIM115
        except OSError as error:
            raise unreadable(self.name, error.strerror) from None
        with file:
            try:
                yield file
            except (Error, MemoryError):
                raise
            except Exception as error:  # zipfile, zlib and the header's parser fail in many ways.
                for failure in (error, error.__context__):  # zipfile wraps the system's errors.
                    if is_io_error(failure):
                        raise unreadable(self.name, str(failure)) from None
                raise self._damage(member, str(error) or "it ends early") from None
            finally:  # Also after an error: a change is not damage, and must not be skipped.
                self.files.check_unchanged(0, file.fileno())

    def _damage(self, member: str, why: str) -> DamageError:
        if why == "File is not a zip file":
            why = f"it is truncated: at offset {self.files.sizes[0]:,} it ends without its index"
        inside = f" in {member!r}" if member else ""
        return DamageError(f"{self.name} is damaged{inside} ({why:.200}). Copy or write it again.")

    def _list(self, file: IO[bytes]) -> None:
        archive = zipfile.ZipFile(file)
        for info in archive.infolist():
            # Also those that are not arrays: that checks each name against its second copy.
            with archive.open(info) as stream:
                name = info.filename.removesuffix(".npy")
                if name == info.filename or name.startswith("__MACOSX/"):
                    continue
                start = None
                if info.compress_type == zipfile.ZIP_STORED:
                    lengths = self.files.read(0, info.header_offset + 26, 4).tobytes()
                    start = info.header_offset + 30 + sum(struct.unpack("<HH", lengths))
                self.members[name] = _member(
                    name, stream, info.file_size, zipped=info.filename, start=start, crc=info.CRC
                )

    def find(self, path: str) -> Entry | None:
        return self.members[path].entry if path in self.members else None

    def paths(self) -> list[str]:
        return [name for name, m in self.members.items() if m.entry.shape or m.entry.problem]

    def explain(self, path: str) -> str:
        return ""

    def scalars(self) -> dict[str, Any]:
        """Returns the members that have no axes."""
        values = {}
        for name, member in self.members.items():
            if not (member.entry.shape or member.entry.problem) and member.size <= MAX_ROW_BYTES:
                with self.stream(member) as stream:
                    raw = stream.read(member.size)
                    values[name] = plain(np.ndarray((), member.entry.dtype, raw))
        return values

    @contextlib.contextmanager
    def stream(self, member: Member) -> Iterator[IO[bytes]]:
        """Gives a member's values in stored order. Reading the last one verifies any CRC."""
        with self._opened(member.name) as file, contextlib.ExitStack() as stack:
            stream = file
            if member.zipped:
                stream = stack.enter_context(zipfile.ZipFile(file).open(member.zipped))
            stream.read(member.header_bytes)
            yield stream

    def verify(self, member: Member, resources: Resources) -> None:
        """Checks the CRC of a member that is read in place, once for each version of the file."""
        start, total = member.start or 0, member.header_bytes + member.size

        def measure() -> dict[str, np.ndarray]:
            crc = 0
            with progress(f"Verifying {member.name}", total, "B") as bar:
                for at in range(0, total, _BLOCK_BYTES):
                    block = self.files.read(0, start + at, min(_BLOCK_BYTES, total - at))
                    crc = deflate.crc32(block.data, crc)
                    bar.update(len(block))
            return {"crc": np.array([crc], np.uint32)}

        if member.crc is not None:
            key = [self.files.identities, member.zipped]
            small = total <= _SMALL_BYTES
            found = measure() if small else cache.cached_arrays(resources, "crc-v1", key, measure)
            if found["crc"][0] != member.crc:
                raise self._damage(member.name, f"the bytes at offset {start:,} fail their CRC")


def _fill(stream: IO[bytes], target: np.ndarray) -> None:
    """Reads in blocks, since zipfile holds a copy of all that is asked for at once."""
    for at in range(0, len(target), _BLOCK_BYTES):
        block = target[at : at + _BLOCK_BYTES]
        block[:] = np.frombuffer(stream.read(len(block)), np.uint8).reshape(block.shape)


def _skip(stream: IO[bytes], size: int) -> None:
    if isinstance(stream, zipfile.ZipExtFile):  # Its `seek` may turn the CRC off.
        for at in range(0, size, _BLOCK_BYTES):
            stream.read(min(_BLOCK_BYTES, size - at))
    else:
        stream.seek(size, os.SEEK_CUR)


class Reader:
    """Reads the rows of a member by `plan`: "contiguous" in place, or via "memory" or "disk"."""

    def __init__(self, file: File, member: Member, plan: str, resources: Resources) -> None:
        self.member, self.plan = member, plan
        self._file, self._resources = file, resources
        self._count, self._row_bytes = member.entry.shape[0], member.entry.row_bytes
        key = [file.files.identities, member.name]
        self._cache = RowCache(resources, key, self._count, self._row_bytes, name=member.name)
        self._rows: PerProcess[np.ndarray | None] = PerProcess()
        self._damage: str | None = None

    def describe(self) -> dict[str, Any]:
        member, sums = self.member, 4 * self._count
        return {
            "dataset": member.name,
            "shape": list(member.entry.shape),
            "dtype": str(member.entry.dtype),
            "chunks": None,
            "filters": ["zip"] if member.start is None else [],
            "plan": self.plan,
            "memory": {"memory": member.size, "disk": sums}.get(self.plan, 0),
            "disk": member.size + sums if self.plan == "disk" else 0,
        }

    def _row_major_blocks(self) -> Iterator[np.ndarray]:
        step = max(1, _BLOCK_BYTES // self._row_bytes)
        with self._file.stream(self.member) as stream:
            for start in range(0, self._count, step):
                block = np.empty((min(step, self._count - start), self._row_bytes), np.uint8)
                _fill(stream, block.reshape(-1))
                yield block

    def _column_major_blocks(self) -> Iterator[np.ndarray]:
        shape, item = self.member.entry.shape, self.member.entry.dtype.itemsize
        step = max(1, PASS_BYTES // self._row_bytes)
        for start in range(0, self._count, step):
            count = min(step, self._count - start)
            lines = np.empty((self._row_bytes // item, count * item), np.uint8)
            with self._file.stream(self.member) as stream:
                if count == self._count:
                    _fill(stream, lines.reshape(-1))
                for line in lines if count < self._count else ():
                    _skip(stream, start * item)
                    _fill(stream, line)
                    _skip(stream, (self._count - start - count) * item)
            rows = lines.view(f"V{item}").reshape(*shape[:0:-1], count).T
            yield np.ascontiguousarray(rows).reshape(count, -1).view(np.uint8)

    def _blocks(self) -> Iterator[np.ndarray]:
        return self._column_major_blocks() if self.member.column_major else self._row_major_blocks()

    def _prepare(self) -> np.ndarray | None:
        if self.plan == "contiguous":
            self._file.verify(self.member, self._resources)
            return None
        rows, done = np.empty((self._count, self._row_bytes), np.uint8), 0
        for block in self._blocks():
            rows[done : done + len(block)] = block
            done += len(block)
        return rows

    def _bytes(self, indices: np.ndarray) -> np.ndarray:
        if self.plan == "disk":
            return self._cache.read(indices, self._blocks)[0]
        if (rows := self._rows.get(self._prepare)) is not None:
            return take_rows(rows, indices)
        start = (self.member.start or 0) + self.member.header_bytes
        return self._file.files.gather(0, start + indices * self._row_bytes, self._row_bytes)

    def read(self, indices: np.ndarray) -> np.ndarray:
        if not self._row_bytes:
            return np.zeros((len(indices), *self.member.entry.shape[1:]), self.member.entry.dtype)
        if self._damage is None:
            try:
                return as_rows(self._bytes(indices), len(indices), self.member.entry)
            except DamageError as error:  # One CRC covers all rows, so do not try for others.
                self._damage = str(error)
        raise DamageError(self._damage)


def readers(file: File, names: list[str], resources: Resources) -> dict[str, Reader]:
    """Returns a reader for each member, giving the budgets to the smallest first."""
    memory, found = resources.memory, {}
    for member in sorted((file.members[name] for name in names), key=lambda member: member.size):
        if not member.size or (member.start is not None and not member.column_major):
            plan = "contiguous"
        elif member.size <= memory:
            plan, memory = "memory", memory - member.size
        elif member.size + 4 * member.entry.shape[0] <= resources.disk:
            plan = "disk"
        else:
            raise DataError(
                f"{member.name!r} in {file.name} must be unpacked before its rows can be read, and "
                f"its {member.size:,} bytes fit neither budget. Raise Resources(disk=...), or save "
                "it uncompressed and in C order."
            )
        found[member.name] = Reader(file, member, plan, resources)
    return {name: found[name] for name in names}
