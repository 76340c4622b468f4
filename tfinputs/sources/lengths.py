"""The length of every example, measured once, for buckets and packing."""

from __future__ import annotations

from collections.abc import Sequence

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


def _scan(source: Source, names: Sequence[str]) -> Arrays:
    source = source._only(names)
    found = np.full((len(source), len(names)), -1, np.int32)

    def fill(indices: np.ndarray) -> None:
        batch = load(source, indices, hashing.fold(0, indices))
        found[indices] = np.stack([row_lengths(source, batch, name) for name in names], axis=1)

    def fill_sound_rows(indices: np.ndarray) -> None:
        try:
            fill(indices)
        except DamageError:
            damaged = damaged_rows(source, indices, hashing.fold(0, indices))
            if len(sound := np.delete(indices, list(damaged))):
                fill(sound)
        bar.update(len(indices))

    with progress("Measuring lengths", len(source)) as bar:
        parallel_map(fill_sound_rows, index_batches(len(source)), thread_count(source._resources))
    return {"lengths": found}


def measure(source: Source, names: Sequence[str], *, skip_damage: bool = False) -> np.ndarray:
    """Returns the first axis of each feature of each example, as (examples, features).

    With `skip_damage`, a damaged example has lengths of -1.
    """
    names = tuple(names)
    for name in names:
        if not require_feature(source, name, "Bucketing or packing").shape:
            raise ConfigError(f"The feature {name!r} is a scalar and has no length. Name another.")
    known = vars(source).setdefault("_measured_lengths", {})
    if names not in known:
        if (identity := source._identity()) is None:
            known[names] = _scan(source, names)["lengths"]
        else:
            known[names] = cache.cached_arrays(
                source._resources, "lengths-v1", [identity, names], lambda: _scan(source, names)
            )["lengths"]
    damaged = np.flatnonzero(known[names][:, 0] < 0)[:1]
    if len(damaged) and not skip_damage:
        source.read(damaged, hashing.fold(0, damaged))  # Raises, with the place and the cause.
        raise DamageError(f"Example {damaged[0]} of {source._describe()} could not be measured.")
    return known[names]
