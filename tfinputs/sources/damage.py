"""Finds which rows of a failed read are the damaged ones."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from tfinputs.errors import DamageError
from tfinputs.sources.base import Source


@contextlib.contextmanager
def needing_every_row(action: str) -> Iterator[None]:
    """Corrects the advice in errors of a scan that runs before any InputFn could skip a row."""
    try:
        yield
    except DamageError as error:
        cause = str(error).replace(", or pass on_error='skip' to InputFn", "")
        raise DamageError(
            f"{cause} {action} needs every example. To go on without the damaged ones, leave them "
            "out first with source.select; an InputFn with on_error='skip' lists them in `skipped` "
            "once it has evaluated the source."
        ) from None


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
