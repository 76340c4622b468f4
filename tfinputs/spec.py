"""What a feature looks like, and how rows of varying shape become one dense batch."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs.errors import ConfigError, check_choice, check_int, choices

MASK = "_mask"
STRING = np.dtype(object)  # Strings are `bytes` in arrays of objects, as TensorFlow gives them.

Arrays = dict[str, np.ndarray]
Batch = dict[str, Any]  # Of tf.Tensor.


@dataclasses.dataclass(frozen=True, init=False)
class Feature:
    """The shape and NumPy dtype of one example's feature. None marks an axis that varies.

    `encoding` is for a `TFRecords` schema, where it says that the stored bytes are the array's
    memory ("raw") or a JPEG or PNG ("image").
    """

    shape: tuple[int | None, ...]
    dtype: np.dtype
    encoding: str | None = None

    def __init__(
        self, shape: Sequence[int | None], dtype: Any, *, encoding: str | None = None
    ) -> None:
        if not isinstance(shape, Sequence) or isinstance(shape, str):
            raise ConfigError(f"A feature's shape is {shape!r}; give a tuple, () for a scalar.")
        sizes = tuple(
            None if size in (None, -1) else check_int(f"An axis of {shape}", size, least=0)
            for size in shape
        )
        if encoding is not None:
            check_choice("A feature's encoding", encoding, ("raw", "image"))
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", as_dtype(dtype))
        object.__setattr__(self, "encoding", encoding)

    @property
    def nbytes(self) -> int | None:
        """The bytes of one example, or None if that varies, as it does for strings."""
        if None in self.shape or self.dtype == STRING:
            return None
        return math.prod(size or 0 for size in self.shape) * self.dtype.itemsize

    def __repr__(self) -> str:
        encoding = f", encoding={self.encoding!r}" if self.encoding else ""
        return f"Feature({self.shape}, {dtype_name(self.dtype)!r}{encoding})"


Spec = dict[str, Feature]


def as_dtype(dtype: Any) -> np.dtype:
    """Returns a native-order NumPy dtype for a name, a NumPy dtype or a TensorFlow dtype."""
    dtype = getattr(dtype, "as_numpy_dtype", dtype)
    if isinstance(dtype, str) and dtype == "string":
        return STRING
    if isinstance(dtype, str) and dtype == "bfloat16":
        import ml_dtypes  # Comes with TensorFlow.

        return np.dtype(ml_dtypes.bfloat16)
    try:
        found = np.dtype(dtype)
    except TypeError:
        known = ["bool", "string", "uint8", "int32", "int64", "bfloat16", "float32", "float64"]
        raise ConfigError(f"{dtype!r} is not a dtype. {choices(str(dtype), known)}") from None
    if found.kind in "SUOT":
        return STRING
    return np.dtype(found.name) if found.kind in "biufc" else found


def dtype_name(dtype: np.dtype) -> str:
    return "string" if dtype == STRING else dtype.name


def length_key(name: str) -> str:
    """Returns the name of the feature that holds the real sizes of the padded feature `name`."""
    return f"_length_{name}"


def varying_axes(feature: Feature) -> list[int]:
    return [axis for axis, size in enumerate(feature.shape) if size is None]


def with_lengths(spec: Mapping[str, Feature]) -> Spec:
    """Returns the spec of a dense batch's rows: `spec` and the lengths of what varies.

    A length is an int32 scalar for one varying axis, and a vector for several.
    """
    dense = dict(spec)
    for name, feature in spec.items():
        if count := len(varying_axes(feature)):
            dense[length_key(name)] = Feature(() if count == 1 else (count,), np.int32)
    return dense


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
    rows = []
    for row, sizes in zip(batch[name], batch[length_key(name)].reshape(-1, len(axes)), strict=True):
        real = dict(zip(axes, sizes.tolist(), strict=True))
        rows.append(row[tuple(slice(real.get(axis)) for axis in range(row.ndim))])
    return rows


def join(parts: Sequence[Arrays]) -> Arrays:
    """Returns dense batches one after another, padded to the largest."""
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
            sizes = dict(zip(axes, longest.tolist(), strict=True))
            cuts = (slice(sizes.get(axis)) for axis in range(len(feature.shape)))
            batch[name] = batch[name][(slice(None), *cuts)]
    return batch


def check_name(name: object, owner: str) -> None:
    """Raises unless `name` may name a user's feature."""
    if not isinstance(name, str) or not name or name.startswith("_"):
        raise ConfigError(
            f"{owner} has a feature named {name!r}. Names are non-empty strings, and those that "
            "start with '_' are reserved; give it another name."
        )
