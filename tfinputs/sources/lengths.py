"""Numbers that are measured once for every example, above all lengths for buckets and packing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfinputs import hashing
from tfinputs._process import parallel_map, progress
from tfinputs.errors import ConfigError, DamageError
from tfinputs.resources import thread_count
from tfinputs.sources.base import Source, index_batches, load, require_feature
from tfinputs.sources.damage import damaged_rows
from tfinputs.spec import Arrays, length_key
from tfinputs.storage import cache


def row_lengths(source: Source, batch: Arrays, name: str) -> np.ndarray:
    """Returns the real size of each row's first axis in a decoded batch."""
    rows, fixed = len(batch[name]), source.spec[name].shape[0]
    if fixed is not None:
        return np.full(rows, fixed, np.int32)
    return batch[length_key(name)].reshape(rows, -1)[:, 0]


def scan(
    source: Source, what: str, numbers: Callable[[np.ndarray], np.ndarray], width: int, key: Any
) -> np.ndarray:
    """Returns `numbers(indices)` for all examples: `width` for each, or -1 where it is damaged.

    The result is cached under `key` and the source's identity, if it has one.
    """

    def build() -> Arrays:
        found = np.full((len(source), width), -1, np.int32)
        return {"numbers": _completed(source, what, numbers, found)}

    if (identity := source.cache_identity()) is None:
        return build()["numbers"]
    found = cache.cached_arrays(source.traits.resources, "scan-v1", [identity, key], build)[
        "numbers"
    ]
    # What looked like damage to an earlier job may have been a fault of its disk or network.
    return _completed(source, what, numbers, found)


def _completed(
    source: Source, what: str, numbers: Callable[[np.ndarray], np.ndarray], found: np.ndarray
) -> np.ndarray:
    """Returns `found` with its rows of -1 filled in, where their examples can be read."""
    missing = np.flatnonzero(found[:, 0] < 0)
    if not len(missing):
        return found
    found = found.copy()

    def fill(positions: np.ndarray) -> None:
        indices = missing[positions]
        try:
            found[indices] = numbers(indices)
        except DamageError:
            damaged = damaged_rows(source, indices, hashing.fold(0, indices))
            if len(readable := np.delete(indices, list(damaged))):
                found[readable] = numbers(readable)
        bar.update(len(indices))

    with progress(what, len(missing)) as bar:
        parallel_map(fill, index_batches(len(missing)), thread_count(source.traits.resources))
    return found


def measure(source: Source, names: Sequence[str], *, skip_damage: bool = False) -> np.ndarray:
    """Returns the first axis of each feature of each example, as (examples, features).

    With `skip_damage`, a damaged example has lengths of -1.
    """
    names = tuple(names)
    for name in names:
        if not require_feature(source, name, "Bucketing or packing").shape:
            raise ConfigError(f"The feature {name!r} is a scalar and has no length. Name another.")
    known = vars(source).setdefault("_measured_lengths", {})
    if names not in known or (known[names] < 0).any():
        narrow = source.narrowed(names)

        def lengths(indices: np.ndarray) -> np.ndarray:
            batch = load(narrow, indices, hashing.fold(0, indices))
            return np.stack([row_lengths(narrow, batch, name) for name in names], axis=1)

        known[names] = scan(narrow, "Measuring lengths", lengths, len(names), ["lengths", names])
    damaged = np.flatnonzero(known[names][:, 0] < 0)[:1]
    if len(damaged) and not skip_damage:
        source.read(damaged, hashing.fold(0, damaged))  # Raises, with the place and the cause.
        raise DamageError(f"Example {damaged[0]} of {source} could not be measured.")
    return known[names]
