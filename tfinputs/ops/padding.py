"""The real sizes of padded features, and loops over rows for what cannot be done in one piece."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tfinputs._tf import tf
from tfinputs.errors import ConfigError
from tfinputs.ops.base import rehearsing, sizes_of
from tfinputs.spec import Batch, length_key

Sizes = dict[int, Any]  # From an axis of the batch to an int32 tensor: each row's size along it.

# Once a padded feature has a static shape, only this note on its lengths says which axes they mean.
_AXES = "_tfinputs_axes"


def real_sizes(batch: Batch, key: str) -> Sizes:
    """Returns the real size of each row along each padded axis of a feature."""
    if (lengths := batch.get(length_key(key))) is None:
        return {}
    shape = batch[key].shape
    columns = [lengths] if lengths.shape.rank == 1 else tf.unstack(lengths, axis=1)
    axes = getattr(lengths, _AXES, [axis for axis in range(1, shape.rank) if shape[axis] is None])
    if len(axes) != len(columns):
        axes = range(1, len(columns) + 1)
    if axes[-1] >= shape.rank:
        raise ConfigError(
            f"{length_key(key)!r} does not fit {key!r}, which now has the shape {shape}. The op "
            "that changed the shape must also change or remove the lengths."
        )
    return dict(zip(axes, columns, strict=True))


def put(batch: Batch, key: str, value: tf.Tensor, sizes: Mapping[int, tf.Tensor]) -> Batch:
    """Returns `batch` with a feature and its lengths replaced."""
    batch = {**batch, key: value}
    batch.pop(length_key(key), None)
    if axes := sorted(sizes):
        columns = [sizes[axis] for axis in axes]
        lengths = tf.identity(columns[0]) if len(axes) == 1 else tf.stack(columns, axis=1)
        setattr(lengths, _AXES, axes)
        batch[length_key(key)] = lengths
    return batch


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
