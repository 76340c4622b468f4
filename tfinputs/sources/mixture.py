"""Sources that training draws from by weight: mixtures, and class-balanced sampling."""

from __future__ import annotations

import copy
import dataclasses
import functools
import hashlib
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs import order, schedules
from tfinputs._process import parallel_map
from tfinputs.dense import missing
from tfinputs.dense.gathering import merged
from tfinputs.errors import ConfigError, DataError
from tfinputs.sources import base, numbering, scan, subset
from tfinputs.sources.base import Source, Traits
from tfinputs.sources.mapped import require_unweighted
from tfinputs.sources.wrapper import Wrapper, leaves
from tfinputs.spec import Arrays, Feature, Spec

_REMOTE_READS = 32
_LONGEST_FINGERPRINT = 2**24


@dataclasses.dataclass(frozen=True)
class Mixture(Wrapper):
    """Several sources with the same features, as one.

    Training draws from them in the proportions of `weights`, and each goes through its own
    epochs. Without weights, and in evaluation, they simply follow one another. A dict of weights is
    a schedule: each entry holds from that many training examples on.

    Sources whose class names or vocabularies disagree are refused. `class_names` settles that: it
    gives a feature's classes in the order wanted, and each source's labels are renumbered by name.
    An empty list leaves a feature's numbers as they are. Narrower integers are widened to another
    source's int32 or int64.
    """

    sources: Sequence[Source]
    _: dataclasses.KW_ONLY
    weights: Sequence[float] | Mapping[int, Sequence[float]] | None = None
    class_names: Mapping[str, Sequence[str]] | None = None

    _united: numbering.United = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        sources = tuple(self.sources) if isinstance(self.sources, (list, tuple)) else ()
        if not sources or not all(isinstance(source, Source) for source in sources):
            raise ConfigError(f"Mixture was given {self.sources!r:.80}; give a list of sources.")
        object.__setattr__(self, "sources", sources)
        base.check_nesting(self)
        for source in sources:
            if self._widened(source.spec) != self._widened(sources[0].spec):
                raise ConfigError(
                    f"A mixture needs equal features, but {sources[0]} has {sources[0].spec} "
                    f"and {source} has {source.spec}. Align them with `features` or "
                    "source.map."
                )
            if len(source) == 0:
                raise DataError(f"{source} has no examples. Take it out of the mixture.")
        object.__setattr__(self, "_united", numbering.unite(sources, self.class_names))
        if self.weights is None:
            for source in sources:
                require_unweighted(source, "join, without weights,")
        elif isinstance(self.weights, Mapping):
            checked = schedules.checked("Mixture.weights", self.weights, self._checked)
            object.__setattr__(self, "weights", checked)
        else:
            object.__setattr__(self, "weights", self._checked(self.weights))

    def _checked(self, given: Any) -> tuple[float, ...]:
        weights: tuple[Any, ...] = tuple(given) if np.iterable(given) else (given,)
        valid = all(isinstance(w, numbers.Real) and 0 <= float(w) < math.inf for w in weights)
        if len(weights) != len(self.sources) or not valid or not any(weights):
            raise ConfigError(
                f"Mixture.weights is {weights}; give {len(self.sources)} numbers, one for each "
                "source, none negative and not all 0."
            )
        return tuple(map(float, weights))

    @property
    def _first_weights(self) -> Sequence[float] | None:
        return self.weights[0] if isinstance(self.weights, Mapping) else self.weights

    @functools.cached_property
    def _widest(self) -> dict[str, np.dtype]:
        """For the features that some source has as int32 or int64, the wider of those."""
        features = [pair for source in self.sources for pair in source.spec.items()]
        return {n: f.dtype for kind in (np.int32, np.int64) for n, f in features if f.dtype == kind}

    def _widened(self, spec: Spec) -> Spec:
        """Returns `spec` with the `_widest` types. Floats and pixels of two types stay unequal."""
        spec = dict(spec)
        for name, wide in self._widest.items():
            own = spec[name].dtype if name in spec else wide
            if own != wide and own.kind in "iu" and np.can_cast(own, wide):
                spec[name] = dataclasses.replace(spec[name], dtype=wide)
        return spec

    @functools.cached_property
    def spec(self) -> Spec:
        return missing.united([self._widened(source.spec) for source in self.sources])

    @functools.cached_property
    def _starts(self) -> list[int]:
        return np.cumsum([0, *map(len, self.sources)]).tolist()

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def metadata(self) -> Mapping[str, Any]:
        return numbering.with_tables(self.sources[0].metadata, self._united.tables)

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        indices = base.check_indices(self, indices)
        shares = list(self.child_rows(indices)) or [(0, indices, indices)]

        def part(share: tuple[int, np.ndarray, np.ndarray]) -> Arrays:
            child, these, rows = share
            # Decoded here, as each source may store its rows in its own way.
            batch = base.load(self.sources[child], rows, seeds[these])
            batch = self._united.renumbered(child, self.sources[child], batch)
            return batch | {n: batch[n].astype(f.dtype, copy=False) for n, f in self.spec.items()}

        return merged(parallel_map(part, shares, self._threads), [share[1] for share in shares])

    @functools.cached_property
    def _threads(self) -> int:
        """Sources in buckets are read side by side, or a batch would wait for each in turn."""
        traits = [leaf.traits for leaf in leaves(self)]
        return _REMOTE_READS if any(own.remote or own.concurrent for own in traits) else 1

    def child_rows(self, indices: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        children, places = subset.grouped(np.searchsorted(self._starts, indices, side="right") - 1)
        for child, these in zip(children.tolist(), places, strict=False):
            yield child, these.astype(np.int64), indices[these] - self._starts[child]

    @property
    def children(self) -> tuple[Source, ...]:
        return tuple(self.sources)

    def _set_children(self, children: Sequence[Source]) -> None:
        object.__setattr__(self, "sources", tuple(children))
        vars(self).pop("spec", None)  # The children may have fewer features.

    def fingerprint(self) -> str:
        # Later weights are left to the resume state, which compares only those that were used.
        mixed = f"mix({[source.fingerprint() for source in self.sources]}, {self._first_weights})"
        if len(mixed) > _LONGEST_FINGERPRINT:  # Each level of nesting doubles the escaped quotes.
            mixed = hashlib.sha256(mixed.encode()).hexdigest()
        return mixed + self._united.digest

    def numberings(self) -> dict[str, Any]:
        return self._united.numberings

    def __str__(self) -> str:
        return f"the mixture of {len(self.sources)} sources"

    @property
    def traits(self) -> Traits:
        traits = [source.traits for source in self.sources]
        return Traits(
            stored=all(t.stored for t in traits) and not any(s.decodes for s in self.sources),
            in_memory=all(t.in_memory for t in traits),
            resources=traits[0].resources,
        )

    def cache_identity(self) -> Any:
        identities = [source.cache_identity() for source in self.sources]
        return None if None in identities else [identities, self._united.digest]

    def with_raw(self, name: str, feature: Feature) -> Source | None:
        raw = [twin for source in self.sources if (twin := source.with_raw(name, feature))]
        return self.over(*raw) if len(raw) == len(self.sources) else None

    def narrowed(self, names: Sequence[str]) -> Source:
        sources = [source.narrowed(names) for source in self.sources]
        alike = all(source.spec.keys() == sources[0].spec.keys() for source in sources)
        return self.over(*sources) if alike else self

    def with_encoded_images(self) -> tuple[Source, Spec]:
        sources, found = zip(*(each.with_encoded_images() for each in self.sources), strict=True)
        if found[0] and all(images.keys() == found[0].keys() for images in found):
            return dataclasses.replace(self, sources=sources), found[0]
        return self, {}

    def weighted_groups(self) -> tuple[Sequence[Any], Sequence[float]] | None:
        if (first := self._first_weights) is None:
            return None
        groups: list[Any] = []
        weights = []
        for source, start, weight in zip(self.sources, self._starts, first, strict=False):
            inner = source.weighted_groups() or ([range(len(source))], [1.0])
            for group, part in zip(*inner, strict=True) if weight else ():
                if isinstance(group, range):
                    groups.append(range(group.start + start, group.stop + start))
                else:
                    groups.append(np.asarray(group, np.int64) + start)
                weights.append(weight * part / math.fsum(inner[1]))
        return groups, weights


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Balanced(subset.Selection):
    """See `Source.balance`."""

    key: str

    _classes: list[np.ndarray] = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        require_unweighted(self.source, "balance")
        values, damaged = scan.column(self.source, self.key, "balance")
        source = subset.with_damage(self.source, damaged, "balance")
        classes = subset.grouped(np.delete(values, damaged))[1]
        if len(damaged):  # Their class is unknown, so training never draws them.
            readable = np.delete(np.arange(len(values)), damaged)
            classes = [readable[members] for members in classes]
        vars(self).update(source=source, _classes=classes)

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        return self.source.read(indices, seeds)

    def fingerprint(self) -> str:
        return f"{self.source.fingerprint()}.balance({self.key})"

    def cache_identity(self) -> Any:
        return self.source.cache_identity()

    def weighted_groups(self) -> tuple[Sequence[Any], Sequence[float]] | None:
        return self._classes, [1.0] * len(self._classes)


def within(source: Source) -> Iterator[Source]:
    """Yields `source` and all the sources that it wraps."""
    yield source
    for child in source.children if isinstance(source, Wrapper) else ():
        yield from within(child)


def weights_by_position(source: Source) -> dict[int, order.Groups]:
    """Returns `weighted_groups` from each training example on at which a schedule changes them."""
    if (first := source.weighted_groups()) is None:
        return {}
    mixtures = [part for part in within(source) if isinstance(part, Mixture)]
    changes = {n for m in mixtures if isinstance(m.weights, Mapping) for n in m.weights} - {0}
    later = {n: _at(source, n).weighted_groups() or first for n in sorted(changes)}
    return {0: first, **later}


def _at(source: Source, position: int) -> Source:
    """Returns `source` with the weights that hold at `position` in place of each schedule."""
    if isinstance(source, Wrapper):
        source = source.over(*(_at(child, position) for child in source.children))
    if isinstance(source, Mixture) and isinstance(schedule := source.weights, Mapping):
        source = copy.copy(source)
        vars(source)["weights"] = schedule[max(n for n in schedule if n <= position)]
    return source
