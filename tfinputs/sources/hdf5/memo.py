"""What takes a scan of the files to learn: from the shared index, from the cache, or built."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tfinputs._process import log
from tfinputs.errors import Error
from tfinputs.resources import Resources
from tfinputs.sources.hdf5 import remote
from tfinputs.sources.hdf5.columnar import NamedFiles, digest
from tfinputs.spec import Arrays
from tfinputs.storage import cache
from tfinputs.storage.files import Files
from tfinputs.storage.index import Index, Section

_BASIS = "_basis"  # Among a result's arrays: the file, offset, size and CRC-32 of what was read.
_GAP = 2**10  # Reads this near are noted as one.


def _with_basis(files: Files, build: Callable[[], Arrays]) -> Arrays:
    """Returns `build()`, and what HDF5 read of the files for it."""
    reads = {path: list[tuple[int, int]]() for path in files.paths}
    outer = remote.watched.set(reads)
    try:
        arrays = build()
    finally:
        remote.watched.reset(outer)
    joined: list[list[int]] = []
    for file, path in enumerate(files.paths):
        for offset, size in sorted(reads[path]):
            if joined and (last := joined[-1])[0] == file and offset <= sum(last[1:]) + _GAP:
                last[2] = max(last[2], offset + size - last[1])
            else:
                joined.append([file, offset, size])
    ranges = np.array(joined, np.int64).reshape(-1, 3)
    return {**arrays, _BASIS: np.column_stack([ranges, np.array(files.crcs(*ranges.T), np.int64)])}


class Memo:
    """The results of scans of `files`.

    In an index, a result belongs to all the files together. So each file has a small section of
    its own, a stamp, which the index drops when that file changes. It holds the file's position
    and a hash of them all as they were, and the results are filed under that hash.

    A copy may have no checksum that shows it whole, as after an upload in parts, and chunks have
    none that would show a wrong offset later. So a result about the layout notes the bytes that
    HDF5 read for it, and holds for such a copy if those are the same. They are fetched all at
    once, where HDF5 would ask for one after another.
    """

    def __init__(self, files: NamedFiles, resources: Resources, index: Index | None = None) -> None:
        self.files, self._resources, self._index = files, resources, index

    @functools.cached_property
    def _stamp_kind(self) -> str:
        names = [os.path.basename(path) for path in self.files.paths]
        return f"hdf5-stamp-v1/{digest(names)}"

    @functools.cached_property
    def _indexed_as(self) -> str | None:
        """The hash under which the index has these files, if it has them all and none changed."""
        stamps = self._index.find(self._stamp_kind, doubtful=True) if self._index else [None]
        found = [stamp["stamp"].tobytes().decode().partition(" ") for stamp in stamps if stamp]
        fits = found == [(found[0][0], " ", str(i)) for i in range(len(stamps)) if found]
        return found[0][0] if found and fits else None

    def get(
        self,
        kind: str,
        key: Any,
        build: Callable[[], Arrays],
        *,
        slow: bool = True,
        of_values: bool = False,
    ) -> Arrays:
        """Returns `build()`. `key` is JSON that says what of the files it is, wherever they lie.

        Unless it is `slow`, local files are asked again, which is quicker than any cache. A result
        `of_values` depends on more than HDF5 reads for it.
        """
        name = f"{kind}/{digest(key)}"
        if not slow and self.files.store.is_local:
            return build()
        return cache.cached_arrays(
            self._resources, kind, [name, self.files.digest], lambda: self._indexed(name) or build()
        )

    def _indexed(self, name: str) -> Arrays | None:
        if (index := self._index) is None or self._indexed_as is None:
            return None
        found = index.section(f"{name}/{self._indexed_as}") or {}
        basis = found.pop(_BASIS, None)
        if not (doubtful := index.doubtful()):
            return found
        if basis is None:
            return None
        basis = basis[np.isin(basis[:, 0], doubtful)]
        if len(changed := basis[basis[:, 3] != self.files.crcs(*basis.T[:3]), 0]):
            log.warning("%s Going on without it.", index.stale(self.files.paths[changed[0]]))
            return None
        return found


class Recorder(Memo):
    """Builds all that it is asked for from the files themselves, and keeps it for an index."""

    def __init__(self, files: NamedFiles, resources: Resources) -> None:
        super().__init__(files, resources)
        self._recorded: dict[str, Arrays] = {}

    def get(
        self,
        kind: str,
        key: Any,
        build: Callable[[], Arrays],
        *,
        slow: bool = True,
        of_values: bool = False,
    ) -> Arrays:
        if (name := f"{kind}/{digest(key)}") not in self._recorded:
            self._recorded[name] = build() if of_values else self._of_layout(build)
        return {key: array for key, array in self._recorded[name].items() if key != _BASIS}

    def _of_layout(self, build: Callable[[], Arrays]) -> Arrays:
        if not self.files.store.is_local:
            return _with_basis(self.files, build)
        arrays = build()
        with contextlib.suppress(Error):  # Files that lead to others cannot be watched.
            watched = _with_basis(self.files, build)
            if all(digest(array) == digest(watched.get(name)) for name, array in arrays.items()):
                return watched
        return arrays

    def sections(self) -> Iterator[Section]:
        for number in range(len(self.files.paths)):
            stamp = np.frombuffer(f"{self.files.digest} {number}".encode(), np.uint8)
            yield Section(self._stamp_kind, {"stamp": stamp}, number)
        for name, arrays in self._recorded.items():
            yield Section(f"{name}/{self.files.digest}", arrays)
