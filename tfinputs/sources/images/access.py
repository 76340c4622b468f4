"""What decoding ops may ask of a source: where an example lies, its notes, and its kept pixels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfinputs._process import PerProcess
from tfinputs.dense import compiled
from tfinputs.resources import thread_count
from tfinputs.sources import origins
from tfinputs.sources.base import Source
from tfinputs.sources.images.notes import Notes
from tfinputs.sources.mixture import within


class SourceAccess:
    """The `dense.photos.Access` of a source."""

    def __init__(self, source: Source) -> None:
        # At least two batches are always under way.
        self._source, self.threads = source, -(-thread_count(source.traits.resources) // 2)
        self._notes: PerProcess[list[Notes]] = PerProcess()
        self._kept: dict[int, Any] = {
            s.store_number: s for s in within(source) if hasattr(s, "store_number")
        }
        self.has_pixels = bool(self._kept)

    def place(self, index: int) -> str:
        leaf, _, rows = next(origins.stored_rows(self._source, np.array([index])))
        table = leaf.part_table()
        (part,), (row,) = table.locate(rows)
        words = [table.file_of(part) or str(leaf), table.name_of(part)]
        if len(table.starts) <= len(leaf) or len(leaf) == 1:  # Unless each has a file of its own.
            words.append(f"record {row}")
        return f"{', '.join(filter(None, words))} (example {index})"

    def _open(self) -> list[Notes]:
        indexes = {id(index): index for s in within(self._source) if (index := s.shared_index())}
        return list(filter(None, map(Notes, indexes.values())))

    def notes(self, files: Sequence[bytes]) -> tuple[Sequence[Any], np.ndarray] | None:
        if not (indexes := self._notes.get(self._open)):
            return None
        keys, found = compiled.checksums(files), list[Any]([b""] * len(files))
        for notes in indexes:
            notes.fill(found, keys, np.array(list(map(len, files))))
        return found, keys

    def lines(self, handles: np.ndarray, boxes: np.ndarray) -> Sequence[np.ndarray]:
        found: dict[int, np.ndarray] = {}
        for number in set(handles["store"].tolist()):
            rows = np.flatnonzero(handles["store"] == number)
            lines = self._kept[number].lines(handles[rows], boxes[rows])
            found.update(zip(rows.tolist(), lines, strict=True))
        return [found[row] for row in range(len(handles))]
