"""Reads a record for the second time without parsing it.

The first visit verifies and parses a record, and notes where its large features lie and what its
few small ones are. From then on the large ones go from the file straight into the batch, and
are checked against CRCs of their own, which the first visit takes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import google_crc32c
import numpy as np

from tfinputs.sources.tfrecord.records import Records
from tfinputs.sources.tfrecord.schema import Field
from tfinputs.spec import STRING, Arrays
from tfinputs.storage.files import take_rows

_LARGE_BYTES = 256  # A smaller feature is not worth a read of its own.
_SMALL_BYTES = 32  # Of all the small features of a record, which add to the index.


def _bytes(field: Field) -> int:
    return math.prod(size or 0 for size in field.stored.shape) * field.stored.dtype.itemsize


def _is_large(field: Field) -> bool:
    """Returns whether the record holds the feature's memory as it is, and enough of it."""
    as_is = field.stored.dtype != bool if field.is_raw else field.stored.dtype == np.float32
    return as_is and _bytes(field) >= _LARGE_BYTES


def apply_to(fields: Sequence[Field]) -> bool:
    if any(None in field.stored.shape or field.stored.dtype == STRING for field in fields):
        return False
    small = [_bytes(field) for field in fields if not _is_large(field)]
    return len(small) < len(fields) and sum(small) <= _SMALL_BYTES


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), -1).view(np.uint8)


def _match(rows: np.ndarray, crcs: np.ndarray) -> bool:
    """Returns whether each row of bytes has its CRC, with one call for all of them."""
    # With the CRC of the row before XORed into its first bytes, a row starts as if it were alone.
    firsts = rows[1:, :4].view("<u4")[:, 0]
    firsts ^= crcs[:-1]
    found = google_crc32c.value(rows.reshape(-1))
    firsts ^= crcs[:-1]
    return found == crcs[-1]


class Shortcuts:
    """What is known of each record, for fields that shortcuts `apply_to`."""

    def __init__(self, records: Records, fields: Sequence[Field]) -> None:
        size = len(records)
        self._records = records
        self._known = np.zeros(size, bool)
        self._large = [(field, np.empty(size, np.uint32)) for field in fields if _is_large(field)]
        self._crcs = {field.name: np.empty(size, np.uint32) for field, _ in self._large}
        self._small = {
            field.name: np.empty((size, *field.stored.shape), field.stored.dtype)  # type: ignore[type-var]
            for field in fields
            if not _is_large(field)
        }

    def note(self, indices: np.ndarray, batch: Arrays, offsets: Arrays) -> None:
        """Keeps what parsing found. `offsets` lacks a feature that is not in one piece."""
        if len(indices) and all(field.name in offsets for field, _ in self._large):
            for field, starts in self._large:
                starts[indices] = offsets[field.name]
                rows = _rows(batch[field.name])
                self._crcs[field.name][indices] = list(map(google_crc32c.value, rows))
            for name, kept in self._small.items():
                kept[indices] = batch[name]
            self._known[indices] = True  # Last: another thread may be looking.

    def read(self, indices: np.ndarray) -> Arrays | None:
        """Returns the rows, if all of them have been noted and are still as they were."""
        if not len(indices) or not self._known[indices].all():
            return None
        batch = {name: take_rows(kept, indices) for name, kept in self._small.items()}
        for field, offsets in self._large:
            data = self._records.excerpts(indices, offsets[indices], _bytes(field))
            if not _match(data.reshape(len(indices), -1), self._crcs[field.name][indices]):
                return None
            shape = (len(indices), *field.stored.shape)
            batch[field.name] = data.view(field.stored.dtype).reshape(shape)  # type: ignore[arg-type]
        return batch
