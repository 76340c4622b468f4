"""The loop over a batch's rows, for work that TensorFlow cannot do on a whole batch at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tfinputs._tf import tf
from tfinputs.dense.graph import in_dry_run
from tfinputs.dense.tensors import Padded, padded_to

# A row in progress may hold far more than its result, such as a whole photo for a small crop. So
# their number is fixed, and does not follow the cores.
_ROWS_IN_PROGRESS = 8


def stack_rows(
    function: Callable[[tf.Tensor], tf.Tensor], rows: Any, dtype: Any, shape: Sequence[Any]
) -> tf.Tensor:
    """Returns `function(row number)` for each of `rows`, stacked.

    All results have `shape`, whose sizes are ints or scalar tensors.
    """
    (array,) = _loop(lambda row: [function(row)], rows, [dtype])
    return _stacked(array, rows, dtype, shape)


def map_rows(
    function: Callable[[tf.Tensor], Sequence[tf.Tensor]], rows: Any, results: Sequence[Any]
) -> list[Padded]:
    """Returns the results of `function(row number)` for each of `rows`, padded and measured.

    `results` has a `Feature` or a `tf.TensorSpec` for each. None marks an axis that varies.
    """
    varying = [place for place, result in enumerate(results) if None in tuple(result.shape)]

    def measured(row: tf.Tensor) -> list[tf.Tensor]:
        values = function(row)
        return [*values, *(tf.shape(values[place]) for place in varying)]

    dtypes = [result.dtype for result in results] + [tf.int32] * len(varying)
    arrays = _loop(measured, rows, dtypes)
    measures = dict(zip(varying, arrays[len(results) :], strict=True))
    return [_padded(arrays[i], measures.get(i), rows, result) for i, result in enumerate(results)]


def _loop(function: Callable[..., Any], rows: Any, dtypes: Sequence[Any]) -> list[Any]:
    """Returns a TensorArray for each result, or in eager mode a list."""
    if tf.executing_eagerly():  # An eager TensorArray is slow, and logs a stack when a row fails.
        done = [function(row) for row in range(int(rows))]
        return [[row[place] for row in done] for place in range(len(dtypes))]

    def step(row: tf.Tensor, arrays: list[tf.TensorArray]) -> tuple[tf.Tensor, list[Any]]:
        results = zip(arrays, function(row), strict=True)
        return row + 1, [array.write(row, result) for array, result in results]

    arrays = [tf.TensorArray(tf.as_dtype(dtype), size=rows, infer_shape=False) for dtype in dtypes]
    if in_dry_run():
        return arrays
    return tf.while_loop(
        lambda row, _: row < rows, step, (0, arrays), parallel_iterations=_ROWS_IN_PROGRESS
    )[1]


def _stacked(array: Any, rows: Any, dtype: Any, shape: Sequence[Any]) -> tf.Tensor:
    stack = (lambda: tf.stack(array)) if tf.executing_eagerly() else array.stack
    if in_dry_run() or (isinstance(rows, int) and rows):
        result = stack()
    else:  # TensorFlow cannot stack no rows, as it takes their shape from the first.
        result = tf.cond(tf.greater(rows, 0), stack, lambda: tf.zeros([0, *shape], dtype))
    result.set_shape([size if isinstance(size, int) else None for size in (rows, *shape)])
    return result


def _padded(array: Any, measures: Any, rows: Any, result: Any) -> Padded:
    """Returns a loop's rows as the `result` of `map_rows`. `measures` has the shape of each."""
    shape, read = tuple(result.shape), array.__getitem__ if tf.executing_eagerly() else array.read
    if measures is None:
        return Padded(_stacked(array, rows, result.dtype, shape), shape)
    axes = [axis for axis, size in enumerate(shape) if size is None]
    sizes = tf.gather(_stacked(measures, rows, tf.int32, [len(shape)]), axes, axis=1)
    longest = dict(zip(axes, tf.unstack(tf.maximum(tf.reduce_max(sizes, 0), 0)), strict=True))

    def pad(row: tf.Tensor) -> tf.Tensor:
        return padded_to(tf.ensure_shape(read(row), shape), longest)

    largest = [longest.get(axis, size) for axis, size in enumerate(shape)]
    return Padded(stack_rows(pad, rows, result.dtype, largest), shape, sizes)
