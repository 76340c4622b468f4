"""`patches` and `tiles`: boxes of one size, cut from examples that are too large for a model."""

from __future__ import annotations

import abc
import copy
import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfinputs import hashing
from tfinputs.dense.arrays import stack
from tfinputs.errors import ConfigError, DataError, check_int
from tfinputs.sources import base, boxes, origins, scan, subset
from tfinputs.sources.base import Source, Traits
from tfinputs.sources.mapped import require_unweighted
from tfinputs.sources.wrapper import Computed
from tfinputs.spec import Arrays, Feature, Spec, with_lengths

CORNER = "corner"

_SALT = -7  # Keeps the corners apart from what the source draws with the same seeds.
_CENTRES = 1024  # Nonzero places that are noted for each example,
_ALL_CENTRES = 2**23  # and at most for all of them together, but no fewer than 16 each.


def _numbers(name: str, given: Any, least: int, count: int | None = None) -> tuple[int, ...]:
    given = given.tolist() if isinstance(given, np.ndarray) else given
    if not isinstance(given, (list, tuple)) or not given or count not in (None, len(given)):
        wanted = f"{count} whole numbers, like `size`" if count else "a whole number for each axis"
        raise ConfigError(f"{name} is {given!r:.80}; give a list of {wanted}.")
    return tuple(check_int(name, value, least=least, most=2**31 - 1) for value in given)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _Boxes(Computed):
    """The features `keys` cut to `size` along `axes`, with the other features of their example."""

    keys: Any
    size: Any
    axes: Any = None

    _shapes: dict[str, np.ndarray] = dataclasses.field(init=False, repr=False)
    _extents: np.ndarray = dataclasses.field(init=False, repr=False)  # Along the axes that are cut.
    _others: tuple[str, ...] = dataclasses.field(init=False, repr=False)

    _copies: dict[str, boxes.Copy] = dataclasses.field(default_factory=dict, init=False, repr=False)

    def _measure(self, also: Sequence[str] = ()) -> None:
        """Checks the arguments, and that `keys` and `also` line up and hold a box."""
        source, what = self.source, type(self).__name__.lower()
        keys = [self.keys] if isinstance(self.keys, str) else self.keys
        if not isinstance(keys, (list, tuple)) or {*map(type, keys)} != {str}:
            raise ConfigError(f"{what} was given {keys!r:.80}; give the names of features to cut.")
        require_unweighted(source, f"cut {what} from")
        if CORNER in source.spec:
            raise ConfigError(f"{what} adds {CORNER!r}, which {source} has already. Rename that.")
        size = _numbers("size", self.size, 1)
        axes = list(range(-len(size), 0)) if self.axes is None else self.axes
        axes = _numbers("axes", axes, -64, len(size))
        vars(self).update(keys=tuple(dict.fromkeys(keys)), size=size, axes=axes)
        shapes = {}
        for name in dict.fromkeys([*keys, *also]):
            rank = len(base.require_feature(source, name, what).shape)
            if len({axis % rank for axis in axes if -rank <= axis < rank}) < len(axes):
                raise ConfigError(
                    f"{name!r} is {source.spec[name]!r}, which has no {len(axes)} distinct axes "
                    f"{axes} to cut. Correct `size` or `axes`, which count one example's axes."
                )
            shapes[name] = boxes.shapes(source, name)
        if (unknown := np.any([shape[:, 0] < 0 for shape in shapes.values()], axis=0)).any():
            # Each takes the shape of a readable example, and its boxes fail when they are read.
            vars(self).update(source=subset.with_damage(source, np.flatnonzero(unknown), what))
            shapes = {
                n: np.where(unknown[:, None], s[unknown.argmin()], s) for n, s in shapes.items()
            }
        extents = shapes[keys[0]][:, axes]
        for name, shape in shapes.items():
            if len(wrong := np.flatnonzero((shape[:, axes] != extents).any(axis=1))):
                first, other = (tuple(shapes[n][wrong[0]].tolist()) for n in (keys[0], name))
                raise DataError(
                    f"In {origins.describe(source, int(wrong[0]))}, {keys[0]!r} has the shape "
                    f"{first} and {name!r} has {other}, which differ along the axes {axes}. If "
                    "the channels come last, name the other axes, as in axes=(0, 1, 2)."
                )
        if len(small := np.flatnonzero((extents < size).any(axis=1))):
            raise DataError(
                f"In {origins.describe(source, int(small[0]))}, {keys[0]!r} has the shape "
                f"{tuple(shapes[keys[0]][small[0]].tolist())}, which holds no box of {size} along "
                f"the axes {axes}. Give a size of at most {tuple(extents.min(axis=0).tolist())}, "
                "or other `axes`."
            )
        others = tuple(name for name in source.spec if name not in keys)
        vars(self).update(_shapes=shapes, _extents=extents, _others=others)
        base.check_nesting(self)

    @abc.abstractmethod
    def _corners(self, indices: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Returns where each box starts along the axes that are cut."""

    @abc.abstractmethod
    def _settings(self) -> Any:
        """Returns what decides the corners."""

    def _cut_feature(self, name: str) -> Feature:
        shape = list(self.source.spec[name].shape)
        for axis, size in zip(self.axes, self.size, strict=True):
            shape[axis] = size
        return Feature(shape, self.source.spec[name].dtype)

    @functools.cached_property
    def spec(self) -> Spec:
        whole = self.source.spec
        kept = [name for name in whole if name in self.keys or name in self._others]
        spec = {
            name: self._cut_feature(name) if name in self.keys else whole[name] for name in kept
        }
        return {**spec, CORNER: Feature((len(self.size),), np.int64)}

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        indices = base.check_indices(self, indices)
        examples, corners = self.parent_rows(indices)[1], self._corners(indices, seeds)
        wanted, found = {}, {}
        for name in self.keys:
            sizes = self._shapes[name][examples].astype(np.int64)
            starts = np.zeros_like(sizes)
            starts[:, self.axes], sizes[:, self.axes] = corners, self.size
            if name in self._copies and (cut := self._copies[name].read(examples, starts, sizes)):
                found[name] = cut
            else:
                wanted[name] = starts, sizes
        batch = {CORNER: corners}
        for name, cut in (found | boxes.read(self.source, examples, seeds, wanted)).items():
            batch |= stack(name, self.spec[name], cut)
        if self._others:
            others = base.load(self.source.narrowed(self._others), examples, seeds)
            batch |= {n: others[n] for n in with_lengths({n: self.spec[n] for n in self._others})}
        return batch

    @property
    def traits(self) -> Traits:
        # Said to be in memory, so that whole examples are not read in order to be kept. The
        # source keeps the chunks that it decodes.
        return Traits(in_memory=True, resources=self.source.traits.resources)

    def narrowed(self, names: Sequence[str]) -> Source:
        twin = copy.copy(self)
        keys, others = (tuple(n for n in own if n in names) for own in (self.keys, self._others))
        vars(twin).update(keys=keys, _others=others)
        vars(twin).pop("spec", None)
        return twin

    def _digest(self) -> str:
        settings = repr((self.size, self.axes, self._settings())).encode()
        return hashlib.sha256(settings + self._extents.astype("<i8").tobytes()).hexdigest()[:16]

    def fingerprint(self) -> str:
        return f"{self.source.fingerprint()}.{type(self).__name__.lower()}({self._digest()})"

    def cache_identity(self) -> Any:
        whole = self.source.cache_identity()
        return whole and [whole, self._digest(), self.keys, self._others]

    def __str__(self) -> str:
        return f"the {type(self).__name__.lower()} of {self.source}"


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Tiles(_Boxes):
    """See `Source.tiles`."""

    stride: Any = None

    _grids: np.ndarray = dataclasses.field(init=False, repr=False)
    _starts: np.ndarray = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._measure()
        stride = self.size if self.stride is None else self.stride
        stride = _numbers("stride", stride, 1, len(self.size))
        grids = -(-(self._extents - self.size) // stride) + 1
        starts = np.concatenate([[0], np.cumsum(grids.prod(axis=1))])
        vars(self).update(stride=stride, _grids=grids, _starts=starts)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def parent_rows(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(len(indices)), self._starts.searchsorted(indices, "right") - 1

    def _corners(self, indices: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        examples = self.parent_rows(indices)[1]
        cells = _unravelled(indices - self._starts[examples], self._grids[examples])
        return np.minimum(cells * self.stride, self._extents[examples] - self.size)

    def _settings(self) -> Any:
        return self.stride


def _unravelled(numbers: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    """Like `np.unravel_index`, with a shape for each number."""
    places = np.empty(shapes.shape, np.int64)
    for axis in reversed(range(shapes.shape[1])):
        numbers, places[:, axis] = np.divmod(numbers, shapes[:, axis])
    return places


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Patches(_Boxes):
    """See `Source.patches`."""

    count: int = 1
    foreground: str | None = None

    # For each example, a sample of its nonzero places, as flat indices plus 1. 0: it has none.
    _centres: np.ndarray | None = dataclasses.field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        vars(self).update(count=check_int("count", self.count, most=2**31))
        name = self.foreground
        if name is not None and (
            not isinstance(name, str)
            or base.require_feature(self.source, name, "patches").dtype.kind not in "biuf"
        ):
            raise ConfigError(f"foreground is {name!r:.80}; name a feature of numbers.")
        self._measure([] if name is None else [name])
        vars(self).update(
            _copies=boxes.copies(self.source, {n: self._shapes[n] for n in self.keys})
        )
        if name is None:
            return
        samples = min(max(_ALL_CENTRES // max(len(self.source), 1), 16), _CENTRES)
        centres = scan.scan(
            self.source.narrowed([name]),
            f"Finding the foreground of {name}",
            lambda batch: batch[name],
            np.zeros(samples, np.int64),
            key=["foreground", name, samples],
            read=lambda rows: {name: np.array([self._nonzero(name, i, samples) for i in rows])},
        ).values
        if not centres.any():
            raise DataError(f"{name!r} is 0 everywhere in {self.source}. Leave `foreground` out.")
        vars(self).update(_centres=centres)

    def _nonzero(self, name: str, example: int, samples: int) -> np.ndarray:
        """Returns `_centres` of one example."""
        found, start, seen = np.zeros(samples, np.int64), 0, 0
        for slab in boxes.slabs(self.source, name, example, self._shapes[name][example]):
            if len(places := np.flatnonzero((slab != 0) & (slab == slab))):  # NaN is missing.
                # Each sample is drawn anew from all places so far, and changes if it falls here.
                drawn = hashing.randint(start, seen + len(places), np.arange(samples)) - seen
                found[drawn >= 0] = 1 + start + places[drawn[drawn >= 0]]
            start, seen = start + slab.size, seen + len(places)
        return found

    def __len__(self) -> int:
        return len(self.source) * self.count

    def parent_rows(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(len(indices)), indices // self.count

    def _corners(self, indices: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        examples, seeds = indices // self.count, hashing.fold(seeds, _SALT)
        size, draws = np.array(self.size), np.arange(len(self.size))
        last = self._extents[examples] - size
        corners = hashing.randint(seeds[:, None], last + 1, draws)
        if self.foreground is None or self._centres is None:
            return corners
        centres = self._centres[examples, hashing.randint(seeds, self._centres.shape[1], -1)]
        places = _unravelled(centres - 1, self._shapes[self.foreground][examples])[:, self.axes]
        # The place lies anywhere in the middle half, or a model would learn to look at the centre.
        inside = size // 4 + hashing.randint(seeds[:, None], size - size // 4 * 2, draws)
        about = (centres > 0) & (hashing.randint(seeds, 3, -2) == 0)
        return np.where(about[:, None], (places - inside).clip(0, last), corners)

    def _settings(self) -> Any:
        return self.count, self.foreground
