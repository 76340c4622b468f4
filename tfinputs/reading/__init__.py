"""The ways of reading. Each yields batches of stored features, with their seeds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfinputs._tf import call_python, check, plain, tf

Start = int | Callable[[], int]  # A first step, or a function that gives it for each new iterator.


def starting(
    start_step: Start,
    numbers: Callable[[int], Sequence[int]],
    build: Callable[[Any], tf.data.Dataset],
) -> tf.data.Dataset:
    """Returns `build(numbers(step))`, where the step may be known only once iteration begins."""
    if not callable(start_step):
        return build(numbers(start_step))

    def ask() -> np.ndarray:
        return np.array(numbers(start_step()), np.int64)

    asked = tf.data.Dataset.range(1).map(plain(lambda _: call_python(ask, [], tf.int64)))
    return asked.flat_map(plain(lambda given: build(tf.ensure_shape(given, [None]))))


def stop_at_first_error(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Returns a dataset whose iterator, once it has failed, fails for good.

    tf.data itself goes on with the next element, so a loop that catches the error would lose
    batches, and its steps would no longer be the pipeline's.
    """

    def in_turn(expected: tf.Tensor, numbered: tuple[tf.Tensor, Any]) -> Any:
        message = (
            "An earlier batch of this iterator failed, and going on would leave it out. Make a new "
            "iterator with InputFn.resume, or use InputFn.numpy, which tries the same step again."
        )
        with tf.control_dependencies([check(tf.equal(numbered[0], expected), message)]):
            return expected + 1, numbered[1]

    # `enumerate` counts the elements that fail too.
    return dataset.enumerate().scan(np.int64(0), plain(in_turn))


def stacked(element: Any, count: Any, rows: int) -> Any:
    """Returns the `count` batches of `rows` rows that stand end to end, along a new first axis."""
    return tf.nest.map_structure(lambda x: tf.reshape(x, [count, rows, *x.shape[1:]]), element)


def slices(groups: tf.data.Dataset) -> tf.data.Dataset:
    """Returns the batches of endless `stacked` groups. Unlike `unbatch`, it copies nothing."""

    def split(*element: Any) -> tf.data.Dataset:  # tf.data spreads a tuple over the arguments.
        return tf.data.Dataset.from_tensor_slices(element if len(element) > 1 else element[0])

    endless = tf.data.experimental.assert_cardinality(-1)
    return groups.flat_map(plain(split)).apply(endless)


def with_options(
    dataset: tf.data.Dataset, threads: int, per_op: int, *, divided: bool
) -> tf.data.Dataset:
    """Returns `dataset` with threads of its own, of which one kernel may use `per_op`.

    A `divided` dataset is one caller's share of the batches.
    """
    options = tf.data.Options()
    # A share must not be sharded again. Whole global batches, which Keras distributes by itself,
    # are the same on every worker, so each worker can keep its own rows of them.
    policy = tf.data.experimental.AutoShardPolicy
    options.experimental_distribute.auto_shard_policy = policy.OFF if divided else policy.DATA
    # Reads block, and on TensorFlow's shared threads they would hold up the model's ops.
    options.threading.private_threadpool_size = threads
    options.threading.max_intra_op_parallelism = per_op
    options.autotune.enabled = False  # It has nothing to tune, and reads the clock for every row.
    # An autotuned prefetch grows until it holds half of the machine's memory.
    options.experimental_optimization.inject_prefetch = False
    return dataset.with_options(options)
