"""Records: the serialized records of TFRecord files, verified, for other sources to parse."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import pathlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from tfinputs._process import PerProcess, check_cancelled, parallel_map, progress
from tfinputs.errors import ConfigError, DataError, check_int
from tfinputs.resources import Resources
from tfinputs.sources import fingerprint
from tfinputs.sources.base import Traits, check_indices
from tfinputs.sources.tfrecord import framing, shards
from tfinputs.sources.tfrecord.container import RecordContainer
from tfinputs.sources.tfrecord.index import RecordIndex, checked_frames, index_of, scan_threads
from tfinputs.sources.tfrecord.remote import Remote
from tfinputs.sources.tfrecord.shards import Shard
from tfinputs.sources.tfrecord.streaming import RECORD, RecordParts
from tfinputs.spec import STRING, Arrays, Batch
from tfinputs.storage import cache
from tfinputs.storage.files import Files
from tfinputs.storage.index import Index, Section
from tfinputs.storage.paths import Path, Paths

# Each record that a cut file lacks is a damaged row of the index, so their number needs a limit.
_MOST_LACKING = 2**21
_MOST_INFLATION = 1032  # Of deflate.
_SORTED_BYTES = 2**12  # Of the mean record. The parser moves larger ones within their buffer.
_SAMPLED_BYTES = 2**24  # What sampling the starts of remote files would download anyway.
_CHECKSUMS = "stored-checksums-v1"  # A file's section of the index: that of each of its records.


class Payloads(NamedTuple):
    """Records in one buffer: number i is `data[starts[i]:ends[i]]`."""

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

    def corrupt(self) -> np.ndarray:
        """Returns whether each record differs from the checksum that follows it."""
        data, spans = self.data, zip(self.starts.tolist(), self.ends.tolist(), strict=True)
        crcs = np.array([google_crc32c.value(data[start:end]) for start, end in spans], np.int64)
        return framing.masked(crcs) != framing.words(data, "<u4")[self.ends]


@dataclasses.dataclass(frozen=True, eq=False)
class Records(RecordContainer):
    """The records of TFRecord files as the one feature "record", each verified before delivery.

    Construction looks only at the start of the files; they are indexed when first needed.

    Attributes:
        paths: A file, glob, folder or `name@N`, or a list of those.
        counts: The records in each file, where metadata gives them. Then `len` and streaming
            need no scan, and records that a file lacks are damaged rows.
        index_path: The shared index. None: the one beside the files, if there is one.
        resources: Limits on threads and on the cache.
    """

    paths: Paths
    _: dataclasses.KW_ONLY
    counts: Sequence[int] | None = None
    index_path: Path | None = None
    resources: Resources = dataclasses.field(default_factory=Resources)

    shards: list[Shard] = dataclasses.field(init=False, repr=False)
    remote: Remote | None = dataclasses.field(init=False, repr=False)
    _shared: Index = dataclasses.field(init=False, repr=False)
    _in_place: Files | None = dataclasses.field(init=False, repr=False)
    _index: PerProcess[RecordIndex] = dataclasses.field(
        default_factory=PerProcess, init=False, repr=False
    )
    _samples: PerProcess[dict[int, bytes]] = dataclasses.field(
        default_factory=PerProcess, init=False, repr=False
    )
    _copy: PerProcess[Files] = dataclasses.field(default_factory=PerProcess, init=False, repr=False)
    _noted: PerProcess[np.ndarray | None] = dataclasses.field(
        default_factory=PerProcess, init=False, repr=False
    )

    def __post_init__(self) -> None:
        if not isinstance(self.resources, Resources):
            raise ConfigError(f"resources is {self.resources!r}; give a tfinputs.Resources.")
        found, shared = shards.find(self.paths, self.index_path, self.resources)
        in_place = None if any(shard.compression for shard in found) else shared.files
        vars(self).update(files=shared.files.paths, _shared=shared, _in_place=in_place)
        self._set_shards(found)
        if self.counts is not None:
            counts = tuple(check_int("A count of records", n, least=0) for n in self.counts)
            if len(counts) != len(self.shards):
                raise ConfigError(
                    f"There are {len(counts)} counts for {len(self.shards)} files "
                    f"({self}). Give one for each."
                )
            room = sum(s.size * (_MOST_INFLATION if s.compression else 1) for s in self.shards)
            if sum(counts) > room // framing.OVERHEAD + _MOST_LACKING:
                raise DataError(
                    f"The metadata says that {self} holds {sum(counts):,} records, which is over "
                    f"{_MOST_LACKING:,} more than its bytes can. Copy or write both again."
                )
            object.__setattr__(self, "counts", counts)
        elif all(shard.empty for shard in self.shards):
            raise DataError(
                f"There are no records in {self}: every file is empty. Check what wrote them."
            )

    def _set_shards(self, found: list[Shard]) -> None:
        is_local = all(shard.is_local for shard in found)
        remote = None if is_local else Remote(found, self.resources, str(self))
        vars(self).update(shards=found, remote=remote)

    @property
    def index(self) -> RecordIndex:
        return self._indexed(limited=True)

    def _indexed(self, *, limited: bool) -> RecordIndex:
        """Returns the index. Streams are not `limited`: they count data of any size."""

        def scanner() -> Callable[[Shard], framing.Frames]:
            return self.remote.scanner(limited=limited) if self.remote else checked_frames

        return self._index.get(lambda: index_of(self.shards, self.counts, self.resources, scanner))

    @property
    def is_at_hand(self) -> bool:
        """Whether any record can be read without first unpacking or downloading much."""
        unindexed = self.remote.unindexed_bytes if self.remote else 0
        return self._in_place is not None and unindexed <= _SAMPLED_BYTES

    def shared_index(self) -> Index:
        return self._shared

    def index_sections(self) -> Iterator[Section]:
        def one(shard: Shard) -> Shard:
            section = shard.section(frames := checked_frames(shard))
            if not frames.faults:  # Damaged frames have no checksum, so the others would shift.
                checksums[shard.number] = np.frombuffer(frames.checksums, "<u4")
            bar.update(shard.size)
            return shard.with_section(section)

        checksums: dict[int, np.ndarray] = {}
        with progress("Indexing records", sum(shard.size for shard in self.shards), "B") as bar:
            self._set_shards(
                parallel_map(one, self.shards, scan_threads(self.shards, self.resources))
            )
        for shard in self.shards:
            assert shard.indexed is not None
            yield Section(shards.SECTION, shard.indexed, shard.number)
        for number in sorted(checksums):
            yield Section(_CHECKSUMS, {"stored": checksums[number]}, number)

    def _noted_checksums(self) -> np.ndarray | None:
        """Returns each record's checksum as it was indexed, in files that were only probed; else 0.

        Such a copy may have been edited so that every record kept its place.
        """
        if not (doubtful := self._shared.doubtful()):
            return None
        noted = np.zeros(len(self), np.uint32)
        sections = self._shared.only(doubtful).find(_CHECKSUMS, doubtful=True)
        for file, found in zip(doubtful, sections, strict=True):
            if found is not None:
                noted[self.firsts[file] :][: len(found["stored"])] = found["stored"]
        return noted

    def check_full_shuffle(self) -> None:
        if self.remote:
            self.remote.check_full_shuffle(len(self))

    @functools.cached_property
    def firsts(self) -> np.ndarray:
        return self.index.firsts if self.counts is None else super().firsts

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        return {RECORD: self.payloads(indices).as_bytes()}

    def payloads(self, indices: np.ndarray, *, is_sample: bool = False) -> Payloads:
        """Like `read`, but in one buffer, which the caller may overwrite.

        A sample is not compared with the index's checksums, which opening should not download.
        """
        indices = self.checked(indices)
        index = self.index
        if len(index.damaged) and (damaged := np.isin(indices, index.damaged)).any():
            raise index.error(self.shards, int(indices[damaged][0]))
        sizes = index.sizes(indices)
        # The system reads small records faster in stored order, and the parser copies them anyway.
        is_small = sizes.sum() < _SORTED_BYTES * len(sizes)
        order = np.argsort(indices) if is_small else slice(None)
        wanted, ends = (indices[order], sizes[order]), np.empty_like(sizes)
        ends[order] = frame_ends = np.cumsum(wanted[1])
        starts, ends = ends - sizes + framing.HEADER, ends - framing.FOOTER
        files = self._readable()
        copies = self._in_place and self.remote and self.remote.copies_for(indices, sizes.sum())
        data = self._gather(copies or files, *wanted)
        noted = None if is_sample else self._noted.get(self._noted_checksums)

        def changed(data: np.ndarray) -> np.ndarray:
            if noted is None:
                return indices[:0]
            then = noted[indices]
            return indices[(then != 0) & (then != framing.words(data, "<u4")[ends])]

        if not len(indices) or (not len(changed(data)) and framing.all_intact(data, frame_ends)):
            return Payloads(data, starts, ends)
        # A second read finds the record at fault, or shows that the fault was a passing one.
        payloads = Payloads(self._gather(files, *wanted), starts, ends)
        if not (corrupt := payloads.corrupt().nonzero()[0]).size:
            if len(rows := changed(payloads.data)):
                raise self._shared.stale(self.files[int(index.files_of(rows[0]))])
            return payloads
        row, start, end = (int(column[corrupt[0]]) for column in (indices, starts, ends))
        shard = self.shards[int(index.files_of(np.array(row)))]
        head = payloads.data[start - framing.HEADER : start].tobytes()
        if shard.indexed is not None and head != framing.header(end - start):
            raise self._shared.stale(shard.path)  # No record of that size starts here.
        copy = "" if self._in_place else f" (in the cached copy {files.paths[0]})"
        raise index.error(self.shards, row, f"it does not match its checksum{copy}")

    def sampled(self, indices: np.ndarray) -> Payloads:
        """Like `payloads`, but remote samples are requested only once, however many ask."""
        if not self.remote or self.index.sizes(indices).sum() > _SAMPLED_BYTES:
            return self.payloads(indices, is_sample=True)
        known = self._samples.get(dict)
        new = np.setdiff1d(indices, list(known))
        known.update(zip(new.tolist(), self.payloads(new, is_sample=True).as_bytes(), strict=True))
        return Payloads.of([known[index] for index in indices.tolist()])

    def checked(self, indices: Any) -> np.ndarray:
        """Returns `indices` as int64, once they are known to be in range and the files readable."""
        self._readable()  # First: it may refuse at once, where counting would take a scan.
        return check_indices(self, indices)

    def _readable(self) -> Files:
        return self._in_place or self._copy.get(self._unpack)

    def _gather(self, files: Files, indices: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        index = self.index
        offsets = index.bounds[indices]
        if len(files.paths) == 1:
            return files.gather(0, offsets, sizes)
        numbers = index.files_of(indices)
        return files.gather(numbers, offsets - index.bases[numbers], sizes)

    def _unpack(self) -> Files:
        """Returns all the files, unpacked and joined, as one in the cache folder."""
        size = sum(shard.size for shard in self.shards if not shard.empty)
        if size > self.resources.disk or (size := self.index.bounds[-1]) > self.resources.disk:
            raise ConfigError(
                f"To read {self} by index takes a local, unpacked copy of at least "
                f"{size:,} bytes, and Resources.disk is {self.resources.disk:,}. Give the source "
                'a larger Resources(disk=), or give InputFn read="streamed", which copies nothing '
                "but shuffles only within a buffer."
            )
        bases = self.index.bases.tolist()

        def write(path: pathlib.Path) -> None:
            def one(file: int) -> None:
                with path.open("r+b") as out:
                    out.seek(bases[file])
                    try:
                        for piece in self.shards[file].pieces():
                            check_cancelled()
                            bar.update(out.write(piece))
                    except shards.BrokenStream:
                        # Unless the index has that as damage, the copy would keep a passing fault.
                        if self.index.firsts[file + 1] - 1 not in self.index.damaged:
                            raise DataError(
                                f"{self.files[file]} could be unpacked before, and now cannot. "
                                "Check its disk or network, and start the job again."
                            ) from None
                    if self.shards[file].indexed is not None and out.tell() > bases[file + 1]:
                        raise self._shared.stale(self.files[file])
                self.shards[file].check_unchanged()

            path.touch()
            with progress("Unpacking records", bases[-1], "B") as bar:
                parallel_map(
                    one, range(len(self.shards)), scan_threads(self.shards, self.resources)
                )

        identities = [shard.identity for shard in self.shards]
        key = [identities, self.index.digests.tolist(), self.index.damaged.tolist()]
        return Files([cache.cached_file(self.resources, "records-v2", key, write, size=bases[-1])])

    def fingerprint(self) -> str:
        """Returns a hash of every record's checksum, unless the files' sizes are asked for."""
        sizes = [shard.size for shard in self.shards]
        if fingerprint.takes_sizes(declared_remote=bool(self.counts and self.remote)):
            numbers = [sizes] if self.counts is None else [self.counts, sizes]
        else:
            index = self._indexed(limited=False)
            numbers = [index.counts.tolist(), index.digests.tolist()]
        return hashlib.sha256(np.array(numbers, "<i8").tobytes()).hexdigest()[:16]

    def parts(self, parse: Callable[[Batch], Batch]) -> RecordParts:
        """Returns the means of streaming, for a source that parses the records itself.

        `parse` gets "record", and `streaming.PLACE`, which `streaming.where` turns into words.
        """
        return RecordParts(self.shards, self.counts, self._scanned_counts, parse)

    def _scanned_counts(self) -> list[int]:
        self._indexed(limited=False)
        self.check_intact()
        return self.index.counts.tolist()

    def stream_parts(self) -> RecordParts:
        return self.parts(lambda rows: {RECORD: rows[RECORD]})

    def check_intact(self) -> None:
        if len(damaged := self.index.damaged):
            raise self.index.error(self.shards, int(damaged[0]))

    @functools.cached_property
    def traits(self) -> Traits:
        remote = self.remote if self._in_place else None
        # Small records are read from a local copy, or in blocks.
        singly = remote is not None and remote.has_large_records
        return Traits(stored=True, remote=singly, concurrent=bool(remote), resources=self.resources)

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
            "plan": self._plan(),
            "memory": 8 * len(self) if self.is_at_hand else 0,
        }

    def _plan(self) -> str:
        if not self._in_place:
            return "gather records from a copy that is unpacked once into the cache folder"
        if not self.remote:
            return "gather records at indexed offsets"
        scan = "scan all files on each host, for lack of `tfinputs index`; then "
        return (
            f"{scan * bool(self.remote.unindexed_bytes)}request records at indexed offsets, or "
            "fetch files of small ones into the cache folder"
        )
