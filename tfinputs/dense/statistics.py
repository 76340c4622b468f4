"""The mean, spread and range of a feature, gathered from its batches."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tfinputs.dense.arrays import real_places
from tfinputs.errors import ConfigError, DataError
from tfinputs.spec import Spec, valid_key


@dataclasses.dataclass(frozen=True, eq=False)
class Statistics:
    """Of each place on a feature's last axis; of all its values if that axis varies or is absent.

    Padding and NaN are left out. `count` is int64, and the others are float32.
    """

    mean: np.ndarray
    std: np.ndarray
    min: np.ndarray
    max: np.ndarray
    count: np.ndarray


def batch_size(spec: Spec) -> int:
    """Returns the rows to sum at a time. It follows the features alone, as rounding must."""
    row_bytes = sum(2**20 if f.nbytes is None else f.nbytes for f in spec.values())
    return min(max(2**24 // max(row_bytes, 1), 1), 1024)


def _real_values(
    name: str, shape: Sequence[int | None], batch: Mapping[str, np.ndarray]
) -> np.ndarray:
    """Returns the values that are no padding, as rows of the last axis or as one vector."""
    values = batch[name]
    if values.dtype.kind in "OSUc":
        raise ConfigError(f"statistics needs real numbers, but {name!r} is {values.dtype}.")
    valid = batch.get(valid_key(name), np.ones(len(values), bool))
    if valid.shape != values.shape[: valid.ndim]:
        raise ConfigError(f"The ops move the steps of {name!r}. Take its statistics without them.")
    real = real_places(name, [axis for axis, size in enumerate(shape) if size is None], batch)
    real = real & valid.reshape(valid.shape + (1,) * (values.ndim - valid.ndim))
    if shape and shape[-1] is not None and real.shape[-1] == 1:
        return values[np.broadcast_to(real[..., 0], values.shape[:-1])]
    return values[np.broadcast_to(real, values.shape)]


def of_batches(
    batches: Iterable[Mapping[str, np.ndarray]], shapes: Mapping[str, Sequence[int | None]]
) -> dict[str, Statistics]:
    """Returns the statistics of the features that have these `shapes` in one example."""
    # The count, mean, sum of squared deviations, least and greatest value so far.
    sums: dict[str, tuple] = dict.fromkeys(shapes, (0, 0.0, 0.0, np.inf, -np.inf))
    for batch in batches:
        for name, shape in shapes.items():
            values = _real_values(name, shape, batch).astype(np.float64)
            if np.isinf(values).any():
                raise DataError(f"{name!r} holds infinity, so it has no mean. Filter or clip it.")
            count, mean, squares, least, greatest = sums[name]
            more = np.count_nonzero(values == values, axis=0)
            own = np.nansum(values, axis=0) / np.maximum(more, 1)
            # Merged by the means' difference (Chan et al.), as sums of squares would cancel.
            share, gap = more / np.maximum(count + more, 1), own - mean
            sums[name] = (
                count + more,
                mean + gap * share,
                squares + np.nansum((values - own) ** 2, axis=0) + gap**2 * count * share,
                np.fmin(least, np.fmin.reduce(values, axis=0, initial=np.inf)),
                np.fmax(greatest, np.fmax.reduce(values, axis=0, initial=-np.inf)),
            )
    found = {}
    for name, (count, mean, squares, least, greatest) in sums.items():
        figures = mean, np.sqrt(squares / np.maximum(count, 1)), least, greatest
        rounded = [np.where(count, figure, np.nan).astype(np.float32)[()] for figure in figures]
        found[name] = Statistics(*rounded, count=np.asarray(count, np.int64)[()])  # type: ignore[misc]
    return found
