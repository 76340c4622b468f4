"""`windows`: rows at offsets from an anchor row, inside one episode, video or time series."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import hashlib
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from tfinputs import hashing
from tfinputs.dense.arrays import zeros
from tfinputs.errors import ConfigError, DataError, check_choice, check_int
from tfinputs.sources import base, numbering, origins, series
from tfinputs.sources.base import Origin, Source
from tfinputs.sources.mapped import require_unweighted
from tfinputs.sources.wrapper import Computed
from tfinputs.spec import Arrays, Feature, Spec, check_name, length_key, valid_key

Pick = tuple[str, int | tuple[int, ...]]  # A feature of the source, and its offset or offsets.

_START_SALT = -3  # Users' runs depend on this number.
_MOST_OFFSETS = 2**20
_FARTHEST = 2**40


def _offsets(at: int | tuple[int, ...]) -> tuple[int, ...]:
    return (at,) if isinstance(at, int) else at


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Windows(Computed):
    """Features of `source` at offsets from anchor rows. An episode is a run of consecutive rows.

    Attributes:
        picks: Each feature of a window.
        firsts: The first row of each episode. The caller leaves out those that hold no window.
        sizes: The rows in each episode.
        stride: The step from one anchor to the next.
        pad: None: a window lies inside its episode. "edge" or "zero": any row is an anchor.
        marked: The features that get a `_valid_x`.
        choose: With "all", every window is an example. Otherwise an episode is one example: its
            "first" window, or a "random" one in training and the first in evaluation.
    """

    picks: Mapping[str, Pick]
    firsts: np.ndarray = dataclasses.field(repr=False)
    sizes: np.ndarray = dataclasses.field(repr=False)
    stride: int = 1
    pad: str | None = None
    marked: tuple[str, ...] = ()
    choose: Literal["all", "first", "random"] = "all"

    counts: np.ndarray = dataclasses.field(init=False, repr=False)  # Of each episode's windows.
    _before: int = dataclasses.field(init=False, repr=False)  # Rows before the first anchor.
    # Features are read in groups, each at only its own offsets: 16 actions need no 16 images.
    _groups: tuple[Source, ...] = dataclasses.field(init=False, repr=False)
    _reads: list[tuple[tuple[int, ...], dict[str, Pick]]] = dataclasses.field(
        init=False, repr=False
    )

    def __post_init__(self) -> None:
        before, after = (0, 0) if self.pad else reach(self.picks)
        vars(self).update(_before=before, counts=-(-(self.sizes - before - after) // self.stride))
        self._group()
        base.check_nesting(self)

    def _group(self) -> None:
        """Sets `_groups`, and for each its `_reads`: the offsets, and the picks that they serve."""
        needed, alike = (collections.defaultdict[Any, list[Any]](list) for _ in range(2))
        for name, at in self.picks.values():
            needed[name] += _offsets(at)
        for name, offsets in needed.items():
            alike[tuple(dict.fromkeys(offsets))].append(name)
        groups: dict[frozenset[str], tuple[Source, list[str]]] = {}
        for names in alike.values():  # A source that cannot be narrowed is read only once.
            narrow = self.source.narrowed(names)
            groups.setdefault(frozenset(narrow.spec), (narrow, []))[1].extend(names)
        reads = [
            (
                tuple(dict.fromkeys(offset for name in names for offset in needed[name])),
                {new: pick for new, pick in self.picks.items() if pick[0] in names},
            )
            for _, names in groups.values()
        ]
        vars(self).update(_groups=tuple(group for group, _ in groups.values()), _reads=reads)

    @property
    def children(self) -> tuple[Source, ...]:
        return self._groups

    def _set_children(self, children: Sequence[Source]) -> None:
        vars(self).update(_groups=tuple(children))

    @functools.cached_property
    def _ends(self) -> np.ndarray:
        """The number of examples in each episode and all those before it."""
        return np.cumsum(self.counts if self.choose == "all" else np.ones_like(self.counts))

    def __len__(self) -> int:
        return int(self._ends[-1])

    def locate(self, indices: np.ndarray, seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each example's episode, and its anchor within that episode."""
        episodes = indices = base.check_indices(self, indices)
        if self.choose == "first":
            number = np.zeros_like(indices)
        elif self.choose == "random":
            number = hashing.randint(seeds, self.counts[indices], _START_SALT)
        else:
            episodes = np.searchsorted(self._ends, indices, side="right")
            number = indices - self._ends[episodes] + self.counts[episodes]
        return episodes, self._before + number * self.stride

    def _rows(self, episodes: np.ndarray, anchors: np.ndarray, offsets: Any) -> Any:
        """Returns the nearest row of the episode to each offset, and whether it is that row."""
        wanted = anchors[:, None] + np.asarray(offsets)
        rows = wanted.clip(0, self.sizes[episodes, None] - 1) if self.pad else wanted
        return self.firsts[episodes, None] + rows, rows == wanted

    @property
    def spec(self) -> Spec:
        spec, whole = {}, self.source.spec
        for name, (of, at) in self.picks.items():
            shape = (*np.shape(at), *whole[of].shape)
            spec[name] = Feature(shape, whole[of].dtype, missing=whole[of].missing)
        return spec | {valid_key(n): Feature(np.shape(self.picks[n][1]), bool) for n in self.marked}

    @property
    def metadata(self) -> Mapping[str, Any]:
        return numbering.renamed(self.source, {name: of for name, (of, _) in self.picks.items()})

    def numberings(self) -> dict[str, Any]:
        known = self.source.numberings()
        return {name: known[of] for name, (of, _) in self.picks.items() if of in known}

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        episodes, anchors = self.locate(indices, seeds)
        batch = {}
        for group, (offsets, picks) in zip(self._groups, self._reads, strict=True):
            rows, valid = self._rows(episodes, anchors, offsets)
            # A window's rows share its seed, so that a `map` changes all its frames alike.
            flat = base.load(group, rows.reshape(-1), np.repeat(seeds, len(offsets)))
            place_of = {offset: place for place, offset in enumerate(offsets)}
            for name, (of, at) in picks.items():
                # All that was read, as is usual, needs no copy.
                places = slice(None) if at == offsets else np.vectorize(place_of.get)(at)
                values = flat[of].reshape(*rows.shape, *flat[of].shape[1:])[:, places]
                if self.pad == "zero" and not valid[:, places].all():
                    values = values.copy()
                    values[~valid[:, places]] = zeros((), values.dtype)
                batch[name] = np.ascontiguousarray(values)
                if name in self.marked:
                    batch[valid_key(name)] = np.ascontiguousarray(valid[:, places])
                if (lengths := flat.get(length_key(of))) is not None:
                    lengths = lengths.reshape(*rows.shape, *lengths.shape[1:])[:, places]
                    batch[length_key(name)] = self._common(of, at, lengths, indices)
        return batch

    def _common(self, name: str, at: Any, lengths: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Returns the real sizes of each window, which all its rows must have."""
        if isinstance(at, int):
            return np.ascontiguousarray(lengths)
        if len(differing := np.argwhere(lengths != lengths[:, :1])):
            raise DataError(
                f"{name!r} differs in shape between the rows of window {indices[differing[0, 0]]} "
                f"of {self.source}. Give its rows one shape with source.map, or take each row as "
                f"a feature of its own, as in {{'next': {{'of': {name!r}, 'at': 1}}}}."
            )
        return np.ascontiguousarray(lengths[:, 0])

    def child_rows(self, indices: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        for child, (offsets, _) in enumerate(self._reads):
            rows = self._rows(*self.locate(indices, indices), offsets)[0]
            yield child, np.repeat(np.arange(len(indices)), len(offsets)), rows.reshape(-1)

    def anchors(self, indices: np.ndarray) -> Iterator[tuple[Source, np.ndarray, np.ndarray]]:
        episodes, anchors = self.locate(indices, indices)
        yield self.source, np.arange(len(indices)), self.firsts[episodes] + anchors

    def row_origins(self, indices: np.ndarray) -> list[Origin]:
        # A first row stands for its episode, so that a partition keeps the episode on one side:
        # its windows are alike even if they share no row. A lone series can be cut only between
        # windows that do not overlap.
        episodes, anchors = self.locate(indices, indices)
        are_apart = len(self.firsts) == 1 and self.stride > sum(reach(self.picks))
        return self.source.row_origins(self.firsts[episodes] + anchors * are_apart)

    def confined_to(self, indices: np.ndarray) -> Source:
        return self

    def for_evaluation(self) -> Source:
        fixed = super().for_evaluation()
        if fixed is not self or self.choose == "random":
            fixed, choose = copy.copy(fixed), "all" if self.choose == "all" else "first"
            vars(fixed).update(source=self.source.for_evaluation(), choose=choose)
        return fixed

    def narrowed(self, names: Sequence[str]) -> Source:
        picks = {n: pick for n, pick in self.picks.items() if n in names or valid_key(n) in names}
        if not picks:
            return self
        twin = copy.copy(self)  # With the anchors that all features allow.
        vars(twin).update(picks=picks, marked=tuple(n for n in self.marked if n in picks))
        twin._group()
        return twin

    def cuts(self) -> str:
        """Returns a hash of where the episodes lie, for fingerprints."""
        return hashlib.sha256(self.firsts.tobytes() + self.counts.tobytes()).hexdigest()[:16]

    def _settings(self) -> str:
        settings = sorted(self.picks.items()), self._before, self.stride, self.pad, self.cuts()
        return hashlib.sha256(repr(settings).encode()).hexdigest()[:16]

    def fingerprint(self) -> str:
        return f"{self.source.fingerprint()}.windows({self._settings()})"

    def cache_identity(self) -> Any:
        groups = [group.cache_identity() for group in self._groups]
        return None if None in groups else [groups, self._settings(), self.choose]

    def __str__(self) -> str:
        return f"the windows of {self.source}"


def reach(picks: Mapping[str, Pick]) -> tuple[int, int]:
    """Returns how many rows a window needs before its anchor, and after it."""
    offsets = [0, *(offset for _, at in picks.values() for offset in _offsets(at))]
    return -min(offsets), max(offsets)


def _pick(source: Source, name: str, given: Any) -> Pick:
    of, at = name, given
    if isinstance(given, Mapping):
        check_name(name, "windows")
        if given.keys() != {"of", "at"} or not isinstance(given["of"], str):
            raise ConfigError(
                f"windows has {given!r:.80} for {name!r}; give {{'of': a feature, 'at': offsets}}."
            )
        of, at = given["of"], given["at"]
        if of != name and name in source.spec:
            raise ConfigError(f"{source} has a feature {name!r} already. Choose another name.")
    base.require_feature(source, of, "windows")
    if valid_key(name) in source.spec:
        raise ConfigError(f"{name!r} is a padded window already. Give all offsets in one call.")
    check = functools.partial(check_int, f"An offset of {name!r}", least=-_FARTHEST, most=_FARTHEST)
    if isinstance(at, numbers.Integral):
        return of, check(at)
    if not isinstance(at, (list, tuple, range, np.ndarray)) or not 0 < len(at) <= _MOST_OFFSETS:
        raise ConfigError(
            f"The offsets of {name!r} are {at!r:.80}; give a whole number, or a list of 1 to "
            f"{_MOST_OFFSETS:,}, such as [-1, 0] or range(16)."
        )
    return of, tuple(map(check, at))


def _cut_at_gaps(source: Source, starts: np.ndarray, *, refuse: bool) -> np.ndarray:
    """Returns the `starts` of runs, and those of the parts whose names show one missing before."""
    firsts = origins.run_starts(source, across=False)[0][:-1]
    if len(firsts) < 2:
        return starts
    names = origins.places(source, firsts)
    after = 1 + np.flatnonzero(series.gaps(names) & ~np.isin(firsts[1:], starts))
    if len(after) and refuse:
        one, other = names[after[0] - 1], names[after[0]]
        raise DataError(
            f"By their names, {other} does not follow {one}, so a window across them would leap "
            "in time. Add what is missing, or put them in order. Or pass across='except_gaps' to "
            "leave out such windows, or across='always' if the one does go on in the other."
        )
    return np.union1d(starts, firsts[after])


def windows(source: Source, offsets: Any, stride: int, pad: str | None, across: Any) -> Source:
    """See `Source.windows`."""
    if not isinstance(offsets, Mapping) or not offsets:
        raise ConfigError(
            f"windows was given {offsets!r:.80}; give a dict from features to their offsets, such "
            "as {'image': [-1, 0], 'action': range(16)}."
        )
    if pad is not None:
        check_choice("pad", pad, ("edge", "zero"))
    if not isinstance(across, bool):
        check_choice("across, if it is not True or False,", across, ("except_gaps", "always"))
    stride = check_int("stride", stride, most=_FARTHEST)
    require_unweighted(source, "make windows of")
    source = source.unrolled()
    picks: dict[str, Pick] = {name: (name, 0) for name in source.spec}
    picks |= {name: _pick(source, name, given) for name, given in offsets.items()}
    starts, gaps = origins.run_starts(source, bool(across))
    if across and across != "always":
        starts = _cut_at_gaps(source, starts, refuse=across is True)
    sizes, span = np.diff(starts), sum(reach(picks)) + 1
    if gaps and np.median(sizes) < span:
        raise ConfigError(
            f"{source} leaves {gaps:,} gaps between the rows of its parts, and no window spans a "
            "gap. Make the windows first, and then partition or filter them."
        )
    if (longest := sizes.max(initial=0)) < (min(span, 2) if pad else span):
        raise DataError(
            f"A window spans {span:,} rows, but the longest part of {source} has {longest:,}. Give "
            "nearer offsets; pad='edge' or 'zero'; or across=True if one part goes on in the next."
        )
    kept = sizes >= (1 if pad else span)
    return Windows(
        source,
        picks=picks,
        firsts=starts[:-1][kept],
        sizes=sizes[kept],
        stride=stride,
        pad=pad,
        marked=tuple(offsets) if pad else (),
    )
