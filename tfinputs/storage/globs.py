"""Turns what users type (a file, a glob, a folder, `name@N`, a list of those) into files."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tfinputs._process import parallel_map
from tfinputs.errors import ConfigError, DataError, choices
from tfinputs.storage import store
from tfinputs.storage.paths import Paths, absolute, is_remote, is_web, listed_once, normalized


class Match(NamedTuple):
    """The files that one path, glob or folder stands for, as absolute paths."""

    path: str
    pattern: str | None  # The glob that found them, or None if they were named outright.
    files: list[str]


def natural_key(path: str) -> tuple[list[str | int], str]:
    """Orders part-2 before part-10, whatever the locale and the file system."""
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path


def escape(path: str) -> str:
    return glob.escape(path)


@listed_once()
def files_matching(pattern: str) -> list[str]:
    found = sorted(store.glob(pattern), key=natural_key)
    if not is_remote(pattern):  # The same, four times as fast.
        return [os.path.abspath(file) for file in found if not os.path.isdir(file)]
    return [absolute(file) for file in found if not store.is_folder(file)]


def _shards(name: str, count: int, suffix: str) -> list[str]:
    shards = [absolute(f"{name}-{shard:05d}-of-{count:05d}{suffix}") for shard in range(count)]
    if is_web(name):  # Whoever opens them finds one that is missing.
        return shards
    if missing := sorted(set(shards) - set(map(absolute, store.glob(f"{escape(name)}-*-of-*")))):
        raise DataError(
            f"{name}@{count}{suffix} lacks {len(missing)} of its {count} shards, first "
            f"{missing[0]}. Copy the missing shards, or correct the number."
        )
    return shards


def not_found(path: str) -> DataError:
    if is_remote(path) and not glob.has_magic(path):
        try:
            store.stat(path)
        except DataError as error:  # It has the status, and the store's own remedy.
            return error
    if glob.has_magic(path) or is_remote(path):
        return DataError(f"No data file matches {path}. Check the pattern and the folder.")
    folder, name = os.path.split(os.path.abspath(path))
    if not os.path.isdir(folder):
        return DataError(f"{path} does not exist, nor does the folder {folder}. Check the path.")
    return DataError(f"{path} does not exist. {choices(name, os.listdir(folder), most=8)}")


@listed_once()
def match(path: str) -> Match:
    """Returns the files of one path. A folder, or a glob that matches folders, may have none."""
    path = normalized(path)
    # A question to a bucket is a round trip, and hardly any object has a star in its name.
    if is_remote(path) and "*" in path and (files := files_matching(path)):
        return Match(path, path, files)
    if store.is_folder(path):
        pattern = os.path.join(escape(path), "*")
        return Match(path, pattern, files_matching(pattern))
    if store.exists(path):  # Asked before any glob, which in a bucket lists the whole folder.
        return Match(path, None, [absolute(path)])
    if sharded := re.fullmatch(r"(.+)@([1-9][0-9]{0,5})(\.[^/]*)?", path):
        return Match(path, None, _shards(sharded[1], int(sharded[2]), sharded[3] or ""))
    files = files_matching(path)
    if not files and not store.glob(path):
        raise not_found(path)
    return Match(path, path if glob.has_magic(path) else None, files)


@listed_once()
def match_all(paths: Paths) -> list[Match]:
    """Returns the files of each path. A long list of remote files takes few round trips."""
    given = list(map(normalized, listed(paths)))
    if len(named := [path for path in given if is_remote(path) and "*" not in path]) > 1:
        with contextlib.suppress(DataError):  # Some may be folders.
            store.stat_all(named)
    return parallel_map(match, given, store.of(*given).concurrency)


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
    for found in match_all(paths):
        chosen = found.files if found.pattern is None else list(filter(wanted, found.files))
        if not chosen and found.path == found.pattern:
            raise not_found(found.path)
        if not chosen:
            raise DataError(
                f"The folder {found.path} holds no data files of this kind. Check the path."
            )
        files += chosen
    return files
