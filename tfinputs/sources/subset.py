"""Some of a source's examples: `select`, `partition` and `filter`."""

from __future__ import annotations

import dataclasses
import hashlib
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfinputs import hashing, order
from tfinputs._process import progress
from tfinputs.errors import ConfigError, DataError, check_int
from tfinputs.sources import base
from tfinputs.sources.base import Derived, Example, Source
from tfinputs.spec import Arrays, Feature


class Selection(Derived):
    """A source that only chooses among the rows of another, and leaves each as it is."""

    def _is_stored(self) -> bool:
        return self.source._is_stored()

    def _is_in_memory(self) -> bool:
        return self.source._is_in_memory()

    def _only(self, names: Sequence[str]) -> Source:
        return self._over(self.source._only(names))

    def _with_raw(self, name: str, feature: Feature) -> Source | None:
        raw = self.source._with_raw(name, feature)
        return None if raw is None else self._over(raw)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Subset(Selection):
    """The examples of `source` at `indices`. A slice or a range takes no memory."""

    indices: Any = dataclasses.field(repr=False)

    def __post_init__(self) -> None:
        indices, size = self.indices, len(self.source)
        if isinstance(indices, slice):
            indices = range(size)[indices]
        if isinstance(indices, range):
            base.check_indices(self.source, [*indices[:1], *indices[-1:]])
        elif np.asarray(indices).dtype == bool:
            if np.shape(indices) != (size,):
                raise ConfigError(
                    f"The mask has the shape {np.shape(indices)}, but {self.source._describe()} "
                    f"has {size:,} examples. Give one boolean for each."
                )
            indices = np.flatnonzero(indices)
        else:
            indices = base.check_indices(self.source, indices).copy()
        object.__setattr__(self, "indices", indices)

    def __len__(self) -> int:
        return len(self.indices)

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        indices = base.check_indices(self, indices)
        if isinstance(self.indices, range):
            return self.source.read(self.indices.start + indices * self.indices.step, seeds)
        return self.source.read(self.indices[indices], seeds)

    def _digest(self) -> str:
        if isinstance(self.indices, range):
            return repr(self.indices)
        return hashlib.sha256(self.indices.tobytes()).hexdigest()[:16]

    def fingerprint(self) -> str:
        return f"{self.source.fingerprint()}[{self._digest()}]"

    def _describe(self) -> str:
        return f"a subset of {self.source._describe()}"

    def _identity(self) -> Any:
        whole = self.source._identity()
        return None if whole is None else [whole, self._digest()]

    def _groups(self) -> tuple[Sequence[Any], Sequence[float]] | None:
        if (whole := self.source._groups()) is None:
            return None
        group_of = np.full(len(self.source), -1)
        for number, group in enumerate(whole[0]):
            group_of[order.as_array(group)] = number
        numbers, groups = grouped(group_of[order.as_array(self.indices)])
        kept = [(group, whole[1][n]) for n, group in zip(numbers, groups, strict=True) if n >= 0]
        if not kept:
            raise DataError(f"All of {self._describe()} has the weight 0. Select other examples.")
        return [group for group, _ in kept], [weight for _, weight in kept]


def grouped(values: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Returns the distinct values, ascending, and the positions of each."""
    distinct, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return distinct, np.split(np.argsort(inverse, kind="stable"), np.cumsum(counts)[:-1])


def column(source: Source, name: str, needed_by: str) -> np.ndarray:
    """Returns a feature with one value for each example, for all examples."""
    feature = base.require_feature(source, name, needed_by)
    if any(size != 1 for size in feature.shape):
        raise ConfigError(
            f"{needed_by} needs one value for each example, but {name!r} is {feature!r}. Name "
            "another feature, or derive one with source.map."
        )
    source, parts = source._only([name]), [np.empty(0, feature.dtype)]
    with progress(f"Reading {name}", len(source)) as bar:
        for indices in base.index_batches(len(source), 4096 if len(source.spec) == 1 else 256):
            parts.append(base.load(source, indices, hashing.fold(0, indices))[name].reshape(-1))
            bar.update(len(indices))
    return np.concatenate(parts)


def partition(
    source: Source, fraction: float, seed: int, group: str | None
) -> tuple[Source, Source]:
    if not isinstance(fraction, numbers.Real) or not 0 < fraction < 1:
        raise ConfigError(f"partition's fraction is {fraction!r}; give a number between 0 and 1.")
    key = hashing.fold(check_int("seed", seed, least=-(2**63)), -1)
    size = len(source)
    unit_of = np.arange(size)  # What moves as one: an example, or a group.
    if group is not None:
        unit_of = np.unique(column(source, group, "partition"), return_inverse=True)[1]
    units = int(unit_of.max(initial=-1)) + 1
    if units < 2:
        what = "examples" if group is None else f"distinct values of {group!r}"
        raise DataError(f"{source._describe()} has {units} {what}; a partition needs at least 2.")
    rank = order.permute(np.arange(units), units, key)[unit_of]
    sizes = np.cumsum(np.bincount(rank))[:-1]  # Of the first side, for each cut that empties none.
    first = rank <= np.argmin(np.abs(sizes - fraction * size))
    return source.select(first), source.select(~first)


def filtered(
    source: Source, keep: Callable[[Example], Any], features: Sequence[str] | None
) -> Source:
    scanned = source
    if features is not None:
        features = [features] if isinstance(features, str) else features
        for name in features:
            base.require_feature(source, name, "filter")
        scanned = source._only(features)
    kept = np.zeros(len(source), bool)
    with progress("Filtering", len(source)) as bar:
        for index, example in enumerate(scanned):
            kept[index] = bool(keep(example))
            bar.update()
    return source.select(kept)
