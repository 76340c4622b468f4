"""The one interface to files, local or remote.

Call the functions at the end of this module. Each normalizes its path, hands it to the `Store`
for its scheme, and turns that store's OSError into an error that names the file and a remedy.
"""

from __future__ import annotations

import builtins
import contextlib
import errno
import glob as globbing
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import IO, NamedTuple, Protocol

import numpy as np

from tfinputs._process import parallel_map
from tfinputs._tf import tf
from tfinputs.errors import DataError
from tfinputs.storage import atomic, ranges
from tfinputs.storage.paths import Path, is_remote, normalized


class Stat(NamedTuple):
    """A file at one moment. Caches of its contents are keyed by this."""

    path: str
    size: int
    version: int | str  # Moves at each write: an mtime or an ETag. 0 if the store has neither.
    # A local file's ctime, since `cp -p` and rsync keep the mtime. Reads do not compare it,
    # because a chmod or a new link moves it too.
    changed: int = 0


class Store(Protocol):
    """One kind of file system. Its methods take normalized paths, and run under `os_errors`."""

    is_local: bool = False  # Whether small reads are cheap, and libraries can open its paths.
    concurrency: int = 16  # How many requests are worth making at once.

    def stat(self, path: str) -> Stat: ...
    def exists(self, path: str) -> bool: ...
    def is_folder(self, path: str, /) -> bool: ...
    def list_folder(self, folder: str, /) -> list[str]: ...
    def glob(self, pattern: str) -> list[str]: ...
    def open(self, path: str) -> IO[bytes]: ...
    def copy_into(self, folder: str, files: list[str], like: Path | None) -> None: ...
    def remove(self, path: str) -> None: ...

    def os_errors(self) -> AbstractContextManager[None]:
        """Returns a context in which the errors of this store's library become OSError."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def writing(self, path: str, follow_link: bool) -> Iterator[str]:
        """Yields a local file to write, and then uploads it. An object appears only when whole."""
        with tempfile.TemporaryDirectory() as folder:
            yield (partial := os.path.join(folder, os.path.basename(path)))
            copy_into(os.path.dirname(path), [partial])

    def stat_all(self, paths: Sequence[str]) -> list[Stat]:
        """Like `stat` of each path. A store whose listings hold sizes can use one listing."""
        return parallel_map(stat, paths, self.concurrency)

    def gather(self, paths: Sequence[str]) -> ranges.Gather:
        """Returns the function that reads ranges of these files. It may keep the files open."""

        def fill(wanted: ranges.Ranges, out: np.ndarray, check: ranges.Check) -> np.ndarray:
            def one(row: tuple[int, int, int, int]) -> int:
                file, offset, size, start = row
                with open(paths[file]) as opened:
                    opened.seek(offset)
                    data = opened.read(size)
                out[start : start + len(data)] = np.frombuffer(data, np.uint8)
                return len(data)

            done = parallel_map(one, np.transpose(wanted).tolist(), self.concurrency)
            for file in np.unique(wanted.files).tolist():
                check(file, *stat(paths[file])[1:3])
            return np.array(done)

        return fill


class LocalStore(Store):
    """Disks and mounts of this machine."""

    is_local = True
    concurrency = 1

    exists = staticmethod(os.path.exists)
    is_folder = staticmethod(os.path.isdir)
    list_folder = staticmethod(os.listdir)

    def stat(self, path: str) -> Stat:
        status = os.stat(path)
        return Stat(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def glob(self, pattern: str) -> list[str]:
        # `glob` takes a folder that it cannot list for an empty one, which would lose its rows.
        parent = pattern
        while globbing.has_magic(parent):
            parent, name = os.path.split(parent)
            if globbing.has_magic(name) and not parent.endswith("**"):
                folders = os.path.join(parent, "**/") if name == "**" else parent or os.curdir
                for folder in globbing.glob(folders, recursive=True):
                    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                        if "lost+found" not in folder:
                            os.listdir(folder)
        return globbing.glob(pattern, recursive=True)

    def open(self, path: str) -> IO[bytes]:
        return builtins.open(path, "rb")

    def writing(self, path: str, follow_link: bool) -> AbstractContextManager[str]:
        return atomic.writing(path, follow_link=follow_link)

    def copy_into(self, folder: str, files: list[str], like: Path | None) -> None:
        os.makedirs(folder, exist_ok=True)
        with atomic.scratch(folder) as inside:
            partial = os.path.join(inside, "copy")
            for file in files:
                target = os.path.join(folder, os.path.basename(file))
                if os.path.exists(target) and os.path.samefile(file, target):
                    continue
                try:
                    os.link(os.path.realpath(file), partial)
                except OSError:
                    shutil.copy(file, partial)
                atomic.install(partial, target, like=like)

    def remove(self, path: str) -> None:
        (shutil.rmtree if os.path.isdir(path) else os.remove)(path)

    def gather(self, paths: Sequence[str]) -> ranges.Gather:
        return ranges.OpenFiles(paths).fill


class GFileStore(Store):
    """Whatever `tf.io.gfile` can reach."""

    @contextlib.contextmanager
    def os_errors(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            raise OSError(errno.EIO, error.message) from None

    def stat(self, path: str) -> Stat:
        status = tf.io.gfile.stat(path)
        return Stat(path, status.length, status.mtime_nsec)

    def exists(self, path: str) -> bool:
        return tf.io.gfile.exists(path)

    def is_folder(self, path: str) -> bool:
        return tf.io.gfile.isdir(path)

    def list_folder(self, folder: str) -> list[str]:
        return [name.rstrip("/") for name in tf.io.gfile.listdir(folder)]

    def glob(self, pattern: str) -> list[str]:
        with contextlib.suppress(tf.errors.NotFoundError):
            return tf.io.gfile.glob(pattern)
        return []

    def open(self, path: str) -> IO[bytes]:
        return tf.io.gfile.GFile(path, "rb")

    def copy_into(self, folder: str, files: list[str], like: Path | None) -> None:
        tf.io.gfile.makedirs(folder)
        for file in files:
            tf.io.gfile.copy(file, os.path.join(folder, os.path.basename(file)), overwrite=True)

    def remove(self, path: str) -> None:
        (tf.io.gfile.rmtree if tf.io.gfile.isdir(path) else tf.io.gfile.remove)(path)


_LOCAL, _REMOTE = LocalStore(), GFileStore()


def of(*paths: Path) -> Store:
    """Returns the store of these paths: the remote one, if only some are local."""
    return _REMOTE if any(is_remote(normalized(path)) for path in paths) else _LOCAL


def is_io_error(error: BaseException | None) -> bool:
    """Returns whether the system failed to read. Seeking to a damaged offset does not count."""
    return isinstance(error, OSError) and error.errno not in (None, errno.EINVAL, errno.EOVERFLOW)


def unreadable(path: str, why: str | None, verb: str = "read") -> DataError:
    """Returns the error for a failure that may pass, and so is never skipped or cached."""
    return DataError(f"Cannot {verb} {path}: {why}. Check the path, its permissions and its disk.")


@contextlib.contextmanager
def _reaching(path: Path, verb: str = "read") -> Iterator[tuple[Store, str]]:
    path = normalized(path)
    try:
        with of(path).os_errors():
            yield of(path), path
    except OSError as error:
        raise unreadable(error.filename or path, error.strerror or str(error), verb) from None


def stat(path: Path) -> Stat:
    with _reaching(path) as (store, path):
        return store.stat(path)


def exists(path: Path) -> bool:
    with _reaching(path) as (store, path):
        return store.exists(path)


def is_folder(path: Path) -> bool:
    with _reaching(path) as (store, path):
        return store.is_folder(path)


def list_folder(folder: Path, *, denied_ok: bool = False) -> list[str]:
    """Returns the sorted names in a folder; none if it is no folder, or closed and `denied_ok`."""
    ignored = (FileNotFoundError, PermissionError) if denied_ok else (FileNotFoundError,)
    with _reaching(folder, "list") as (store, folder), contextlib.suppress(*ignored):
        return sorted(store.list_folder(folder)) if store.is_folder(folder) else []
    return []


def glob(pattern: str) -> list[str]:
    """Returns the files and folders that match, in no particular order."""
    with _reaching(pattern, "list") as (store, pattern):
        return store.glob(pattern)


@contextlib.contextmanager
def open(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file for reading. An OSError in the block becomes a DataError that names it."""
    with _reaching(path) as (store, path), store.open(path) as file:
        yield file


def read_bytes(path: Path, *, most: int = 256 * 2**20) -> bytes:
    """Returns a whole file of metadata, or raises if it has more than `most` bytes."""
    with open(path) as file:
        data = file.read(most + 1)
    if len(data) > most:
        raise DataError(
            f"{path} is over {most:,} bytes, the limit for a file of its kind. Check the path."
        )
    return data


@contextlib.contextmanager
def writing(path: Path, *, follow_link: bool = True) -> Iterator[IO[bytes]]:
    """Yields a file to write, which becomes `path` whole or not at all, as in `atomic.writing`."""
    writer = of(path).writing(normalized(path), follow_link)
    with atomic.explained(path), writer as partial, builtins.open(partial, "wb") as file:
        yield file


def write_bytes(path: Path, data: bytes, *, follow_link: bool = True) -> None:
    with writing(path, follow_link=follow_link) as file:
        file.write(data)


def copy_into(folder: Path, files: Iterable[Path], *, like: Path | None = None) -> None:
    """Puts each complete file into `folder` too, by a hard link where the file system has them.

    A link of that name in `folder` is replaced, since the file behind it may be another dataset's.
    `like` is as for `atomic.install`.
    """
    with atomic.explained(folder), of(folder).os_errors():
        of(folder).copy_into(normalized(folder), list(map(normalized, files)), like)


def remove(path: Path) -> None:
    """Deletes a file, or a folder with all that it holds."""
    with atomic.explained(path), of(path).os_errors():
        of(path).remove(normalized(path))
