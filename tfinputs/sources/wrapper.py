"""Sources that are made of other sources. This is the only place that forwards to them."""

from __future__ import annotations

import abc
import copy
import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs._tf import call_on_cpu
from tfinputs.errors import ConfigError, DamageError, DataError
from tfinputs.sources.base import Origin, Source, Traits
from tfinputs.spec import Arrays, Batch, Spec, row_bytes


class Wrapper(Source):
    """A source whose rows are made from those of its `children`, which all have one spec.

    Define `children`, `_set_children`, `child_rows`, `__len__` and `read`. Whatever holds for any
    such source is forwarded; whatever depends on how rows are made, such as `traits.stored`,
    `cache_identity` and `narrowed`, keeps the safe default of `Source`.
    """

    @property
    @abc.abstractmethod
    def children(self) -> tuple[Source, ...]:
        """The sources that this one reads."""

    @abc.abstractmethod
    def _set_children(self, children: Sequence[Source]) -> None:
        """Replaces `children` in a fresh copy of this source."""

    @abc.abstractmethod
    def child_rows(self, indices: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yields a child's number, positions in `indices`, and the child's row that each uses."""

    def anchors(self, indices: np.ndarray) -> Iterator[tuple[Source, np.ndarray, np.ndarray]]:
        """Yields a source, positions in `indices`, and the one row of it that stands for each."""
        for child, positions, rows in self.child_rows(indices):
            if (np.diff(positions) <= 0).any():
                positions, firsts = np.unique(positions, return_index=True)
                rows = rows[firsts]
            yield self.children[child], positions, rows

    def unrolled(self) -> Source:
        if any(child.unrolled() is not child for child in self.children):
            raise ConfigError(
                f"Each example of {self} is a whole episode, whose steps only its dataset can "
                "cut. Call windows on the dataset or on a partition of it, and then the rest."
            )
        return self

    def over(self, *children: Source) -> Source:
        """Returns this source over others with the same rows, keeping what it has worked out."""
        if all(map(operator.is_, children, self.children)):
            return self
        twin = copy.copy(self)
        twin._set_children(children)
        vars(twin).pop("_measured_lengths", None)  # They may differ in evaluation.
        return twin

    @property
    def spec(self) -> Spec:
        return self.children[0].spec

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self.children[0].metadata

    @property
    def traits(self) -> Traits:
        return Traits(resources=self.children[0].traits.resources)

    def for_evaluation(self) -> Source:
        return self.over(*(child.for_evaluation() for child in self.children))

    def check_intact(self) -> None:
        for child in self.children:
            child.check_intact()

    def numberings(self) -> dict[str, Any]:
        return self.children[0].numberings()

    def row_origins(self, indices: np.ndarray) -> list[Origin]:
        return [
            origin._replace(positions=positions[origin.positions])
            for child, positions, rows in self.child_rows(indices)
            for origin in self.children[child].row_origins(rows)
        ]

    def confined_to(self, indices: np.ndarray) -> Source:
        children = list(self.children)
        for child, _, rows in self.child_rows(indices):
            children[child] = children[child].confined_to(rows)
        return self.over(*children)


@dataclasses.dataclass(frozen=True, eq=False)
class Derived(Wrapper):
    """A wrapper of one source. By default its rows, features and decoding are that source's."""

    source: Source

    @property
    def children(self) -> tuple[Source, ...]:
        return (self.source,)

    def _set_children(self, children: Sequence[Source]) -> None:
        object.__setattr__(self, "source", children[0])

    def child_rows(self, indices: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        yield 0, *self.parent_rows(indices)

    def parent_rows(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns pairs of a position in `indices` and a row of `source` that its example uses."""
        return np.arange(len(indices)), indices

    def __len__(self) -> int:
        return len(self.source)

    def __str__(self) -> str:
        return f"{type(self).__name__} of {self.source}"

    @property
    def stored_spec(self) -> Spec:
        return self.source.stored_spec

    def decode(self, batch: Batch) -> Batch:
        return self.source.decode(batch)

    @property
    def decodes(self) -> bool:
        return type(self).decode is not Derived.decode or self.source.decodes

    def storage_layout(self) -> dict[str, Any]:
        return self.source.storage_layout()

    def weighted_groups(self) -> tuple[Sequence[Any], Sequence[float]] | None:
        return self.source.weighted_groups()


class Computed(Derived):
    """A source whose `read` does all the work, its parent's decoding included."""

    @property
    def stored_spec(self) -> Spec:
        return self.spec

    def decode(self, batch: Batch) -> Batch:
        return batch

    @property
    def decodes(self) -> bool:
        return False


class Decoded(Computed):
    """The rows of `source`, decoded as they are read, so that one that fails counts as damage."""

    @property
    def traits(self) -> Traits:
        own = self.source.traits
        return Traits(stored=own.stored and own.deterministic_decode, resources=own.resources)

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        stored = self.source.read(indices, seeds)
        try:
            return call_on_cpu(self.source.decode, stored)
        except DataError as error:
            if len(indices) > 1:  # The half that holds the broken example raises, and names it.
                for half in np.array_split(np.arange(len(indices)), 2):
                    self.read(indices[half], seeds[half])
            which = f"Example {indices[0]}" if len(indices) == 1 else "An example"
            raise DamageError(f"{which} of {self.source} cannot be decoded: {error}") from None

    def __str__(self) -> str:
        return str(self.source)


def decoded_bytes(source: Source) -> int | None:
    """Returns the memory that all decoded rows take, if they may be kept and fit the budget."""
    if (row := row_bytes(source.spec)) is None or not source.traits.deterministic_decode:
        return None
    size = len(source) * (row + 4)
    return size if size <= source.traits.resources.memory else None


def decoding_in_read(source: Source, *, skipping: bool) -> Source:
    """Returns `source` with `Decoded` around each innermost source that gains by it.

    Only rows that `read` returns can be kept in memory, and only those that fail there be skipped.
    """

    def change(part: Source) -> Source:
        gains = not isinstance(part, Wrapper) and part.decodes and (skipping or decoded_bytes(part))
        return Decoded(part) if gains else part

    return rebuilt(source, change)


def rebuilt(source: Source, change: Callable[[Source], Source]) -> Source:
    """Returns `source` with `change` of each source in it, from the innermost on."""
    if isinstance(source, Wrapper):
        source = source.over(*(rebuilt(child, change) for child in source.children))
    return change(source)


def leaves(source: Source) -> list[Source]:
    """Returns the sources under all wrappers, in order."""
    if not isinstance(source, Wrapper):
        return [source]
    return [leaf for child in source.children for leaf in leaves(child)]
