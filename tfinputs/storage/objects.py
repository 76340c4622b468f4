"""The store for `s3://`, `gs://`, `https://` and `http://`."""

from __future__ import annotations

import collections
import contextlib
import errno
import fnmatch
import functools
import glob
import io
import os
import shutil
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import IO, Any, TypeVar

import numpy as np

from tfinputs.errors import ConfigError, DataError
from tfinputs.resources import Resources
from tfinputs.storage import clients, transfers
from tfinputs.storage.clients import Client
from tfinputs.storage.interface import Stat, Store
from tfinputs.storage.paths import Path, is_remote, is_web, listed_once, listings
from tfinputs.storage.ranges import Check, Gather, Ranges

T = TypeVar("T")

_GAP = 2**16  # Ranges this near are one request, which costs about as much as these bytes.
_PIECE = 2**22  # The most in one request. One connection is slower than the network.
_FIRST_WINDOW, _LAST_WINDOW = 2**16, 2**24  # What an open file reads ahead.
_MOST_COPIED = 5 * 2**30  # S3 copies no larger object in one request.
_WORTH_LISTING = 32  # Objects of one folder.


def check_writable(path: str) -> None:
    if is_web(path):
        raise ConfigError(f"{path} is on a web server. Write to a folder, s3:// or gs://.")


def _each(
    paths: Sequence[str], request: Callable[[Client, str], Awaitable[T]], size: int = 0
) -> list[T]:
    """Returns the results of a request for each path, all made together."""
    results: dict[str, T] = {}

    async def one(client: Client, path: str) -> None:
        results[path] = await request(client, path)

    find = clients.finder()
    found = [(find(path), path) for path in dict.fromkeys(paths)]
    if len(found) == 1:  # It need not queue behind a job's reads.
        transfers.run(one(*found[0]))
    else:
        transfers.run_all([(c, size, functools.partial(one, c, p)) for c, p in found], Resources())
    return [results[path] for path in paths]


def _joined(wanted: Ranges, files: Sequence[Stat]) -> Iterator[tuple[int, int, int, list[Any]]]:
    """Yields the file, start and end of each request, and each (offset, size, place) in it."""
    file, start, end, parts = -1, 0, 0, list[Any]()
    rows = np.transpose(wanted)[np.lexsort((wanted.offsets, wanted.files))].tolist()
    for number, offset, size, place in rows:
        stop = min(offset + size, files[number].size) if offset >= 0 else offset
        for first in range(offset, stop, _PIECE):
            last = min(first + _PIECE, stop)
            if number != file or not start <= first <= end + _GAP or last - start > _PIECE:
                if parts:
                    yield file, start, end, parts
                file, start, end, parts = number, first, last, []
            end = max(end, last)
            parts.append((first - start, last - first, place + first - offset))
    if parts:
        yield file, start, end, parts


class ObjectStore(Store):
    """Buckets and web servers, through obstore. A web server has files, but no folders."""

    concurrency = 64

    def _listed(self, folders: Sequence[str]) -> list[dict[str, Stat | None]]:
        known = listings.get({})
        new = [f for f in folders if f not in known and not is_web(f)]
        known.update(zip(new, _each(new, Client.list), strict=True))
        return [known.get(folder, {}) for folder in folders]

    def stat(self, path: str) -> Stat:
        return self.stat_all([path])[0]

    def stat_all(self, paths: Sequence[str]) -> list[Stat]:
        with listed_once():
            counts = collections.Counter(map(os.path.dirname, paths))
            with contextlib.suppress(OSError):  # Objects may be readable, and their folder not.
                self._listed([folder for folder in counts if counts[folder] >= _WORTH_LISTING])
            found = {path: _known(path) for path in paths}
            others = [path for path in found if not found[path]]
            for path, stat in zip(others, _each(others, Client.stat), strict=True):
                found[path] = listings.get()[path,] = stat
            return [found[path] for path in paths]

    def exists(self, path: str) -> bool:
        folder, name = os.path.split(path := path.rstrip("/"))
        if (names := listings.get({}).get(folder)) is not None:
            return name in names
        return self._is_object(path) or bool(self._listed([path])[0])

    def _is_object(self, path: str) -> bool:
        try:
            return path.count("/") > 2 and bool(self.stat(path))
        except OSError as error:
            if error.errno != errno.ENOENT:
                raise
        return False

    def is_folder(self, path: str) -> bool:
        folder, name = os.path.split(path := path.rstrip("/"))
        if (names := listings.get({}).get(folder)) is not None:
            return names.get(name, False) is None
        return not ((stat := _known(path)) and stat.size) and bool(self.list_folder(path))

    def list_folder(self, folder: str) -> list[str]:
        try:
            return list(self._listed([folder.rstrip("/")])[0])
        except OSError as error:
            if error.errno == errno.EACCES:  # Objects may be readable, and their folder not.
                with contextlib.suppress(OSError):
                    if self._is_object(folder):
                        return []
            raise

    def glob(self, pattern: str) -> list[str]:
        if is_web(pattern) and glob.has_magic(pattern):
            raise ConfigError(
                f"{pattern}: a web server lists no files. Give a list of URLs, or name@N."
            )
        parts = pattern.rstrip("/").split("/")
        plain = next((i for i, p in enumerate(parts) if i > 2 and glob.has_magic(p)), None)
        if plain is None:
            return [pattern] if self.exists(pattern) else []
        found: list[str] = []
        level = [("/".join(parts[:plain]), parts[plain:])]
        while level:  # Each folder that is left to list, with what is left of the pattern.
            listed, below = self._listed([folder for folder, _ in level]), []
            for (folder, rest), names in zip(level, listed, strict=True):
                while rest[0] == "**":
                    below += [
                        (f"{folder}/{n}", rest) for n in _matching(names, "*") if not names[n]
                    ]
                    rest = rest[1:] or ["*"]
                for name in _matching(names, rest[0]):
                    if len(rest) == 1:
                        found.append(f"{folder}/{name}")
                    elif names[name] is None:
                        below.append((f"{folder}/{name}", rest[1:]))
            level = below
        return list(dict.fromkeys(found))

    def open(self, path: str) -> IO[bytes]:
        return io.BufferedReader(_Reader(self, self.stat(path)))

    def gather(self, files: Sequence[Stat], resources: Resources) -> Gather:
        client = functools.cache(clients.finder())
        sizes = np.array([file.size for file in files])

        def fill(wanted: Ranges, out: np.ndarray, check: Check) -> np.ndarray:
            memory = out.data

            async def fetch(file: int, start: int, end: int, parts: list[Any]) -> None:
                path = files[file].path
                now, data = await client(path).read(path, start, end)
                check(file, now.size, now.version)
                if len(body := memoryview(data)) != end - start:
                    raise OSError(errno.EIO, "the server sent part of a range", path)
                for offset, size, place in parts:
                    # NumPy releases the GIL, which is worth its cost only for a long copy.
                    target = out if size > _GAP else memory
                    target[place : place + size] = body[offset : offset + size]

            jobs = [
                (client(files[job[0]].path), job[2] - job[1], functools.partial(fetch, *job))
                for job in _joined(wanted, files)
            ]
            transfers.run_all(jobs, resources)
            there = np.where(wanted.offsets < 0, 0, sizes[wanted.files] - wanted.offsets)
            return np.clip(there, 0, wanted.sizes)

        return fill

    def copy_into(self, folder: str, files: list[str], like: Path | None) -> None:
        check_writable(folder)
        sources = {os.path.join(folder, os.path.basename(file)): file for file in files}
        remote = {file: path for path, file in sources.items() if is_remote(file) and file != path}
        for file, size, *_ in self.stat_all(list(remote)):
            if size > _MOST_COPIED or file.split("/")[:3] != folder.split("/")[:3]:
                del sources[remote[file]]
                with self.writing(remote[file], False) as partial, open(partial, "wb") as copy:
                    shutil.copyfileobj(self.open(file), copy, _LAST_WINDOW)

        def send(client: Client, path: str) -> Awaitable[None]:
            return (client.copy if is_remote(sources[path]) else client.upload)(sources[path], path)

        _each([path for path in sources if path != sources[path]], send, _PIECE)
        listings.get({}).clear()

    def remove(self, path: str) -> None:
        check_writable(path)
        folders, files = [path.rstrip("/")], []
        while folders:
            listed = zip(folders, self._listed(folders), strict=True)
            found = {f"{folder}/{n}": stat for folder, names in listed for n, stat in names.items()}
            files += [name for name in found if found[name]]
            folders = [name for name in found if not found[name]]
        listings.get({}).clear()
        _each(files or [path], Client.delete)


def _known(path: str) -> Any:
    """Returns an object's `Stat`, if it was seen within `listed_once`."""
    known, (folder, name) = listings.get({}), os.path.split(path)
    return known.get(folder, {}).get(name) or known.get((path,))


def _matching(names: dict[str, Stat | None], pattern: str) -> list[str]:
    """As on a disk, only a pattern that begins with a dot matches a name that does."""
    return [name for name in fnmatch.filter(names, pattern) if name[0] != "." or pattern[0] == "."]


class _Reader(io.RawIOBase):
    """An object as a file. It reads further ahead the longer it is read in order."""

    def __init__(self, store: ObjectStore, pinned: Stat) -> None:
        self.name, self._pinned = pinned.path, pinned
        self._fill = store.gather([pinned], Resources())
        self._position, self._start, self._window = 0, 0, np.empty(0, np.uint8)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._pinned.size)[whence]) < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), self.name)
        self._position = position
        return position

    def readall(self) -> bytes:
        return self.read(max(self._pinned.size - self._position, 0))

    def readinto(self, buffer: Any) -> int:
        out = np.frombuffer(buffer, np.uint8)[: max(self._pinned.size - self._position, 0)]
        offset = self._position - self._start
        held = self._window[offset:][: len(out)] if offset >= 0 else out[:0]
        out[: len(held)] = held
        if needed := len(out) - len(held):
            in_order = 0 <= offset <= len(self._window) + _FIRST_WINDOW
            ahead = min(max(2 * len(self._window) * in_order, _FIRST_WINDOW), _LAST_WINDOW)
            start = self._position + len(held)
            window = np.empty(min(max(needed, ahead), self._pinned.size - start), np.uint8)
            self._fill(Ranges(*np.array([[0], [start], [len(window)], [0]])), window, self._check)
            out[len(held) :] = window[:needed]
            self._start, self._window = start, window
        self._position += len(out)
        return len(out)

    def _check(self, file: int, size: int, version: int | str) -> None:
        if (size, version) != self._pinned[1:3]:
            raise DataError(
                f"{self.name} changed while it was being read. Finish writing it, then start the "
                "job again."
            )
