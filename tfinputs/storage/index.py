"""The shared index: one file, kept with the data, of what would otherwise take a scan to learn."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import copy
import functools
import os
import tempfile
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfinputs._process import PerProcess, log
from tfinputs.errors import ConfigError, DataError
from tfinputs.resources import Resources
from tfinputs.spec import Arrays
from tfinputs.storage import atomic, store
from tfinputs.storage.files import Files
from tfinputs.storage.index_file import (
    REBUILD,
    Entry,
    Opened,
    Stored,
    Unusable,
    existing,
    merge,
    packed,
)
from tfinputs.storage.index_staleness import changed_files, entries_of, likeness, short_hash
from tfinputs.storage.paths import Path, Paths, absolute, is_remote

NAME = "tfinputs.index"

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


class Index:
    """The index of some files: at the path `given`, or else in `folder` if there is one there.

    By default `folder` is the one that holds all the files. Nothing is read until it is needed.
    An index changes only the speed, so one that was not asked for and cannot be used is passed
    over with a warning, as are the sections of files that have changed.
    """

    def __init__(
        self,
        files: Files | Paths,
        given: Path | None = None,
        resources: Resources | None = None,
        folder: Path | None = None,
    ) -> None:
        if isinstance(files, (str, os.PathLike)):
            files = [files]
        self.resources = resources or Resources()
        self.files = files if isinstance(files, Files) else Files(files, resources=resources)
        self._probed: set[str] = set()
        if not isinstance(given, (str, os.PathLike, type(None))):
            raise ConfigError(f"index is {given!r:.80}; give the path of one, or None.")
        self.given = None if given is None else absolute(given)
        # Not `commonpath`, which would drop a slash of "gs://".
        common = os.path.dirname(os.path.commonprefix(self.files.paths))  # noqa: RUF071
        self.folder = common if folder is None else absolute(folder)
        self._opened: PerProcess[Opened | None] = PerProcess()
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
        return "/" + short_hash("/".join(sorted(map(os.path.basename, self.files.paths))))

    def _open(self) -> Opened | None:
        path = self._path(self.given)
        try:
            if rebuilding.get():
                return None
            return Opened(path, self.resources)
        except (ConfigError, DataError) as error:
            if self.given is not None and not store.exists(path):
                raise DataError(
                    f"There is no index at {path}. Write it with `tfinputs index TARGET "
                    f"--out={path}`, or leave `index` out."
                ) from None
            if self.given is not None:
                raise
            if isinstance(error, (ConfigError, Unusable)):
                log.warning("%s Going on without it.", error)
            return None  # There is none, or none that this user may read.

    def _arrays(self, keys: Sequence[tuple[str, str | None]]) -> list[Arrays | None]:
        if (opened := self._opened.get(self._open)) is None:
            return [None] * len(keys)
        wanted = {key: opened.sections[key] for key in keys if key in opened.sections}
        try:
            found = dict(zip(wanted, opened.arrays(list(wanted.values())), strict=True))
        except Unusable as error:
            if self.given is not None:
                raise
            log.warning("%s Going on without it.", error)
            found = {}
        return [found.get(key) for key in keys]

    def find(self, kind: str, *, doubtful: bool = False) -> list[Arrays | None]:
        """Returns each file's section of a kind, or None where the index has none that fits it.

        A caller that itself notices a changed file may ask for those of `doubtful` files too.
        """
        names, unsure = self._names.get(self._matched), set(() if doubtful else self.doubtful())
        return self._arrays([(kind, None if i in unsure else n) for i, n in enumerate(names)])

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
            f"{path} has changed since the index {self._path(self.given)} was made. {REBUILD}."
        )

    def _matched(self) -> list[str | None]:
        """Returns the name of each file's entry, or None if it has none or has changed."""
        paths = self.files.paths
        if not paths or (opened := self._opened.get(self._open)) is None:
            return [None] * len(paths)
        by_name = collections.defaultdict(list)
        for entry in opened.entries.values():
            by_name[os.path.basename(entry.name)].append(entry)
        entries: dict[int, Entry] = {}
        for file, path in enumerate(paths):
            if alike := by_name[os.path.basename(path)]:
                entries[file] = max(alike, key=functools.partial(likeness, path))
        changed, probed = changed_files(opened, self.files, entries, self.resources)
        if self.given is not None and len(changed) == len(entries):
            raise DataError(
                f"The index {opened} was made for other data than {paths[0]}, or that has changed "
                f"since. {REBUILD} with --out={opened}, or leave `index` out."
            )
        if changed:
            log.warning("%s Going on without it there.", self.stale(paths[min(changed)]))
        self._probed = {paths[file] for file in probed - changed}
        return [
            entries[file].name if file in entries and file not in changed else None
            for file in range(len(paths))
        ]

    def write(
        self, sections: Iterable[tuple[str, Any, int | None]], out: Path | None = None
    ) -> str:
        """Adds `sections` to the index at `out`, or else where it is looked for. Returns its path.

        What that index holds of other files, and of other kinds, stays.
        """
        path = self._path(self.given if out is None else absolute(out))
        folder, spooled = os.path.dirname(path), []
        existing(path)  # A file that may not be replaced is refused before the work is done.
        with atomic.explained(path), contextlib.ExitStack() as stack:
            if not is_remote(path):
                os.makedirs(folder, exist_ok=True)
            spool = stack.enter_context(
                tempfile.TemporaryFile(dir=None if is_remote(path) else folder)
            )
            for kind, data, file in sections:
                start, crc = spool.tell(), 0
                for piece in [packed(data)] if isinstance(data, dict) else data:
                    spool.write(piece)
                    crc = zlib.crc32(piece, crc)
                spooled.append((kind, file, start, spool.tell() - start, crc))
            numbers = sorted({row[1] for row in spooled if row[1] is not None})
            entries = entries_of(self.files, numbers, folder, self.resources)
            owners: dict[int | None, str] = {file: e.name for file, e in entries.items()}
            added = [
                Stored(kind, owners.get(file, self._owner), *rest) for kind, file, *rest in spooled
            ]
            if not is_remote(path):  # Another split may be indexed at the same time.
                stack.enter_context(atomic.locked(folder))
            # A link beside the data may lead to the index of the folder that this one copies.
            with store.writing(path, follow_link=bool(out or self.given)) as target:
                if not is_remote(path) and self.files.paths and self.files.store.is_local:
                    os.fchmod(target.fileno(), os.stat(self.files.paths[0]).st_mode & 0o666)
                merge(existing(path), list(entries.values()), added, spool, target)
        self._opened, self._names = PerProcess(), PerProcess()
        return path


def names_in(folder: str) -> list[str]:
    """Returns the files that a folder's index knows there, for a folder that cannot be listed."""
    is_there = store.exists(path := os.path.join(folder, NAME), denied_ok=True)
    return sorted(name for name in Opened(path).entries if "/" not in name) if is_there else []
