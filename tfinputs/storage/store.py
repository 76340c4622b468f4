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
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import IO

import numpy as np

from tfinputs._process import parallel_map
from tfinputs._tf import tf
from tfinputs.errors import DataError
from tfinputs.resources import Resources
from tfinputs.storage import atomic, ranges
from tfinputs.storage.interface import Stat as Stat
from tfinputs.storage.interface import Store as Store
from tfinputs.storage.objects import ObjectStore
from tfinputs.storage.paths import Path, is_remote, normalized


class LocalStore(Store):
    """Disks and mounts of this machine."""

    is_local = True
    concurrency = 1

    exists = staticmethod(os.path.exists)
    is_folder = staticmethod(os.path.isdir)

    def list_folder(self, folder: str) -> list[str]:
        return os.listdir(folder) if os.path.isdir(folder) else []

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

    def gather(self, files: Sequence[Stat], resources: Resources) -> ranges.Gather:
        return ranges.OpenFiles([file.path for file in files]).fill


class GFileStore(Store):
    """Any other scheme that `tf.io.gfile` can reach."""

    @contextlib.contextmanager
    def os_errors(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            raise OSError(errno.EIO, error.message) from None

    def stat(self, path: str) -> Stat:
        status = tf.io.gfile.stat(path)
        return Stat(path, status.length, status.mtime_nsec)

    def stat_all(self, paths: Sequence[str]) -> list[Stat]:
        return parallel_map(stat, paths, self.concurrency)

    def exists(self, path: str) -> bool:
        return tf.io.gfile.exists(path)

    def is_folder(self, path: str) -> bool:
        return tf.io.gfile.isdir(path)

    def list_folder(self, folder: str) -> list[str]:
        names = tf.io.gfile.listdir(folder) if tf.io.gfile.isdir(folder) else []
        return [name.rstrip("/") for name in names]

    def glob(self, pattern: str) -> list[str]:
        with contextlib.suppress(tf.errors.NotFoundError):
            return tf.io.gfile.glob(pattern)
        return []

    def open(self, path: str) -> IO[bytes]:
        return tf.io.gfile.GFile(path, "rb")

    def copy_into(self, folder: str, files: list[str], like: Path | None) -> None:
        tf.io.gfile.makedirs(folder)
        for file in files:
            # Not straight onto an old file, to which some file systems would append.
            tf.io.gfile.copy(file, partial := os.path.join(folder, f".{uuid.uuid4().hex}"))
            tf.io.gfile.rename(partial, os.path.join(folder, os.path.basename(file)), True)

    def remove(self, path: str) -> None:
        (tf.io.gfile.rmtree if tf.io.gfile.isdir(path) else tf.io.gfile.remove)(path)

    def gather(self, files: Sequence[Stat], resources: Resources) -> ranges.Gather:
        def fill(wanted: ranges.Ranges, out: np.ndarray, check: ranges.Check) -> np.ndarray:
            def one(row: tuple[int, int, int, int]) -> int:
                file, offset, size, start = row
                with open(files[file].path) as opened:
                    opened.seek(offset)
                    data = opened.read(size)
                out[start : start + len(data)] = np.frombuffer(data, np.uint8)
                return len(data)

            done = parallel_map(one, np.transpose(wanted).tolist(), self.concurrency)
            for file in np.unique(wanted.files).tolist():
                check(file, *stat(files[file].path)[1:3])
            return np.array(done)

        return fill


_LOCAL, _OBJECTS, _OTHERS = _STORES = LocalStore(), ObjectStore(), GFileStore()


def _number(path: str) -> int:
    return 1 if path.startswith(("s3://", "gs://", "https://", "http://")) else 2 * is_remote(path)


def of(*paths: Path) -> Store:
    """Returns the store of these paths: a remote one, if only some are local."""
    return _STORES[max((_number(normalized(path)) for path in paths), default=0)]


def is_io_error(error: BaseException | None) -> bool:
    """Returns whether the system failed to read. Seeking to a damaged offset does not count."""
    return isinstance(error, OSError) and error.errno not in (None, errno.EINVAL, errno.EOVERFLOW)


def unreadable(path: str, why: OSError | str | None, verb: str = "read") -> DataError:
    """Returns the error for a failure that may pass, and so is never skipped or cached."""
    remedy = getattr(why, "remedy", "Check the path, its permissions and its disk.")
    return DataError(f"Cannot {verb} {path}: {getattr(why, 'strerror', None) or why}. {remedy}")


@contextlib.contextmanager
def _reaching(
    path: Path, verb: str = "read", ignored: Sequence[int] = ()
) -> Iterator[tuple[Store, str]]:
    path = normalized(path)
    try:
        with of(path).os_errors():
            yield of(path), path
    except OSError as error:
        if error.errno not in ignored:
            raise unreadable(error.filename or path, error, verb) from None


def stat(path: Path) -> Stat:
    with _reaching(path) as (store, path):
        return store.stat(path)


def stat_all(paths: Sequence[str]) -> list[Stat]:
    """Like `stat` of each normalized path, with few requests."""
    found: dict[str, Stat] = {}
    for number in set(map(_number, paths)):
        own = [path for path in paths if _number(path) == number]
        with _reaching(own[0]) as (store, _):
            found.update(zip(own, store.stat_all(own), strict=True))
    return [found[path] for path in paths]


def gather(files: Sequence[Stat], resources: Resources) -> ranges.Gather:
    """Returns the function that reads ranges of these files, each from its own store."""
    numbers = np.array([_number(file.path) for file in files])
    fills = {number: _STORES[number].gather(files, resources) for number in set(numbers.tolist())}

    def fill(wanted: ranges.Ranges, out: np.ndarray, check: ranges.Check) -> np.ndarray:
        done = np.zeros_like(wanted.sizes)
        for number, one in fills.items():
            if (own := numbers[wanted.files] == number).any():
                done[own] = one(ranges.Ranges(*(column[own] for column in wanted)), out, check)
        return done

    return fills[numbers[0]] if len(fills) == 1 else fill


def exists(path: Path, *, denied_ok: bool = False) -> bool:
    """`denied_ok` is for optional files: a bucket that may not be listed says 403 for 404."""
    with _reaching(path, ignored=[errno.EACCES] * denied_ok) as (store, path):
        return store.exists(path)
    return False


def is_folder(path: Path) -> bool:
    with _reaching(path) as (store, path):
        return store.is_folder(path)


def list_folder(folder: Path, *, denied_ok: bool = False) -> list[str]:
    """Returns the sorted names in a folder; none if it is no folder, or closed and `denied_ok`."""
    ignored = [errno.ENOENT] * of(folder).is_local + [errno.EACCES] * denied_ok
    with _reaching(folder, "list", ignored) as (store, folder):
        return sorted(store.list_folder(folder))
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
