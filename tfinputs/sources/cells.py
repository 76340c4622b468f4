"""Examples as the rows of a `RowStore`. A change to this layout needs a new `VERSION`.

A feature's values are one cell. Strings are joined, and unless the feature is a scalar, a second
cell has their sizes. Where the number of values does not tell a shape, the lengths are a feature.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping

import numpy as np

from tfinputs.dense import flat
from tfinputs.dense.flat import Flat
from tfinputs.spec import STRING, Arrays, Spec, length_key, with_lengths
from tfinputs.storage.row_store import end_to_end

VERSION = 1

_SIZE = np.dtype("<i4")


class Layout:
    """Which cells hold which features of `spec`.

    Attributes:
        features: Those that are stored.
        first_cells: The number of each one's first cell.
        cells: How many cells a row has.
    """

    def __init__(self, spec: Spec) -> None:
        lengths = {length_key(name) for name in spec if flat.needs_lengths(spec[name])}
        self.features = {n: f for n, f in with_lengths(spec).items() if n in spec or n in lengths}
        widths = [2 if f.dtype == STRING and f.shape else 1 for f in self.features.values()]
        *firsts, self.cells = itertools.accumulate(widths, initial=0)
        self.first_cells = dict(zip(self.features, firsts, strict=True))

    def encode(self, rows: Mapping[str, Flat]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the bytes of some rows end to end, and the sizes of their cells."""
        data, columns = [], []
        for name, feature in self.features.items():
            values, counts = rows[name]
            if feature.dtype != STRING:
                data.append(values.astype(feature.dtype, copy=False).tobytes())
                columns.append(counts * feature.dtype.itemsize)
                continue
            sizes = np.fromiter(map(len, values), _SIZE, len(values))
            data.append(b"".join(values))
            ends = np.append(0, np.cumsum(sizes, dtype=np.int64))
            columns.append(np.diff(ends[np.cumsum(counts)], prepend=0))
            if feature.shape:
                data.append(sizes.tobytes())
                columns.append(counts * _SIZE.itemsize)
        sizes = np.array(columns, np.int64)
        starts = np.cumsum(sizes).reshape(sizes.shape) - sizes
        buffer = np.frombuffer(b"".join(data), np.uint8)
        if len(sizes) > 1:
            buffer = end_to_end(buffer, starts.T.reshape(-1), sizes.T.reshape(-1))
        return buffer, sizes.T

    def encode_dense(self, batch: Arrays) -> tuple[np.ndarray, np.ndarray]:
        return self.encode({name: flat.flat(name, f, batch) for name, f in self.features.items()})

    def encode_batch(self, batch: Arrays) -> Arrays:
        """Returns `encode_dense` as "data" and "sizes", which scans pass on like a batch."""
        return dict(zip(("data", "sizes"), self.encode_dense(batch), strict=True))

    def decode(
        self, names: Iterable[str], buffer: np.ndarray, starts: np.ndarray, sizes: np.ndarray
    ) -> Arrays:
        """Returns a dense batch of some features, from what `RowStore.read` returns."""

        def values(name: str) -> Flat:
            feature, cell = self.features[name], self.first_cells[name]
            data = end_to_end(buffer, starts[:, cell], sizes[:, cell])
            if feature.dtype != STRING:
                return Flat(data.view(feature.dtype), sizes[:, cell] // feature.dtype.itemsize)
            if not feature.shape:
                return Flat(_strings(data, sizes[:, cell]), np.ones(len(sizes), np.int64))
            each = end_to_end(buffer, starts[:, cell + 1], sizes[:, cell + 1]).view(_SIZE)
            return Flat(_strings(data, each), sizes[:, cell + 1] // _SIZE.itemsize)

        batch: Arrays = {}
        for name in names:
            lengths = values(key).values if (key := length_key(name)) in self.features else None
            batch |= flat.dense(name, self.features[name], values(name), lengths)
        return batch


def _strings(data: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    joined, ends = data.tobytes(), [0, *np.cumsum(sizes).tolist()]
    return np.fromiter([joined[a:b] for a, b in itertools.pairwise(ends)], object, len(sizes))
