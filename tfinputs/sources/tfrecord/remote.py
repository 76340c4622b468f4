"""What reading remote record files by index costs, and when they are fetched whole instead."""

from __future__ import annotations

import dataclasses
import functools
import os
import pathlib
from collections.abc import Callable, Sequence

import numpy as np

from tfinputs._process import PerProcess, check_cancelled, log, parallel_map, progress
from tfinputs._tf import tf
from tfinputs.errors import ConfigError
from tfinputs.resources import Resources
from tfinputs.sources.tfrecord import framing
from tfinputs.sources.tfrecord.index import checked_frames, scan_threads
from tfinputs.sources.tfrecord.shards import Shard, record_bytes
from tfinputs.storage import cache
from tfinputs.storage.files import Files

SMALL_RECORD = 2**14  # Below this many bytes, a request for each record costs more than its data.

_ANNOUNCED_BYTES = 2**26
_SMALL_READ = 2**20
# Requests for single small records that are made in a row before the files are fetched whole.
# One of several small reads that go through the files in order counts as `_IN_ORDER` of them.
_PATIENCE, _IN_ORDER = 128, 8


class Remote:
    """Record files of which some are remote, and their copies in the cache once there are any."""

    def __init__(self, shards: Sequence[Shard], resources: Resources, name: str) -> None:
        self._shards, self._resources, self._name = shards, resources, name
        self._remote = [shard for shard in shards if not shard.is_local]
        self._bytes = sum(shard.size for shard in self._remote)
        self._copies: PerProcess[list[Files]] = PerProcess()
        self._fetching: PerProcess[None] = PerProcess()
        self._wasted, self._last = 0, 0

    @property
    def unindexed_bytes(self) -> int:
        """What a scan would download."""
        return sum(shard.size for shard in self._remote if shard.indexed is None)

    @functools.cached_property
    def has_large_records(self) -> bool:
        return record_bytes(self._remote) >= SMALL_RECORD

    @property
    def _fits(self) -> bool:
        is_plain = all(shard.is_versioned and not shard.compression for shard in self._remote)
        return is_plain and self._bytes <= self._resources.disk

    def scanner(self, *, limited: bool) -> Callable[[Shard], framing.Frames]:
        """Announces a scan, or refuses one that is `limited`. Returns what scans each file."""
        if limited and self.unindexed_bytes > self._resources.disk:
            raise ConfigError(
                f"{self._name} has no index, so each host would download {self.unindexed_bytes:,} "
                f"bytes to find its records, and Resources.disk is {self._resources.disk:,}. Run "
                '`tfinputs index` on it once, or give InputFn read="streamed", which shuffles '
                "only within a buffer."
            )
        if self.unindexed_bytes > _ANNOUNCED_BYTES:
            log.warning(
                "Downloading %.1f GB of %s to find its records. After one `tfinputs index`, no "
                "host has to.",
                *(self.unindexed_bytes / 1e9, self._name),
            )
        # Small records would be fetched whole next, so the scan keeps what it downloads.
        is_worthwhile = limited and self._fits and 2 * self.unindexed_bytes > self._bytes
        if is_worthwhile and not self.has_large_records:
            copies = self._fetched()
            return lambda s: checked_frames(s, dataclasses.replace(s, files=copies))
        return checked_frames

    def check_full_shuffle(self, records: int) -> None:
        """Raises if a full shuffle would make a request for each of many small records."""
        size = sum(shard.size for shard in self._shards) // max(records, 1)
        in_place = not any(shard.compression for shard in self._shards)
        if in_place and size < SMALL_RECORD and self._bytes > self._resources.disk:
            raise ConfigError(
                f"A full shuffle of {self._name} would make a request for each record of about "
                f"{size:,} bytes, since its {self._bytes:,} bytes do not fit in Resources.disk "
                f"({self._resources.disk:,}). Give InputFn shuffle=tfinputs.Blocks(), which reads "
                "whole blocks, or give the source a larger Resources(disk=)."
            )

    def copies_for(self, indices: np.ndarray, size: int) -> Files | None:
        """Returns the local copies, if they are there or reading these `size` bytes calls for them.

        Blocks are read in place, so that each host downloads only its own.
        """
        if copies := self._copies.get(list):
            return copies[0]
        if not len(indices):
            return None
        runs, first = 1 + np.count_nonzero(np.diff(indices) != 1), int(indices[0])
        if len(indices) < 2 * runs and size < runs * SMALL_RECORD:
            self._wasted += int(runs)
        elif runs == 1 and size < _SMALL_READ and abs(first - self._last) <= 4 * len(indices):
            self._wasted += _IN_ORDER
        else:
            self._wasted = 0
        self._last = first
        return self._fetched() if self._wasted > _PATIENCE and self._fits else None

    def _fetched(self) -> Files:
        copies = self._copies.get(list)
        self._fetching.get(lambda: copies.append(Files(fetched(self._shards, self._resources))))
        return copies[0]


def is_native(path: str) -> bool:
    """Returns whether TensorFlow's own code can read a file. For GCS it knows only one endpoint."""
    scheme, is_remote, _ = path.partition("://")
    if not is_remote or (scheme == "gs" and os.environ.get("STORAGE_EMULATOR_HOST")):
        return not is_remote
    return scheme in tf.io.gfile.get_registered_schemes()


def fetched(shards: Sequence[Shard], resources: Resources) -> list[str]:
    """Returns a local path of each file: of a remote one, its copy in the cache folder."""

    def one(shard: Shard) -> str:
        def write(path: pathlib.Path) -> None:
            with path.open("wb") as out:
                for piece in shard.pieces():
                    check_cancelled()
                    bar.update(out.write(piece))

        if shard.is_local:
            return shard.path
        return str(
            cache.cached_file(resources, "fetched-v1", shard.identity, write, size=shard.size)
        )

    with progress("Fetching records", sum(shard.size for shard in shards), "B") as bar:
        return parallel_map(one, shards, scan_threads(shards, resources))
