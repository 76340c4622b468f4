"""Turns many fields of a text into numbers at once, exactly as `np.float32(float(field))` would."""

from __future__ import annotations

import contextlib

import numpy as np

_FEW = 256  # Fields that cost less in Python than a call to Arrow does.
_EACH_BYTE = 0x0101010101010101
_FIRST_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], "<u8")


def number(field: bytes) -> float | None:
    try:
        return None if b"_" in field else float(field)  # Python alone reads 1_0 as 10.
    except ValueError:
        return None


def rows_of_numbers(text: bytes, edges: np.ndarray, firsts: np.ndarray, length: int) -> np.ndarray:
    """Returns the `length` fields from each of `firsts` as float32, with NaN for no number.

    Field i of `text` lies from `edges[2 * i]` to `edges[2 * i + 1]`.
    """
    if not len(firsts):
        return np.empty((0, length), np.float32)
    rows, done = (
        np.lib.stride_tricks.sliding_window_view(array, length)[firsts]
        for array in _short_decimals(text, edges[::2], edges[1::2])
    )
    row, column = np.divmod(np.flatnonzero(~done), length)
    if len(row):
        with np.errstate(over="ignore"):
            rows[row, column] = _any_numbers(text, edges, 2 * (firsts[row] + column))
    return rows


def _short_decimals(
    text: bytes, starts: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the value of each field like -0.12345678, and which fields are of that form.

    Nearly all numbers in published vectors are: one digit, a point, and up to eight more. Those
    eight fit one 64-bit word, so a few whole-array operations convert them, faster than Arrow's
    general parser does.
    """
    # In place where possible: fresh arrays would not stay in a core's cache.
    data, at = np.frombuffer(text + bytes(16), np.uint8), starts.copy()
    negative = data.take(at) == ord("-")
    at += negative
    units = data.take(at) - np.uint8(ord("0"))
    fits = (units < 10) & (data[1:].take(at) == ord("."))
    word_at_each_byte = np.ndarray(len(text) + 1, "<u8", data, offset=2, strides=(1,))
    digits = word_at_each_byte[at]
    places = np.subtract(ends, at, out=at)
    places -= 2
    digits ^= np.uint64(ord("0") * _EACH_BYTE)
    digits &= _FIRST_BYTES.take(places, mode="clip")  # Pads the fraction with zeros.
    fits &= (places <= 8) & ((digits.view(np.uint8) > 9).view(np.uint64) == 0)
    # Joins neighbours: eight digits become four numbers below 100, two below 10,000, then one.
    for size, weight in ((2, 10), (4, 100), (8, 10_000)):
        pairs = digits.view(f"<u{size}")
        pairs *= pairs.dtype.type((weight << 4 * size) + 1)
        pairs >>= pairs.dtype.type(4 * size)

    # Both whole numbers are exact in float64, so their quotient is rounded just as by `float`.
    whole = digits.astype(np.int32)
    whole += units.astype(np.int32) * 10**8
    single = np.divide(whole, 1e8, out=np.empty(len(whole), np.float32), dtype=np.float64)
    return np.copysign(single, -negative.view(np.int8), out=single), fits


def _any_numbers(text: bytes, edges: np.ndarray, pieces: np.ndarray) -> np.ndarray:
    """Returns the text from `edges[i]` to `edges[i + 1]` as float64, for each i in `pieces`."""
    if len(pieces) > _FEW:
        import pyarrow

        buffers = [None, pyarrow.py_buffer(edges), pyarrow.py_buffer(text)]
        strings = pyarrow.Array.from_buffers(pyarrow.large_binary(), len(edges) - 1, buffers)
        # From buffers, since `pyarrow.array` and `to_numpy` would import pandas.
        wanted = pyarrow.Array.from_buffers(
            pyarrow.int64(), len(pieces), [None, pyarrow.py_buffer(pieces)]
        )
        with contextlib.suppress(pyarrow.ArrowInvalid):
            parsed = strings.take(wanted).cast(pyarrow.float64())
            return np.frombuffer(parsed.buffers()[1], np.float64, len(pieces))
    spans = zip(edges[pieces].tolist(), edges[pieces + 1].tolist(), strict=True)
    return np.array([number(text[start:end]) for start, end in spans], np.float64)
