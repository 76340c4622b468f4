"""The shared index: one file, kept with the data, of what would otherwise take a scan to learn.

Users store it for ever. docs/index.md describes the format, and a change needs a new version.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import copy
import functools
import hashlib
import itertools
import json
import math
import operator
import os
import re
import struct
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from tfinputs._process import PerProcess, check_cancelled, log, parallel_map, progress
from tfinputs.errors import ConfigError, DataError
from tfinputs.resources import Resources, thread_count
from tfinputs.spec import Arrays
from tfinputs.storage import atomic, cache, store
from tfinputs.storage.files import Files
from tfinputs.storage.paths import Path, absolute, is_remote

NAME = "tfinputs.index"
MAGIC, VERSION = b"\x89TFINDEX", 1

_HEADER = struct.Struct("<8sIQQI")
_FIRST_BYTES = 2**17  # Read with the header, in the hope that they hold the directory.
_BLOCK_BYTES = 2**22
_PROBES, _PROBE_BYTES = 8, 512  # Of each file, evenly spaced from its start to its end.
# Of the copies whose store does not vouch for them, the newest are checked best: this many bytes
# of local ones are read whole, and this many remote ones are probed at their end.
_SUMMED_BYTES, _PROBED_OBJECTS = 2**28, 12
_WITNESS_BYTES = (
    2**24
)  # An index of up to this size is summed, to learn what its store's ETags are.
_REBUILD = "Run `tfinputs index` on the data again"

# While it is set, sources open as if they had no index, so that a bad one can be replaced.
rebuilding = contextvars.ContextVar("rebuilding", default=False)


class Section(NamedTuple):
    """What a source adds to an index.

    Attributes:
        kind: Names the contents and their version, as in "records-v1".
        data: Arrays of numbers or fixed-width strings, or pieces of bytes for `Index.gather`.
        file: The position of the file that it describes. With None it is bound only to the files'
            names, and its reader must tell whether each part still fits.
    """

    kind: str
    data: Arrays | Iterable[bytes]
    file: int | None = None


class _Entry(NamedTuple):
    """A file as it was when it was indexed."""

    name: str  # Its path from the index's folder, or else the last three parts of its path.
    size: int
    place: str  # A hash of its path.
    version: int | str
    changed: int
    md5: str  # Empty for a remote file, unless its store gave that as the ETag.
    probes: list[int]  # A CRC-32 of each.


class _Stored(NamedTuple):
    kind: str
    owner: str  # An entry's name, or "/" and a hash of the names of a source's files.
    offset: int  # From the end of the directory.
    size: int
    crc: int


class _Unusable(DataError):
    """The file is no index that this version can read, although reading it worked."""


class _Opened:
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
            raise _Unusable(f"The index {self} is truncated or damaged. {_REBUILD}.")
        head += self.file.read(0, len(head), max(self.start - len(head), 0)).tobytes()
        with self.parsing():
            directory = json.loads(self.inflated(head[_HEADER.size : self.start], crc))
            self.entries = {row[0]: _Entry(*row) for row in directory["files"]}
            self.sections = {(row[0], row[1]): _Stored(*row) for row in directory["sections"]}
            inside = (0 <= s.offset <= s.offset + s.size <= total for s in self.sections.values())
            if not all(inside) or any(len(e.probes) != _PROBES for e in self.entries.values()):
                raise ValueError

    def __str__(self) -> str:
        return self.file.paths[0]

    @contextlib.contextmanager
    def parsing(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, LookupError, RecursionError, zlib.error):
            raise _Unusable(f"The index {self} is damaged. {_REBUILD}.") from None

    def inflated(self, data: Any, crc: int) -> bytes:
        if zlib.crc32(data) != crc:
            raise ValueError
        return zlib.decompress(data)

    def arrays(self, wanted: Sequence[_Stored]) -> list[Arrays]:
        sizes = np.array([stored.size for stored in wanted], np.int64)
        data = self.file.gather(0, self.start + np.array([s.offset for s in wanted]), sizes)
        with self.parsing():
            pairs = zip(wanted, np.split(data, np.cumsum(sizes)), strict=False)
            return [_unpacked(self.inflated(piece, stored.crc)) for stored, piece in pairs]


def _packed(arrays: Arrays) -> bytes:
    names = [(name, array.dtype.str, array.shape) for name, array in arrays.items()]
    memory = (array.tobytes() for array in arrays.values())
    return zlib.compress(b"".join([json.dumps(names).encode(), b"\n", *memory]))


def _unpacked(data: bytes) -> Arrays:
    arrays, at = {}, data.index(b"\n") + 1
    for name, dtype, shape in json.loads(data[:at]):
        arrays[name] = np.frombuffer(data, dtype, math.prod(shape), at).reshape(shape).copy()
        at += arrays[name].nbytes
    return arrays


def _hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def _likeness(path: str, entry: _Entry) -> tuple[int, int]:
    """Returns how many last parts the names share, and prefers an entry that has no others."""
    backwards = [name.split("/")[::-1] for name in (path, entry.name)]
    shared = itertools.takewhile(bool, map(operator.eq, *backwards))
    return sum(shared), -len(backwards[1])


def _etag_as_md5(now: store.Stat) -> str:
    """Returns what is an object's MD5, unless it was uploaded in parts or is encrypted."""
    found = re.fullmatch(r'"?([0-9a-f]{32})"?', str(now.version))
    return found[1] if found else ""


def _md5(path: str) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    with store.open(path) as file:
        while block := file.read(_BLOCK_BYTES):
            check_cancelled()
            digest.update(block)
    return digest.hexdigest()


def _probe(files: Files, probes: Sequence[tuple[int, int]]) -> list[int]:
    """Returns the CRC of each pair of a file and the number of a probe."""
    numbers, places = np.array(probes, np.int64).reshape(-1, 2).T
    whole = np.array(files.sizes, np.int64)[numbers]
    sizes = np.minimum(whole, _PROBE_BYTES)
    return files.crcs(numbers, (whole - sizes) * places // (_PROBES - 1), sizes)


class Index:
    """The index of some files: at the path `given`, or else in `folder` if there is one there.

    By default `folder` is the one that holds all the files. Nothing is read until it is needed.
    An index changes only the speed, so one that was not asked for and cannot be used is passed
    over with a warning, as are the sections of files that have changed.
    """

    def __init__(
        self,
        files: Files,
        given: Path | None,
        resources: Resources,
        folder: Path | None = None,
    ) -> None:
        self.files, self.resources = files, resources
        self._probed: set[str] = set()
        if not isinstance(given, (str, os.PathLike, type(None))):
            raise ConfigError(f"index is {given!r:.80}; give the path of one, or None.")
        self.given = None if given is None else absolute(given)
        # Not `commonpath`, which would drop a slash of "gs://".
        common = os.path.dirname(os.path.commonprefix(files.paths))  # noqa: RUF071
        self.folder = common if folder is None else absolute(folder)
        self._opened: PerProcess[_Opened | None] = PerProcess()
        self._names: PerProcess[list[str | None]] = PerProcess()

    def only(self, numbers: Sequence[int]) -> Index:
        """Returns the index of some of the files, with what has been read of it."""
        twin, names = copy.copy(self), self._names.get(self._matched)
        twin.files, twin._names = self.files.only(numbers), PerProcess()
        twin._names.get(lambda: [names[number] for number in numbers])
        return twin

    def _path(self, given: str | None) -> str:
        if given is None:
            return os.path.join(self.folder, NAME)
        is_file = is_remote(given) and given.endswith(".index")  # This spares a request.
        return given if is_file or not store.is_folder(given) else os.path.join(given, NAME)

    @property
    def _owner(self) -> str:
        return "/" + _hash("/".join(sorted(map(os.path.basename, self.files.paths))))

    def _open(self) -> _Opened | None:
        path = self._path(self.given)
        try:
            if rebuilding.get():
                return None
            return _Opened(path, self.resources)
        except (ConfigError, DataError) as error:
            if self.given is not None and not store.exists(path):
                raise DataError(
                    f"There is no index at {path}. Write it with `tfinputs index TARGET "
                    f"--out={path}`, or leave `index` out."
                ) from None
            if self.given is not None:
                raise
            if isinstance(error, (ConfigError, _Unusable)):
                log.warning("%s Going on without it.", error)
            return None  # There is none, or none that this user may read.

    def _arrays(self, keys: Sequence[tuple[str, str | None]]) -> list[Arrays | None]:
        if (opened := self._opened.get(self._open)) is None:
            return [None] * len(keys)
        wanted = {key: opened.sections[key] for key in keys if key in opened.sections}
        try:
            found = dict(zip(wanted, opened.arrays(list(wanted.values())), strict=True))
        except _Unusable as error:
            if self.given is not None:
                raise
            log.warning("%s Going on without it.", error)
            found = {}
        return [found.get(key) for key in keys]

    def find(self, kind: str) -> list[Arrays | None]:
        """Returns each file's section of a kind, or None where the index has none that fits it."""
        return self._arrays([(kind, name) for name in self._names.get(self._matched)])

    def doubtful(self) -> list[int]:
        """Returns the files that fit their entries only as far as their sizes and probes show."""
        self._names.get(self._matched)
        return [file for file, path in enumerate(self.files.paths) if path in self._probed]

    def section(self, kind: str) -> Arrays | None:
        """Returns a section that belongs to no one file, if there is one."""
        return self._arrays([(kind, self._owner)])[0]

    def gather(self, kind: str, offsets: np.ndarray, sizes: Any) -> np.ndarray:
        """Returns ranges of a section of plain bytes end to end. The caller must verify them."""
        opened = self._opened.get(self._open)
        assert opened is not None
        start = opened.start + opened.sections[kind, self._owner].offset
        return opened.file.gather(0, start + np.asarray(offsets, np.int64), sizes)

    def stale(self, path: str) -> DataError:
        """Returns the error for data that turns out to differ from what the index says."""
        return DataError(
            f"{path} has changed since the index {self._path(self.given)} was made. {_REBUILD}."
        )

    def _matched(self) -> list[str | None]:
        """Returns the name of each file's entry, or None if it has none or has changed."""
        paths = self.files.paths
        if not paths or (opened := self._opened.get(self._open)) is None:
            return [None] * len(paths)
        by_name = collections.defaultdict(list)
        for entry in opened.entries.values():
            by_name[os.path.basename(entry.name)].append(entry)
        entries: dict[int, _Entry] = {}
        for file, path in enumerate(paths):
            if alike := by_name[os.path.basename(path)]:
                entries[file] = max(alike, key=functools.partial(_likeness, path))
        changed, probed = self._changed(entries)
        if self.given is not None and len(changed) == len(entries):
            raise DataError(
                f"The index {opened} was made for other data than {paths[0]}, or that has changed "
                f"since. {_REBUILD} with --out={opened}, or leave `index` out."
            )
        if changed:
            log.warning("%s Going on without it there.", self.stale(paths[min(changed)]))
        self._probed = {paths[file] for file in probed - changed}
        return [
            entries[file].name if file in entries and file not in changed else None
            for file in range(len(paths))
        ]

    def _etags_are_md5(self) -> bool:
        """Returns whether ETags that all differ from the MD5s show change, and not encryption."""
        opened = self._opened.get(self._open)
        assert opened is not None
        own = opened.file.identities[0]
        if _etag_as_md5(own) and own.size <= _WITNESS_BYTES:
            return _etag_as_md5(own) == _md5(own.path)
        return len(self.files.paths) == 1  # Many files hardly all change, and keep their sizes.

    def _changed(self, entries: dict[int, _Entry]) -> tuple[set[int], set[int]]:
        """Returns the files that differ from their entries, and those that were only probed."""
        seen = self.files.identities
        changed = {file for file, entry in entries.items() if entry.size != seen[file].size}
        summed = {file for file, e in entries.items() if e.md5 == _etag_as_md5(seen[file]) != ""}
        copies, whole, left = [], [], _SUMMED_BYTES
        etags_are_md5 = functools.cache(lambda: bool(summed) or self._etags_are_md5())
        for file in sorted(entries.keys() - changed - summed, key=lambda f: -seen[f].changed):
            now, then = seen[file], entries[file]
            here = then.place == _hash(now.path)
            if here and now.version and (now.version, now.changed) == (then.version, then.changed):
                continue
            rewritten = here and now.version != then.version
            if not is_remote(now.path) and then.md5 and (rewritten or now.size <= left):
                whole.append(file)
                left -= now.size
            elif rewritten or (then.md5 and _etag_as_md5(now) and etags_are_md5()):
                changed.add(file)
            else:
                copies.append(file)

        def differs(file: int) -> bool:
            def build() -> Arrays:
                return {"md5": np.array([_md5(seen[file].path)])}

            known = cache.cached_arrays(self.resources, "md5-v1", seen[file], build)
            return known["md5"][0] != entries[file].md5

        def failing(probes: Sequence[tuple[int, int]]) -> set[int]:
            found = zip(probes, _probe(self.files, probes), strict=True)
            return {file for (file, i), crc in found if crc != entries[file].probes[i]}

        wrong = parallel_map(differs, whole, thread_count(self.resources))
        changed |= {file for file, is_wrong in zip(whole, wrong, strict=True) if is_wrong}
        every = [(file, i) for file in copies for i in range(_PROBES)]
        few = every[:_PROBES] + every[2 * _PROBES - 1 :: _PROBES][:_PROBED_OBJECTS]
        if changed or self.files.store.is_local or failing(few):
            changed |= failing(every)
        return changed, set(copies)

    def _entries(self, files: Sequence[int], folder: str) -> dict[int, _Entry]:
        crcs = iter(_probe(self.files, [(file, i) for file in files for i in range(_PROBES)]))
        probes = {file: [next(crcs) for _ in range(_PROBES)] for file in files}

        def one(file: int) -> _Entry:
            path, size, version, changed = now = self.files.identities[file]
            md5 = _etag_as_md5(now) if is_remote(path) else _md5(path)
            if not is_remote(path):
                self.files.check_unchanged(file)
            inside = path.removeprefix(os.path.join(folder, ""))
            name = inside if inside != path else "/".join(path.split("/")[-3:]).lstrip("/")
            bar.update(size)
            return _Entry(name, size, _hash(path), version, changed, md5, probes[file])

        with progress("Summing files", sum(self.files.sizes[file] for file in files), "B") as bar:
            found = parallel_map(one, files, thread_count(self.resources))
        if len({entry.name for entry in found}) < len({self.files.paths[f] for f in files}):
            raise ConfigError(
                "Some of these files can be told apart only by distant folders. Index them "
                f"separately, or give `out` a path in {self.folder}."
            )
        return dict(zip(files, found, strict=True))

    def write(self, sections: Iterable[Section], out: Path | None = None) -> str:
        """Adds `sections` to the index at `out`, or else where it is looked for. Returns its path.

        What that index holds of other files, and of other kinds, stays.
        """
        path = self._path(self.given if out is None else absolute(out))
        folder, spooled = os.path.dirname(path), []
        _existing(path)  # A file that may not be replaced is refused before the work is done.
        with atomic.explained(path), contextlib.ExitStack() as stack:
            if not is_remote(path):
                os.makedirs(folder, exist_ok=True)
            spool = stack.enter_context(
                tempfile.TemporaryFile(dir=None if is_remote(path) else folder)
            )
            for kind, data, file in sections:
                start, crc = spool.tell(), 0
                for piece in [_packed(data)] if isinstance(data, dict) else data:
                    spool.write(piece)
                    crc = zlib.crc32(piece, crc)
                spooled.append((kind, file, start, spool.tell() - start, crc))
            entries = self._entries(
                sorted({row[1] for row in spooled if row[1] is not None}), folder
            )
            owners: dict[int | None, str] = {file: e.name for file, e in entries.items()}
            added = [
                _Stored(kind, owners.get(file, self._owner), *rest) for kind, file, *rest in spooled
            ]
            if not is_remote(path):  # Another split may be indexed at the same time.
                stack.enter_context(atomic.locked(folder))
            # A link beside the data may lead to the index of the folder that this one copies.
            with store.writing(path, follow_link=bool(out or self.given)) as target:
                if not is_remote(path) and self.files.paths and self.files.store.is_local:
                    os.fchmod(target.fileno(), os.stat(self.files.paths[0]).st_mode & 0o666)
                _merge(_existing(path), list(entries.values()), added, spool, target)
        self._opened, self._names = PerProcess(), PerProcess()
        return path


def names_in(folder: str) -> list[str]:
    """Returns the files that a folder's index knows there, for a folder that cannot be listed."""
    is_there = store.exists(path := os.path.join(folder, NAME), denied_ok=True)
    return sorted(name for name in _Opened(path).entries if "/" not in name) if is_there else []


def _existing(path: str) -> _Opened | None:
    with contextlib.suppress(_Unusable):
        return _Opened(path) if store.exists(path) else None
    return None


def _merge(
    old: _Opened | None,
    entries: Sequence[_Entry],
    added: Sequence[_Stored],
    spool: IO[bytes],
    target: IO[bytes],
) -> None:
    """Writes an index of the sections `added`, which lie in `spool`, and of what stays of `old`."""
    files = dict(old.entries) if old else {}

    def is_same(then: _Entry, now: _Entry) -> bool:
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
            for at in range(0, stored.size, _BLOCK_BYTES):
                target.write(file.read(min(_BLOCK_BYTES, stored.size - at)))
