"""The part of an index that says where a crop can enter each JPEG.

Notes are found by a checksum of the file's bytes, and not by its place. So they serve any source
that is made from the indexed one, and a file that has changed simply has none.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tfinputs.dense import compiled
from tfinputs.errors import ConfigError, DamageError
from tfinputs.sources import scan
from tfinputs.sources.base import Source, require_feature
from tfinputs.sources.damage import loader
from tfinputs.spec import STRING, Arrays, Feature
from tfinputs.storage.index import Index, Section

# All notes end to end, as native/decoder.h describes them; and a table of the files' checksums as
# ascending "keys", with the "offsets" and "sizes" of their notes.
_NOTES, _TABLE = "jpeg-notes-v1", "jpeg-table-v1"
_SMALLEST = 4096  # A smaller file gains less than its notes cost.


def check(source: Source, key: str) -> None:
    """Raises unless the feature `key` can be indexed."""
    if not compiled.available():
        raise ConfigError(f"Indexing images is not possible here. {compiled.MISSING}")
    if (feature := require_feature(source, key, "`images`")) != Feature((), STRING):
        raise ConfigError(
            f"{key!r} of {source} is {feature!r}, and only files that a crop decodes gain by an "
            f"index. Read it as bytes; from TFDS, with decoders={{{key!r}: 'skip'}}."
        )


def sections(source: Source, key: str) -> Iterator[Section]:
    check(source, key)
    source = source.narrowed([key])
    load, keys, sizes = loader(source), [np.zeros(0, np.uint64)], [0]

    def scanned(indices: np.ndarray) -> Arrays:
        files: Any = load(indices)[key]
        notes = [compiled.notes_of(file) if len(file) >= _SMALLEST else b"" for file in files]
        # The files are there so that the next reads are sized by them.
        return {"files": files, "keys": compiled.checksums(files), "notes": np.array(notes, STRING)}

    def pieces() -> Iterator[bytes]:
        for _, batch in scan.chunks(source, "Indexing images", read=scanned):
            if not isinstance(batch, DamageError):  # That is for a job, or `check`, to report.
                noted = batch["notes"] != b""
                keys.append(batch["keys"][noted])
                sizes.extend(map(len, batch["notes"][noted]))
                yield b"".join(batch["notes"])

    yield Section(_NOTES, pieces())
    distinct, firsts = np.unique(np.concatenate(keys), return_index=True)
    offsets, lengths = np.cumsum(sizes)[firsts], np.array(sizes[1:], "<i4")[firsts]
    yield Section(_TABLE, {"keys": distinct, "offsets": offsets, "sizes": lengths})


class Notes:
    """The notes in one index. It is false if there are none."""

    def __init__(self, index: Index) -> None:
        self._index, table = index, index.section(_TABLE) or {}
        columns = [table.get(name, np.zeros(0)).ravel() for name in ("keys", "offsets", "sizes")]
        whole = len(set(map(len, columns))) == 1 and all(c.dtype.kind in "iu" for c in columns)
        checked: list[np.ndarray] = columns if whole else [np.zeros(0)] * 3
        self._keys, self._offsets, self._sizes = checked

    def __bool__(self) -> bool:
        return len(self._keys) > 0

    def fill(self, found: list[object], keys: np.ndarray, limits: np.ndarray) -> None:
        """Puts notes into `found` for the files that have `keys`, and are `limits` bytes long."""
        at = np.minimum(self._keys.searchsorted(keys), len(self._keys) - 1)
        offsets, sizes = self._offsets[at].astype(np.int64), self._sizes[at].astype(np.int64)
        fit = (self._keys[at] == keys) & (offsets >= 0) & (sizes > 0) & (sizes < limits)
        if len(rows := np.flatnonzero(fit)):
            data = self._index.gather(_NOTES, offsets[rows], sizes[rows])
            ends = sizes[rows].cumsum()
            for row, start, end in zip(rows, ends - sizes[rows], ends, strict=True):
                found[row] = data[start:end]
