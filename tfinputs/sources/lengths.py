"""The length of every example, for buckets and packing."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tfinputs.errors import ConfigError
from tfinputs.sources import scan
from tfinputs.sources.base import Source, require_feature
from tfinputs.spec import Arrays, length_key

LONGEST = 2**28  # The limit on a packed row or a bucket: 90 minutes of sound at 48 kHz.


def row_lengths(source: Source, batch: Arrays, name: str) -> np.ndarray:
    """Returns the real size of each row's first axis in a decoded batch."""
    rows, fixed = len(batch[name]), source.spec[name].shape[0]
    if fixed is not None:
        return np.full(rows, fixed, np.int32)
    return batch[length_key(name)].reshape(rows, -1)[:, 0]


def measure(source: Source, names: Sequence[str]) -> scan.Scanned:
    """Returns the first axis of each feature of each example, as (examples, features)."""
    names = tuple(names)
    for name in names:
        if not require_feature(source, name, "Bucketing or packing").shape:
            raise ConfigError(f"The feature {name!r} is a scalar and has no length. Name another.")
    known = vars(source).setdefault("_measured_lengths", {})
    if names not in known or len(known[names].damaged):
        narrow = source.narrowed(names)
        known[names] = scan.scan(
            narrow,
            "Measuring lengths",
            lambda batch: np.stack([row_lengths(narrow, batch, name) for name in names], axis=1),
            np.zeros(len(names), np.int32),
            key=["lengths", names],
        )
    return known[names]
