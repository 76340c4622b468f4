"""Some of a source's examples: `select` and `filter`."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfinputs import order
from tfinputs._process import log
from tfinputs.dense import sizing
from tfinputs.errors import ConfigError, DamageError, DataError
from tfinputs.sources import base, scan, user_code
from tfinputs.sources.base import Example, Source, Traits
from tfinputs.sources.damage import raise_damage
from tfinputs.sources.wrapper import Derived
from tfinputs.spec import Arrays, Feature, Spec
from tfinputs.storage.row_store import counting_up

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

    _digests: str = dataclasses.field(init=False, repr=False)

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
            indices = base.check_indices(self.source, indices)
        source, digests = self.source, f"[{_digest(indices)}]"
        if isinstance(source, Subset):  # One step replaces two, so a loop of selections stays flat.
            if isinstance(indices, range):
                indices = source.indices[indices.start :: indices.step][: len(indices)]
            else:
                indices = source._at(indices)
            digests = source._digests + digests
            source = source.source
        if not isinstance(indices, range):
            indices = sizing.compact(indices, len(source))
        vars(self).update(source=source, indices=indices, _digests=digests)
        base.check_nesting(self)

    def __len__(self) -> int:
        return len(self.indices)

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        return self.source.read(self._at(base.check_indices(self, indices)), seeds)

    def _at(self, indices: np.ndarray) -> np.ndarray:
        if isinstance(self.indices, range):
            return self.indices.start + indices * self.indices.step
        return self.indices[indices].astype(np.int64)

    def parent_rows(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(len(indices)), self._at(indices)

    def fingerprint(self) -> str:
        return self.source.fingerprint() + self._digests

    def __str__(self) -> str:
        return f"a subset of {self.source}"

    def cache_identity(self) -> Any:
        whole = self.source.cache_identity()
        return None if whole is None else [whole, self._digests]

    def unrolled(self) -> Source:
        if (steps := self.source.unrolled()) is self.source:
            return self
        starts, episodes = steps.part_table().starts, self._at(np.arange(len(self)))
        return steps.select(counting_up(np.diff(starts)[episodes], starts[episodes]))

    def with_encoded_images(self) -> tuple[Source, Spec]:
        source, images = self.source.with_encoded_images()
        return self.over(source), images

    def weighted_groups(self) -> tuple[Sequence[Any], Sequence[float]] | None:
        if (whole := self.source.weighted_groups()) is None:
            return None
        group_of = np.full(len(self.source), -1, np.min_scalar_type(-len(whole[0])))
        for number, group in enumerate(whole[0]):
            group_of[order.as_array(group)] = number
        numbers, groups = grouped(group_of[order.as_array(self.indices)])
        kept = [(group, whole[1][n]) for n, group in zip(numbers, groups, strict=True) if n >= 0]
        if not kept:
            raise DataError(f"All of {self} has the weight 0. Select other examples.")
        return [group for group, _ in kept], [weight for _, weight in kept]


def _digest(indices: range | np.ndarray) -> str:
    if isinstance(indices, range):
        return repr(indices)
    return hashlib.sha256(np.ascontiguousarray(indices).data).hexdigest()[:16]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Damaged(Selection):
    """A source whose examples at `indices` could not be read when it was scanned.

    A source is filtered, grouped or packed before any InputFn says whether to skip damage. So the
    damaged examples keep a place in the result, and the job raises or skips when it reads them.
    They stay unreadable even if the fault passes, since nobody knows where they belong.
    """

    indices: np.ndarray = dataclasses.field(repr=False)

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        if (damaged := np.isin(indices, self.indices)).any():
            raise_damage(self.source, indices[damaged])
        return self.source.read(indices, seeds)

    def check_intact(self) -> None:
        raise_damage(self.source, self.indices)

    def fingerprint(self) -> str:
        return f"{self.source.fingerprint()}.damaged({_digest(self.indices)})"

    def __str__(self) -> str:
        return str(self.source)

    def cache_identity(self) -> Any:
        whole = self.source.cache_identity()
        return None if whole is None else [whole, "damaged", _digest(self.indices)]


def with_damage(source: Source, damaged: np.ndarray, action: str) -> Source:
    """Returns `source`, marked with the examples that the scan for `action` found damaged."""
    if not len(damaged):
        return source
    if len(damaged) == len(source):
        raise_damage(source, damaged)
    log.warning(
        "%s could not read %d of the %d examples of %s, first example %d. An InputFn refuses "
        "them, or with on_error='skip' leaves them out.",
        *(action, len(damaged), len(source), source, damaged[0]),
    )
    return Damaged(source, indices=damaged)


def grouped(values: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Returns the distinct values, ascending, and the positions of each."""
    positions = sizing.compact(np.argsort(values, kind="stable"), len(values))
    distinct, counts = np.unique(values, return_counts=True)
    return distinct, np.split(positions, np.cumsum(counts)[:-1])


def filtered(
    source: Source, keep: Callable[[Example], Any], features: Sequence[str] | None
) -> Source:
    scanned = source
    if features is not None:
        features = [features] if isinstance(features, str) else features
        for name in features:
            base.require_feature(source, name, "filter")
        scanned = source.narrowed(features)
    kept, watched = np.ones(len(source), bool), user_code.GlobalDraws(keep)
    damaged, calls = [], 0
    for indices, batch in scan.chunks(scanned, "Filtering"):
        if isinstance(batch, DamageError):
            damaged.append(indices[0])
            continue
        kept[indices] = [bool(watched(example)) for example in base.examples(scanned.spec, batch)]
        if (calls := calls + len(indices)) >= _WATCHED_CALLS and watched.in_every_call:
            break
    if watched.in_every_call:
        raise ConfigError(
            "filter's function draws from a global random generator, so each host and "
            "each run would keep other examples. For a random share, use source.partition."
        )
    return with_damage(source, np.array(damaged, np.int64), "filter").select(kept)
