"""Finds the features in a batch of Examples or SequenceExamples, in NumPy.

Each step reads the same level of the protobuf nesting in all records at once, so the work in
Python does not grow with the batch, and no value is copied until its place is known. Only the
form that protobuf libraries write is understood: any key order, packed numbers, nothing unknown
and nothing twice. Other records raise `Irregular`, to be rewritten by the real parser.

    Example          1: Features
    SequenceExample  1: Features, 2: FeatureLists
    Features         1: entry (repeated) of 1: key, 2: Feature
    FeatureLists     1: entry (repeated) of 1: key, 2: FeatureList of 1: Feature (repeated)
    Feature          1: BytesList, or 2: FloatList, or 3: Int64List, each of 1: values
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from tfinputs.dense.gathering import aligned_empty
from tfinputs.sources.tfrecord.framing import words
from tfinputs.sources.tfrecord.records import Payloads

# The tags of length-delimited fields.
_FIRST, _SECOND, _THIRD = 0x0A, 0x12, 0x1A
NO_KIND, BYTES, FLOAT, INT64 = 0, _FIRST, _SECOND, _THIRD
KIND_NAMES = {BYTES: "bytes", FLOAT: "float", INT64: "int64"}

# From this many bytes, a Python step for each piece beats an index for each byte.
_LONG_PIECE = 128
# Indexing cannot write to a buffer of ours, so a large copy goes there this much at a time.
_COPIED_AT_ONCE = 2**21


class Irregular(Exception):
    """Some records are in an unusual form, or are no Examples at all."""

    def __init__(self, rows: np.ndarray) -> None:
        super().__init__(rows)
        self.rows = rows


@dataclasses.dataclass(frozen=True)
class Spans:
    """Byte ranges of a buffer, with the row that each belongs to."""

    rows: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: np.ndarray) -> Spans:
        return Spans(self.rows[which], self.starts[which], self.ends[which])

    @property
    def sizes(self) -> np.ndarray:
        return self.ends - self.starts

    def refuse(self, wrong: np.ndarray) -> None:
        if wrong.any():
            raise Irregular(self.rows[wrong])


def _field(data: np.ndarray, at: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the tag, start and end of the fields at `at`. The caller checks all three."""
    tags, byte = data.take(at, mode="clip"), data.take(at + 1, mode="clip")
    starts, lengths = at + 2, (byte & 127).astype(np.int64)
    more = (byte > 127).nonzero()[0]
    for shift in (7, 14, 21, 28):
        if not len(more):
            break
        here = starts[more]
        byte = data.take(here, mode="clip")
        lengths[more] += (byte & 127).astype(np.int64) << shift
        starts[more] = here + 1
        more = more[byte > 127]
    else:
        tags[more] = 0
    return tags, starts, starts + lengths


def _children(
    data: np.ndarray, parents: Spans, also: int = _FIRST, *, ordered: bool = True
) -> tuple[Spans, np.ndarray, np.ndarray]:
    """Returns the fields inside `parents`, with the parent and the tag of each.

    Unless they are `ordered` by parent, all first fields come first, then all second ones.
    """
    active = (parents.starts < parents.ends).nonzero()[0]
    at, limits, rounds = parents.starts[active], parents.ends[active], []
    while True:
        tags, starts, ends = _field(data, at)
        wrong = ((tags != _FIRST) & (tags != also)) | (ends > limits)
        if wrong.any():
            raise Irregular(parents.rows[active[wrong]])
        rounds.append((active, tags, starts, ends))
        more = (ends < limits).nonzero()[0]
        if not len(more):
            break
        active, at, limits = active[more], ends[more], limits[more]
    if len(rounds) > 1:
        active, tags, starts, ends = map(np.concatenate, zip(*rounds, strict=True))
    if len(rounds) > 1 and ordered:
        order = np.argsort(active, kind="stable")
        active, tags, starts, ends = active[order], tags[order], starts[order], ends[order]
    return Spans(parents.rows[active], starts, ends), active, tags


def joined(data: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Returns a copy of the byte ranges, end to end."""
    total = int(sizes.sum())
    if not total:
        return np.empty(0, np.uint8)
    if total == sizes.max() * len(sizes):
        pieces, step = words(data, f"V{sizes[0]}"), max(_COPIED_AT_ONCE // int(sizes[0]), 1)
        if len(starts) <= 4 * step:
            return pieces[starts].view(np.uint8)
        out = aligned_empty(total)
        for at in range(0, len(starts), step):
            out.view(pieces.dtype)[at : at + step] = pieces[starts[at : at + step]]
        return out
    if total >= _LONG_PIECE * len(sizes):
        spans = zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
        return np.concatenate([data[start:end] for start, end in spans])
    return data[np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(total)]


def _varints(data: np.ndarray, pieces: Spans) -> tuple[np.ndarray, np.ndarray]:
    """Returns the integers packed in `pieces`, and how many each piece holds."""
    sizes = pieces.sizes
    packed = joined(data, pieces.starts, sizes)
    if packed.max(initial=0) < 128:
        return packed.astype(np.int64), sizes
    pieces.refuse((sizes > 0) & (data[pieces.ends - 1] > 127))
    lasts = (packed < 128).nonzero()[0]
    firsts = np.concatenate([[0], lasts[:-1] + 1])
    counts = np.searchsorted(lasts, np.cumsum(sizes))
    counts[1:] -= counts[:-1].copy()
    values = (packed[firsts] & 127).astype(np.int64)
    more = (firsts < lasts).nonzero()[0]
    for i in range(1, 10):
        if not len(more):
            break
        byte = packed[firsts[more] + i]
        values[more] |= (byte & 127).astype(np.int64) << 7 * i
        more = more[byte > 127]
    if len(more):
        raise Irregular(np.repeat(pieces.rows, counts)[more])
    return values, counts


@dataclasses.dataclass(frozen=True)
class Values:
    """One feature of a batch. A step is one Feature message: a record has one, none, or a list."""

    data: np.ndarray
    step_rows: np.ndarray
    step_kinds: np.ndarray
    pieces: Spans  # Byte strings, or runs of packed numbers.
    piece_steps: np.ndarray

    def values(self, kind: int) -> tuple[np.ndarray | None, np.ndarray]:
        """Returns all numbers (None for bytes), and how many values each piece holds."""
        if kind == INT64:
            return _varints(self.data, self.pieces)
        if kind != FLOAT:
            return None, np.ones(len(self.pieces), np.int64)
        sizes = self.pieces.sizes
        self.pieces.refuse(sizes % 4 != 0)
        return joined(self.data, self.pieces.starts, sizes).view("<f4"), sizes // 4

    def widths(self, counts: np.ndarray) -> np.ndarray:
        """Returns the sum for each step of `counts`, which are for each piece."""
        return np.bincount(self.piece_steps, counts, len(self.step_rows)).astype(np.int64)


ByKey = Callable[[int, int, bool], Values]


class Entries:
    """The keys of a batch of records, each with the place of its value."""

    def __init__(self, payloads: Payloads) -> None:
        self._data = data = payloads.data
        records = Spans(np.arange(len(payloads.starts)), payloads.starts, payloads.ends)
        maps, _, map_tags = _children(data, records, also=_SECOND)
        entries, owners, _ = _children(data, maps, ordered=False)
        key_tags, key_starts, key_ends = _field(data, entries.starts)
        value_tags, starts, ends = _field(data, key_ends)
        entries.refuse((key_tags != _FIRST) | (value_tags != _SECOND) | (ends != entries.ends))
        self._keys = Spans(entries.rows, key_starts, key_ends)
        self.values = Spans(entries.rows, starts, ends)
        self._size = len(records)
        self.rows = entries.rows
        self.in_list = map_tags[owners] == _SECOND

    def key(self, entry: int) -> bytes:
        return self._data[self._keys.starts[entry] : self._keys.ends[entry]].tobytes()

    def keys(self) -> list[bytes]:
        """Returns the distinct keys, sorted."""
        sizes = self._keys.sizes
        found: set[bytes] = set()
        for size in np.unique(sizes[sizes > 0]).tolist():
            keys = np.unique(words(self._data, f"S{size}")[self._keys.starts[sizes == size]])
            found.update(key.ljust(size, b"\0") for key in keys.tolist())
        return sorted(found)

    def numbered(self, keys: Sequence[bytes]) -> np.ndarray:
        """Returns, for each entry, the position of its key in the distinct `keys`, or -1."""
        sizes, numbers = self._keys.sizes, np.full(len(self.rows), -1)
        by_size = collections.defaultdict(list)
        for position in sorted(range(len(keys)), key=keys.__getitem__):
            by_size[len(keys[position])].append(position)
        for size, positions in by_size.items():
            wanted = np.array([keys[i] for i in positions], f"S{size}")
            entries = (sizes == size).nonzero()[0]
            stored = words(self._data, f"S{size}")[self._keys.starts[entries]]
            if size <= 8:  # Numbers compare several times faster than strings do.
                wanted, stored = (k.astype("S8").view(">u8").astype("u8") for k in (wanted, stored))
            # Records mostly have their keys in one order, so each run of a key is looked up once.
            is_first = np.ones(len(entries), bool)
            is_first[1:] = stored[1:] != stored[:-1]
            firsts = is_first.nonzero()[0]
            nearest = np.searchsorted(wanted[:-1], stored[firsts])
            found = np.where(wanted[nearest] == stored[firsts], np.take(positions, nearest), -1)
            numbers[entries] = np.repeat(found, np.diff(firsts, append=len(entries)))
        return numbers

    def by_key(self, numbers: np.ndarray) -> ByKey:
        """Returns a function from a key's number, a count and `in_list` to those keys' values.

        `numbers` come from `numbered`. The values of several consecutive keys are given as those
        of one key in a batch that many times as long, so that they can be parsed in one step.
        """
        data, size = self._data, self._size
        places = numbers * size + self.rows
        order = np.argsort(places, kind="stable")
        places = places[order]

        def values(first: int, count: int, in_list: bool) -> Values:
            low, high = places.searchsorted([first * size, (first + count) * size])
            entries, rows = order[low:high], places[low:high] - first * size
            if (twice := rows[1:] == rows[:-1]).any():
                raise Irregular(rows[1:][twice])
            steps = Spans(rows, self.values.starts[entries], self.values.ends[entries])
            if in_list:
                steps = _children(data, steps)[0]
            kinds, starts, ends = _field(data, steps.starts)
            blank = steps.starts == steps.ends
            known = (kinds == BYTES) | (kinds == FLOAT) | (kinds == INT64)
            steps.refuse(~(blank | (known & (ends == steps.ends))))
            kinds[blank] = NO_KIND
            pieces, piece_steps, _ = _children(data, Spans(steps.rows, starts, steps.ends))
            return Values(data, steps.rows, kinds, pieces, piece_steps)

        return values
