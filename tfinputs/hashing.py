"""The hash behind every order and random draw, in NumPy. `ops/draws.py` has its TensorFlow twin.

It is ours, so that no release of NumPy or TensorFlow can change a run. It must never change.
"""

from __future__ import annotations

from typing import Any

import numpy as np

__all__ = ["fold", "randint", "uniform"]

# The constants of the SplitMix64 generator (Steele, Lea and Flood, 2014).
GAMMA, FIRST, SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB

_U = np.uint64


def _bits(value: Any) -> np.ndarray:
    # At least 1-D: arrays wrap around in silence, where scalars warn.
    if isinstance(value, int):
        return np.array([value % 2**64], _U)
    return np.atleast_1d(np.asarray(value, np.int64)).view(_U)


def fold(seeds: Any, *values: Any) -> np.ndarray:
    """Returns new int64 seeds from `seeds` and integer `values`, broadcast, and at least 1-D."""
    state = _bits(seeds)
    for value in values:
        state = state + (_bits(value) + _U(1)) * _U(GAMMA)
        state ^= state >> _U(30)
        state *= _U(FIRST)
        state ^= state >> _U(27)
        state *= _U(SECOND)
        state ^= state >> _U(31)
    return state.view(np.int64)


def uniform(seeds: Any, draw: Any = 0) -> np.ndarray:
    """Returns a float64 in [0, 1) for each seed. Draws with different numbers are independent."""
    return (fold(seeds, draw).view(_U) >> _U(11)) * 2.0**-53


def randint(seeds: Any, count: Any, draw: Any = 0) -> np.ndarray:
    """Returns an int64 in [0, count) for each seed."""
    return (fold(seeds, draw) & (2**63 - 1)) % count
