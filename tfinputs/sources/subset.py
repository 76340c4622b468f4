"""Some of a source's examples: `select` and `filter`."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfinputs import hashing, order
from tfinputs._process import progress
from tfinputs.errors import ConfigError, DataError
from tfinputs.sources import base, user_code
from tfinputs.sources.base import Example, Source, Traits
from tfinputs.sources.damage import needing_every_row
from tfinputs.sources.wrapper import Derived
from tfinputs.spec import Arrays, Feature

_WATCHED_CALLS = 64


class Selection(Derived):
    """A source that only chooses among the rows of another, and leaves each as it is."""

    @property
    def traits(self) -> Traits:
        return dataclasses.replace(self.source.traits, streamed=False)

    def narrowed(self, names: Sequence[str]) -> Source:
        return self.over(self.source.narrowed(names))

    def with_raw(self, name: str, feature: Feature) -> Source | None:
        raw = self.source.with_raw(name, feature)
        return None if raw is None else self.over(raw)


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
                    f"The mask has the shape {np.shape(indices)}, but {self.source} "
                    f"has {size:,} examples. Give one boolean for each."
                )
            indices = np.flatnonzero(indices)
        else:
            indices = base.check_indices(self.source, indices).copy()
        object.__setattr__(self, "indices", indices)

    def __len__(self) -> int:
        return len(self.indices)

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        return self.source.read(self._at(base.check_indices(self, indices)), seeds)

    def _at(self, indices: np.ndarray) -> np.ndarray:
        if isinstance(self.indices, range):
            return self.indices.start + indices * self.indices.step
        return self.indices[indices]

    def parent_rows(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(len(indices)), self._at(indices)

    def _digest(self) -> str:
        if isinstance(self.indices, range):
            return repr(self.indices)
        return hashlib.sha256(self.indices.tobytes()).hexdigest()[:16]

    def fingerprint(self) -> str:
        return f"{self.source.fingerprint()}[{self._digest()}]"

    def __str__(self) -> str:
        return f"a subset of {self.source}"

    def cache_identity(self) -> Any:
        whole = self.source.cache_identity()
        return None if whole is None else [whole, self._digest()]

    def weighted_groups(self) -> tuple[Sequence[Any], Sequence[float]] | None:
        if (whole := self.source.weighted_groups()) is None:
            return None
        group_of = np.full(len(self.source), -1)
        for number, group in enumerate(whole[0]):
            group_of[order.as_array(group)] = number
        numbers, groups = grouped(group_of[order.as_array(self.indices)])
        kept = [(group, whole[1][n]) for n, group in zip(numbers, groups, strict=True) if n >= 0]
        if not kept:
            raise DataError(f"All of {self} has the weight 0. Select other examples.")
        return [group for group, _ in kept], [weight for _, weight in kept]


def grouped(values: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Returns the distinct values, ascending, and the positions of each."""
    distinct, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return distinct, np.split(np.argsort(inverse, kind="stable"), np.cumsum(counts)[:-1])


def column(source: Source, name: str, needed_by: str) -> np.ndarray:
    """Returns a feature with one value for each example, for all examples, not augmented."""
    feature = base.require_feature(source, name, needed_by)
    if any(size != 1 for size in feature.shape):
        raise ConfigError(
            f"{needed_by} needs one value for each example, but {name!r} is {feature!r}. Name "
            "another feature, or derive one with source.map."
        )
    source, parts = source.for_evaluation().narrowed([name]), [np.empty(0, feature.dtype)]
    with progress(f"Reading {name}", len(source)) as bar, needing_every_row(needed_by):
        for indices in base.index_batches(len(source), 4096 if len(source.spec) == 1 else 256):
            parts.append(base.load(source, indices, hashing.fold(0, indices))[name].reshape(-1))
            bar.update(len(indices))
    return np.concatenate(parts)


def filtered(
    source: Source, keep: Callable[[Example], Any], features: Sequence[str] | None
) -> Source:
    scanned = source
    if features is not None:
        features = [features] if isinstance(features, str) else features
        for name in features:
            base.require_feature(source, name, "filter")
        scanned = source.narrowed(features)
    kept, watched = np.zeros(len(source), bool), user_code.GlobalDraws(keep)
    with progress("Filtering", len(source)) as bar, needing_every_row("filter"):
        for index, example in enumerate(scanned):
            kept[index] = bool(watched(example))
            bar.update()
            if watched.in_every_call and index == min(len(source), _WATCHED_CALLS) - 1:
                raise ConfigError(
                    "filter's function draws from a global random generator, so each host and "
                    "each run would keep other examples. For a random share, use source.partition."
                )
    return source.select(kept)
