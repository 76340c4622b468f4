"""Small pieces of a TensorFlow graph that works on batches: checks, shapes and dry runs."""

from __future__ import annotations

from typing import Any

from tfinputs._tf import check, tf

DRY_RUN = "tfinputs_check"  # The name of a graph that is traced for its errors and shapes only.


def in_dry_run() -> bool:
    """Returns whether the current graph will never run.

    Then no loop or function may be built, since that would start TensorFlow's devices, and the
    user could no longer set up a strategy or a TPU.
    """
    return getattr(tf.compat.v1.get_default_graph(), "name", None) == DRY_RUN


def checked(value: tf.Tensor, condition: tf.Tensor, *message: str | tf.Tensor) -> tf.Tensor:
    """Returns `value`, which cannot be had unless `condition` holds."""
    with tf.control_dependencies([check(condition, *message)]):
        return tf.identity(value)


def first(values: tf.Tensor, wrong: tf.Tensor) -> tf.Tensor:
    """Returns the value of the first row that is `wrong`, for a message."""
    # One more row, since there may be none.
    wrong = tf.concat([wrong, [True]], 0)
    return tf.gather(tf.concat([values, tf.zeros([1], values.dtype)], 0), tf.argmax(wrong))


def row_count(value: tf.Tensor) -> int | tf.Tensor:
    return sizes_of(value)[0]


def sizes_of(value: tf.Tensor) -> list[Any]:
    """Returns a shape as ints where it is static, and as scalar tensors elsewhere."""
    static = value.shape.as_list()
    dynamic = tf.unstack(tf.shape(value)) if None in static else static
    return [dynamic[axis] if size is None else size for axis, size in enumerate(static)]
