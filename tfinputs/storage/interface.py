"""What a kind of file system must offer. `store.py` picks one for each path."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import IO, NamedTuple, Protocol

from tfinputs.resources import Resources
from tfinputs.storage.paths import Path
from tfinputs.storage.ranges import Gather


class Stat(NamedTuple):
    """A file at one moment. Caches of its contents are keyed by this."""

    path: str
    size: int
    version: int | str  # Moves at each write: an mtime or an ETag. 0 if the store has neither.
    # A local file's ctime, since `cp -p` and rsync keep the mtime. Reads do not compare it,
    # because a chmod or a new link moves it too.
    changed: int = 0


class Store(Protocol):
    """One kind of file system. Its methods take normalized paths, and run under `os_errors`."""

    is_local: bool = False  # Whether small reads are cheap, and libraries can open its paths.
    concurrency: int = 16  # How many threads are worth having wait for it.

    def stat(self, path: str) -> Stat: ...
    def exists(self, path: str) -> bool: ...
    def is_folder(self, path: str, /) -> bool: ...
    def glob(self, pattern: str) -> list[str]: ...
    def open(self, path: str) -> IO[bytes]: ...
    def copy_into(self, folder: str, files: list[str], like: Path | None) -> None: ...
    def remove(self, path: str) -> None: ...

    def list_folder(self, folder: str, /) -> list[str]:
        """Returns the names in a folder, or none if it is no folder."""

    def gather(self, files: Sequence[Stat], resources: Resources) -> Gather:
        """Returns the function that reads ranges of these files. It may keep the files open."""

    def os_errors(self) -> AbstractContextManager[None]:
        """Returns a context in which the errors of this store's library become OSError."""
        return contextlib.nullcontext()

    def writing(self, path: str, follow_link: bool) -> AbstractContextManager[str]:
        """Yields a local file to write, which then becomes `path` whole or not at all."""
        return self._uploading(path)

    @contextlib.contextmanager
    def _uploading(self, path: str) -> Iterator[str]:
        with tempfile.TemporaryDirectory() as folder:
            yield (partial := os.path.join(folder, os.path.basename(path)))
            with self.os_errors():
                self.copy_into(os.path.dirname(path), [partial], None)

    def stat_all(self, paths: Sequence[str]) -> list[Stat]:
        return list(map(self.stat, paths))
