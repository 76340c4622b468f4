"""Turns what users type (a file, a glob, a folder, `name@N`, a list of those) into files."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Sequence

from tfinputs._tf import tf
from tfinputs.errors import ConfigError, DataError, choices

Path = str | os.PathLike[str]
Paths = Path | Sequence[Path]


def is_remote(path: str) -> bool:
    """Returns whether only `tf.io.gfile` can open `path`."""
    return "://" in path


def _natural(path: str) -> tuple[list[str | int], str]:
    """Orders part-2 before part-10, whatever the locale and the file system."""
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path


def _glob(pattern: str) -> list[str]:
    if not is_remote(pattern):
        return sorted(glob.glob(pattern, recursive=True), key=_natural)
    try:
        return sorted(tf.io.gfile.glob(pattern), key=_natural)
    except tf.errors.NotFoundError:
        return []
    except tf.errors.OpError as error:
        raise DataError(f"Cannot list {pattern}: {error.message}") from None


def _is_folder(path: str) -> bool:
    return tf.io.gfile.isdir(path) if is_remote(path) else os.path.isdir(path)


def _escape(path: str) -> str:
    return path if is_remote(path) else glob.escape(path)


def _shards(name: str, count: int, suffix: str) -> list[str]:
    shards = [f"{name}-{shard:05d}-of-{count:05d}{suffix}" for shard in range(count)]
    found = set(map(os.path.basename, _glob(f"{_escape(name)}-*-of-*")))
    missing = [shard for shard in shards if os.path.basename(shard) not in found]
    if missing:
        raise DataError(
            f"{name}@{count}{suffix} lacks {len(missing)} of its {count} shards, first "
            f"{missing[0]}. Copy the missing shards, or correct the number."
        )
    return shards


def _not_found(path: str) -> DataError:
    if glob.has_magic(path) or is_remote(path):
        return DataError(f"No data file matches {path}. Check the pattern and the folder.")
    folder, name = os.path.split(os.path.abspath(path))
    if not os.path.isdir(folder):
        return DataError(f"{path} does not exist, nor does the folder {folder}. Check the path.")
    return DataError(f"{path} does not exist. {choices(name, os.listdir(folder), most=8)}")


def _expand_one(path: str, wanted: Callable[[str], bool]) -> list[str]:
    path = os.path.expanduser(path.removeprefix("file://"))
    if _is_folder(path):
        inside = _glob(os.path.join(_escape(path), "*"))
        found = [file for file in inside if not _is_folder(file) and wanted(file)]
        if not found:
            raise DataError(f"The folder {path} holds no data files of this kind. Check the path.")
        return found
    if not is_remote(path) and os.path.exists(path):
        return [path]
    if sharded := re.fullmatch(r"(.+)@([1-9][0-9]{0,5})(\.[^/]*)?", path):
        return _shards(sharded[1], int(sharded[2]), sharded[3] or "")
    found = _glob(path)
    if glob.has_magic(path):
        found = [file for file in found if not _is_folder(file) and wanted(file)]
    if not found:
        raise _not_found(path)
    return found


def expand(paths: Paths, wanted: Callable[[str], bool] = lambda path: True) -> list[str]:
    """Returns the files that `paths` names: a list in its order, a glob or folder sorted.

    `wanted` chooses among the files of a folder or glob; a file named outright is always taken.
    """
    listed = [paths] if isinstance(paths, (str, os.PathLike)) else paths
    if not isinstance(listed, Sequence) or not all(
        isinstance(path, (str, os.PathLike)) for path in listed
    ):
        raise ConfigError(f"{paths!r} is not a path. Give a path, a glob or a list of them.")
    if not listed:
        raise ConfigError("The list of files is empty. Give at least one path.")
    files = [file for path in listed for file in _expand_one(os.fspath(path), wanted)]
    return [file if is_remote(file) else os.path.abspath(file) for file in files]
