"""What the formats share whose files cannot be read by row, and so are unpacked once."""

from __future__ import annotations

import copy
import dataclasses
import json
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from tfinputs.errors import DataError
from tfinputs.resources import Resources
from tfinputs.sources import base, cells
from tfinputs.sources.base import Source, Traits
from tfinputs.sources.parts import PartTable
from tfinputs.spec import Arrays, Spec
from tfinputs.storage import cache, globs, listing, text
from tfinputs.storage.files import Files
from tfinputs.storage.paths import Paths, listed_once
from tfinputs.storage.row_store import Producer, RowStore

_SMALL_BYTES = 2**19  # Up to this, files are unpacked into memory and leave nothing in the cache.


@dataclasses.dataclass(frozen=True, eq=False)
class Unpacked(Source):
    """The rows of some files, kept in a `RowStore`. A subclass calls `_find_files` and `_keep`."""

    paths: Paths
    _: dataclasses.KW_ONLY
    resources: Resources = dataclasses.field(default_factory=Resources)

    _files: Files = dataclasses.field(init=False, repr=False)
    _layout: cells.Layout = dataclasses.field(init=False, repr=False)
    _store: RowStore = dataclasses.field(init=False, repr=False)
    _notes: list[str] = dataclasses.field(default_factory=list, init=False, repr=False)

    @listed_once()
    def _find_files(self, suffixes: Collection[str], recognises: Callable[[str], bool]) -> None:
        """Chooses a folder's or glob's files. A suffix that a glob spells out counts as data."""
        spelt = {text.suffix(path) for path in globs.listed(self.paths) if "*" in path}
        listed = listing.Listing(self.paths, suffixes={*suffixes, *spelt} - {""})
        chosen = listed.chosen(lambda path: text.suffix(path) in spelt or recognises(path))
        vars(self).update(_files=Files(chosen, resources=self.resources))

    def _key(self, *facts: Any) -> Any:
        """Returns the cache key of something made from the files, or None if they are small."""
        is_small = sum(self._files.sizes) <= min(_SMALL_BYTES, self.resources.memory // 1024)
        return None if is_small else [type(self).__name__, self._files.identities, *facts]

    def _cached(self, facts: Any, build: Callable[[], Any]) -> Any:
        """Returns the JSON that `build` finds out about the files."""

        def arrays() -> Arrays:
            return {"json": np.frombuffer(json.dumps(build()).encode(), np.uint8)}

        key = self._key(facts)
        found = cache.cached_arrays(self.resources, "columns-v1", key, arrays) if key else arrays()
        return json.loads(found["json"].tobytes())

    def _keep(self, spec: Spec, produce: Producer, *facts: Any, count: int | None = None) -> None:
        """Sets the rows: the cells of `spec`, which depend on the files and on `facts`."""
        key = self._key(cells.VERSION, *facts)
        store = RowStore(self.resources, key, produce, name=str(self), count=count)
        vars(self).update(spec=spec, _layout=cells.Layout(spec), _store=store)
        if not len(self):
            raise self._no_rows()

    def _no_rows(self) -> DataError:
        return DataError(f"{self.paths} holds no rows. Copy or write the data again.")

    def __len__(self) -> int:
        return len(self._store)

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        return self._layout.decode(self.spec, *self._store.read(base.check_indices(self, indices)))

    def __str__(self) -> str:
        first, *others = self._files.paths
        more = f" and {len(others):,} more" if others else ""
        return f"{type(self).__name__}({os.path.basename(first)}{more})"

    @property
    def metadata(self) -> dict[str, Any]:
        """Under "optional", the numbers that some rows lack, if there are any."""
        optional = [name for name, feature in self.spec.items() if feature.missing is not None]
        return {"optional": optional} if optional else {}

    @property
    def traits(self) -> Traits:
        return Traits(stored=True, resources=self.resources)

    def _row_counts(self) -> list[int]:
        counts = [0] * len(self._files.paths)
        for file, numbers, _ in numbered_lines(self._files):
            counts[file] += len(numbers)
        return counts

    def part_table(self) -> PartTable:
        if "_parts" not in vars(self):
            starts = np.cumsum([0, *self._cached("counts", self._row_counts)])
            vars(self)["_parts"] = PartTable(starts, self._files.paths)
        return vars(self)["_parts"]

    def narrowed(self, names: Sequence[str]) -> Source:
        twin = copy.copy(self)
        vars(twin).update(spec={name: f for name, f in self.spec.items() if name in names})
        return twin if twin.spec else self

    def storage_layout(self) -> dict[str, Any]:
        return {"files": self._files.paths, "bytes": sum(self._files.sizes), "notes": self._notes}


def each_file(files: Files) -> Iterator[tuple[int, str]]:
    """Yields each file's number and path, and raises if it changed before or while it was read."""
    for number, path in enumerate(files.paths):
        yield number, path
        files.check_unchanged(number)


def numbered_lines(files: Files) -> Iterator[tuple[int, list[int], list[bytes]]]:
    """Yields a file's number, and the numbers and the bytes of some lines that are not blank."""
    for file, path in each_file(files):
        for first, block in text.blocks(path):
            lines = block.split(b"\n")
            kept = [i for i, line in enumerate(lines) if line and not line.isspace()]
            yield file, [first + i for i in kept], [lines[i] for i in kept]
