"""What training keeps of its sources in memory: all rows of small data, or the blocks in use.

All sources of one pipeline that have equal `Resources` share one budget. What they keep
themselves, by their read plans, comes out of it first.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from tfinputs._process import PerProcess
from tfinputs.dense.arrays import trimmed
from tfinputs.dense.gathering import merged, picked
from tfinputs.errors import DataError
from tfinputs.order import Blocks, as_array
from tfinputs.resources import Resources
from tfinputs.sources.array_source import ArraySource
from tfinputs.sources.base import Source, Traits
from tfinputs.sources.mixture import Mixture
from tfinputs.sources.subset import Subset
from tfinputs.sources.wrapper import Derived, Wrapper, leaves
from tfinputs.spec import Arrays, row_bytes
from tfinputs.storage.budget import Budget
from tfinputs.storage.kept import KeptBlocks, KeptRows

LEAST_BLOCK_BYTES = 2**26  # `Blocks` may hold this much under any budget, as any read-ahead does.

_SPAN_BYTES = 2**23  # A block of a sparse subset is one read if it lies within this many bytes.
_PLACE_BYTES = 4  # What `KeptRows` takes for each block.

_Budgets = Callable[[Resources], Budget]


def _sharing_budgets(source: Source) -> tuple[Source, _Budgets]:
    """Returns `source` with read plans that fit together, and what is left of each budget."""
    budgets = functools.cache(lambda resources: Budget(resources.memory))
    planned: dict[int, Source] = {}  # A table may occur twice, and keeps its rows only once.

    def fitted(part: Source) -> Source:
        if isinstance(part, Wrapper):
            return part.over(*map(fitted, part.children))
        if isinstance(part, ArraySource) and id(part) not in planned:
            planned[id(part)] = part.within(budgets(part.resources))
        return planned.get(id(part), part)

    return fitted(source), budgets


def keep_rows(source: Source) -> Source:
    """Returns `source`, reading each stored row of fixed size only once if all of them fit."""
    source, budgets = _sharing_budgets(source)

    def keeping(part: Source) -> Source:
        traits = part.traits
        if traits.in_memory:
            return part
        size = row_bytes(part.stored_spec) if traits.stored else None
        if size and budgets(traits.resources).take(len(part) * (size + _PLACE_BYTES)):
            return _AllRows(part)
        # Of a mixture that does not fit as a whole, some sources may.
        if isinstance(part, Wrapper) and (not traits.stored or len(part.children) > 1):
            return part.over(*map(keeping, part.children))
        return part

    return keeping(source)


def keep_blocks(source: Source, blocks: Blocks, hosts: int) -> Source:
    """Returns `source`, reading whole blocks and keeping each until its rows are used up."""
    source, budgets = _sharing_budgets(source)
    # Two windows a lane, each of which can straddle one more block, and reads that run ahead.
    most = 2 * max(blocks.lanes // hosts, 1) * (blocks.window + 2) + 2**14 // blocks.size

    def keeping(part: Source, members: range | np.ndarray, share: float) -> Source:
        """`members` are the rows of `part` that one order goes through, with `share` of memory."""
        if part.traits.in_memory:
            return part
        if isinstance(part, Mixture) and part.weights is not None:  # Each has its own blocks.
            share /= max(sum(not child.traits.in_memory for child in part.children), 1)
            return part.over(*(keeping(child, range(len(child)), share) for child in part.children))
        if isinstance(part, Subset) and _ascends(part.indices):
            is_whole = len(members) == len(part)
            inner = part.indices if is_whole else part.parent_rows(as_array(members))[1]
            return part.over(keeping(part.source, inner, share))
        if part.traits.stored:
            memory = int(share * max(budgets(part.traits.resources).left, LEAST_BLOCK_BYTES))
            return _InBlocks(part, members=members, size=blocks.size, most=most, memory=memory)
        if isinstance(part, Derived) and len(part.source) == len(part):
            share /= len(part.children)
            return part.over(*(keeping(child, members, share) for child in part.children))
        return part

    return keeping(source, range(len(source)), 1.0)


def _ascends(indices: range | np.ndarray) -> bool:
    return indices.step > 0 if isinstance(indices, range) else bool((np.diff(indices) > 0).all())


@dataclasses.dataclass(frozen=True, eq=False)
class _Keeping(Derived):
    _kept: PerProcess = dataclasses.field(default_factory=PerProcess, init=False, repr=False)

    def __str__(self) -> str:
        return str(self.source)

    @property
    def traits(self) -> Traits:
        return Traits(stored=True, resources=self.source.traits.resources)

    def _read_stored(self, indices: np.ndarray) -> Arrays:
        return self.source.read(indices, np.zeros_like(indices))


class _AllRows(_Keeping):
    """Keeps each row as a block of its own, so that it reads only what it is asked for."""

    def _allocate(self) -> KeptRows:
        rows = {name: (feature.shape, feature.dtype) for name, feature in self.stored_spec.items()}
        return KeptRows(len(self), len(self), rows)

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        kept = self._kept.get(self._allocate)
        if len(wanted := kept.missing(indices)):
            batch = self._read_stored(wanted)
            for name, feature in self.stored_spec.items():
                found = [getattr(batch.get(name), key, None) for key in ("shape", "dtype")]
                if found != [(len(wanted), *feature.shape), feature.dtype]:
                    return self._read_stored(indices)  # The pipeline's check says what is wrong.
            with kept.lock:
                if len(new := kept.missing(wanted)) < len(wanted):  # Another thread was first.
                    batch = picked(batch, wanted.searchsorted(new))
                kept.add(new, np.ones_like(new), [batch])
        return kept.take(indices)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _InBlocks(_Keeping):
    """A block is `size` consecutive `members`, which are ascending rows of `source`."""

    members: range | np.ndarray = dataclasses.field(repr=False)
    size: int
    most: int
    memory: int

    def _blocks(self) -> KeptBlocks:
        def new() -> KeptBlocks:
            concurrent = all(leaf.traits.concurrent for leaf in leaves(self.source))
            return KeptBlocks(self.most, self.memory, row_bytes(self.stored_spec) or 0, concurrent)

        return self._kept.get(new)

    def _block(self, number: int) -> np.ndarray:
        return as_array(self.members[number * self.size : (number + 1) * self.size])

    def _read_block(self, indices: np.ndarray) -> Arrays:
        """Reads across the gaps that a subset leaves, as one read costs less than many."""
        length, size = int(indices[-1] - indices[0]) + 1, self._blocks().row_bytes
        is_close = length <= 2 * len(indices) or 0 < length * size <= _SPAN_BYTES
        if length > len(indices) and is_close:
            with contextlib.suppress(DataError):  # A row may be left out for being unreadable.
                span = self._read_stored(indices[0] + np.arange(length))
                return trimmed(self.stored_spec, picked(span, indices - indices[0]))
        return self._read_stored(indices)

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        members = self.members
        if isinstance(members, range):
            places, rest = np.divmod(indices - members.start, members.step)
            known = (rest == 0) & (places >= 0) & (places < len(members))
        else:
            places = members.searchsorted(indices)
            known = members.take(places, mode="clip") == indices
        if not (len(indices) and known.all()):  # A wrapper above asks for other rows too.
            return self._read_stored(indices)
        found = self._blocks().read(
            indices, *np.divmod(places, self.size), self._block, self._read_block, self._read_stored
        )
        return trimmed(self.stored_spec, merged(*found))
