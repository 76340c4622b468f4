"""Words for examples: their numbers, and the files and records that they come from."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np

from tfinputs.errors import DataError
from tfinputs.sources import origins
from tfinputs.sources.base import Source
from tfinputs.sources.images.source import ImageFolder


def places(source: Source, indices: Sequence[int]) -> list[str]:
    """Returns each example's file and its record there, or "" where that is not known."""
    found = [""] * len(indices)
    with contextlib.suppress(DataError):  # The records of a damaged stream cannot be counted.
        for leaf, positions, rows in origins.stored_rows(source, np.array(indices, np.int64)):
            table = leaf.part_table()
            for position, part, row in zip(positions, *table.locate(rows), strict=True):
                if file := table.file_of(part):
                    record = "" if isinstance(leaf, ImageFolder) else f"record {row}"
                    found[position] = ", ".join(filter(None, (file, table.name_of(part), record)))
    return found


def place(source: Source, index: int) -> str:
    return places(source, [index])[0] or f"example {index}"


def listed(indices: Sequence[int], most: int = 5) -> str:
    """Returns ascending indices as a few runs, such as "examples 3, 8 to 11"."""
    runs = np.split(np.asarray(indices), np.flatnonzero(np.diff(indices) != 1) + 1)
    words = [f"{run[0]}" if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs[:most]]
    noun = "example" if len(indices) == 1 else "examples"
    return f"{noun} {', '.join(words)}{' and more' if len(runs) > most else ''}"
