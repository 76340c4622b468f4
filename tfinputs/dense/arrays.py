"""Pads and unpads dense batches in NumPy. `tensors.py` does so in TensorFlow."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs.spec import STRING, Arrays, Feature, length_key, varying_axes


def zeros(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Returns padding: zeros, or empty strings."""
    return np.full(shape, b"", STRING) if dtype == STRING else np.zeros(shape, dtype)


def stack(name: str, feature: Feature, rows: Sequence[Any]) -> Arrays:
    """Returns `rows`, which fit `feature`, as one padded array and, if it varies, its lengths."""
    axes = varying_axes(feature)
    if not axes:
        return {name: np.array(rows, feature.dtype).reshape(len(rows), *feature.shape)}
    shapes = np.array([row.shape for row in rows], np.int32).reshape(-1, len(feature.shape))
    longest = shapes.max(axis=0, initial=0)
    shape = [longest[axis] if size is None else size for axis, size in enumerate(feature.shape)]
    dense = zeros((len(rows), *shape), feature.dtype)
    for padded, row in zip(dense, rows, strict=True):
        padded[tuple(map(slice, row.shape))] = row
    return {name: dense, length_key(name): shapes[:, axes[0] if len(axes) == 1 else axes]}


def unstack(name: str, feature: Feature, batch: Mapping[str, np.ndarray]) -> list[Any]:
    """Returns the rows of a dense batch's feature without their padding: `stack` undone."""
    axes = varying_axes(feature)
    if not axes:
        return list(batch[name])
    lengths = batch[length_key(name)].reshape(-1, len(axes)).tolist()
    return [row[_real(feature, sizes)] for row, sizes in zip(batch[name], lengths, strict=True)]


def _real(feature: Feature, sizes: Iterable[int]) -> tuple[slice, ...]:
    """Returns the index that cuts a row to `sizes`, one for each axis that varies."""
    rest = iter(sizes)
    return tuple(slice(next(rest) if size is None else None) for size in feature.shape)


def real_places(name: str, axes: Sequence[int], batch: Mapping[str, np.ndarray]) -> np.ndarray:
    """Returns where a feature with these padded `axes` is real, as bools that broadcast to it."""
    values = batch[name]
    real = np.ones((1,) * values.ndim, bool)
    if length_key(name) in batch:
        lengths = batch[length_key(name)].reshape(len(values), -1)
        for axis, sizes in zip(axes, lengths.T, strict=False):
            places = np.arange(values.shape[axis + 1]).reshape(-1, *[1] * (values.ndim - axis - 2))
            real = real & (places < sizes.reshape(-1, *[1] * (values.ndim - 1)))
    return real


def padding_of(name: str, batch: Arrays, spec: Mapping[str, Feature]) -> np.ndarray:
    """Returns where `batch[name]` lies beyond its rows' lengths. `spec` says which axes vary."""
    axes = (varying_axes(spec[name]) if name in spec else ()) or [0]
    real = real_places(name, axes if batch[name].ndim > 1 else (), batch)
    return ~np.broadcast_to(real, batch[name].shape)


def join(parts: Sequence[Arrays]) -> Arrays:
    """Returns dense batches one after another, padded to the largest. One alone is not copied."""
    if len(parts) == 1:
        return parts[0]
    joined = {}
    for name in parts[0]:
        arrays = [part[name] for part in parts]
        shapes = {array.shape[1:] for array in arrays}
        if len(shapes) == 1:
            joined[name] = np.concatenate(arrays)
            continue
        largest = np.max(list(shapes), axis=0)
        joined[name] = zeros((sum(map(len, arrays)), *largest), arrays[0].dtype)
        start = 0
        for array in arrays:
            joined[name][start:][tuple(map(slice, array.shape))] = array
            start += len(array)
    return joined


def trimmed(spec: Mapping[str, Feature], batch: Arrays) -> Arrays:
    """Returns a dense batch padded no further than its own longest rows."""
    batch = dict(batch)
    for name, feature in spec.items():
        if axes := varying_axes(feature):
            longest = batch[length_key(name)].reshape(-1, len(axes)).max(axis=0, initial=0)
            batch[name] = batch[name][(slice(None), *_real(feature, longest))]
    return batch


def split_rows(values: np.ndarray, lengths: np.ndarray, size: int | None = None) -> np.ndarray:
    """Returns `values` cut into rows of `lengths`, padded to `size` or else to the longest."""
    size = int(lengths.max(initial=0)) if size is None else size
    shape = (len(lengths), size, *values.shape[1:])
    if len(values) == len(lengths) * size:
        return values.reshape(shape)
    dense = zeros(shape, values.dtype)
    dense[np.arange(size) < lengths[:, None]] = values
    return dense
