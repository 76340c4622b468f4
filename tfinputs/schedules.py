"""Settings that change during training: a batch size from a step on, weights from an example on."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from tfinputs.errors import ConfigError, check_int

T = TypeVar("T")

_MOST_ENTRIES = 10_000


def checked(name: str, schedule: Mapping[Any, Any], check: Callable[[Any], T]) -> dict[int, T]:
    """Returns `schedule` in order, with `check` of each value, and only the entries that change it.

    Keys may be text, as they are in a config.
    """
    check_int(f"The number of entries in {name}", len(schedule), most=_MOST_ENTRIES)
    entries = {}
    for key, value in schedule.items():
        is_text = isinstance(key, str) and key.replace("_", "").isdecimal()
        number = int(key.replace("_", "")) if is_text else key
        entries[check_int(f"A key of {name}", number, least=0, most=2**62)] = check(value)
    if 0 not in entries or len(entries) < len(schedule):
        raise ConfigError(
            f"{name} is {schedule!r:.80}. Each key says from when on its value holds: give each "
            "once, and 0 among them."
        )
    runs = itertools.groupby(sorted(entries.items()), key=lambda entry: entry[1])
    return dict(next(run) for _, run in runs)


def _spans(sizes: Mapping[int, int]) -> Sequence[tuple[int, Any, int]]:
    """Returns the first step, the end and the batch size of each entry."""
    return list(zip(sizes, [*sizes, math.inf][1:], sizes.values(), strict=True))


def examples_before(sizes: Mapping[int, int], step: int) -> int:
    """Returns how many examples the steps before `step` take, given the batch `sizes` by step."""
    return sum(max(min(step, end) - first, 0) * size for first, end, size in _spans(sizes))


def steps_for(sizes: Mapping[int, int], examples: int) -> int:
    """Returns how many steps from step 0 on take at least `examples`."""
    for first, end, size in _spans(sizes):
        if (steps := first + -(-examples // size)) <= end:
            break
        examples -= (end - first) * size
    return steps
