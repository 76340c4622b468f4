"""Turns what users type (a file, a glob, a folder, `name@N`, a list of those) into files."""

from __future__ import annotations

import dataclasses
import glob
import os
import re
from collections.abc import Callable, Sequence

from tfinputs._tf import tf
from tfinputs.errors import ConfigError, DataError, choices

Path = str | os.PathLike[str]
Paths = Path | Sequence[Path]


@dataclasses.dataclass(frozen=True)
class Match:
    """The files that one path, glob or folder stands for, as absolute paths."""

    path: str
    pattern: str | None  # The glob that found them, or None if they were named outright.
    files: list[str]


def is_remote(path: str) -> bool:
    """Returns whether only `tf.io.gfile` can open `path`."""
    return "://" in path


def _natural(path: str) -> tuple[list[str | int], str]:
    """Orders part-2 before part-10, whatever the locale and the file system."""
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path


def _check_listable(pattern: str) -> None:
    """Raises for a folder that cannot be listed, which `glob` takes for an empty one."""
    while glob.has_magic(pattern):
        pattern, name = os.path.split(pattern)
        if not glob.has_magic(name):
            continue
        folders = os.path.join(pattern, "**/") if name == "**" else pattern or os.curdir
        for folder in () if pattern.endswith("**") else glob.glob(folders, recursive=True):
            try:
                if "lost+found" not in folder:
                    os.listdir(folder)
            except (FileNotFoundError, NotADirectoryError):
                pass
            except OSError as error:
                raise DataError(
                    f"Cannot list {folder}: {error.strerror}. Check its permissions and its disk, "
                    "or leave it out with a narrower glob."
                ) from None


def _glob(pattern: str) -> list[str]:
    if not is_remote(pattern):
        _check_listable(pattern)
        return sorted(glob.glob(pattern, recursive=True), key=_natural)
    try:
        return sorted(tf.io.gfile.glob(pattern), key=_natural)
    except tf.errors.NotFoundError:
        return []
    except tf.errors.OpError as error:
        raise DataError(f"Cannot list {pattern}: {error.message}") from None


def is_folder(path: str) -> bool:
    return tf.io.gfile.isdir(path) if is_remote(path) else os.path.isdir(path)


def escape(path: str) -> str:
    return path if is_remote(path) else glob.escape(path)


def _absolute(path: str) -> str:
    return path if is_remote(path) else os.path.abspath(path)


def files_matching(pattern: str) -> list[str]:
    return [_absolute(file) for file in _glob(pattern) if not is_folder(file)]


def _shards(name: str, count: int, suffix: str) -> list[str]:
    shards = [f"{name}-{shard:05d}-of-{count:05d}{suffix}" for shard in range(count)]
    found = set(map(os.path.basename, _glob(f"{escape(name)}-*-of-*")))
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


def match(path: str) -> Match:
    """Returns the files of one path. A folder, or a glob that matches folders, may have none."""
    path = os.path.expanduser(path.removeprefix("file://"))
    if is_folder(path):
        pattern = os.path.join(escape(path), "*")
        return Match(path, pattern, files_matching(pattern))
    if not is_remote(path) and os.path.exists(path):
        return Match(path, None, [_absolute(path)])
    if sharded := re.fullmatch(r"(.+)@([1-9][0-9]{0,5})(\.[^/]*)?", path):
        shards = _shards(sharded[1], int(sharded[2]), sharded[3] or "")
        return Match(path, None, list(map(_absolute, shards)))
    found = list(map(_absolute, _glob(path)))
    if not found:
        raise _not_found(path)
    if not glob.has_magic(path):
        return Match(path, None, found)
    return Match(path, path, [file for file in found if not is_folder(file)])


def listed(paths: Paths) -> list[str]:
    """Returns one path or several as a list of strings, or raises if they are something else."""
    given = [paths] if isinstance(paths, (str, os.PathLike)) else paths
    if not isinstance(given, Sequence) or not all(
        isinstance(path, (str, os.PathLike)) for path in given
    ):
        raise ConfigError(f"{paths!r} is not a path. Give a path, a glob or a list of them.")
    if not given:
        raise ConfigError("The list of files is empty. Give at least one path.")
    return [os.fspath(path) for path in given]


def expand(paths: Paths, wanted: Callable[[str], bool] = lambda path: True) -> list[str]:
    """Returns the files that `paths` names: a list in its order, a glob or folder sorted.

    `wanted` chooses among the files of a folder or glob; a file named outright is always taken.
    For files whose rows are to be joined, use `listing.data_files`, which also checks them.
    """
    files = []
    for found in map(match, listed(paths)):
        chosen = found.files if found.pattern is None else list(filter(wanted, found.files))
        if not chosen and found.path == found.pattern:
            raise _not_found(found.path)
        if not chosen:
            raise DataError(
                f"The folder {found.path} holds no data files of this kind. Check the path."
            )
        files += chosen
    return files
