"""Where every record lies: from the shared index, or else found once and kept in the cache."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tfinputs._process import parallel_map, progress
from tfinputs.errors import DamageError, DataError
from tfinputs.resources import Resources, thread_count
from tfinputs.sources.tfrecord.framing import Fault, Frames
from tfinputs.sources.tfrecord.shards import Shard
from tfinputs.spec import Arrays
from tfinputs.storage import cache

_KIND = "record-index-v3"
# A file this large also has an entry of its own, so that a new neighbour does not cost its scan.
_OWN_ENTRY_BYTES = 2**26
_REMOTE_SCANS = 16  # At a time. They mostly wait, so the cores do not limit them.
_INTACT = 255  # Stands in for a `Fault` where there is none.

_CAUSES = {
    Fault.HEADER: "its header is corrupt",
    Fault.UNCOUNTED: "it lies in or between stretches whose headers are lost",
    Fault.CUT: "the file is truncated there",
    Fault.STREAM: "the compressed stream is truncated or corrupt from there on",
    Fault.MISSING: "the file is truncated, and has fewer records than its metadata says",
}


@dataclasses.dataclass(frozen=True)
class RecordIndex:
    """The frames of several files, as if the files were unpacked and joined: 8 bytes a record."""

    bounds: np.ndarray  # Row i is the bytes from bounds[i] to bounds[i + 1].
    firsts: np.ndarray  # File i is the rows from firsts[i] to firsts[i + 1].
    digests: np.ndarray  # One for each file.
    damaged: np.ndarray  # Rows, ascending.
    faults: np.ndarray  # One for each of those.

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.firsts)

    @functools.cached_property
    def bases(self) -> np.ndarray:
        """Where each file starts, and where the last one ends."""
        return self.bounds[self.firsts]

    def sizes(self, rows: np.ndarray) -> np.ndarray:
        return self.bounds[1:].take(rows) - self.bounds.take(rows)

    def files_of(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.firsts, rows, side="right") - 1

    def error(self, shards: Sequence[Shard], row: int, cause: str | None = None) -> DamageError:
        """Returns the error for a row: one with a fault in the index, unless `cause` is given."""
        file = int(self.files_of(np.array(row)))
        cause = cause or _CAUSES[Fault(self.faults[np.searchsorted(self.damaged, row)])]
        offset = self.bounds[row] - self.bases[file]
        unpacked = ", unpacked" if shards[file].compression else ""
        return DamageError(
            f"{shards[file].path}, record {row - self.firsts[file]} (offset {offset}{unpacked}) is "
            f"damaged: {cause}. Copy or write the file again, or pass on_error='skip' to InputFn."
        )


def _with_count(shard: Shard, frames: Frames, count: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns each frame's size and fault, with damaged ones added to make up `count`."""
    found, sizes = len(frames.ends), np.diff(frames.ends, prepend=0)
    faults = np.full(found, _INTACT, np.uint8)
    faults[list(frames.faults)] = list(frames.faults.values())
    gaps = [record for record, fault in frames.faults.items() if fault == Fault.UNCOUNTED]
    if gaps and count is None:
        start, end = frames.ends[gaps[0] - 1] if gaps[0] else 0, frames.ends[gaps[0]]
        raise DataError(
            f"{shard.path} is damaged from record {gaps[0]} (offset {start}) to offset {end}. How "
            "many records lay there cannot be told, so the later ones cannot be numbered, even "
            "with on_error='skip'. Copy or write the file again. To give those records up and "
            f"renumber the rest, save `data[:{start}] + data[{end}:]` of its "
            f"{'unpacked ' * bool(shard.compression)}bytes as a new file."
        )
    if count is None or count == found:
        return sizes, faults
    if count < found:
        raise DataError(
            f"{shard.path} holds {found:,} records, but its metadata says {count:,}. They do not "
            "belong together; copy or write both again."
        )
    # The lost records lay in a gap or at a damaged end. Where there are several such places, the
    # records between them have no certain numbers, and are given up too.
    places = [*gaps, found - 1] if found - 1 in frames.faults or not gaps else gaps
    at, lost = places[-1] + 1, count - found
    between = faults[places[0] + 1 : at]
    between[between == _INTACT] = Fault.UNCOUNTED
    fault = Fault.UNCOUNTED if gaps else Fault.MISSING
    return np.insert(sizes, [at] * lost, 0), np.insert(faults, [at] * lost, fault)


def checked_frames(shard: Shard, copy: Shard | None = None) -> Frames:
    """Scans a file, or a local `copy` of it."""
    frames = (copy or shard).frames()
    # A failing disk or network may give wrong bytes only once.
    return shard.frames() if frames.faults else frames


def scan_threads(shards: Sequence[Shard], resources: Resources) -> int:
    waits = not all(shard.is_local for shard in shards)
    return max(thread_count(resources), _REMOTE_SCANS * waits)


def _of_one(shard: Shard, frames: Frames, count: int | None) -> Arrays:
    sizes, faults = _with_count(shard, frames, count)
    counts, digests = np.array([[len(sizes)], [frames.digest]])
    return {"sizes": sizes, "faults": faults, "counts": counts, "digests": digests}


def _joined(parts: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _by_file(joined: Arrays) -> Iterator[Arrays]:
    for file, (start, end) in enumerate(
        itertools.pairwise(np.append(0, joined["counts"]).cumsum())
    ):
        yield {name: joined[name][start:end] for name in ("sizes", "faults")} | {
            name: joined[name][file : file + 1] for name in ("counts", "digests")
        }


class _Damaged(Exception):
    """Carries an index past the cache: damage is looked for anew in each run, as it may pass."""


def index_of(
    shards: Sequence[Shard],
    counts: Sequence[int] | None,
    resources: Resources,
    scanner: Callable[[], Callable[[Shard], Frames]],
) -> RecordIndex:
    """Returns the index of `shards`, which hold `counts` records if those are given.

    If some must be scanned, `scanner` is called once, and returns the function that does it.
    """
    declared = [None] * len(shards) if counts is None else list(counts)

    def cached(files: Sequence[int], build: Callable[[], Arrays]) -> Arrays:
        if not all(shards[file].is_versioned for file in files):  # A change would not show.
            return build()

        def undamaged() -> Arrays:
            if ((arrays := build())["faults"] != _INTACT).any():
                raise _Damaged(arrays)
            return arrays

        key = [[*shards[file].identity, declared[file]] for file in files]
        try:
            return cache.cached_arrays(resources, _KIND, key, undamaged)
        except _Damaged as damaged:
            return damaged.args[0]

    def build() -> Arrays:
        scan = scanner()

        def one(file: int) -> Arrays:
            def scanned() -> Arrays:
                return _of_one(shards[file], scan(shards[file]), declared[file])

            has_own_entry = shards[file].size >= _OWN_ENTRY_BYTES and len(unknown) > 1
            arrays = cached([file], scanned) if has_own_entry else scanned()
            bar.update(shards[file].size)
            return arrays

        with progress("Indexing records", sum(shards[file].size for file in unknown), "B") as bar:
            return _joined(parallel_map(one, unknown, scan_threads(shards, resources)))

    unknown = [file for file, shard in enumerate(shards) if shard.indexed is None]
    found = cached(unknown, build) if unknown else {}
    if len(unknown) < len(shards):
        others = _by_file(found)
        found = _joined(
            [
                next(others) if s.indexed is None else _of_one(s, s.indexed_frames(), count)
                for s, count in zip(shards, declared, strict=True)
            ]
        )
    bounds, firsts = (np.cumsum(np.append(0, found[name])) for name in ("sizes", "counts"))
    damaged = np.flatnonzero(found["faults"] != _INTACT)
    return RecordIndex(bounds, firsts, found["digests"], damaged, found["faults"][damaged])
