"""Record files, local or remote, plain or compressed: which they are, and their bytes."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import hashlib
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np

from tfinputs._process import parallel_map
from tfinputs.errors import DataError
from tfinputs.resources import Resources
from tfinputs.sources.tfrecord import framing
from tfinputs.spec import Arrays
from tfinputs.storage import file_sets, listing, store
from tfinputs.storage.files import Files
from tfinputs.storage.foreign import foreign
from tfinputs.storage.index import Index
from tfinputs.storage.paths import Path, Paths, listed_once

SECTION = "records-v1"  # A file's section of the shared index; see `Shard.section`.

_COMPRESSIONS = "", "GZIP", "ZLIB"
_WINDOW_BITS = {"GZIP": 31, "ZLIB": 15}
_PACKED_BYTES = 2**14  # Inflated at a time. Deflate expands by at most 1,032 times.
_PLAIN_BYTES = 2**20
_FIRST_FETCH, _LAST_FETCH = 2**16, 2**22  # The requests for a remote file's bytes grow.
_LARGE_FAMILY, _NEARLY_EMPTY = 16, 2**10  # Files; bytes.

# An empty file with such a name is a shard. Fingerprints count those, so this must not change.
_SHARD_NAME = re.compile(r"tfrec|record|\d-of-\d|^part-", re.IGNORECASE)
_SHARD_ENDING = re.compile(r"(\.(tfrec\w*|records?)|\d-of-\d+)(\.gz)?$", re.IGNORECASE)


class BrokenStream(Exception):
    """A gzip or zlib stream is corrupt, or ends too soon."""


@dataclasses.dataclass(frozen=True)
class Shard:
    """One file, as it was when first seen."""

    files: Files  # Those of all the shards, pinned together.
    number: int  # Its place in `files`.
    compression: str = ""  # As TFRecordDataset names it.
    empty: bool = False
    indexed: Arrays | None = dataclasses.field(default=None, compare=False, repr=False)

    @property
    def identity(self) -> store.Stat:
        return self.files.identities[self.number]

    @property
    def path(self) -> str:
        return self.identity.path

    @property
    def size(self) -> int:
        return self.identity.size

    @property
    def is_local(self) -> bool:
        return self.files.store.is_local or store.of(self.path).is_local

    @property
    def is_versioned(self) -> bool:
        """Whether a change of the file would show in `identity`, as caches need."""
        return bool(self.identity.version or self.identity.changed)

    def check_unchanged(self) -> None:
        self.files.check_unchanged(self.number)

    def pieces(self) -> Iterator[bytes]:
        """Yields the unpacked bytes in order, and then raises BrokenStream if that is so."""
        stored = self._stored() if self.is_local else self._fetched()
        if not self.compression:
            return stored
        step = _PACKED_BYTES
        packed = (piece[at : at + step] for piece in stored for at in range(0, len(piece), step))
        return _inflated(packed, self.compression)

    def _stored(self) -> Iterator[bytes]:
        with store.open(self.path) as file:
            step = _PACKED_BYTES if self.compression else _PLAIN_BYTES
            yield from (self._read(file, at, step) for at in range(0, self.size, step))

    def _fetched(self) -> Iterator[bytes]:
        at, step = 0, _FIRST_FETCH
        while at < self.size:
            yield self.files.read(self.number, at, min(step, self.size - at)).tobytes()
            at, step = at + step, min(4 * step, _LAST_FETCH)

    def _read(self, file: IO[bytes], offset: int, size: int) -> bytes:
        """Reads up to `size` bytes. An end before the file's own is an outage, not damage."""
        file.seek(offset)
        size = max(min(size, self.size - offset), 0)
        data = file.read(size)
        if len(data) < size:
            self.check_unchanged()
            raise DataError(
                f"Reading {self.path} ended at byte {offset + len(data):,} of {self.size:,}. Check "
                "its disk or network, and start the job again."
            )
        return data

    def start(self, size: int) -> bytes:
        """Returns the first `size` unpacked bytes, or as many as there are."""
        if not (self.is_local or self.compression):
            return self.files.read(self.number, 0, min(size, self.size)).tobytes()
        return Forward(self.pieces()).read(0, size)

    def frames(self) -> framing.Frames:
        stream = Forward(self.pieces())
        if self.is_local and not self.compression:
            with store.open(self.path) as file:
                read = functools.partial(self._read, file)
                frames = framing.scan(read, lambda: self.size, self.path)
        else:
            frames = framing.scan(stream.read, lambda: stream.end, self.path)
        if self.is_local:  # Each remote read has checked that.
            self.check_unchanged()
        if stream.broken:  # A last, damaged frame stands for all that cannot be unpacked.
            if len(frames.ends) - 1 not in frames.faults:
                frames = frames._replace(ends=np.append(frames.ends, frames.ends.max(initial=0)))
            frames.faults[len(frames.ends) - 1] = framing.Fault.STREAM
        return frames

    def section(self, frames: framing.Frames) -> Arrays:
        """Returns what the shared index stores of this file. A change needs a new `SECTION`."""
        sizes = np.diff(frames.ends, prepend=0)
        return {
            "compression": np.array(_COMPRESSIONS.index(self.compression), np.uint8),
            "sizes": sizes.astype(np.min_scalar_type(sizes.max(initial=0))),
            "faults": np.array(list(frames.faults.items()), np.int64).reshape(-1, 2),
            "digest": np.array(frames.digest, np.int64),
        }

    def with_section(self, section: Arrays) -> Shard:
        compression, empty = _COMPRESSIONS[section["compression"]], not len(section["sizes"])
        return dataclasses.replace(self, compression=compression, empty=empty, indexed=section)

    def indexed_frames(self) -> framing.Frames:
        assert self.indexed is not None
        faults = {record: framing.Fault(fault) for record, fault in self.indexed["faults"].tolist()}
        ends = np.cumsum(self.indexed["sizes"], dtype=np.int64)
        return framing.Frames(ends, faults, int(self.indexed["digest"]))


class Forward:
    """Reads at offsets that never fall, from bytes that come in order."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._held = b""
        self.end = 0  # Of what has come so far.
        self.broken = False

    def read(self, offset: int, size: int) -> bytes:
        if self.end < offset + size:
            kept = [self._held[offset - (self.end - len(self._held)) :]]
            try:
                for piece in self._pieces:
                    kept.append(piece[max(offset - self.end, 0) :])
                    self.end += len(piece)
                    if self.end >= offset + size:
                        break
            except BrokenStream:
                self.broken = True
            self._held = b"".join(kept)
        start = offset - (self.end - len(self._held))
        return self._held[start : start + size]


def _inflated(stored: Iterator[bytes], compression: str) -> Iterator[bytes]:
    inflater = zlib.decompressobj(_WINDOW_BITS[compression])
    for packed in stored:
        while packed:
            if inflater.eof:  # Padding may follow, and in gzip another member.
                if not (packed := packed.lstrip(b"\0")):
                    break
                if compression != "GZIP":
                    raise BrokenStream
                inflater = zlib.decompressobj(_WINDOW_BITS[compression])
            before = inflater.copy()
            try:
                yield inflater.decompress(packed)
            except zlib.error:
                # A failed call returns nothing, so go again slowly for what precedes the fault.
                with contextlib.suppress(zlib.error):
                    for i in range(len(packed)):
                        yield before.decompress(packed[i : i + 1])
                raise BrokenStream from None
            packed = inflater.unused_data
    if not inflater.eof:
        raise BrokenStream


def _first_frame_shows(shard: Shard, head: bytes) -> bool:
    """Returns whether the first header is one byte away from that of a frame that fits the file."""
    if len(head) < framing.HEADER:
        return False
    lengths = {
        framing.claimed_length(head[:i] + bytes([value]) + head[i + 1 :])
        for i in range(8)
        for value in range(256)
    }
    return any(
        sum(a != b for a, b in zip(head, framing.header(length), strict=True)) == 1
        for length in lengths
        if length + framing.OVERHEAD <= shard.size
    )


def _starts_with_frames(shard: Shard, head: bytes) -> bool:
    """Returns whether a file is one of records, even if its first header `head` is corrupt."""
    if framing.is_header(head):
        framing.check_length(framing.claimed_length(head), shard.path, 0, 0)
        return True
    block = shard.start(framing.SEARCH_BYTES)
    if not shard.compression and _first_frame_shows(shard, head):
        return True
    found = [*framing.header_positions(block), len(block)]
    # Frames further in prove little by themselves: a tar archive of shards has them too.
    return any(framing.half_matches(head, at) for at in found) or (len(found) > 1 and not any(head))


def identified(shard: Shard) -> Shard | None:
    """Returns `shard` with what its first bytes say, or None if it does not hold records."""
    if not shard.size:
        return dataclasses.replace(shard, empty=True)
    if shard.is_local:
        with store.open(shard.path) as file:
            head = file.read(framing.HEADER)
    else:
        head = shard.start(framing.HEADER)
    # A header is looked for first, since a length can look like either magic number.
    is_zlib = head[:1] and head[0] & 0x8F == 8 and int.from_bytes(head[:2], "big") % 31 == 0
    compression = "GZIP" if head[:2] == b"\x1f\x8b" else "ZLIB" if is_zlib else ""
    if compression and not framing.is_header(head):
        packed = dataclasses.replace(shard, compression=compression)
        stream = Forward(packed.pieces())
        inner = stream.read(0, framing.HEADER)
        if not inner and not stream.broken:
            return dataclasses.replace(packed, empty=True)
        cut_early = stream.broken and len(inner) < framing.HEADER and compression == "GZIP"
        if cut_early or _starts_with_frames(packed, inner):
            return packed
    return shard if _starts_with_frames(shard, head) else None


def _identified_remotely(shards: Sequence[Shard]) -> list[Shard | None]:
    """Like `identified` of each, but looks into only three of a large family if those agree.

    Each look is a request. A wrong guess is an error when the file is read.
    """
    families, threads = collections.defaultdict(list), shards[0].files.store.concurrency
    for shard in shards:
        if shard.size > _NEARLY_EMPTY:
            families[file_sets.family(shard.path)].append(shard)
    known: dict[Shard, Shard | None] = {}
    for members in (each for each in families.values() if len(each) > _LARGE_FAMILY):
        found = parallel_map(identified, [members[i] for i in (0, len(members) // 2, -1)], threads)
        kinds = {probe.compression if probe else None for probe in found}
        if len(kinds) == 1 and (kind := kinds.pop()) is not None:
            known.update({m: dataclasses.replace(m, compression=kind) for m in members})
    return parallel_map(lambda s: known.get(s) or identified(s), shards, threads)


def _identified_all(index: Index) -> list[Shard | None]:
    pinned = [Shard(index.files, number) for number in range(len(index.files.paths))]
    sections = index.find(SECTION, doubtful=True)
    unknown = [shard for shard in pinned if sections[shard.number] is None]
    is_local = index.files.store.is_local or not unknown
    looked = iter(map(identified, unknown) if is_local else _identified_remotely(unknown))
    return [
        next(looked) if section is None else shard.with_section(section)
        for shard, section in zip(pinned, sections, strict=True)
    ]


def _check_no_packed_copy(shards: Sequence[Shard]) -> None:
    """Raises for two files, whatever their names, that start alike and differ in compression."""
    local = [shard for shard in shards if not shard.empty and shard.is_local]
    seen: dict[bytes, Shard] = {}
    for shard in local if len({shard.compression for shard in local}) > 1 else ():
        other = seen.setdefault(hashlib.sha256(shard.start(_PLAIN_BYTES)).digest(), shard)
        if other.compression != shard.compression:
            raise DataError(
                f"{other.path} and {shard.path} start with the same records, so one is a "
                "compressed copy. Leave it out with a narrower glob or a list of files."
            )


def record_bytes(shards: Sequence[Shard]) -> int:
    """Returns the size of the first record, as a guess at that of the others."""
    for shard in (shard for shard in shards if not shard.empty):
        if shard.indexed is not None:
            return max(int(shard.indexed["sizes"][0]) - framing.OVERHEAD, 0)
        return framing.claimed_length(shard.start(framing.HEADER))
    return 0


@listed_once()
def find(paths: Paths, given: Path | None, resources: Resources) -> tuple[list[Shard], Index]:
    """Returns the record files that `paths` names, and their index, which may be `given`.

    Other files of a folder or glob are passed over.
    """
    listed = listing.Listing(paths)
    # Opening a pipe would wait for ever.
    names = [n for n in dict.fromkeys(listed.files) if os.path.isfile(n) or not os.path.exists(n)]
    index = Index(Files(names, resources=resources), given, resources)
    found = {n: shard for n, shard in zip(names, _identified_all(index), strict=True) if shard}
    families = {file_sets.family(name) for name, shard in found.items() if not shard.empty}

    def is_kept(name: str) -> bool:
        """An empty file is a shard, and not a marker such as DONE, if its name says so."""
        base = os.path.basename(name)
        by_name = file_sets.family(name) in families or (
            base[0] != "_" and _SHARD_NAME.search(base)
        )
        return bool(by_name or not families or name in listed.named or not found[name].empty)

    def recognises(name: str) -> bool:
        if name not in found:
            return bool(_SHARD_ENDING.search(name))
        return is_kept(name) or bool(found[name].compression)

    chosen = listed.chosen(recognises)
    for name in chosen:
        if name not in found:
            raise DataError(
                foreign(name)
                or f"{name} is not a TFRecord file, plain, gzip or zlib, or is damaged at record 0 "
                "(offset 0). Copy or write it again, leave it out, or let tfinputs.open tell its "
                "format."
            )
    _check_no_packed_copy([found[name] for name in chosen if name not in listed.named])
    kept = [found[name] for name in chosen if is_kept(name)]
    index = index.only([shard.number for shard in kept])
    return [dataclasses.replace(s, files=index.files, number=i) for i, s in enumerate(kept)], index
