"""Follows examples through wrappers to where they are stored: `with_origin`, and unbroken runs."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence

import numpy as np

from tfinputs.sources import base
from tfinputs.sources.base import Source, Traits
from tfinputs.sources.wrapper import Wrapper, leaves
from tfinputs.spec import STRING, Arrays, Feature, Spec

FILE, PART, ROW = "origin/file", "origin/part", "origin/row"

_SLAB = 2**20  # Examples that are followed at a time.


def stored_rows(
    source: Source, indices: np.ndarray
) -> Iterator[tuple[Source, np.ndarray, np.ndarray]]:
    """Yields a leaf, positions in `indices`, and the leaf's row that stands for each."""
    if not isinstance(source, Wrapper):
        yield source, np.arange(len(indices)), indices
        return
    for child, positions, rows in source.anchors(indices):
        for leaf, inner, stored in stored_rows(child, rows):
            yield leaf, positions[inner], stored


def used_parts(source: Source) -> set[tuple[str, str]]:
    """Returns the file and the name of each part that an example comes from. Reads no rows."""
    found: set[tuple[str, str]] = set()
    for start in range(0, len(source), _SLAB):
        for leaf, _, rows in stored_rows(source, np.arange(start, min(start + _SLAB, len(source)))):
            table = leaf.part_table()
            parts = np.unique(table.locate(rows)[0]).tolist()
            found.update((table.file_of(part), table.name_of(part)) for part in parts)
    return found


def places(source: Source, indices: np.ndarray) -> list[str]:
    """Returns the file and the name of each example's part, where known. Reads no rows."""
    found = [""] * len(indices)
    for leaf, positions, rows in stored_rows(source, indices):
        table = leaf.part_table()
        for position, part in zip(positions.tolist(), table.locate(rows)[0].tolist(), strict=True):
            found[position] = ", ".join(filter(None, (table.file_of(part), table.name_of(part))))
    return found


def describe(source: Source, index: int) -> str:
    """Returns words for one example, with its file and part where those are known."""
    (place,) = places(source, np.array([index]))
    return f"example {index:,} of {source}" + (f" ({place})" if place else "")


def run_starts(source: Source, across: bool) -> tuple[np.ndarray, int]:
    """Returns where each unbroken run of rows starts, then the end; and the gaps inside parts.

    A run ends where a selection has left rows out and, unless `across`, where its part does.
    """
    if not isinstance(source, Wrapper):
        return np.array([0, len(source)]) if across else np.unique(source.part_table().starts), 0
    cuts, gaps = [np.array([0, len(source)])], 0
    for child, positions, rows in source.anchors(np.arange(len(source))):
        starts, inner = run_starts(child, across)
        steps, goes_on = np.diff(rows), np.diff(starts.searchsorted(rows, "right")) == 0
        # A selection of every n-th row is a lower rate, and has no gaps.
        rates = np.unique(steps[goes_on])
        step = max(rates[0], 1) if len(rates) == 1 else 1
        cuts += [positions[1:][~goes_on | (steps != step)], positions[: int(not across)]]
        gaps += inner + int(np.sum(goes_on & (steps != step)))
    return np.unique(np.concatenate(cuts)).astype(np.int64), gaps


@dataclasses.dataclass(frozen=True, eq=False)
class Origins(Source):
    """For each example of `source`: its file's name, its part's, and its row in that part."""

    source: Source
    names: Sequence[str] = (FILE, PART, ROW)

    def __len__(self) -> int:
        return len(self.source)

    @property
    def spec(self) -> Spec:
        return {name: Feature((), np.int64 if name == ROW else STRING) for name in self.names}

    @functools.cached_property
    def _file_names(self) -> dict[str, bytes]:
        """Base names; or where those repeat, as in p01/scan.h5, paths from the common folder."""
        paths = {os.fspath(f) for leaf in leaves(self.source) for f in leaf.part_table().files if f}
        names = {path: os.path.basename(path) for path in paths}
        if len(set(names.values())) < len(paths):
            common = os.path.commonpath(map(os.path.abspath, paths))
            names = {path: os.path.relpath(path, common) for path in paths}
        return {"": b""} | {path: os.fsencode(name) for path, name in names.items()}

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        indices = base.check_indices(self, indices)
        batch = {name: np.empty(len(indices), f.dtype) for name, f in self.spec.items()}
        for leaf, positions, stored in stored_rows(self.source, indices):
            table = leaf.part_table()
            parts, rows = table.locate(stored)
            distinct, back = np.unique(parts, return_inverse=True)
            if FILE in batch:
                files = [self._file_names[table.file_of(part)] for part in distinct.tolist()]
                batch[FILE][positions] = np.array(files, STRING)[back]
            if PART in batch:
                names = [table.name_of(part).encode() for part in distinct.tolist()]
                batch[PART][positions] = np.array(names, STRING)[back]
            if ROW in batch:
                batch[ROW][positions] = rows
        return batch

    def narrowed(self, names: Sequence[str]) -> Source:
        return dataclasses.replace(self, names=tuple(names) or self.names)

    def fingerprint(self) -> str:
        return "origins"  # They follow from the source's, and a file may be renamed.

    @property
    def traits(self) -> Traits:
        return Traits(stored=True, in_memory=True, resources=self.source.traits.resources)

    def __str__(self) -> str:
        return f"the origins of {self.source}"

    def cache_identity(self) -> object:
        rows = self.source.cache_identity()
        return rows and [rows, list(self.names)]
