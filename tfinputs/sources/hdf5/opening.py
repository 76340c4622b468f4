"""Opens HDF5 files for a moment at a time, holding no lock, and names the cause when that fails."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import h5py
from h5py._objects import phil

from tfinputs.errors import DamageError, DataError, Error
from tfinputs.sources.hdf5 import heaps
from tfinputs.sources.hdf5.remote import RemoteFile, locked, watched
from tfinputs.storage.files import Files
from tfinputs.storage.foreign import foreign
from tfinputs.storage.paths import is_remote
from tfinputs.storage.store import is_io_error, unreadable

# What h5py turns the library's failures into.
FAILURES = (OSError, RuntimeError, KeyError, ValueError, TypeError)

_SIGNATURE = b"\x89HDF\r\n\x1a\n"

# A child must not inherit h5py's lock from a reading thread, which does not exist there.
os.register_at_fork(before=phil.acquire, after_in_parent=phil.release, after_in_child=phil.release)


def recognises(path: str | os.PathLike[str]) -> bool:
    """Returns whether `path` is a file with the HDF5 signature, after any user block."""
    if is_remote(os.fspath(path)):  # One request, which covers the usual sizes of a user block.
        head = _head(os.fspath(path), 4096 + len(_SIGNATURE))
        return any(head.startswith(_SIGNATURE, at) for at in (0, 512, 1024, 2048, 4096))
    if not os.path.isfile(path):
        return False
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        offset = 0
        while head := os.pread(file.fileno(), len(_SIGNATURE), offset):
            if head == _SIGNATURE:
                return True
            offset = max(512, 2 * offset)
    return False


def _head(path: str, size: int) -> bytes:
    file = Files([path])
    return file.read(0, 0, min(size, file.sizes[0])).tobytes()


def is_matlab(file: h5py.File, path: str) -> bool:
    return bool(file.userblock_size) and _head(path, 10) == b"MATLAB 7.3"


def cause(error: BaseException) -> str:
    """Returns the part of an h5py message that says what went wrong."""
    text = " ".join(str(error.args[-1] if error.args else error).split())
    inner = re.fullmatch(r"[^(]*\((.*)\)", text)
    return inner[1] if inner and text.startswith(("Unable", "Can't")) else text


def _is_io(error: BaseException) -> bool:
    # The stdio driver reports a failed read with these words, and no number.
    return is_io_error(error) or "fread failed" in str(error)


def raise_if_io(error: BaseException) -> None:
    """Passes on a failure of the disk or network, which says nothing of the file's contents."""
    if _is_io(error):
        raise error


def account(error: BaseException) -> str:
    """Returns what a failure to parse a file says about it."""
    if re.search(r"bad (superblock )?version number", str(error)):
        return (
            f"is in a newer format than HDF5 {h5py.version.hdf5_version} reads, or else has a "
            f"broken header ({cause(error)}). Upgrade h5py, or write it without libver='latest'"
        )
    return f"is damaged ({cause(error)}). Copy or write it again"


def _failure(path: str, error: Exception) -> DataError:
    if _is_io(error):
        return unreadable(path, cause(error))
    said = account(error)
    return (DamageError if said.startswith("is damaged") else DataError)(f"{path} {said}.")


def check_closed(path: str) -> None:
    """Raises if a writer has the file open: what it has not flushed would read as zeros."""
    if is_remote(path):
        return
    try:
        file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe must not make this wait.
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        finally:
            os.close(file)
    except BlockingIOError:
        raise DataError(
            f"{path} is open for writing, in this process or another, so rows may still be "
            "missing. Let its writer close it first."
        ) from None
    except OSError:  # Some file systems have no locks, and opening reports all else.
        pass


def _refusal(path: str, error: Exception, size: int | None = None) -> DataError:
    """`size` is that of a remote file."""
    if _is_io(error):
        return unreadable(path, cause(error))
    if size is None:
        try:  # The stdio driver forgets the cause as it closes the file; the usual one keeps it.
            h5py.File(path, "r", locking=False).close()
        except FAILURES as fuller:
            error = fuller
        else:
            return unreadable(path, cause(error))
        if _is_io(error):
            return unreadable(path, cause(error))
        size = os.path.getsize(path)
    if "already open for write" in str(error):
        return DataError(
            f"{path} is marked as open for writing. Let its writer finish; if that was killed, "
            "clear the mark with `h5clear -s`."
        )
    if sizes := re.search(r"truncated file: eof = (\d+).*stored_eof = (\d+)", str(error)):
        return DamageError(
            f"{path} is truncated: it ends at offset {size:,} and should have "
            f"{int(sizes[2]):,} bytes. Copy or write it again."
        )
    if not recognises(path):
        if said := foreign(path):
            return DataError(said)
        what = "it lacks the signature" if size else "it is empty"
        return DataError(f"{path} is not an HDF5 file: {what}. Check the path, or copy it again.")
    return _failure(path, error)


@contextlib.contextmanager
def _open(path: str, remote: RemoteFile | None) -> Iterator[h5py.File]:
    try:
        # HDF5 shares a file among all who open it by one driver, and refuses those whose
        # locking differs. A driver that nobody uses keeps us apart from the user's handles.
        file = h5py.File(remote, "r") if remote else h5py.File(path, "r", "stdio", locking=False)
    except FAILURES as error:
        if remote and remote.failure:
            raise
        raise _refusal(path, error, remote.size if remote else None) from None
    try:
        if remote:
            remote.width = heaps.width_of(file.id)
        with heaps.one_twin(file):
            yield file
    except FAILURES as error:
        if isinstance(error, Error):
            raise
        raise _failure(path, error) from error
    finally:
        file.close()


@contextlib.contextmanager
def opened(path: str, remote: RemoteFile | None = None) -> Iterator[h5py.File]:
    """Opens `path` read-only. A failure of h5py inside the block is reported with its cause.

    No handle outlives the block, so none meets a fork, a pickle or the limit on open files.
    A remote file is read through `remote`, or else as it is now.
    """
    if remote is None and (is_remote(path) or path in watched.get({})):
        remote = RemoteFile(Files([path]), 0)
    try:
        with locked() if remote else phil, _open(path, remote) as file:
            yield file
    finally:
        if remote and remote.failure:  # Whatever HDF5 made of the zeros that it got does not count.
            raise remote.failure from None


def pinned(files: Files, number: int, first: Any = None) -> AbstractContextManager[h5py.File]:
    """Opens one of `files`. `first` is a remote file's first block, if that is at hand."""
    path = files.paths[number]
    return opened(path, RemoteFile(files, number, first) if is_remote(path) else None)
