"""Finds which rows of a failed read are the damaged ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn, TypeVar

import numpy as np

from tfinputs import hashing
from tfinputs.errors import DamageError
from tfinputs.sources import base
from tfinputs.sources.base import Source
from tfinputs.sources.wrapper import decoding_in_read
from tfinputs.spec import Arrays

T = TypeVar("T")


def loader(source: Source) -> Callable[[np.ndarray], Arrays]:
    """Returns a function from indices to a decoded batch. A row that fails to decode is damage."""
    source = decoding_in_read(source, skipping=True)
    return lambda indices: base.load(source, indices, hashing.fold(0, indices))


def bisected(
    read: Callable[[np.ndarray], T], indices: np.ndarray
) -> list[tuple[np.ndarray, T | DamageError]]:
    """Returns runs of `indices` with what `read` gives, and each damaged one with its error."""
    try:
        return [(indices, read(indices))]
    except DamageError as error:
        if len(indices) == 1:
            return [(indices, error)]
    return [part for half in np.array_split(indices, 2) for part in bisected(read, half)]


def damaged_rows(source: Source, indices: np.ndarray, seeds: np.ndarray) -> dict[int, DamageError]:
    """Returns the error of each row that cannot be read, by its position in `indices`."""
    parts = bisected(lambda at: len(source.read(indices[at], seeds[at])), np.arange(len(indices)))
    return {int(at[0]): error for at, error in parts if isinstance(error, DamageError)}


def raise_damage(source: Source, damaged: np.ndarray) -> NoReturn:
    """Raises the error of the first of the examples that a scan found `damaged`."""
    loader(source)(damaged[:1])  # Raises, with the place and the cause.
    raise DamageError(
        f"Example {damaged[0]} of {source} could not be read when the source was scanned. Start "
        "the job again, or pass on_error='skip' to InputFn."
    )
