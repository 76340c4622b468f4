"""The cache folder: entries that are built once, whole or not at all, and can always be rebuilt.

Entries hold copies of the user's data, so no other user may read them, and one that another user
could have written is built again.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import pathlib
import re
import stat
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np

from tfinputs._process import log
from tfinputs.errors import DataError
from tfinputs.resources import Resources
from tfinputs.spec import Arrays
from tfinputs.storage import atomic
from tfinputs.storage.paths import normalized

_ENTRY = re.compile(r"[0-9a-f]{32}(\.lock)?|([0-9a-f]{32}\.|\.tfinputs-)[0-9a-f]+\.partial")
# The kinds whose folders version 0.1.0 left open to all. Any first use of a kind closes them.
_ONCE_OPEN = [
    *("crc-v1", "frames-v1", "grounding-index-v1", "hdf5-chunks-v1", "lengths-v1"),
    *("packing-v1", "record-index-v1", "records-v1", "rows-v1"),
]


def cache_folder(resources: Resources) -> pathlib.Path:
    """Returns where entries go. It starts with `~` only for a user who has no home folder."""
    if resources.cache_dir is not None:
        return pathlib.Path(normalized(resources.cache_dir))
    return pathlib.Path(normalized(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "tfinputs")


def _made_private(folder: pathlib.Path) -> bool:
    """Closes a folder of entries to other users. Returns False if it is not ours to close."""
    status = folder.stat()
    if {status.st_uid, folder.lstat().st_uid} != {os.geteuid()}:
        return False
    if status.st_mode & 0o077:
        if not all(map(_ENTRY.fullmatch, os.listdir(folder))):
            return False
        if status.st_mode & 0o022:  # Others could have given any entry the name of another.
            for entry in folder.iterdir():
                if not entry.suffix:
                    entry.unlink(missing_ok=True)
        folder.chmod(0o700)
    return not folder.stat().st_mode & 0o077


def _folder(resources: Resources, kind: str) -> pathlib.Path:
    """Returns the folder for a kind of entry, which only this user can enter."""
    root = cache_folder(resources)
    if str(root).startswith("~"):
        raise FileNotFoundError("this user has no home folder")
    root.mkdir(parents=True, exist_ok=True)
    # A `cache_dir` keeps its mode: its owner may share it, and keep other things in it.
    if resources.cache_dir is None and root.stat().st_mode & 0o077:
        with contextlib.suppress(OSError):
            root.chmod(0o700)
    # The second name serves where the first belongs to another user.
    for folder in (root / kind, root / f"{kind}.user-{os.geteuid()}"):
        if not folder.exists() or folder.stat().st_mode & 0o077:
            for other in _ONCE_OPEN:
                with contextlib.suppress(OSError):
                    _made_private(root / other)
            folder.mkdir(0o700, exist_ok=True)
        if _made_private(folder):
            return folder
    raise PermissionError("its owner or permissions let other users read or write it")


def entry_path(resources: Resources, kind: str, key: Any) -> pathlib.Path:
    """Returns where an entry lies. Raises OSError if there is no private place for it.

    `kind` names the format and its version, as in "record-index-v1". `key` is JSON that covers
    all that the contents depend on, usually `Files.identities`.
    """
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return _folder(resources, kind) / digest[:32]


def _is_whole(path: pathlib.Path, size: int | None = None) -> bool:
    """Returns whether an entry is there, is this user's, and nobody else can have written to it."""
    with contextlib.suppress(FileNotFoundError):
        status = path.lstat()
        is_own = stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()
        return is_own and not status.st_mode & 0o022 and size in (None, status.st_size)
    return False


def _publish(path: pathlib.Path, write: Callable[[pathlib.Path], None]) -> None:
    if not _is_whole(path):
        path.unlink(missing_ok=True)  # Or the new entry would take its mode and owner.
    with atomic.writing(path) as partial:
        pathlib.Path(partial).touch(0o600)
        write(pathlib.Path(partial))


def _cannot_write(resources: Resources, error: Any) -> str:
    cause: Any = error.__context__ if isinstance(error, atomic.WriteError) else error
    return (
        f"Cannot write the cache {cache_folder(resources)}: {cause.strerror or cause}. Mend that, "
        "or choose another folder with XDG_CACHE_HOME or Resources(cache_dir=...)."
    )


def cached_file(
    resources: Resources,
    kind: str,
    key: Any,
    write: Callable[[pathlib.Path], None],
    *,
    size: int | None = None,
) -> pathlib.Path:
    """Returns the path of a large entry, calling `write(path)` unless it is there with `size`."""
    try:
        if not _is_whole(path := entry_path(resources, kind, key), size):
            # Without locks, processes repeat the work; the rename still keeps the entry whole.
            with atomic.locked(f"{path}.lock"):
                if not _is_whole(path, size):
                    _publish(path, write)
    except (OSError, atomic.WriteError) as error:
        raise DataError(_cannot_write(resources, error)) from None
    return path


def _load(path: pathlib.Path) -> Arrays | None:
    # It may be missing, or damaged in any of the ways in which zipfile can fail.
    with contextlib.suppress(Exception):
        if _is_whole(path):
            with zipfile.ZipFile(path) as archive:
                # `read` checks the member's CRC, so a damaged entry is rebuilt and never used.
                return {
                    name: np.frombuffer(archive.read(str(i)), dtype).reshape(shape)
                    for i, (name, dtype, shape) in enumerate(json.loads(archive.read("names")))
                }
    return None


def _save(arrays: Arrays, path: pathlib.Path) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        names = [(name, array.dtype.str, array.shape) for name, array in arrays.items()]
        archive.writestr("names", json.dumps(names))
        for i, array in enumerate(arrays.values()):
            archive.writestr(str(i), array.tobytes())


def cached_arrays(resources: Resources, kind: str, key: Any, build: Callable[[], Arrays]) -> Arrays:
    """Returns `build()`, arrays of numbers or fixed-width strings, from the cache if it is there.

    The arrays may be read-only. A cache that cannot be written costs time, not the result.
    """
    with contextlib.ExitStack() as stack:
        try:
            if (found := _load(path := entry_path(resources, kind, key))) is None:
                stack.enter_context(atomic.locked(f"{path}.lock"))
                found = _load(path)
        except OSError as error:
            log.warning("%s Going on without.", _cannot_write(resources, error))
            return build()
        if found is None:
            found = build()
            try:
                _publish(path, functools.partial(_save, found))
            except (OSError, atomic.WriteError) as error:
                log.warning("%s Going on without.", _cannot_write(resources, error))
        return found
