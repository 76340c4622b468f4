"""Tokens: rows of ids from .npy or flat binary shards, read in place."""

from __future__ import annotations

import dataclasses
import math
import os
from typing import Any

import numpy as np

from tfinputs.errors import ConfigError, DataError, check_int
from tfinputs.resources import Resources
from tfinputs.sources import base, npy, scan
from tfinputs.sources.base import Source, Traits
from tfinputs.sources.packed import packed_rows, split_pieces
from tfinputs.spec import Arrays, Feature, as_dtype
from tfinputs.storage import listing
from tfinputs.storage.files import Files
from tfinputs.storage.foreign import foreign
from tfinputs.storage.paths import Paths, listed_once

SUFFIXES = (".bin",)

# The shards of llm.c start with 256 int32: one of these numbers, a version and the count.
_HEADED = {20240520: "<u2", 20240801: "<u4"}
_HEADER_BYTES = 1024


def recognises(path: str) -> bool:
    return path.lower().endswith(SUFFIXES) and not foreign(path)


@dataclasses.dataclass(frozen=True, eq=False)
class Tokens(Source):
    """The ids of all shards end to end, cut into rows as `pack(length, split=True)` cuts them.

    A row has the int64 "ids", "ids_segment_ids" and "ids_positions". Each shard starts a segment.

    Attributes:
        paths: .npy or flat .bin files: a file, glob or folder, or a list of those.
        length: Of a row. It may be left out for .npy files of two axes, whose rows are kept.
        dtype: Of a flat file's ids, which are little-endian. Such a file does not say.
        resources: Limits on memory and requests.
    """

    paths: Paths
    _: dataclasses.KW_ONLY
    length: int | None = None
    dtype: str | None = None
    resources: Resources = dataclasses.field(default_factory=Resources)

    _files: Files = dataclasses.field(init=False, repr=False)
    _length: int = dataclasses.field(init=False, repr=False)
    _dtypes: list[np.dtype] = dataclasses.field(init=False, repr=False)
    _offsets: np.ndarray = dataclasses.field(init=False, repr=False)
    _ends: np.ndarray = dataclasses.field(init=False, repr=False)  # Of each shard, in tokens.

    @listed_once()
    def __post_init__(self) -> None:
        found = listing.data_files(self.paths, lambda p: p.lower().endswith((".npy", *SUFFIXES)))
        vars(self).update(_files=Files(found, resources=self.resources))
        offsets, dtypes, shapes = zip(*map(self._shard, range(len(found))), strict=True)
        lengths: set[Any] = {shape[1] for shape in shapes if shape[1:]} | {self.length} - {None}
        if len(lengths) != 1:
            raise ConfigError(
                f"{self} has rows of {sorted(lengths)} ids. Give files of one width, no `length`."
                if lengths
                else f"{self} needs the length of a row, as in length=1024."
            )
        length = check_int("Tokens.length", lengths.pop(), most=scan.LONGEST)
        ends = np.cumsum(list(map(math.prod, shapes)), dtype=np.int64)
        if not ends[-1]:
            raise DataError(f"{self} holds no tokens. Copy or write the data again.")
        marks = Feature((length,), np.int32)
        spec = {
            "ids": Feature((length,), np.int64),
            "ids_segment_ids": marks,
            "ids_positions": marks,
        }
        vars(self).update(spec=spec, _length=length, _ends=ends)
        vars(self).update(_offsets=np.array(offsets), _dtypes=list(dtypes))

    def _shard(self, file: int) -> tuple[int, np.dtype, tuple[int, ...]]:
        """Returns where a file's ids start, their type and their shape."""
        path, size = self._files.paths[file], self._files.sizes[file]
        head = self._files.read(file, 0, min(size, 12)).tobytes()
        if head.startswith(b"\x93NUMPY") or path.lower().endswith(".npy"):
            member = npy.NpyFile(path, self.resources).members[npy.LONE]
            shape, dtype = member.entry.shape, member.entry.dtype
            is_readable = not (member.entry.problem or member.column_major)
            if not is_readable or dtype.kind not in "iu" or len(shape) not in (1, 2):
                raise DataError(
                    f"{path} is not whole numbers of one or two axes in C order. Save it so, or "
                    "read it with tfinputs.Arrays."
                )
            return member.header_bytes, dtype, shape
        if headed := _HEADED.get(int.from_bytes(head[:4], "little")):
            offset, dtype = _HEADER_BYTES, np.dtype(headed)
            count = int.from_bytes(head[8:], "little")
        elif (
            self.dtype is not None
            and (dtype := as_dtype(self.dtype).newbyteorder("<")).kind in "iu"
        ):
            offset, count = 0, size // dtype.itemsize
        else:
            raise ConfigError(
                f"{path} does not say what type its ids have. Pass the one that it was written "
                "with, as in dtype='uint16'."
            )
        if offset + count * dtype.itemsize != size:
            raise DataError(
                f"{path} has {size:,} bytes, which is not {count:,} ids of {dtype.name}. Copy it "
                "again, or pass the right `dtype`."
            )
        return offset, dtype, (count,)

    def __len__(self) -> int:
        return -(-int(self._ends[-1]) // self._length)

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        indices = base.check_indices(self, indices)
        row, file, skip, sizes, _ = split_pieces(self._ends, indices, self._length)
        ids, kinds = np.empty(sizes.sum(), np.int64), set(self._dtypes)
        for dtype in kinds:
            these = np.array([self._dtypes[each] == dtype for each in file.tolist()], bool)
            offsets = self._offsets[file] + skip * dtype.itemsize
            data = self._files.gather(file[these], offsets[these], sizes[these] * dtype.itemsize)
            ids[np.repeat(these, sizes) if len(kinds) > 1 else slice(None)] = data.view(dtype)
        return packed_rows("ids", ids, row, sizes, len(indices), self._length)

    @property
    def traits(self) -> Traits:
        local, resources = self._files.store.is_local, self.resources
        return Traits(
            stored=True,
            in_memory=local,
            remote=not local,
            concurrent=not local,
            resources=resources,
        )

    def __str__(self) -> str:
        first, *others = self._files.paths
        return f"Tokens({os.path.basename(first)}{f' and {len(others):,} more' * bool(others)})"

    def cache_identity(self) -> Any:
        return ["Tokens", self._files.identities, self._length, list(map(str, self._dtypes))]

    def storage_layout(self) -> dict[str, Any]:
        notes = [f"{self._ends[-1]:,} tokens."]
        return {"files": self._files.paths, "bytes": sum(self._files.sizes), "notes": notes}
