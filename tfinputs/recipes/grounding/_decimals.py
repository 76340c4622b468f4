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
        for array in _short_decimals(text, edges[::2].copy(), edges[1::2])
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
    data = np.frombuffer(text + bytes(16), np.uint8)
    negative = data.take(starts) == ord("-")
    at = starts + negative
    units = data.take(at) - np.uint8(ord("0"))
    places = ends - at
    places -= 2
    fits = (units < 10) & (data[1:].take(at) == ord(".")) & (places <= 8)

    word_at_each_byte = np.ndarray(len(text) + 1, "<u8", data, offset=2, strides=(1,))
    digits = word_at_each_byte[at]
    digits ^= np.uint64(ord("0") * _EACH_BYTE)
    digits &= _FIRST_BYTES.take(places, mode="clip")  # Pads the fraction with zeros.
    above_nine = digits + np.uint64((0x80 - 10) * _EACH_BYTE)
    above_nine |= digits
    above_nine &= np.uint64(0x80 * _EACH_BYTE)
    fits &= above_nine == 0
    # Joins neighbours: eight digits become four numbers below 100, two below 10,000, then one.
    for size, weight in ((2, 10), (4, 100), (8, 10_000)):
        pairs = digits.view(f"<u{size}")
        pairs *= pairs.dtype.type((weight << 4 * size) + 1)
        pairs >>= pairs.dtype.type(4 * size)

    # Whole numbers below 2**53 are exact, so the division is the only rounding, as in `float`.
    values = units * np.float64(1e8)
    values += digits.view("<i8")
    values /= 1e8
    single = values.astype(np.float32)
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
