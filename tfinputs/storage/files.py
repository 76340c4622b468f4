"""Files of any store, pinned as they were when first seen, and read many ranges at a time."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Sequence
from typing import Any

import deflate
import numpy as np

from tfinputs._process import PerProcess
from tfinputs.dense.gathering import aligned_empty
from tfinputs.errors import DamageError, DataError
from tfinputs.resources import Resources
from tfinputs.storage import store
from tfinputs.storage.paths import Path, absolute, urls
from tfinputs.storage.ranges import Gather, Ranges

MAX_SUMMED_BYTES = 2**30  # Of all of a source's files, which pickling reads once to sum them.

_BLOCK_BYTES = 2**22
_SUMMED_AT_ONCE = 2**26


def _checksum(pinned: store.Stat) -> int | None:
    """Returns the CRC of a local file, if it has this size and mtime both before and after."""
    with store.open(pinned.path) as file:
        crc, before = 0, os.fstat(file.fileno())
        while before.st_size == pinned.size and (block := file.read(_BLOCK_BYTES)):
            crc = deflate.crc32(block, crc)
        seen = {(now.st_size, now.st_mtime_ns) for now in (before, os.fstat(file.fileno()))}
    return crc if seen == {(pinned.size, pinned.version)} else None


class Files:
    """Files that are read as they were at construction, or not at all.

    A file that is changed in place is an error at the next read. One that is replaced goes on
    being read as it was while it stays open, and is an error after that. Safe to share among
    threads, to fork and to pickle. A pickle carries checksums, so that it also opens on another
    machine's copies of the files, whatever their mtimes.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        pinned: list[store.Stat] | None = None,
        *,
        resources: Resources | None = None,
    ) -> None:
        self.identities = identities = pinned or store.stat_all(list(map(absolute, paths)))
        self.resources = resources or Resources()  # Bounds the requests to an object store.
        self.paths = [identity.path for identity in identities]
        self.sizes = [identity.size for identity in identities]
        self.store = store.of(*self.paths)
        self._gather: PerProcess[Gather] = PerProcess()
        self._checksums: dict[int, int | None] = {}
        # The version that each file has here. After a pickle, it has none until its first check.
        self._versions = {file: identity.version for file, identity in enumerate(identities)}

    def only(self, files: Sequence[int]) -> Files:
        """Returns some of the files, pinned as they are here."""
        return Files([], [self.identities[file] for file in files], resources=self.resources)

    def __getstate__(self) -> dict[str, Any]:
        local = {i: f for i, f in enumerate(self.identities) if store.of(f.path).is_local}
        if sum(identity.size for identity in local.values()) <= MAX_SUMMED_BYTES:
            for file in local.keys() - self._checksums.keys():
                with contextlib.suppress(DataError):  # Reading it will say what is wrong.
                    self._checksums[file] = _checksum(local[file])
        signed = {path: urls[path] for path in self.paths if path in urls}
        return {**self.__dict__, "_versions": {}, "_urls": signed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for path, url in state.pop("_urls").items():
            urls.setdefault(path, url)
        self.__dict__.update(state)

    def check_unchanged(self, file: int, descriptor: int | None = None) -> None:
        """Raises if the file at the path, or the one open as `descriptor`, is not as pinned."""
        if descriptor is None:
            self._check(file, *store.stat(self.paths[file])[1:3])
        else:
            status = os.fstat(descriptor)
            self._check(file, status.st_size, status.st_mtime_ns)

    def _check(self, file: int, size: int, version: int | str) -> None:
        if size == self.sizes[file] and version == self._versions.get(file):
            return
        pinned, known = self.identities[file], self._checksums.get(file)
        may_be_copy = self._versions.get(file, version) == version and size == pinned.size
        if may_be_copy and (
            version == pinned.version
            or (known is not None and _checksum(pinned._replace(version=version)) == known)
        ):
            self._versions[file] = version
            return
        advice = " If it is a copy, keep its mtime (cp -p), or make the source where it is read."
        raise DataError(
            f"{pinned.path} changed while it was being read ({pinned.size:,} bytes then, {size:,} "
            "now). Finish writing it, then start the job again."
            + (advice if may_be_copy and known is None else "")
        )

    def read(self, file: int, offset: int, size: int) -> np.ndarray:
        """Returns one range of one file as uint8."""
        return self.gather(file, np.array([offset]), size)

    def crcs(self, files: np.ndarray, offsets: np.ndarray, sizes: np.ndarray) -> list[int]:
        """Returns the CRC-32 of each range."""
        found: list[int] = []
        cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // _SUMMED_AT_ONCE)) + 1
        for some in np.split(np.stack([files, offsets, sizes]), cuts, axis=1):
            pieces = np.split(self.gather(*some), np.cumsum(some[2]))[:-1]
            found += [zlib.crc32(piece.data) for piece in pieces]
        return found

    def gather(self, files: Any, offsets: np.ndarray, sizes: Any) -> np.ndarray:
        """Returns the given ranges end to end as one uint8 array.

        `files` (positions in `paths`) and `sizes` are arrays like `offsets`, or single numbers.
        Ranges that follow one another in a file are read as one.
        """
        files, offsets, sizes = np.broadcast_arrays(
            *(np.asarray(values, np.int64) for values in (files, offsets, sizes))
        )
        if not len(offsets):
            return np.empty(0, np.uint8)
        ends = np.cumsum(sizes)
        out, starts = aligned_empty(int(ends[-1])), ends - sizes
        follows = (files[1:] == files[:-1]) & (offsets[1:] == offsets[:-1] + sizes[:-1])
        if follows.any():
            first = np.flatnonzero(np.concatenate([[True], ~follows]))
            files, offsets, starts = files[first], offsets[first], starts[first]
            sizes = np.add.reduceat(sizes, first)
        fill = self._gather.get(lambda: store.gather(self.identities, self.resources))
        try:
            done = fill(Ranges(files, offsets, sizes, starts), out, self._check)
        except OSError as error:
            raise store.unreadable(error.filename, error) from None
        if (done < sizes).any():
            i = np.argmax(done < sizes)
            path, size = self.identities[files[i]][:2]
            if offsets[i] + sizes[i] <= size:
                raise store.unreadable(path, "a read ended before the file does")
            raise DamageError(
                f"{path} is truncated: {sizes[i]:,} bytes are needed at offset {offsets[i]:,}, "
                f"but it ends at {size:,}. Copy or write it again."
            )
        return out
