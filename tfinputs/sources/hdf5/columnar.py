"""The stored datasets of one path in all parts, as columns, so that a million cost little."""

from __future__ import annotations

import array
import copy
import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from tfinputs._process import PerProcess
from tfinputs.dense.arrays import split_rows
from tfinputs.sources.array_features import Entry
from tfinputs.sources.hdf5 import filters, tree
from tfinputs.sources.hdf5.datasets import StoredDataset
from tfinputs.sources.parts import PartTable
from tfinputs.spec import Arrays
from tfinputs.storage.files import Files

COLUMNS = ("parts", "kinds", "offsets", "shapes", "chunks")


def digest(*things: Any) -> str:
    """Returns a hash of arrays and of JSON."""
    found = hashlib.sha256()
    for thing in things:
        is_array = isinstance(thing, np.ndarray)
        found.update(json.dumps([thing.dtype.str, thing.shape] if is_array else thing).encode())
        found.update(thing.tobytes() if is_array else b"")
    return found.hexdigest()[:32]


class NamedFiles(Files):
    @functools.cached_property
    def numbers(self) -> dict[str, int]:
        return {path: number for number, path in enumerate(self.paths)}

    @functools.cached_property
    def digest(self) -> str:
        return digest(self.identities)


class DatasetsWriter:
    """Is given each dataset. What many have in common, their kind, is noted once."""

    def __init__(self) -> None:
        self._columns = {name: array.array("q") for name in COLUMNS}
        self._known: dict[Any, int] = {}
        self.kinds: list[dict[str, Any]] = []

    def add(self, part: int, dataset: StoredDataset, file: str, path: str) -> None:
        """`dataset` is at `path` in `file`, unless that is a link or is virtual."""
        shape, dtype, link = dataset.entry.shape, dataset.entry.dtype, None
        if dataset.files != (file, file) or dataset.path != path:
            link = dataset.path, dataset.cwd, *dataset.files
        marks = dataset.raw_chunks, dataset.transposed, dataset.whole, dataset.sparse
        key = dtype, repr(dtype.metadata), len(shape), dataset.filters, marks, link
        if key not in self._known:
            self._known[key] = len(self.kinds)
            # HDF5's own form of a type keeps what h5py hangs on a dtype, such as an enum's names.
            encoded = h5py.h5t.py_create(dtype, logical=True).encode().hex()
            names = "dtype", "rank", "filters", "marks", "link"
            self.kinds.append(dict(zip(names, (encoded, *key[2:]), strict=True)))
        columns = self._columns
        columns["parts"].append(part)
        columns["kinds"].append(self._known[key])
        columns["offsets"].append(-1 if dataset.offset is None else min(dataset.offset, 2**62))
        columns["shapes"].extend(shape)
        columns["chunks"].extend(dataset.chunks or (0,) * len(shape))

    def finish(self) -> Arrays:
        """Returns `COLUMNS`. One whose rows are all equal has only the first."""
        columns = {name: np.array(values, np.int64) for name, values in self._columns.items()}
        ranks = np.array([kind["rank"] for kind in self.kinds], np.int64)[columns["kinds"]]
        for name in ("shapes", "chunks"):
            columns[name] = split_rows(columns[name], ranks)
        return {
            name: values[:1] if name != "parts" and (values == values[:1]).all() else values
            for name, values in columns.items()
        }


class Datasets:
    """A sequence of `StoredDataset`, made from what a `DatasetsWriter` noted.

    Attributes:
        parts, kinds, offsets, holders: For each dataset its part, its place in `templates`, the
            offset of contiguous rows or else -1, and the place in `files` of its bytes.
        shapes, chunks: A row for each dataset. That of `chunks` is zeros where there are none.
        templates: For each kind, a dataset that is right in all but its place and its sizes.
    """

    parts: np.ndarray
    kinds: np.ndarray
    offsets: np.ndarray
    shapes: np.ndarray
    chunks: np.ndarray

    def __init__(
        self, path: str, kinds: list[Any], columns: Arrays, table: PartTable, files: NamedFiles
    ) -> None:
        self.path, self.files, self._table = path, files, table
        self._plain, self._digest = (kinds, columns), PerProcess[str]()
        self.templates = list(map(_template, kinds))
        for name, values in columns.items():
            setattr(self, name, np.broadcast_to(values, (len(columns["parts"]), *values.shape[1:])))
        self.holders = self.parts if table.file_numbers is None else table.file_numbers[self.parts]
        if any(template.holder for template in self.templates):
            linked = np.array([files.numbers.get(t.holder, -1) for t in self.templates])[self.kinds]
            self.holders = np.where(linked < 0, self.holders, linked)
        self.numbers = np.arange(len(self.parts))  # Their places before any `take`.

    def __len__(self) -> int:
        return len(self.parts)

    def __getitem__(self, i: Any) -> StoredDataset:
        template, part = self.templates[self.kinds[i]], int(self.parts[i])
        rank, offset = len(template.entry.shape), int(self.offsets[i])
        chunks = tuple(self.chunks[i, :rank].tolist())
        file, names = self._table.file_of(part), self._table.names
        path = tree.inside("" if names is None else tree.text(names[part]), self.path)
        return dataclasses.replace(
            template,
            file=template.file or file,
            holder=template.holder or file,
            path=template.path or path,
            entry=Entry(tuple(self.shapes[i, :rank].tolist()), template.entry.dtype),
            offset=None if offset < 0 else offset,
            chunks=chunks if any(chunks) else (),
        )

    def __iter__(self) -> Iterator[StoredDataset]:
        return map(self.__getitem__, range(len(self)))

    def take(self, which: np.ndarray) -> Datasets:
        """Returns the datasets at the ascending places `which`."""
        if len(which) == len(self):
            return self
        some = copy.copy(self)
        for name in (*COLUMNS, "holders", "numbers"):
            setattr(some, name, getattr(self, name)[which])
        return some

    def of_kinds(self, values: list[Any]) -> np.ndarray:
        """Returns, for each dataset, the one of `values` that belongs to its kind."""
        return np.array(values)[self.kinds]

    def stored_bytes(self) -> np.ndarray:
        """Returns the bytes of each dataset's values, as float64, which cannot overflow."""
        ranks = self.of_kinds([len(template.entry.shape) for template in self.templates])
        sizes = np.where(np.arange(self.shapes.shape[1]) < ranks[:, None], self.shapes, 1)
        itemsizes = self.of_kinds([template.entry.dtype.itemsize for template in self.templates])
        return sizes.prod(axis=1, dtype=np.float64) * itemsizes

    def digest(self) -> str:
        """Returns a hash of which datasets of the files these are, wherever the files lie."""
        kinds, columns = self._plain
        every = self.path.strip("/"), kinds, *columns.values()
        table = self._table.file_numbers, self._table.names
        return digest(self._digest.get(lambda: digest(*every, *table)), self.numbers)


def _template(kind: dict[str, Any]) -> StoredDataset:
    path, cwd, file, holder, *others = kind["link"] or ("", os.curdir, "", "")
    raw_chunks, transposed, whole, sparse = kind["marks"]
    dtype = h5py.h5t.decode(bytes.fromhex(kind["dtype"])).dtype
    return StoredDataset(
        file,
        path,
        Entry((0,) * kind["rank"], dtype),
        holder,
        filters=tuple(filters.Filter(*step) for step in kind["filters"]),
        raw_chunks=raw_chunks,
        others=tuple(others),
        transposed=transposed,
        whole=whole,
        sparse=sparse,
        cwd=cwd,
    )
