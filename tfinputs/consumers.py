"""A dataset as Keras wants it, and as NumPy arrays for JAX and PyTorch."""

from __future__ import annotations

import contextlib
import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tfinputs._process import log, release
from tfinputs._tf import as_error, tf
from tfinputs.errors import ConfigError, Error
from tfinputs.finish import names, pick
from tfinputs.spec import MASK

Keys = str | Sequence[str] | None

# Each launcher's count of processes. SLURM_NTASKS is also set for a batch script's lone process.
_PROCESS_COUNTS = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")


def for_keras(element: Any, label: Keys, x: Keys, y: Keys, weight: float, targets: bool) -> Any:
    """Returns an element as x, (x, y) or (x, y, weight), with `weight` on each real row."""
    features = dict(element if label is None else element[0])
    mask = features.pop(MASK, None)
    if x is None:
        x = [name for name in features if not name.startswith("_")]
        x = [name for name in x if y is None or name not in names(y)] or x
        x = x[0] if len(x) == 1 else x
    if label is not None:
        features.update({label: element[1]} if isinstance(label, str) else element[1])
    inputs = pick(features, x, "x")
    y = y or label
    if not targets:
        return inputs
    if y is None:
        if mask is None:
            return inputs
        raise ConfigError(
            "Keras takes the weights that hide padding rows only beside a target. Give `label`, or "
            "keras(y=...), which may name the input; to predict, use keras(mode='infer')."
        )
    if mask is None:
        return inputs, pick(features, y, "y")
    return inputs, pick(features, y, "y"), tf.cast(mask, tf.float32) * weight


def warn_if_one_of_many() -> None:
    """Warns when a launcher has started several processes, which would all read alike."""
    for variable in _PROCESS_COUNTS:
        if (count := os.environ.get(variable, "")).isdigit():
            if int(count) > 1:
                warnings.warn(
                    f"{variable} is {count}, but numpy() was given no shard, so all processes get "
                    "the same batches. Pass shard=(rank, world size), or (0, 1) if that is meant.",
                    stacklevel=3,
                )
            return


def leave_gpus_alone() -> None:
    """Hides the GPUs from TensorFlow, which would take all their memory, unless it has started."""
    if tf.config.get_visible_devices("GPU"):
        with contextlib.suppress(RuntimeError):  # Started: the program uses them on purpose.
            tf.config.set_visible_devices([], "GPU")
            log.warning(
                "numpy() has hidden the GPUs from TensorFlow, to leave their memory to JAX or "
                "PyTorch. To keep them, call tf.config.list_logical_devices() first."
            )


def _from_session(graph: tf.Graph, dataset: tf.data.Dataset) -> Iterator[Any]:
    with graph.as_default():
        iterator = tf.compat.v1.data.make_initializable_iterator(dataset)
        element, tables = iterator.get_next(), tf.compat.v1.tables_initializer()
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
    with contextlib.closing(tf.compat.v1.Session(graph=graph, config=config)) as session:
        session.run([tables, iterator.initializer])
        fetch = session.make_callable(element)
        with contextlib.suppress(tf.errors.OutOfRangeError):
            while True:
                yield fetch()


def numpy_batches(
    build: Callable[[], tuple[tf.data.Dataset, Any]], devices: int | None
) -> Iterator[Any]:
    """Returns an iterator over `build()`'s dataset, in eager or graph mode, with our own errors.

    `build` also returns the reader, if any, whose `error` is the exception behind a failure.
    """
    leave_gpus_alone()
    if tf.executing_eagerly():
        with tf.device("CPU"):
            dataset, reader = build()
            held = [dataset.as_numpy_iterator()]
    else:
        with tf.Graph().as_default() as graph:
            dataset, reader = build()
        held = [_from_session(graph, dataset)]

    def split(array: Any) -> Any:
        return array.reshape(devices, len(array) // (devices or 1), *array.shape[1:])

    def iterate() -> Iterator[Any]:
        try:
            while (batch := next(held[0], None)) is not None:
                yield batch if devices is None else tf.nest.map_structure(split, batch)
        except (tf.errors.OpError, UnicodeDecodeError) as failure:
            error: Error = as_error(failure)
            original = getattr(reader, "error", None)
            if original is not None and str(original) == str(error):
                error = original
        else:
            release(held)
            return
        release(held)
        raise error

    batches = iterate()
    weakref.finalize(batches, release, held).atexit = False
    return batches
