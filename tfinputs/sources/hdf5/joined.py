"""The datasets of one path in all files, as one array."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfinputs.dense.arrays import join
from tfinputs.resources import Resources
from tfinputs.sources.hdf5 import chunks, readers
from tfinputs.sources.hdf5.datasets import StoredDataset
from tfinputs.sources.hdf5.readers import NamedFiles
from tfinputs.sources.read_plans import Plans, owners, runs, starts_of
from tfinputs.sources.table_features import TableColumn, features_of
from tfinputs.spec import Arrays
from tfinputs.storage.files import take_rows


def _reader(datasets: list[StoredDataset], files: NamedFiles, resources: Resources) -> Any:
    first = datasets[0]
    if first.offset is not None:
        return readers.Contiguous(datasets, files)
    if first.raw_chunks and 0 < sum(math.prod(d.grid) for d in datasets) <= chunks.MAX_CHUNKS:
        return chunks.RawChunks(datasets, files, resources)
    return readers.ThroughH5py(datasets, files)


class Joined:
    """Datasets end to end. Those that are stored alike share one of the `readers`."""

    def __init__(self, datasets: list[StoredDataset], files: NamedFiles, resources: Resources):
        datasets = [dataset for dataset in datasets if dataset.entry.shape[0]]
        self._starts = starts_of([dataset.entry.shape[0] for dataset in datasets])
        alike: dict[Any, list[int]] = {}
        for i, d in enumerate(datasets):
            kind = (d.entry.shape[1:], d.entry.dtype, d.offset is None, d.chunks, d.filters)
            alike.setdefault((*kind, d.raw_chunks), []).append(i)
        self.readers: list[readers.DatasetReader] = []
        self._reader_of, self._shifts = np.zeros((2, len(datasets)), np.int64)
        for members in alike.values():
            reader = _reader([datasets[i] for i in members], files, resources)
            self._reader_of[members] = len(self.readers)
            self._shifts[members] = reader.starts[:-1] - self._starts[members]
            self.readers.append(reader)

    def read(self, indices: np.ndarray, wanted: Mapping[str, TableColumn], plans: Plans) -> Arrays:
        if len(self.readers) == 1:
            return features_of(plans[self.readers[0]].read(indices), wanted, indices)
        which = owners(self._starts, indices)
        order = np.argsort(self._reader_of[which], kind="stable")
        numbers, rows = self._reader_of[which[order]], (indices + self._shifts[which])[order]
        parts = [
            features_of(
                plans[self.readers[numbers[run.start]]].read(rows[run]), wanted, indices[order[run]]
            )
            for run in runs(numbers)
        ]
        back = np.argsort(order)
        return {name: take_rows(values, back) for name, values in join(parts).items()}
