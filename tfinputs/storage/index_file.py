"""The file format of the shared index: a header, a directory of files and sections, the sections.

Users store it for ever. docs/index.md describes the format, and a change needs a new version.
"""

from __future__ import annotations

import contextlib
import json
import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from tfinputs.errors import ConfigError, DataError
from tfinputs.resources import Resources
from tfinputs.spec import Arrays
from tfinputs.storage import store
from tfinputs.storage.files import Files

MAGIC, VERSION = b"\x89TFINDEX", 1
PROBES = 8  # Of each file, evenly spaced from its start to its end.
BLOCK_BYTES = 2**22
REBUILD = "Run `tfinputs index` on the data again"

_HEADER = struct.Struct("<8sIQQI")
_FIRST_BYTES = 2**17  # Read with the header, in the hope that they hold the directory.


class Entry(NamedTuple):
    """A file as it was when it was indexed."""

    name: str  # Its path from the index's folder, or else the last three parts of its path.
    size: int
    place: str  # A hash of its path.
    version: int | str
    changed: int
    md5: str  # Empty for a remote file, unless its store gave that as the ETag.
    probes: list[int]  # A CRC-32 of each.


class Stored(NamedTuple):
    kind: str
    owner: str  # An entry's name, or "/" and a hash of the names of a source's files.
    offset: int  # From the end of the directory.
    size: int
    crc: int


class Unusable(DataError):
    """The file is no index that this version can read, although reading it worked."""


class Opened:
    """An index file's directory."""

    def __init__(self, path: str, resources: Resources | None = None) -> None:
        self.file = Files([path], resources=resources)
        head = self.file.read(0, 0, min(self.file.sizes[0], _FIRST_BYTES)).tobytes()
        if not MAGIC.startswith(head[: len(MAGIC)]):
            raise ConfigError(f"{self} is not an index of tfinputs. Name another file.")
        _, version, size, total, crc = _HEADER.unpack_from(head.ljust(_HEADER.size, b"\0"))
        if version > VERSION:
            raise ConfigError(
                f"{self} is an index of version {version}, and this tfinputs reads up to version "
                f"{VERSION}. Upgrade tfinputs."
            )
        self.start = _HEADER.size + size
        if not self.start <= total == self.file.sizes[0]:
            raise Unusable(f"The index {self} is truncated or damaged. {REBUILD}.")
        head += self.file.read(0, len(head), max(self.start - len(head), 0)).tobytes()
        with self.parsing():
            directory = json.loads(self.inflated(head[_HEADER.size : self.start], crc))
            self.entries = {row[0]: Entry(*row) for row in directory["files"]}
            self.sections = {(row[0], row[1]): Stored(*row) for row in directory["sections"]}
            inside = (0 <= s.offset <= s.offset + s.size <= total for s in self.sections.values())
            if not all(inside) or any(len(e.probes) != PROBES for e in self.entries.values()):
                raise ValueError

    def __str__(self) -> str:
        return self.file.paths[0]

    @contextlib.contextmanager
    def parsing(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, LookupError, RecursionError, zlib.error):
            raise Unusable(f"The index {self} is damaged. {REBUILD}.") from None

    def inflated(self, data: Any, crc: int) -> bytes:
        if zlib.crc32(data) != crc:
            raise ValueError
        return zlib.decompress(data)

    def arrays(self, wanted: Sequence[Stored]) -> list[Arrays]:
        sizes = np.array([stored.size for stored in wanted], np.int64)
        data = self.file.gather(0, self.start + np.array([s.offset for s in wanted]), sizes)
        with self.parsing():
            pairs = zip(wanted, np.split(data, np.cumsum(sizes)), strict=False)
            return [_unpacked(self.inflated(piece, stored.crc)) for stored, piece in pairs]


def packed(arrays: Arrays) -> bytes:
    names = [(name, array.dtype.str, array.shape) for name, array in arrays.items()]
    memory = (array.tobytes() for array in arrays.values())
    return zlib.compress(b"".join([json.dumps(names).encode(), b"\n", *memory]))


def _unpacked(data: bytes) -> Arrays:
    arrays, at = {}, data.index(b"\n") + 1
    for name, dtype, shape in json.loads(data[:at]):
        arrays[name] = np.frombuffer(data, dtype, math.prod(shape), at).reshape(shape).copy()
        at += arrays[name].nbytes
    return arrays


def existing(path: str) -> Opened | None:
    with contextlib.suppress(Unusable):
        return Opened(path) if store.exists(path) else None
    return None


def merge(
    old: Opened | None,
    entries: Sequence[Entry],
    added: Sequence[Stored],
    spool: IO[bytes],
    target: IO[bytes],
) -> None:
    """Writes an index of the sections `added`, which lie in `spool`, and of what stays of `old`."""
    files = dict(old.entries) if old else {}

    def is_same(then: Entry, now: Entry) -> bool:
        same_sum = then.md5 == now.md5 and (now.md5 or then.version == now.version)
        return bool(same_sum) and (then.size, then.probes) == (now.size, now.probes)

    changed = {now.name for now in entries if not is_same(files.get(now.name, now), now)}
    files |= {entry.name: entry for entry in entries}
    kept = (
        [stored for stored in old.sections.values() if stored.owner not in changed] if old else []
    )
    chosen = {stored[:2]: (stored, old) for stored in kept}
    chosen |= {stored[:2]: (stored, None) for stored in added}
    # The sections of a kind lie together, so that one read gets those of all files.
    ordered = sorted(chosen.values(), key=lambda pair: pair[0].kind)
    offsets = np.cumsum([0, *(stored.size for stored, _ in ordered)]).tolist()
    moved = [s._replace(offset=at) for (s, _), at in zip(ordered, offsets, strict=False)]
    directory = zlib.compress(json.dumps({"files": [*files.values()], "sections": moved}).encode())
    total = _HEADER.size + len(directory) + offsets[-1]
    target.write(_HEADER.pack(MAGIC, VERSION, len(directory), total, zlib.crc32(directory)))
    target.write(directory)
    with store.open(str(old)) if old else contextlib.nullcontext(spool) as before:
        for stored, holder in ordered:
            file = before if holder else spool
            file.seek(stored.offset + (holder.start if holder else 0))
            for at in range(0, stored.size, BLOCK_BYTES):
                target.write(file.read(min(BLOCK_BYTES, stored.size - at)))
