"""The cache folder: entries that are built once, whole or not at all, and can always be rebuilt."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import pathlib
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tfinputs._process import log
from tfinputs.errors import DataError
from tfinputs.resources import Resources, cache_folder
from tfinputs.spec import Arrays


def entry_path(resources: Resources, kind: str, key: Any) -> pathlib.Path:
    """Returns where an entry lies.

    `kind` names the format and its version, as in "record-index-v1". `key` is JSON that covers
    all that the contents depend on, usually `Files.identities`.
    """
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return cache_folder(resources) / kind / digest[:32]


@contextlib.contextmanager
def _building(path: pathlib.Path) -> Iterator[None]:
    """Lets one process at a time build `path`. The system frees the lock of one that is killed."""
    import filelock

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(f"{path}.lock")
    # Without locks, processes repeat the work; the rename still keeps the entry whole.
    with contextlib.suppress(NotImplementedError, OSError):
        lock.acquire()
        for stale in path.parent.glob(f"{path.name}.*.partial"):
            stale.unlink()
    try:
        yield
    finally:
        lock.release()


def _publish(path: pathlib.Path, write: Callable[[pathlib.Path], None]) -> None:
    partial = path.with_name(f"{path.name}.{os.urandom(8).hex()}.partial")
    try:
        write(partial)
        with partial.open("rb") as file:
            os.fsync(file.fileno())  # Or a power cut could leave the name without the contents.
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def cached_file(
    resources: Resources,
    kind: str,
    key: Any,
    write: Callable[[pathlib.Path], None],
    *,
    size: int | None = None,
) -> pathlib.Path:
    """Returns the path of a large entry, calling `write(path)` unless it is there with `size`."""
    path = entry_path(resources, kind, key)

    def is_whole() -> bool:
        return path.is_file() and size in (None, path.stat().st_size)

    try:
        if not is_whole():
            with _building(path):
                if not is_whole():
                    _publish(path, write)
    except OSError as error:
        raise DataError(
            f"Cannot write the cache {path}: {error.strerror or error}. Free some space, or choose "
            "another folder with XDG_CACHE_HOME or Resources(cache_dir=...)."
        ) from None
    return path


def _load(path: pathlib.Path) -> Arrays | None:
    try:
        with zipfile.ZipFile(path) as archive:
            names = json.loads(archive.read("names"))
            arrays = {}
            for i, (name, dtype, shape) in enumerate(names):
                # `read` checks the member's CRC, so a damaged entry is rebuilt and never used.
                arrays[name] = np.frombuffer(archive.read(str(i)), dtype).reshape(shape)
            return arrays
    except Exception:  # Missing, or damaged in any of the ways in which zipfile can fail.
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
    path = entry_path(resources, kind, key)
    arrays = _load(path)
    if arrays is not None:
        return arrays
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(_building(path))
        arrays = _load(path)
        if arrays is None:
            arrays = build()
            try:
                _publish(path, lambda partial: _save(arrays, partial))
            except OSError as error:
                log.warning("Cannot write the cache %s (%s); going on without.", path, error)
    return arrays
