"""Finds the values in records that are laid out like earlier ones, without walking through them.

Examples of fixed shapes differ only in their values, apart from a few lengths of varints and orders
of keys. A record whose other bytes all equal those of a parsed one has its values at the same
offsets. Comparing those bytes takes a few NumPy calls for a batch, where walking takes hundreds.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from tfinputs.sources.tfrecord import wire
from tfinputs.sources.tfrecord.framing import words
from tfinputs.sources.tfrecord.records import Payloads

_MOST_TEMPLATES = 8
_WINDOW = 32  # Bytes that are compared in one piece.
_MOST_BYTES = 2**22  # Making a template takes a copy of the record, and larger ones gain nothing.


@dataclasses.dataclass(frozen=True)
class _Template:
    """A record of `size` bytes whose windows at `offsets` are `expected` under `masks`."""

    size: int
    offsets: np.ndarray
    masks: np.ndarray
    expected: np.ndarray
    values: np.ndarray  # The kind, start and end of each key's values: (3, keys).

    def matches(self, data: np.ndarray, starts: np.ndarray) -> np.ndarray | slice:
        """Returns those of the records of `size` bytes at `starts` that have this layout."""
        found = _windows(data, starts[:, None] + self.offsets, self.size)
        found &= self.masks
        found ^= self.expected
        return np.flatnonzero(~found.any(axis=1)) if found.any() else slice(None)


def _windows(data: np.ndarray, offsets: np.ndarray, size: int) -> np.ndarray:
    """Returns the windows at `offsets` in records of `size` bytes, end to end as 8-byte words."""
    return words(data, f"V{_width(size)}")[offsets].view(np.uint64)


def _width(size: int) -> int:
    return min(_WINDOW, size // 8 * 8)  # A record with a value has at least 13 bytes.


def _template(record: bytes, keys: Sequence[bytes], closed: bool) -> _Template | None:
    """Returns a record's template, if it has each key once with its values in one piece."""
    payloads = Payloads.of([record])
    try:
        entries = wire.Entries(payloads)
        numbers = entries.numbered(keys)
        found = entries.by_key(numbers)(0, len(keys), False)
    except wire.Irregular:
        return None
    pieces, unwanted = found.pieces, entries.values[numbers < 0]
    whole = np.array_equal(pieces.rows, np.arange(len(keys)))
    if not whole or entries.in_list.any() or (closed and len(unwanted)):
        return None
    size = len(record)
    mask = np.full(size, 255, np.uint8)
    for spans in pieces, unwanted:
        for start, end in zip(spans.starts, spans.ends, strict=True):
            mask[start:end] = 0
    width = _width(size)
    offsets = np.minimum(np.unique(np.flatnonzero(mask) // width) * width, size - width)
    masks, stored = (_windows(data, offsets, size) for data in (mask, payloads.data))
    values = np.stack([found.step_kinds, pieces.starts, pieces.ends])
    return _Template(size, offsets, masks, stored & masks, values)


class Templates:
    """The layouts met so far in one source's records. It gives up if they are many."""

    def __init__(self, keys: Sequence[bytes], closed: bool) -> None:
        self._keys, self._closed = keys, closed
        self._known: list[_Template] | None = []

    def by_key(self, payloads: Payloads) -> wire.ByKey | None:
        """Like `wire.Entries.by_key`, or None unless every record matches a template."""
        if (known := self._known) is None or not len(payloads.starts):
            return None
        data, starts, sizes = payloads.data, payloads.starts, payloads.ends - payloads.starts
        chosen = np.full(len(starts), -1)
        for number in range(_MOST_TEMPLATES + 1):
            if not len(left := (chosen < 0).nonzero()[0]):
                break
            if number == len(known):
                record = data[starts[left[0]] : payloads.ends[left[0]]]
                worthwhile = number < _MOST_TEMPLATES and len(record) <= _MOST_BYTES
                if not (
                    new := worthwhile and _template(record.tobytes(), self._keys, self._closed)
                ):
                    self._known = None
                    return None
                self._known = known = [*known, new]  # A new list, as other threads use the old.
            template = known[number]
            rows = left[sizes[left] == template.size]
            chosen[rows[template.matches(data, starts[rows])]] = number
        table = np.stack([template.values for template in known], axis=-1)

        def values(first: int, count: int, in_list: bool) -> wire.Values:
            kinds, lows, highs = table[:, first : first + count].take(chosen, axis=-1)
            rows = np.arange(kinds.size)
            pieces = wire.Spans(rows, (lows + starts).ravel(), (highs + starts).ravel())
            return wire.Values(data, rows, kinds.ravel(), pieces, rows)

        return values
