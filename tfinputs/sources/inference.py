"""Examples that users' Python code returns: their spec, from samples, and their dense batches."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs import hashing
from tfinputs.dense.arrays import stack, zeros
from tfinputs.errors import ConfigError, DataError
from tfinputs.spec import STRING, Arrays, Feature, Spec, as_dtype, check_name, dtype_name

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
    objects = np.asarray(values, object)  # NumPy's own string types would cut trailing zero bytes.
    return np.fromiter(map(_encoded, objects.flat), object, objects.size).reshape(objects.shape)


def unmasked(array: np.ndarray) -> np.ndarray:
    """Returns a plain array with NaN for masked values. Raises ValueError if it can hold no NaN."""
    if array.dtype.names and isinstance(array, np.ma.MaskedArray):
        fields = np.array(array)
        for name in array.dtype.names:
            fields[name] = unmasked(array[name])
        return fields
    if not np.ma.is_masked(array):
        return np.asarray(array)
    if array.dtype.kind not in "fc":
        raise ValueError(
            f"it has masked values, which {array.dtype} cannot mark; choose a value for them with "
            ".filled(value), or NaN with .astype(float)"
        )
    return np.ma.filled(array, np.nan)


def as_array(value: Any) -> np.ndarray:
    """Like `np.asarray`, but keeps as objects what that would change or refuse."""
    if not isinstance(value, (list, tuple)):
        return unmasked(np.asanyarray(value))
    first = value
    while isinstance(first, (list, tuple)) and first:
        first = first[0]
    if isinstance(first, np.ndarray) or np.ma.MaskedArray in map(type, value):
        value = list(map(as_array, value))  # Row by row, since stacking would drop their masks.
    try:
        # NumPy would pad text to the longest, drop its trailing zeros, and turn numbers into it.
        array = np.array(value, object if isinstance(first, (str, bytes)) else None)
        return np.array(value, object) if array.dtype.kind in "SU" else array
    except ValueError:  # Rows of several shapes.
        return np.fromiter(value, object, len(value))


def as_feature(name: str, value: Any, where: Callable[[], str]) -> np.ndarray:
    """Returns one example's value as an array of numbers or of `bytes`."""
    try:
        array = as_array(value)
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


def flattened(example: Any, where: Callable[[], str], names: Sequence[str] = ()) -> Arrays:
    """Returns an example as a flat dict of copies, as user code may fill its buffers again.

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
            flat[name] = as_feature(name, value, where).copy()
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


def common_shape(shapes: Iterable[tuple[int | None, ...]]) -> list[int | None]:
    """Returns the shape that `shapes`, which are of one rank, all fit."""
    return [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]


def common_feature(name: str, rows: Sequence[np.ndarray], owner: str) -> Feature:
    """Returns the narrowest feature that all `rows` fit: axes that vary become None."""
    dtypes = {row.dtype for row in rows if row.size} or {rows[0].dtype}  # `[]` has no real dtype.
    shapes = {row.shape for row in rows}
    if len(set(map(len, shapes))) > 1 or (STRING in dtypes and len(dtypes) > 1):
        kinds = [f"{dtype_name(row.dtype)} {row.shape}" for row in rows]
        raise DataError(
            f"{owner}: the feature {name!r} has no single rank and type; examples include "
            f"{min(kinds)} and {max(kinds)}. Make them agree."
        )
    return Feature(common_shape(shapes), as_dtype(np.result_type(*dtypes)))


def _fitted(array: np.ndarray, feature: Feature, exact: bool) -> np.ndarray | None:
    """Returns `array` in the feature's dtype, or None if its shape or values do not fit."""
    if array.shape != feature.shape:
        sizes = zip(feature.shape, array.shape, strict=False)
        if array.ndim != len(feature.shape) or any(want not in (None, got) for want, got in sizes):
            return None
    if array.dtype == feature.dtype or not array.size:
        return array
    if STRING in (array.dtype, feature.dtype) or array.dtype.kind == "c" != feature.dtype.kind:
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
