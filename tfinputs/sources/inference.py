"""Examples that users' Python code returns: their spec, from samples, and their dense batches."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs import hashing
from tfinputs.dense.arrays import stack, zeros
from tfinputs.errors import ConfigError, DataError
from tfinputs.spec import STRING, Arrays, Feature, Spec, as_dtype, check_name

SAMPLES = 64


def sample_indices(size: int) -> np.ndarray:
    """Returns the first index, the last, and others spread between at uneven distances."""
    if size <= SAMPLES:
        return np.arange(size)
    edges = np.array([size * i // SAMPLES for i in range(SAMPLES + 1)])
    # Even distances would see only one phase of data that repeats itself.
    indices = edges[:-1] + hashing.randint(edges[:-1], np.diff(edges))
    indices[0], indices[-1] = 0, size - 1
    return indices


def _encoded(value: Any) -> bytes:
    if not isinstance(value, (str, bytes)):
        raise TypeError(f"{type(value).__name__} is neither a number nor a string")
    return value.encode() if isinstance(value, str) else bytes(value)


def as_strings(values: Any) -> np.ndarray:
    """Returns text or bytes, in any nesting of lists and arrays, as an array of `bytes`."""
    objects = np.array(values, object)  # NumPy's own string types would cut trailing zero bytes.
    objects.flat[:] = [_encoded(value) for value in objects.flat]
    return objects


def unmasked(array: np.ndarray) -> np.ndarray:
    """Returns a plain array with NaN for masked values. Raises ValueError if it can hold no NaN."""
    if not np.ma.is_masked(array):
        return np.asarray(array)
    if array.dtype.kind not in "fc":
        raise ValueError(
            f"it has masked values, which {array.dtype} cannot mark; choose a value for them with "
            ".filled(value), or NaN with .astype(float)"
        )
    return np.ma.filled(array, np.nan)


def _as_array(name: str, value: Any, where: Callable[[], str]) -> np.ndarray:
    """Returns a copy, as user code may fill the same buffer again for its next example."""
    try:
        array = np.array(unmasked(value) if isinstance(value, np.ma.MaskedArray) else value)
        if array.ndim > 1 and isinstance(value, (list, tuple)) and _holds_masks(value, array.ndim):
            return np.stack([_as_array(name, row, where) for row in value])
        if array.dtype.kind in "SUOT":
            return as_strings(value)
        if array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16":
            raise TypeError(f"TensorFlow has no type for {array.dtype}")
    except (TypeError, ValueError) as error:
        raise DataError(
            f"{where()}: the feature {name!r} is not an array of numbers or strings ({error}). "
            "Convert it, or leave it out."
        ) from None
    return array


def _holds_masks(rows: Any, rank: int) -> bool:
    """Returns whether nested lists hold masked arrays, whose masks `np.array` would drop."""
    if rank > 1 and isinstance(rows, (list, tuple)):
        return any(_holds_masks(row, rank - 1) for row in rows)
    return isinstance(rows, np.ma.MaskedArray)


def flattened(example: Any, where: Callable[[], str], names: Sequence[str] = ()) -> Arrays:
    """Returns an example as a flat dict of new arrays.

    Nested keys are joined by "/". A tuple's members take `names`, else "0", "1" and so on; a bare
    value takes the first of `names`, else "data".
    """
    if hasattr(example, "_asdict"):
        example = example._asdict()
    if not isinstance(example, Mapping):
        members = example if isinstance(example, tuple) else (example,)
        if names and len(names) != len(members):
            raise DataError(
                f"{where()} has {len(members)} members, but they are named {list(names)}. Give one "
                "name for each."
            )
        default = map(str, range(len(members))) if isinstance(example, tuple) else ["data"]
        example = dict(zip(names or default, members, strict=True))
    flat = {}
    for name, value in example.items():
        if type(value) is np.ndarray and value.dtype.kind in "biufc":  # The usual case, made quick.
            flat[name] = value.copy()
        elif isinstance(value, Mapping):
            flat.update({f"{name}/{key}": array for key, array in flattened(value, where).items()})
        else:
            flat[name] = _as_array(name, value, where)
    return flat


def checksum(example: Arrays) -> int:
    """Returns a CRC of a flat example's values."""
    crc = 0
    for name in sorted(example, key=str):
        array = example[name]
        values = repr(array.tolist()).encode() if array.dtype == STRING else array.tobytes()
        crc = zlib.crc32(values, crc)
    return crc


def declared(features: Mapping[str, Feature], owner: str) -> Spec:
    """Returns a spec that a user gave, checked."""
    for name, feature in features.items():
        check_name(name, owner)
        if not isinstance(feature, Feature):
            raise ConfigError(
                f"{owner}: {name!r} is declared as {feature!r}. Give a tfinputs.Feature."
            )
    return dict(features)


def sketch(example: Arrays) -> Arrays:
    """Returns an example's shapes and types, filled with its least values, in no memory."""
    least = {
        name: zeros((), array.dtype) if array.dtype == STRING or not array.size else array.min()
        for name, array in example.items()
    }
    return {name: np.broadcast_to(least[name], array.shape) for name, array in example.items()}


def infer(samples: Iterable[Arrays], owner: str) -> Spec:
    """Returns the narrowest spec that all `samples` fit. It holds one of them at a time."""
    sketches = list(map(sketch, samples))
    if not sketches or not sketches[0]:
        raise DataError(f"{owner} has no examples, or they have no features. Check the data.")
    for name in sketches[0]:
        check_name(name, owner)
    return {
        name: common_feature(name, [each[name] for each in sketches if name in each], owner)
        for name in sketches[0]
    }


def common_feature(name: str, rows: Sequence[np.ndarray], owner: str) -> Feature:
    """Returns the narrowest feature that all `rows` fit: axes that vary become None."""
    dtypes = {row.dtype for row in rows if row.size} or {rows[0].dtype}  # `[]` has no real dtype.
    shapes = {row.shape for row in rows}
    if len(set(map(len, shapes))) > 1 or (STRING in dtypes and len(dtypes) > 1):
        kinds = sorted({f"{row.dtype} {row.shape}" for row in rows})
        raise DataError(
            f"{owner}: the feature {name!r} has no single rank and type; examples include "
            f"{kinds[0]} and {kinds[-1]}. Make them agree."
        )
    shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]
    return Feature(shape, as_dtype(np.result_type(*dtypes)))


def _fitted(array: np.ndarray, feature: Feature, exact: bool) -> np.ndarray | None:
    """Returns `array` in the feature's dtype, or None if its shape or values do not fit."""
    if array.shape != feature.shape and (
        array.ndim != len(feature.shape)
        or any(
            want not in (None, got) for want, got in zip(feature.shape, array.shape, strict=True)
        )
    ):
        return None
    if array.dtype == feature.dtype or not array.size:
        return array
    if STRING in (array.dtype, feature.dtype):
        return None
    if array.dtype.kind == "c" and feature.dtype.kind != "c":
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(feature.dtype)
        if feature.dtype.kind in "fcV" and not exact:
            fits = np.isfinite(cast) == np.isfinite(array)
        else:
            # Both ways, since NumPy compares a large integer with a float by rounding it.
            fits = (cast == array) & (cast.real.astype(array.real.dtype) == array.real)
            fits |= (cast != cast) & (array != array)
    return cast if fits.all() else None


def dense(
    spec: Spec, examples: Sequence[Arrays], where: Callable[[int], str], *, inferred: bool
) -> Arrays:
    """Returns flat examples as one dense batch, or raises at the first that breaks `spec`.

    Values are rounded to a float type that the user declared, but never to an `inferred` one.
    """
    columns: dict[str, list[np.ndarray]] = {name: [] for name in spec}
    for row, example in enumerate(examples):
        if example.keys() != spec.keys():
            raise DataError(
                f"{where(row)} has the features {sorted(example)}, but {sorted(spec)} are "
                "expected. Return the same features for every example."
            )
        for name, feature in spec.items():
            if (array := _fitted(example[name], feature, inferred)) is None:
                raise DataError(
                    f"{where(row)}: the feature {name!r} is {example[name].dtype} of shape "
                    f"{example[name].shape}, which does not fit {feature.dtype} of shape "
                    f"{feature.shape}, as {'inferred from samples' if inferred else 'declared'}. "
                    "Declare a Feature that holds it, with None for an axis that varies: as "
                    "`features`, or as map's `spec`."
                )
            columns[name].append(array)
    batch = {}
    for name, feature in spec.items():
        rows: Any = columns[name]
        if feature.dtype == STRING and not feature.shape:
            rows = [row.item() for row in rows]  # Or NumPy would nest the arrays.
        batch.update(stack(name, feature, rows))
    return batch
