"""What takes a scan of the files to learn: from the shared index, from the cache, or built."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tfinputs.resources import Resources
from tfinputs.sources.hdf5.columnar import NamedFiles, digest
from tfinputs.spec import Arrays
from tfinputs.storage import cache
from tfinputs.storage.index import Index, Section


class Memo:
    """The results of scans of `files`.

    In an index, a result belongs to all the files together. So each file has a small section of
    its own, a stamp, which the index drops when that file changes. It holds the file's position
    and a hash of them all as they were, and the results are filed under that hash.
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
        stamps = self._index.find(self._stamp_kind) if self._index else [None]
        found = [stamp["stamp"].tobytes().decode().partition(" ") for stamp in stamps if stamp]
        fits = found == [(found[0][0], " ", str(i)) for i in range(len(stamps)) if found]
        return found[0][0] if found and fits else None

    def get(self, kind: str, key: Any, build: Callable[[], Arrays], *, slow: bool = True) -> Arrays:
        """Returns `build()`. `key` is JSON that says what of the files it is, wherever they lie.

        Unless it is `slow`, local files are asked again, which is quicker than any cache.
        """
        name = f"{kind}/{digest(key)}"

        def from_index() -> Arrays:
            if self._index is None or self._indexed_as is None:
                return build()
            return self._index.section(f"{name}/{self._indexed_as}") or build()

        if not slow and self.files.store.is_local:
            return build()
        return cache.cached_arrays(self._resources, kind, [name, self.files.digest], from_index)


class Recorder(Memo):
    """Builds all that it is asked for from the files themselves, and keeps it for an index."""

    def __init__(self, files: NamedFiles, resources: Resources) -> None:
        super().__init__(files, resources)
        self._recorded: dict[str, Arrays] = {}

    def get(self, kind: str, key: Any, build: Callable[[], Arrays], *, slow: bool = True) -> Arrays:
        if (name := f"{kind}/{digest(key)}") not in self._recorded:
            self._recorded[name] = build()
        return self._recorded[name]

    def sections(self) -> Iterator[Section]:
        for number in range(len(self.files.paths)):
            stamp = np.frombuffer(f"{self.files.digest} {number}".encode(), np.uint8)
            yield Section(self._stamp_kind, {"stamp": stamp}, number)
        for name, arrays in self._recorded.items():
            yield Section(f"{name}/{self.files.digest}", arrays)
