"""Finds the groups or datasets of a file that `parts` names."""

from __future__ import annotations

import collections
import fnmatch
import glob
from collections.abc import Iterable, Iterator
from typing import Any

import h5py

from tfinputs.errors import ConfigError, DataError, choices
from tfinputs.sources.hdf5 import heaps, tree
from tfinputs.storage.globs import natural_key

_SHOWN = 200  # Of a group's names, to choose suggestions from.


def patterns(parts: Any) -> list[str] | None:
    """Returns the argument `parts` as a list of globs and paths, or raises."""
    if parts is None:
        return None
    given = list(parts) if isinstance(parts, Iterable) and not isinstance(parts, str) else [parts]
    if not given or not all(isinstance(path, (str, bytes)) for path in given):
        raise ConfigError(
            f"parts is {parts!r:.80}; give a glob such as 'data/demo_*', or a list of paths."
        )
    paths = [tree.text(path).strip("/") for path in given]
    if any("**" in path for path in paths):
        raise ConfigError("parts takes no '**'. Give a '*' for each level, as in 'data/*/*'.")
    return paths


def _children(file: h5py.File, path: str) -> list[str]:
    node = tree.find(file, path)
    if node and node.problem:
        raise DataError(f"{node.path!r} in {file.filename} {node.problem}.")
    return tree.names(node.target) if node and isinstance(node.target, h5py.Group) else []


def _matches(file: h5py.File, pattern: str) -> list[str]:
    found = [""]
    for level in pattern.split("/"):
        found = [
            f"{group}/{name}".lstrip("/")
            for group in found
            for name in sorted(fnmatch.filter(_children(file, group), level), key=natural_key)
        ]
    return found


def _listed(file: h5py.File, node: tree.Node) -> list[str]:
    """Returns the paths that a dataset of names stands for, as robomimic's `mask/train` does."""
    names = sorted(map(tree.text, heaps.read_all(node.target).tolist()), key=natural_key)
    if not names:
        return []
    groups = ["", *tree.names(file), node.path.rpartition("/")[0]]
    places = [g for g in dict.fromkeys(groups) if tree.find(file, f"{g}/{names[0]}".lstrip("/"))]
    if len(places) != 1:
        where = f"in each of {places}" if places else "in no group at the top of the file"
        raise ConfigError(
            f"{node.path!r} in {file.filename} lists {names[0]!r}, which is {where}. Give `parts` "
            "a list of whole paths."
        )
    return [f"{places[0]}/{name}".strip("/") for name in names]


def _is_list(node: tree.Node) -> bool:
    target = node.target
    if not isinstance(target, h5py.Dataset) or target.ndim != 1:
        return False
    return bool(h5py.check_string_dtype(target.dtype)) or not target.size


class PartFinder:
    """Is shown each file in turn. A glob must match in every file, and a path in at least one."""

    def __init__(self, wanted: list[str] | None) -> None:
        self._wanted = wanted
        self._unmet = dict.fromkeys(wanted or ())
        self._hint = ""

    def _paths(self, file: h5py.File, name: str, wanted: list[str]) -> Iterator[str]:
        for pattern in wanted:
            if node := tree.find(file, pattern):
                yield from _listed(file, node) if len(wanted) == 1 and _is_list(node) else [pattern]
            elif not glob.has_magic(pattern):
                self._hint = self._hint or self._near(file, pattern)
                continue
            elif found := _matches(file, pattern):
                yield from found
            elif len(wanted) == 1:
                raise ConfigError(
                    f"Nothing in {name} matches parts={pattern!r}. {self._near(file, pattern)}"
                )
            else:
                continue
            self._unmet.pop(pattern, None)

    def _near(self, file: h5py.File, path: str) -> str:
        group = path.rpartition("/")[0]
        while group and not _children(file, group):
            group = group.rpartition("/")[0]
        return choices(path, [f"{group}/{n}".lstrip("/") for n in _children(file, group)[:_SHOWN]])

    def within(self, file: h5py.File, name: str) -> list[str]:
        """Returns the paths of a file's parts. "" is the file itself."""
        if self._wanted is None:
            return [""]
        paths = list(self._paths(file, name, self._wanted))
        if len(set(paths)) < len(paths):
            twice = collections.Counter(paths).most_common(1)[0][0]
            raise ConfigError(
                f"parts names {twice!r} in {name} twice, so its rows would repeat. Name it once."
            )
        # A list may choose among the parts of many files, but one name is meant for them all.
        if not paths and len(self._wanted) == 1 and not tree.find(file, self._wanted[0]):
            raise ConfigError(f"{name} has no part {self._wanted[0]!r}. {self._hint}")
        return paths

    def check_all_met(self, files: str) -> None:
        if self._unmet:
            raise ConfigError(
                f"{len(self._unmet):,} of `parts` are not in {files}, first "
                f"{next(iter(self._unmet))!r}. {self._hint}"
            )
