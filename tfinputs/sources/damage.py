"""Finds which rows of a failed read are the damaged ones."""

from __future__ import annotations

import numpy as np

from tfinputs.errors import DamageError
from tfinputs.sources.base import Source


def damaged_rows(source: Source, indices: np.ndarray, seeds: np.ndarray) -> dict[int, DamageError]:
    """Returns the error of each row that cannot be read, by its position in `indices`."""
    try:
        source.read(indices, seeds)
    except DamageError as error:
        if len(indices) == 1:
            return {0: error}
    else:
        return {}
    half = len(indices) // 2
    later = damaged_rows(source, indices[half:], seeds[half:])
    return damaged_rows(source, indices[:half], seeds[:half]) | {
        half + position: error for position, error in later.items()
    }
