"""Records: the serialized records of TFRecord files, verified, for other sources to parse."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import google_crc32c
import numpy as np

from tfinputs._process import PerProcess, parallel_map, progress
from tfinputs.errors import ConfigError, DataError, check_int
from tfinputs.resources import Resources, thread_count
from tfinputs.sources.base import Source, Traits, check_indices
from tfinputs.sources.tfrecord import framing, shards
from tfinputs.sources.tfrecord.index import Index, index_of
from tfinputs.sources.tfrecord.streaming import RECORD, RecordParts
from tfinputs.spec import STRING, Arrays, Batch, Feature, Spec
from tfinputs.storage import cache
from tfinputs.storage.files import Files
from tfinputs.storage.paths import Paths


@dataclasses.dataclass(frozen=True)
class Payloads:
    """Records in one buffer, in order: number i is `data[starts[i]:ends[i]]`."""

    data: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def of(cls, records: Sequence[bytes]) -> Payloads:
        sizes = np.array(list(map(len, records)), np.int64)
        data = np.frombuffer(bytearray().join([*records, bytes(framing.FOOTER)]), np.uint8)
        return cls(data, np.cumsum(sizes) - sizes, np.cumsum(sizes))

    def as_bytes(self) -> np.ndarray:
        view, strings = self.data.data, np.empty(len(self.starts), STRING)
        spans = zip(self.starts.tolist(), self.ends.tolist(), strict=True)
        strings[:] = [view[start:end].tobytes() for start, end in spans]
        return strings

    def corrupt(self, rows: np.ndarray) -> np.ndarray:
        """Returns those of `rows` that do not match the checksum that follows them."""
        data, ends = self.data, self.ends[rows]
        spans = zip(self.starts[rows].tolist(), ends.tolist(), strict=True)
        crcs = np.array([google_crc32c.value(data[start:end]) for start, end in spans], np.int64)
        return rows[framing.masked(crcs) != framing.words(data, "<u4")[ends]]


@dataclasses.dataclass(frozen=True, eq=False)
class Records(Source):
    """The records of TFRecord files as the one feature "record", each verified before delivery.

    Construction looks only at the start of the files; they are indexed when first needed.

    Attributes:
        paths: A file, glob, folder or `name@N`, or a list of those.
        counts: The records in each file, where metadata gives them. Then `len` and streaming
            need no scan, and records that a file lacks are damaged rows.
        resources: Limits on threads and on the cache.
    """

    paths: Paths
    _: dataclasses.KW_ONLY
    counts: Sequence[int] | None = None
    resources: Resources = dataclasses.field(default_factory=Resources)

    shards: list[shards.Shard] = dataclasses.field(init=False, repr=False)
    _in_place: Files | None = dataclasses.field(init=False, repr=False)
    _index: PerProcess[Index] = dataclasses.field(
        default_factory=PerProcess, init=False, repr=False
    )
    _copy: PerProcess[Files] = dataclasses.field(default_factory=PerProcess, init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.resources, Resources):
            raise ConfigError(f"resources is {self.resources!r}; give a tfinputs.Resources.")
        found = shards.find(self.paths)
        seekable = found and all(shard.seekable for shard in found)
        vars(self).update(shards=found, _in_place=found[0].files if seekable else None)
        if self.counts is not None:
            counts = tuple(check_int("A count of records", n, least=0) for n in self.counts)
            if len(counts) != len(self.shards):
                raise ConfigError(
                    f"There are {len(counts)} counts for {len(self.shards)} files "
                    f"({self}). Give one for each."
                )
            object.__setattr__(self, "counts", counts)
        elif all(shard.empty for shard in self.shards):
            raise DataError(
                f"There are no records in {self}: every file is empty. Check what wrote them."
            )

    @property
    def files(self) -> list[str]:
        return [shard.path for shard in self.shards]

    @property
    def index(self) -> Index:
        return self._index.get(lambda: index_of(self.shards, self.counts, self.resources))

    def __len__(self) -> int:
        return int(self._firsts[-1])

    @functools.cached_property
    def _declared_firsts(self) -> np.ndarray:
        return np.cumsum([0, *(self.counts or ())])

    @property
    def _firsts(self) -> np.ndarray:
        """The index of each file's first record, and the number of all."""
        return self.index.firsts if self.counts is None else self._declared_firsts

    @property
    def spec(self) -> Spec:
        return {RECORD: Feature((), STRING)}

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each index's file, as a position in `files`, and its record number there."""
        files = np.searchsorted(self._firsts, indices, side="right") - 1
        return files, indices - self._firsts[files]

    def where(self, index: int) -> str:
        """Returns "PATH, record N", for messages."""
        file, number = self.locate(np.array(index))
        return f"{self.shards[int(file)].path}, record {number}"

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        return {RECORD: self.payloads(indices).as_bytes()}

    def payloads(self, indices: np.ndarray) -> Payloads:
        """Like `read`, but in one buffer, which the caller may overwrite."""
        indices = self.checked(indices)
        index = self.index
        if len(index.damaged) and (damaged := np.isin(indices, index.damaged)).any():
            raise index.error(self.shards, int(indices[damaged][0]))
        sizes = index.bounds[indices + 1] - index.bounds[indices]
        ends = np.cumsum(sizes)
        starts, ends = ends - sizes + framing.HEADER, ends - framing.FOOTER
        data = self._gather(indices, 0, sizes)
        if not len(indices) or framing.all_intact(data, starts, ends):
            return Payloads(data, starts, ends)
        # A second read finds the record at fault, or shows that the fault was a passing one.
        payloads = Payloads(self._gather(indices, 0, sizes), starts, ends)
        for row in payloads.corrupt(np.arange(len(indices)))[:1]:
            copy = "" if self._in_place else f" (in the cached copy {self._readable().paths[0]})"
            cause = f"it does not match its checksum{copy}"
            raise index.error(self.shards, int(indices[row]), cause)
        return payloads

    def excerpts(self, indices: np.ndarray, offsets: np.ndarray, size: int) -> np.ndarray:
        """Returns `size` bytes of each record, end to end, for the caller to verify."""
        return self._gather(indices, offsets + framing.HEADER, size)

    def checked(self, indices: Any) -> np.ndarray:
        """Returns `indices` as int64, once they are known to be in range and the files readable."""
        self._readable()  # First: it may refuse at once, where counting would take a scan.
        return check_indices(self, indices)

    def _readable(self) -> Files:
        return self._in_place or self._copy.get(self._unpack)

    def _gather(self, indices: np.ndarray, within: Any, sizes: Any) -> np.ndarray:
        files, index = self._readable(), self.index
        offsets = index.bounds[indices] + within
        if len(files.paths) == 1:
            return files.gather(0, offsets, sizes)
        numbers = index.files_of(indices)
        return files.gather(numbers, offsets - index.bounds[index.firsts[numbers]], sizes)

    def _check_room(self, size: int) -> None:
        if size > self.resources.disk:
            raise ConfigError(
                f"To read {self} by index takes a local, unpacked copy of at least "
                f"{size:,} bytes, and Resources.disk is {self.resources.disk:,}. Give the source "
                'a larger Resources(disk=), or give InputFn read="streamed", which copies nothing '
                "but shuffles only within a buffer."
            )

    def _unpack(self) -> Files:
        """Returns all the files, unpacked and joined, as one in the cache folder."""
        self._check_room(sum(shard.size for shard in self.shards if not shard.empty))
        bases = self.index.bases.tolist()
        self._check_room(bases[-1])

        def write(path: pathlib.Path) -> None:
            def one(file: int) -> None:
                with path.open("r+b") as out:
                    out.seek(bases[file])
                    try:
                        for piece in self.shards[file].pieces():
                            bar.update(out.write(piece))
                    except shards.BrokenStream:
                        # Unless the index has that as damage, the copy would keep a passing fault.
                        if self.index.firsts[file + 1] - 1 not in self.index.damaged:
                            raise DataError(
                                f"{self.files[file]} could be unpacked before, and now cannot. "
                                "Check its disk or network, and start the job again."
                            ) from None
                self.shards[file].check_unchanged()

            path.touch()
            with progress("Unpacking records", bases[-1], "B") as bar:
                parallel_map(one, range(len(self.shards)), thread_count(self.resources))

        identities = [shard.identity for shard in self.shards]
        key = [identities, self.index.digests.tolist(), self.index.damaged.tolist()]
        return Files([cache.cached_file(self.resources, "records-v2", key, write, size=bases[-1])])

    def fingerprint(self) -> str:
        """Returns a hash of every record's checksum or, if that took a download, of the sizes."""
        if self.counts is not None and not all(shard.is_local for shard in self.shards):
            numbers = [self.counts, [shard.size for shard in self.shards]]
        else:
            numbers = [self.index.counts.tolist(), self.index.digests.tolist()]
        return hashlib.sha256(np.array(numbers, "<i8").tobytes()).hexdigest()[:16]

    def parts(self, parse: Callable[[Batch], Batch]) -> RecordParts:
        """Returns the means of streaming, for a source that parses the records in its own way.

        `parse` gets "record", and `streaming.PLACE`, which `streaming.where` turns into words.
        """
        return RecordParts(self, parse)

    def stream_parts(self) -> RecordParts:
        return self.parts(lambda rows: {RECORD: rows[RECORD]})

    def __str__(self) -> str:
        return shards.describe(self.files)

    def check_intact(self) -> None:
        for row in self.index.damaged[:1]:
            raise self.index.error(self.shards, int(row))

    @property
    def traits(self) -> Traits:
        return Traits(
            stored=True,
            streamed=not all(shard.is_local for shard in self.shards),
            resources=self.resources,
        )

    def cache_identity(self) -> Any:
        if not all(shard.is_versioned for shard in self.shards):
            return None
        return ["Records", [shard.identity for shard in self.shards], self.counts]

    def storage_layout(self) -> dict[str, Any]:
        kinds = sorted({shard.compression.lower() or "none" for shard in self.shards})
        return {
            "files": self.files,
            "bytes": sum(shard.size for shard in self.shards),
            "storage": f"TFRecord, compression: {', '.join(kinds)}",
            "plan": "gather records at indexed offsets"
            if self._in_place
            else "stream; by index, from a copy that is fetched once into the cache folder"
            if self.traits.streamed
            else "gather records from a copy that is unpacked once into the cache folder",
            "memory": 8 * len(self) if self._in_place else 0,
        }
