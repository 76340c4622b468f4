"""Counts the values of features, for `ops.Lookup`."""

from __future__ import annotations

import collections
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfinputs.errors import ConfigError, DamageError, check_int
from tfinputs.sources import scan
from tfinputs.sources.base import Source, require_feature
from tfinputs.spec import Arrays, Feature, length_key, varying_axes


def vocabulary(source: Source, keys: str | Sequence[str], size: int | None) -> Any:
    """Returns what `Source.vocabulary` does."""
    names = [keys] if isinstance(keys, str) else list(keys)
    size = None if size is None else check_int("size", size)
    for name in names:
        if (feature := require_feature(source, name, "A vocabulary")).dtype.kind not in "Obiu":
            raise ConfigError(
                f"A vocabulary lists strings or integers, but {name!r} is {feature!r}. Name "
                "another feature, or derive one with source.map."
            )
    source = source.for_evaluation().narrowed(names)

    def build() -> Arrays:
        counts: dict[str, collections.Counter[Any]] = {n: collections.Counter() for n in names}
        for _, batch in scan.chunks(source, "Counting values"):
            if isinstance(batch, DamageError):
                raise batch
            for name, counter in counts.items():
                counter.update(_real_values(name, source.spec[name], batch).tolist())
        found = {name: _commonest(counter, size) for name, counter in counts.items()}
        return {"json": np.frombuffer(json.dumps(found).encode(), np.uint8)}

    found = json.loads(scan.cached(source, "vocabulary-v1", build, names, size)["json"].tobytes())
    return found[keys] if isinstance(keys, str) else found


def _real_values(name: str, feature: Feature, batch: Arrays) -> np.ndarray:
    """Returns a feature's values without their padding, as one vector."""
    values, real = batch[name], np.ones(batch[name].shape, bool)
    for column, axis in enumerate(varying_axes(feature)):
        lengths = batch[length_key(name)].reshape(len(values), -1)[:, column]
        along: Any = np.moveaxis(real, (0, axis + 1), (-2, -1))
        along &= np.arange(along.shape[-1]) < lengths[:, None]
    return values[real]


def _commonest(counter: collections.Counter[Any], size: int | None) -> list[Any]:
    # Ties go by value, so that the order of the examples does not matter.
    values = sorted(sorted(counter), key=counter.__getitem__, reverse=True)[:size]
    return [
        v.decode("utf-8", "surrogateescape") if isinstance(v, bytes) else int(v) for v in values
    ]
