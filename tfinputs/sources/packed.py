"""Several sequences in each row of fixed length, with segment ids and positions."""

from __future__ import annotations

import abc
import dataclasses
import functools
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tfinputs import hashing
from tfinputs._process import log
from tfinputs.dense import sizing
from tfinputs.dense.arrays import split_rows, zeros
from tfinputs.errors import ConfigError, DataError, check_choice, check_int
from tfinputs.sources import base, packing, scan, subset
from tfinputs.sources.base import Source, Traits
from tfinputs.sources.cached import Cached
from tfinputs.sources.mapped import require_unweighted
from tfinputs.sources.wrapper import Computed
from tfinputs.spec import Arrays, Feature, Spec
from tfinputs.storage.row_store import counting_up

_LOCATED_ROWS = 2**14
_SHORT = 256  # Examples below this length may pad one another.


class Pieces(NamedTuple):
    """The runs of tokens in some packed rows, in order. Each is a part of one example."""

    row: np.ndarray  # Its position among those rows.
    example: np.ndarray
    skip: np.ndarray | int  # The tokens of the example that come before it.
    size: np.ndarray  # In `_Packing`, as (pieces, features).
    whole: np.ndarray  # The length of the example, likewise.


def split_pieces(ends: np.ndarray, indices: np.ndarray, length: int) -> Pieces:
    """Returns what some rows of `length` hold, of examples that lie end to end up to `ends`."""
    low, high = (np.minimum(i * length, int(ends[-1])) for i in (indices, indices + 1))
    # With any other type, the search would first convert all of `ends`.
    first = ends.searchsorted(low.astype(ends.dtype), "right")
    counts = np.where(low < high, ends.searchsorted(high.astype(ends.dtype)) + 1 - first, 0)
    row, example = np.repeat(np.arange(len(indices)), counts), counting_up(counts, first)
    stop = ends[example].astype(np.int64)
    start = np.where(example, ends[example - 1], 0).astype(np.int64)
    skip = np.maximum(low[row] - start, 0)
    size = np.minimum(high[row], stop) - start - skip
    real = size > 0  # An empty example takes no segment id.
    return Pieces(row[real], example[real], skip[real], size[real], (stop - start)[real])


def packed_rows(
    name: str, values: np.ndarray, rows: np.ndarray, sizes: np.ndarray, count: int, length: int
) -> Arrays:
    """Returns `count` rows from pieces that lie end to end, given each one's row and size."""
    positions = np.arange(len(values), dtype=np.int32)
    positions -= np.repeat((np.cumsum(sizes) - sizes).astype(np.int32), sizes)
    segments = np.repeat(counting_up(np.bincount(rows), 1).astype(np.int32), sizes)
    filled = np.bincount(rows, sizes, count).astype(np.int32)
    flat = {name: values, f"{name}_segment_ids": segments, f"{name}_positions": positions}
    return {key: split_rows(each, filled, length) for key, each in flat.items()}


def _kept(source: Source, name: str, rows: np.ndarray) -> tuple[Cached | None, np.ndarray]:
    """Returns a cache that can read parts of these rows of `source`, if any, and its own rows."""
    if isinstance(source, subset.Subset):
        return _kept(source.source, name, source.parent_rows(rows)[1])
    return (source if isinstance(source, Cached) and source.reads_pieces(name) else None), rows


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _Packing(Computed):
    """See `Source.pack`. A subclass decides which pieces of which examples each row holds."""

    lengths: Any  # By feature name, once constructed.
    overlong: str = "error"

    def __post_init__(self) -> None:
        given = self.lengths
        if not isinstance(given, Mapping):
            varying = [name for name, f in self.source.spec.items() if f.shape[:1] == (None,)]
            given = dict.fromkeys(varying, check_int("pack's length", given))
        if not given:
            raise ConfigError(
                f"pack({self.lengths!r}) finds no feature that varies in length among "
                f"{list(self.source.spec)}. Name those to pack, as in {{'x': 512}}."
            )
        checked = {
            name: check_int(f"The length of {name!r}", n, most=scan.LONGEST)
            for name, n in given.items()
        }
        object.__setattr__(self, "lengths", dict(sorted(checked.items())))
        check_choice("overlong", self.overlong, ("error", "drop"))
        require_unweighted(self.source, "pack")
        for name in self.lengths:
            if None in base.require_feature(self.source, name, "pack").shape[1:]:
                raise ConfigError(f"{name!r} varies in more than its length and cannot be packed.")
        vars(self).update(source=self.source.narrowed(list(self.lengths)))
        base.check_nesting(self)

    def _measure(self) -> scan.Scanned:
        """Returns the lengths of the examples as (examples, features), and the damaged ones."""
        sizes = np.empty((len(self.source), len(self.lengths)), np.int32)
        for start in range(0, len(sizes), _LOCATED_ROWS):
            rows = np.arange(start, min(start + _LOCATED_ROWS, len(sizes)))
            for column, name in enumerate(self.lengths):
                kept, at = _kept(self.source, name, rows)
                if kept is None:
                    return scan.lengths(self.source, list(self.lengths))
                sizes[rows, column] = kept.lengths(name, at)
        return scan.Scanned(sizes, np.zeros(0, np.int64))

    @functools.cached_property
    def spec(self) -> Spec:
        spec = {}
        for name, length in self.lengths.items():
            feature = self.source.spec[name]
            spec[name] = Feature((length, *feature.shape[1:]), feature.dtype)
            spec[f"{name}_segment_ids"] = spec[f"{name}_positions"] = Feature((length,), np.int32)
        return spec

    @property
    def traits(self) -> Traits:
        own = self.source.traits
        is_cheap = own.stored and own.in_memory and not self.source.decodes
        return Traits(stored=is_cheap, in_memory=is_cheap, resources=own.resources)

    @abc.abstractmethod
    def _pieces(self, indices: np.ndarray) -> Pieces:
        """Returns what the rows at `indices` hold."""

    def parent_rows(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._pieces(indices)[:2]

    def _loaded(self, pieces: Pieces, seeds: np.ndarray) -> list[np.ndarray]:
        """Returns each feature's pieces end to end, from whole examples."""
        # Examples of like lengths are read together, since the longest pads all the others.
        longest = pieces.whole.max(axis=1, initial=0)
        ranks = np.frexp(longest // _SHORT)[1]
        skips = np.broadcast_to(pieces.skip, ranks.shape)
        parts: list[Any] = [[None] * len(ranks) for _ in self.lengths]
        for rank in np.unique(ranks):
            these = np.flatnonzero(ranks == rank)
            batch = base.load(self.source, pieces.example[these], seeds[these])
            for column, name in enumerate(self.lengths):
                sizes, measured = scan.row_lengths(self.source, batch, name), pieces.whole[these]
                if (changed := sizes != measured[:, column]).any():
                    i = changed.argmax()
                    raise DataError(
                        f"Example {pieces.example[these[i]]} of {self.source}: {name!r} has the "
                        f"length {sizes[i]}, but had {measured[i, column]} when it was packed. "
                        "Lengths must not be random or differ in evaluation; after changing a "
                        "function, change its cache_key."
                    )
                cuts = np.c_[these, skips[these], skips[these] + pieces.size[these, column]]
                for row, (piece, start, stop) in zip(batch[name], cuts.tolist(), strict=True):
                    parts[column][piece] = row[start:stop]
        return list(map(np.concatenate, parts))

    def _tokens_of(self, indices: np.ndarray, pieces: Pieces, seeds: np.ndarray) -> list[Any]:
        """Returns each feature's pieces end to end."""
        tokens = []
        for name, sizes in zip(self.lengths, pieces.size.T, strict=True):
            kept, at = _kept(self.source, name, pieces.example)
            if kept is None:
                segment = counting_up(np.bincount(pieces.row))
                return self._loaded(pieces, hashing.fold(seeds[pieces.row], -5, segment))
            tokens.append(kept.pieces(name, at, pieces.skip, sizes))
        return tokens

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        pieces, count = self._pieces(base.check_indices(self, indices)), len(indices)
        if not count:
            return {name: zeros((0, *f.shape), f.dtype) for name, f in self.spec.items()}  # type: ignore[arg-type]
        tokens = self._tokens_of(indices, pieces, seeds)
        batch: Arrays = {}
        for name, values, sizes in zip(self.lengths, tokens, pieces.size.T, strict=True):
            batch |= packed_rows(name, values, pieces.row, sizes, count, self.lengths[name])
        return batch


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Packed(_Packing):
    """Whole examples, chosen so that they fill their rows well."""

    _sizes: np.ndarray = dataclasses.field(init=False, repr=False)
    _rows: Arrays = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes, damaged = self._measure()
        vars(self).update(source=subset.with_damage(self.source, damaged, "pack"), _sizes=sizes)
        vars(self).update(_rows=self._pack(damaged))

    def _pack(self, damaged: np.ndarray) -> Arrays:
        room = np.array(list(self.lengths.values()))
        fits = (self._sizes <= room).all(axis=1)
        kept, overlong = np.setdiff1d(np.flatnonzero(fits), damaged, True), np.flatnonzero(~fits)
        if len(overlong):
            what = (
                f"{len(overlong):,} of the {fits.size:,} examples of {self.source} are "
                f"longer than a row of {self.lengths}, first example {overlong[0]}"
            )
            if self.overlong == "error":
                needed = dict(zip(self.lengths, self._sizes.max(axis=0).tolist(), strict=True))
                raise DataError(f"{what}. Pack to {needed}, or pass split=True or overlong='drop'.")
            lost, total = self._tokens(overlong), self._tokens(slice(None))
            shares = ", ".join(f"{lost[n]:,} of the {total[n]:,} tokens of {n!r}" for n in lost)
            log.warning("%s; they are left out, with %s.", what, shares)
        if not len(kept):
            raise DataError(f"No example of {self.source} fits {self.lengths}.")
        rows = scan.cached(self, "packing-v1", lambda: packing.pack(self._sizes[kept], room))
        # A damaged example gets a row of its own, so that skipping the row loses no other.
        members = np.append(kept[rows["members"]], damaged)
        starts = np.append(rows["starts"], len(kept) + 1 + np.arange(len(damaged)))
        return {"members": sizing.compact(members, fits.size), "starts": starts}

    def _tokens(self, examples: Any) -> dict[str, int]:
        """Returns the summed lengths of some examples, by feature."""
        sums = self._sizes[examples].sum(axis=0, dtype=np.int64).tolist()
        return dict(zip(self.lengths, sums, strict=True))

    def __len__(self) -> int:
        return len(self._rows["starts"]) - 1

    @property
    def metadata(self) -> Mapping[str, Any]:
        members = self._rows["members"]
        kept, dropped = self._tokens(members), len(self._sizes) - len(members)
        fill = {name: kept[name] / (len(self) * length) for name, length in self.lengths.items()}
        facts = {"examples": len(members), "dropped": dropped, "fill": fill}
        if self.overlong == "drop":
            total = self._tokens(slice(None))
            facts["dropped_tokens"] = {name: total[name] - kept[name] for name in total}
        return {**self.source.metadata, "packing": facts}

    def _pieces(self, indices: np.ndarray) -> Pieces:
        starts = self._rows["starts"]
        counts = starts[indices + 1] - starts[indices]
        members = self._rows["members"][counting_up(counts, starts[indices])].astype(np.int64)
        sizes = self._sizes[members].astype(np.int64)
        return Pieces(np.repeat(np.arange(len(indices)), counts), members, 0, sizes, sizes)

    def fingerprint(self) -> str:
        sizes = hashing.fold(np.arange(self._sizes.size), self._sizes.reshape(-1)).sum()
        return f"{self.source.fingerprint()}.pack({self.lengths}, {sizes})"

    def cache_identity(self) -> Any:
        whole = self.source.cache_identity()
        return None if whole is None else [whole, self.lengths]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PackedEndToEnd(_Packing):
    """All tokens in stored order, cut where rows end.

    A damaged example gets an empty row after the others, so that skipping it loses no other.
    """

    _ends: np.ndarray = dataclasses.field(init=False, repr=False)  # Of each example, in tokens.
    _damaged: np.ndarray = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(set(self.lengths.values())) > 1 or self.overlong != "error":
            raise ConfigError(
                f"pack({self.lengths}, split=True) cuts all features at the same places, and "
                "drops nothing. Give one length for all, and leave out `overlong`."
            )
        found = scan.cached(self, "ends-v1", self._find_ends)
        if len(found["damaged"]) and self.cache_identity():  # It may have been a passing fault.
            found = self._find_ends()
        source = subset.with_damage(self.source, found["damaged"], "pack")
        vars(self).update(source=source, _ends=found["ends"], _damaged=found["damaged"])
        if not self._tokens:
            raise DataError(f"{self.source} has no tokens to pack. Check the data.")

    def _find_ends(self) -> Arrays:
        sizes, damaged = self._measure()
        if (uneven := (sizes != sizes[:, :1]).any(axis=1)).any():
            found = dict(zip(self.lengths, sizes[uneven.argmax()].tolist(), strict=True))
            raise DataError(
                f"Example {uneven.argmax()} of {self.source} has the lengths {found}, and "
                "split=True needs them equal. Name only the features to pack, as in {'ids': 512}."
            )
        ends = sizing.compact(sizes[:, 0], int(sizes[:, 0].sum(dtype=np.int64)))
        return {"ends": np.cumsum(ends, dtype=ends.dtype, out=ends), "damaged": damaged}

    @property
    def _length(self) -> int:
        return next(iter(self.lengths.values()))

    @property
    def _tokens(self) -> int:
        return int(self._ends[-1]) if len(self._ends) else 0

    def __len__(self) -> int:
        return -(-self._tokens // self._length) + len(self._damaged)

    @property
    def metadata(self) -> Mapping[str, Any]:
        fill = dict.fromkeys(self.lengths, self._tokens / (len(self) * self._length))
        facts = {"examples": len(self._ends), "dropped": 0, "fill": fill, "tokens": self._tokens}
        return {**self.source.metadata, "packing": facts}

    def _pieces(self, indices: np.ndarray) -> Pieces:
        row, example, skip, *sizes = split_pieces(self._ends, indices, self._length)
        if len(late := np.flatnonzero(indices >= len(self) - len(self._damaged))):
            row = np.append(row, late)
            example = np.append(example, self._damaged[indices[late] - len(self)])
            skip, *sizes = (np.pad(each, (0, len(late))) for each in (skip, *sizes))
        return Pieces(row, example, skip, *(np.tile(n[:, None], len(self.lengths)) for n in sizes))

    def _tokens_of(self, indices: np.ndarray, pieces: Pieces, seeds: np.ndarray) -> list[Any]:
        name, low = next(iter(self.lengths)), indices * self._length
        if isinstance(self.source, Cached) and self.source.reads_pieces(name):
            # A row is then one range, and no document has to be looked up.
            sizes = np.minimum(self._tokens - low, self._length)
            if (tokens := self.source.span(name, low, sizes)) is not None:
                return [tokens]
        return super()._tokens_of(indices, pieces, seeds)

    def fingerprint(self) -> str:
        return f"{self.source.fingerprint()}.split({self.lengths}, {zlib.crc32(self._ends.data)})"

    def cache_identity(self) -> Any:
        whole = self.source.cache_identity()
        return None if whole is None else [whole, self.lengths, "split"]
