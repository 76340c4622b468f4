"""Finds where a series of numbered or dated names, such as a file for each year, has a gap."""

from __future__ import annotations

import contextlib
import datetime
import re
from collections.abc import Iterator, Sequence

import numpy as np

_NUMBER = re.compile(r"\d+(?:[-_./:T]\d+)*")  # Or several that belong together, as in a date.
_YEAR = re.compile(r"1[6-9]|2[0-3]")
_FORMATS = {4: "%Y", 6: "%Y%m", 7: "%Y%j", 8: "%Y%m%d"}  # By the number of digits.
_FORMATS |= {10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_LEAP = 1.5  # A step of this many times the least is a gap. Months differ by less.


def gaps(names: Sequence[str]) -> np.ndarray:
    """Returns, for each name but the first, whether it does not follow the one before it.

    Steps may be of any one size. A lone step has none to be compared with, and must be 1.
    """
    found, carried = np.zeros((2, len(names) - 1), bool)
    for column in zip(*map(_NUMBER.findall, names), strict=False):
        for steps, is_date in _steps(column) if len(set(column)) > 1 else ():
            # A counter starts anew where one before it moves on. A date never does.
            counts = (steps != 0) & (is_date | ~carried)
            forward = steps[counts & (steps > 0)]
            least = forward.min() if len(forward) > 1 else 1
            found |= counts & ((steps < 0) | (steps >= _LEAP * least))
            carried |= steps != 0
    return found


def _steps(column: Sequence[str]) -> Iterator[tuple[np.ndarray, bool]]:
    """Yields the steps between the dates or spans of dates in `column`, or else its counters'."""
    fields = list(zip(*(re.split(r"\D", text) for text in column), strict=False))
    # In "era5_202001_0.25", the date lies between a short number and some that never change.
    first = next((i for i, field in enumerate(fields) if len(field[0]) >= 4), 0)
    last = max((i for i, field in enumerate(fields) if len(set(field)) > 1), default=0)
    dates = zip(*fields[min(first, last) : last + 1], strict=True)
    stamps = ["".join(digits.zfill(2) for digits in date) for date in dates]
    firsts, lasts = [s[: len(s) // 2] for s in stamps], [s[len(s) // 2 :] for s in stamps]
    for starts, ends in ((firsts, lasts), (stamps, stamps)):
        with contextlib.suppress(KeyError, ValueError):
            start, end = _times(starts + ends).reshape(2, -1)
            if (start <= end).all():
                yield start[1:] - end[:-1], True
                return
    for counter in fields:
        yield np.diff(np.array(list(map(int, counter)), object)), False


def _times(stamps: list[str]) -> np.ndarray:
    """Returns times as numbers of the longest unit that they all are whole in, or raises."""
    if not all(map(_YEAR.match, stamps)):
        raise ValueError("They do not start with years.")
    times = np.array([datetime.datetime.strptime(s, _FORMATS[len(s)]) for s in stamps], "M8[s]")
    rounded = (times.astype(f"M8[{unit}]") for unit in "YMDhms")
    return next(each for each in rounded if (each == times).all()).astype(np.int64)
