"""Reads the rows of CSR matrices as dense rows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tfinputs.errors import DamageError
from tfinputs.sources.hdf5.boxes import BoxReader
from tfinputs.sources.hdf5.columnar import Datasets
from tfinputs.sources.hdf5.readers import DatasetReader, aligned_zeros
from tfinputs.sources.read_plans import KeptChunks


class SparseRows(DatasetReader):
    """Matrices of one width and dtype. `members` read `data`, `indices` and `indptr` of all."""

    plan = "sparse"

    def __init__(self, datasets: Datasets, members: Sequence[BoxReader]) -> None:
        super().__init__(datasets)
        self._members = members
        self._places = members[0].datasets.parts.searchsorted(datasets.parts)
        self.index_bytes = sum(member.index_bytes for member in members)
        self.chunk_bytes = sum(member.chunk_bytes for member in members)

    def _check(self, wrong: np.ndarray, indices: np.ndarray, what: str) -> None:
        if wrong.any():
            which, row = self.place(indices[wrong.argmax()])
            raise DamageError(
                f"{self.datasets[which]} is damaged: row {row} of the sparse matrix {what}. Copy "
                'or write the file again, or pass on_error="skip".'
            )

    def read(self, indices: np.ndarray, kept: KeptChunks | None = None) -> np.ndarray:
        (data, columns, pointers), (which, rows) = self._members, self.place(indices)
        which, width = self._places[which], self.entry.shape[1]
        bounds = pointers.runs(which, rows, np.full(len(rows), 2), kept).astype(np.int64)
        starts, ends = bounds.reshape(-1, 2).T
        wrong = (starts < 0) | (ends < starts) | (ends > data.datasets.shapes[which, 0])
        self._check(wrong, indices, "lies outside its values")
        counts = ends - starts
        stored = columns.runs(which, starts, counts, kept)
        if stored.view(stored.dtype.str.replace("i", "u")).max(initial=0) >= width:
            wrong = (stored < 0) | (stored >= width)
            self._check(wrong, indices.repeat(counts), f"has a column that is not one of {width:,}")
        # `add.at` is 20 times slower for a dtype that is only equal to NumPy's own.
        dtype = np.dtype(self.entry.dtype.type)
        values = data.runs(which, starts, counts, kept).astype(dtype, copy=False).view(dtype)
        out = aligned_zeros((len(rows), width), dtype)
        places = (np.arange(len(rows)) * width).repeat(counts)
        np.add(places, stored, out=places, casting="unsafe")
        if (places[1:] > places[:-1]).all():  # Unlike `add.at`, this lets other threads run.
            out.reshape(-1)[places] = values
        else:  # A column that is given twice means their sum.
            np.add.at(out.reshape(-1), places, values)
        return out
