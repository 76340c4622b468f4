"""Writes a file whole or not at all, on a local disk. `store` does so for any path."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import itertools
import os
import platform
import re
import shutil
import stat
import time
from collections.abc import Iterator

from tfinputs._process import check_cancelled, log
from tfinputs.errors import DataError
from tfinputs.storage.paths import Path, local


class WriteError(DataError):
    """The system refused a write. Its `__context__` is the OSError."""


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turns the system's errors into a WriteError that names `path`."""
    try:
        yield
    except OSError as error:
        remedy = getattr(error, "remedy", "Check the path, its permissions and the free space.")
        raise WriteError(f"Cannot write {path}: {error.strerror or error}. {remedy}") from None


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = True, notice: str = "") -> Iterator[bool]:
    """Holds the lock of a local folder or `.lock` file, which a killed process gives up.

    Yields False if the file system has no locks. If the lock is taken, it logs `notice` and waits,
    or without `wait` raises BlockingIOError.
    """
    is_file = os.fspath(path).endswith(".lock") and not os.path.isdir(path)
    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW if is_file else os.O_DIRECTORY
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(path, flags, 0o666))
        for attempt in itertools.count():
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not wait:
                    raise
                if notice and not attempt:
                    log.warning("%s", notice)
                check_cancelled()  # Ctrl-C could not end a blocking call on a reader's thread.
                time.sleep(0.02)
            except OSError:
                yield False
                return
            else:  # Unlocked by hand, or a process forked meanwhile would keep the lock.
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
                yield True
                return


@contextlib.contextmanager
def scratch(folder: Path) -> Iterator[str]:
    """Yields a new, hidden and private folder inside the local `folder`, and then deletes it.

    It first deletes those that killed processes left there, which it knows by their free locks.
    """
    # A folder's lock may not reach other machines, so each machine clears only its own leftovers.
    prefix = f".tfinputs-{hashlib.sha256(os.fsencode(platform.node())).hexdigest()[:8]}"
    with contextlib.suppress(PermissionError):  # A folder may allow writing but not listing.
        for name in filter(
            re.compile(rf"\{prefix}\w{{16}}\.partial").fullmatch, os.listdir(folder)
        ):
            stale = os.path.join(folder, name)
            with contextlib.suppress(OSError), locked(stale, wait=False) as held:
                if held:
                    shutil.rmtree(stale)
    while True:
        path = os.path.join(folder, f"{prefix}{os.urandom(8).hex()}.partial")
        os.mkdir(path, 0o700)
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, path, ignore_errors=True)
            with contextlib.suppress(FileNotFoundError):
                stack.enter_context(locked(path))
            if os.path.isdir(path):  # Else another writer cleared it before it was locked.
                yield path
                return


def install(complete: Path, target: Path, *, like: Path | None = None) -> None:
    """Gives a complete local file or folder the name `target`, in a way that outlasts a power cut.

    It takes the mode and owner of the file that it replaces, or else of the file `like`.
    """
    _sync(complete)
    if old := next(filter(os.path.isfile, [target, like or target]), None):
        status = os.stat(old)
        # Only root may give a file away, and some file systems have neither owners nor modes.
        for owner in (-1, status.st_uid):
            with contextlib.suppress(OSError):
                os.chown(complete, owner, status.st_gid)
        with contextlib.suppress(OSError):
            os.chmod(complete, stat.S_IMODE(status.st_mode))
    os.replace(complete, target)
    with contextlib.suppress(OSError):  # Not every file system can sync a folder.
        _sync(os.path.dirname(target) or ".")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def writing(path: Path, *, follow_link: bool = True) -> Iterator[str]:
    """Yields a temporary path to write, which replaces `path` if the block ends well.

    A kill, a full disk or a second writer leaves the old file or a new one, whole. Missing folders
    are made, and a file that is replaced keeps its mode. If `path` is a link, the file behind it
    is replaced, unless `follow_link` is False. An OSError in the block becomes a WriteError.
    """
    path = local(path, "this output")
    with explained(path):
        with contextlib.suppress(FileNotFoundError):
            if not os.path.basename(path) or not stat.S_ISREG(os.stat(path).st_mode):
                raise OSError("it is not a regular file")
        target = os.path.realpath(path) if follow_link else os.path.abspath(path)
        folder, name = os.path.split(target)
        os.makedirs(folder, exist_ok=True)
        with scratch(folder) as inside:
            partial = os.path.join(inside, name)
            yield partial
            install(partial, target)
