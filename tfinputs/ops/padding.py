"""The real sizes of padded features, and loops over rows for what cannot be done in one piece."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tfinputs._tf import tf
from tfinputs.errors import ConfigError
from tfinputs.ops.base import BuiltIn, rehearsing, sizes_of
from tfinputs.ops.notes import note_of, replaced
from tfinputs.spec import Batch, length_key

Sizes = dict[int, Any]  # From an axis of the batch to an int32 tensor: each row's size along it.


def padded_axes(batch: Batch, key: str) -> tuple[int, ...] | None:
    """Returns the axes that a feature's lengths describe, or None if nothing tells which."""
    if (lengths := batch.get(length_key(key))) is None:
        return ()
    if (axes := note_of(batch, key).padded) is not None:
        return axes
    shape, count = batch[key].shape, columns_of(lengths)
    for found in (varying(shape), tuple(range(1, shape.rank or 0))):
        if len(found) == count:
            return found
    return None


def varying(shape: tf.TensorShape) -> tuple[int, ...]:
    return tuple(axis for axis in range(1, shape.rank or 0) if shape[axis] is None)


def columns_of(lengths: tf.Tensor) -> int | None:
    return lengths.shape[1] if lengths.shape.rank == 2 else 1


def real_sizes(batch: Batch, key: str) -> Sizes:
    """Returns the real size of each row along each padded axis of a feature."""
    if (axes := padded_axes(batch, key)) is None:
        raise ConfigError(
            f"Nothing says which axes of {key!r}, of shape {batch[key].shape[1:]}, "
            f"{length_key(key)!r} describes. Make the feature in ops.ApplyPerExample, which pads "
            "and measures it for you, or remove the lengths."
        )
    if not axes:
        return {}
    lengths = tf.cast(batch[length_key(key)], tf.int32)
    columns = tf.unstack(lengths, axis=1) if lengths.shape.rank == 2 else [lengths]
    return dict(zip(axes, columns, strict=True))


def measured_sizes(op: BuiltIn, batch: Batch, key: str) -> Sizes:
    """Returns `real_sizes` to an op that would be wrong if it took padding for values."""
    if note_of(batch, key).unmeasured:
        raise op._refuse(
            f"{key!r} is padded, but an op before has dropped {length_key(key)!r}, so the padding "
            "would be taken for values. Have that op return it too, as in {**batch, ...}."
        )
    return real_sizes(batch, key)


def put(
    batch: Batch, key: str, value: tf.Tensor, sizes: Mapping[int, tf.Tensor], **changes: Any
) -> Batch:
    """Returns `batch` with a feature and its lengths replaced, and `changes` to its note."""
    axes = tuple(sorted(sizes))
    batch = replaced(batch, key, value, padded=axes, **changes)
    batch.pop(length_key(key), None)
    if axes:
        columns = [sizes[axis] for axis in axes]
        batch[length_key(key)] = columns[0] if len(axes) == 1 else tf.stack(columns, axis=1)
    return batch


def refilled(op: BuiltIn, batch: Batch, key: str, value: tf.Tensor, **changes: Any) -> Batch:
    """Returns `batch` with new values for a feature, and the padding as it was."""
    fill = note_of(batch, key).fill or 0
    value = filled(value, measured_sizes(op, batch, key), tf.constant(fill * 1.0, value.dtype))
    return replaced(batch, key, value, fill=fill, **changes)


def filled(value: tf.Tensor, sizes: Sizes, filler: Any = None) -> tf.Tensor:
    """Returns `value` with zeros, or with `filler`, wherever it is padding."""
    if not sizes:
        return value
    shape, real = sizes_of(value), None
    for axis, lengths in sizes.items():
        places = tf.reshape(tf.range(shape[axis]), [-1] + [1] * (len(shape) - axis - 1))
        inside = places < by_row(lengths, len(shape))
        real = inside if real is None else real & inside
    result = tf.where(real, value, tf.zeros([], value.dtype) if filler is None else filler)
    result.set_shape(value.shape)
    return result


def by_row(values: tf.Tensor, rank: int) -> tf.Tensor:
    """Returns one value for each row, shaped to broadcast against a feature of `rank`."""
    return tf.expand_dims(by_row(values, rank - 1), -1) if rank > values.shape.rank else values


def padded_to(value: tf.Tensor, sizes: Mapping[int, Any], filler: Any = None) -> tf.Tensor:
    """Returns `value` with zeros, or `filler`, added up to `sizes` along their axes."""
    shape = sizes_of(value)
    widths = [[0, sizes[axis] - have if axis in sizes else 0] for axis, have in enumerate(shape)]
    filler = tf.zeros([], value.dtype) if filler is None else filler
    result = tf.pad(value, widths, constant_values=filler)
    wanted = [sizes.get(axis, have) for axis, have in enumerate(shape)]
    result.set_shape([size if isinstance(size, int) else None for size in wanted])
    return result


def unpadded(value: tf.Tensor, shape: Sequence[int | None], sizes: tf.Tensor | None) -> tf.Tensor:
    """Returns one row cut to its real `sizes`, one for each None in `shape`."""
    if sizes is None:
        return value
    real = iter(tf.unstack(sizes, shape.count(None)))
    return value[tuple(slice(next(real) if size is None else None) for size in shape)]


def collected(
    function: Callable[[tf.Tensor], Sequence[tf.Tensor]], rows: Any, dtypes: Sequence[Any]
) -> list[tf.TensorArray]:
    """Returns the results of `function(row number)`, in one array for each of `dtypes`."""

    def step(row: tf.Tensor, arrays: list[tf.TensorArray]) -> tuple[tf.Tensor, list[Any]]:
        results = zip(arrays, function(row), strict=True)
        return row + 1, [array.write(row, result) for array, result in results]

    arrays = [tf.TensorArray(dtype, size=rows, infer_shape=False) for dtype in dtypes]
    if rehearsing():
        return arrays
    return tf.while_loop(lambda row, _: row < rows, step, (0, arrays))[1]


def each_row(
    function: Callable[[tf.Tensor], tf.Tensor], rows: Any, dtype: Any, shape: Sequence[Any]
) -> tf.Tensor:
    """Returns the results of `function(row number)`, which all have `shape`, stacked."""
    result = collected(lambda row: [function(row)], rows, [dtype])[0].stack()
    result.set_shape([size if isinstance(size, int) else None for size in (rows, *shape)])
    return result
