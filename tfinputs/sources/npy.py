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
from collections.abc import Collection, Iterator
from typing import IO, Any

import numpy as np

from tfinputs._process import PerProcess, check_cancelled, progress
from tfinputs.errors import DamageError, DataError, Error
from tfinputs.resources import Resources
from tfinputs.sources.array_features import MAX_ROW_BYTES, ArrayCatalog, Entry, as_python, as_rows
from tfinputs.sources.read_plans import ArrayReader
from tfinputs.storage import cache, row_major, store
from tfinputs.storage.files import Files
from tfinputs.storage.foreign import foreign
from tfinputs.storage.paths import is_remote

LONE = "data"  # The name of an array that has none.
MAX_HEADER_BYTES = 2**20
PASS_BYTES = 2**27  # Of a column-major array, kept in each pass over it.

_MAGIC, _ZIP_MAGIC = b"\x93NUMPY", b"PK\x03\x04"
_BLOCK_BYTES = 2**22
_SMALL_BYTES = 2**24  # Verified anew in each process, which is quicker than a cache.
_REQUEST_BYTES = 2**20  # Smaller rows of a remote file are fetched and kept this much at a time.
_CLASS_NAMES = ("class_names", "classnames", "classes", "label_names", "target_names")


def recognises(path: str | os.PathLike[str]) -> bool:
    """Returns whether `path` is a .npy file, or a zip archive that holds one."""
    with contextlib.suppress(DataError, zipfile.BadZipFile, ValueError, NotImplementedError):
        if is_remote(os.fspath(path)) or os.path.isfile(path):
            with store.open(path) as file:
                if not (head := file.read(30)).startswith(_ZIP_MAGIC):
                    return head.startswith(_MAGIC)
                # The first member's name, which a truncated archive still has.
                first = file.read(int.from_bytes(head[26:28], "little"))
                return first.endswith(b".npy") or any(
                    name.endswith(".npy") for name in zipfile.ZipFile(file).namelist()
                )
    return False


@dataclasses.dataclass(frozen=True)
class Member:
    """One array of a file."""

    name: str
    entry: Entry
    column_major: bool = False
    header_bytes: int = 0
    zipped: str = ""  # Its name in the archive.
    start: int | None = None  # Of its header in the file, unless it is compressed.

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


def _member(
    name: str, stream: IO[bytes], available: int, start: int | None, zipped: str = ""
) -> Member:
    shape, fortran, dtype = _header(stream)
    if dtype.hasobject:
        problem = "is pickled, and unpickling could run code; save it as numbers or strings"
        return Member(name, Entry(problem=problem))
    column_major = fortran and sum(size > 1 for size in shape) > 1
    member = Member(name, Entry(shape, dtype), column_major, stream.tell(), zipped, start)
    needed = member.header_bytes + member.size
    # A .npy may have more arrays after the first; a member is checked as a whole.
    if min(shape, default=0) < 0 or needed > available or (zipped and needed < available):
        raise ValueError(
            f"it is truncated or has a wrong header: {dtype} {shape} needs {needed:,} bytes, and "
            f"it ends at offset {available:,}"
        )
    return member


class NpyFile(ArrayCatalog):
    """The arrays of a .npy or .npz file."""

    def __init__(self, path: str, resources: Resources) -> None:
        self.name, self.files = path, Files([path], resources=resources)
        self.members: dict[str, Member] = {}
        with self._opened("") as file:
            head = file.read(len(_MAGIC))
            file.seek(0)
            self.kind = "npz" if head.startswith(b"PK") else "npy"
            if self.kind == "npz":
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
        with store.open(self.name) as file:
            try:
                yield file
            except (Error, MemoryError):
                raise
            except Exception as error:  # zipfile, zlib and the header's parser fail in many ways.
                for failure in (error, error.__context__):  # zipfile wraps the system's errors.
                    if store.is_io_error(failure):
                        raise store.unreadable(self.name, str(failure)) from None
                why, size = str(error) or "it ends early", self.files.sizes[0]
                if why == "File is not a zip file":
                    why = f"it is truncated: at offset {size:,} it ends without its index"
                inside = f" in {member!r}" if member else ""
                raise DamageError(
                    f"{self.name} is damaged{inside} ({why:.200}). Copy or write it again."
                ) from None
            finally:  # Also after an error: a change is not damage, and must not be skipped.
                self.files.check_unchanged(0, None if is_remote(self.name) else file.fileno())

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
                self.members[name] = _member(name, stream, info.file_size, start, info.filename)

    def find(self, path: str) -> Entry | None:
        return self.members[path].entry if path in self.members else None

    def paths(self) -> list[str]:
        return [name for name, m in self.members.items() if m.entry.shape or m.entry.problem]

    def scalars(self, unread: Collection[str] = ()) -> dict[str, Any]:
        """Returns the members that have no axes, and a list of class names among `unread`."""
        values = {}
        for name, member in self.members.items():
            entry, is_table = member.entry, name in _CLASS_NAMES and name in unread
            is_table = is_table and len(entry.shape) == 1 and entry.dtype.kind in "SU"
            if (is_table or not entry.shape) and not entry.problem and member.size <= MAX_ROW_BYTES:
                with self.stream(member) as stream:
                    raw = stream.read(member.size)
                value = as_python(np.ndarray(entry.shape, entry.dtype, raw))
                values["class_names" if is_table else name] = value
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

        def read_through() -> dict[str, np.ndarray]:
            with self.stream(member) as stream, progress("Verifying", member.size, "B") as bar:
                for at in range(0, member.size, _BLOCK_BYTES):
                    bar.update(len(_read(stream, min(_BLOCK_BYTES, member.size - at))))
            return {"size": np.array([member.size])}

        if member.zipped and member.size <= _SMALL_BYTES:
            read_through()
        elif member.zipped:
            key = [self.files.identities, member.zipped]
            cache.cached_arrays(resources, "crc-v2", key, read_through)


def _read(stream: IO[bytes], size: int) -> np.ndarray:
    check_cancelled()
    return np.frombuffer(stream.read(size), np.uint8).reshape(size)  # Fails if the file ends.


def _skip(stream: IO[bytes], size: int) -> None:
    if isinstance(stream, zipfile.ZipExtFile):  # Its `seek` may turn the CRC off.
        for at in range(0, size, _BLOCK_BYTES):
            _read(stream, min(_BLOCK_BYTES, size - at))
    else:
        stream.seek(size, os.SEEK_CUR)


class MemberReader(ArrayReader):
    """Reads a member in place if it can. Else it is one slab, which a plan must unpack."""

    def __init__(self, file: NpyFile, name: str, resources: Resources) -> None:
        member = file.members[name]
        count, row_bytes = member.entry.shape[0], member.entry.row_bytes
        in_place = not member.size or (member.start is not None and not member.column_major)
        height = max(count, 1)
        if in_place and member.size and is_remote(file.name):
            height = max(_REQUEST_BYTES // row_bytes, 1)
        super().__init__(member.name, member.entry, [count], height)
        self._file, self._member, self._resources = file, member, resources
        self.is_tall = not in_place or (is_remote(file.name) and 0 < row_bytes <= 2**16)
        self.plan = "contiguous" if in_place else None
        self._verified: PerProcess[None] = PerProcess()

    def __str__(self) -> str:
        return f"{self.name!r} in {self._file.name}"

    def identity(self) -> Any:
        return [self._file.files.identities, self.name]

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "filters": ["zip"] * (self._member.start is None)}

    def _row_major_blocks(self) -> Iterator[np.ndarray]:
        step = max(1, _BLOCK_BYTES // self.entry.row_bytes)
        with self._file.stream(self._member) as stream:
            for start in range(0, self.count, step):
                count = min(step, self.count - start)
                yield as_rows(_read(stream, count * self.entry.row_bytes), count, self.entry)

    def _column_major_blocks(self) -> Iterator[np.ndarray]:
        shape, item = self.entry.shape, self.entry.dtype.itemsize
        step = max(1, PASS_BYTES // self.entry.row_bytes)
        for start in range(0, self.count, step):
            count = min(step, self.count - start)
            lines = np.empty((self.entry.row_bytes // item, count * item), np.uint8)
            with self._file.stream(self._member) as stream:
                # Where a pass takes all rows, its lines follow one another, and are one read.
                for line in lines if count < self.count else [lines.reshape(-1)]:
                    _skip(stream, start * item)
                    line[:] = _read(stream, len(line))
                    _skip(stream, (self.count - start - count) * item)
            rows = lines.view(f"V{item}").reshape(*shape[:0:-1], count).T
            yield as_rows(np.ascontiguousarray(rows).view(np.uint8), count, self.entry)

    @contextlib.contextmanager
    def _failing_once(self) -> Iterator[None]:
        """Remembers damage: one CRC covers all rows, so there is no use in trying for others."""
        if self.damage:
            raise DamageError(self.damage[0])
        try:
            yield
        except DamageError as error:
            self.damage[0] = str(error)
            raise

    def decode(self, first: int, end: int) -> Iterator[np.ndarray | int]:
        if self.plan:
            yield from super().decode(first, end)
            return
        by_columns = self._member.column_major
        with self._failing_once():
            yield from self._column_major_blocks() if by_columns else self._row_major_blocks()

    def _gather(self, offsets: np.ndarray, sizes: Any) -> np.ndarray:
        member = self._member
        with self._failing_once():
            self._verified.get(lambda: self._file.verify(member, self._resources))
            start = (member.start or 0) + member.header_bytes
            return self._file.files.gather(0, start + offsets, sizes)

    def read(self, indices: np.ndarray) -> np.ndarray:
        if not (size := self.entry.row_bytes):
            return np.zeros((len(indices), *self.entry.shape[1:]), self.entry.dtype)
        return as_rows(self._gather(indices * size, size), len(indices), self.entry)

    def read_boxes(
        self, indices: np.ndarray, corners: np.ndarray, sizes: np.ndarray
    ) -> list[np.ndarray] | None:
        if self.is_tall:
            return None
        entry, offsets = self.entry, indices * self.entry.row_bytes
        rows = zip(offsets.tolist(), corners.tolist(), sizes.tolist(), strict=True)
        boxes = ((at, entry.dtype, entry.shape[1:], corner, size) for at, corner, size in rows)
        return row_major.read_boxes(lambda _, *ranges: self._gather(*ranges), boxes)
