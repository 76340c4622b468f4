"""Refuses examples that lack their label, whose mark a loss would take for a class."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tfinputs._tf import call_python, tf
from tfinputs.dense.graph import checked
from tfinputs.errors import DataError
from tfinputs.sources import numbering
from tfinputs.sources.base import Source
from tfinputs.spec import Batch
from tfinputs.transform import Guard


def _marks(source: Source, name: str) -> list[int]:
    """Returns the values that may stand for a missing one in an integer feature.

    Only what the data declares counts, since -1 may as well be a real label. Among the classes of
    pixels or tokens it is the usual mark of a place that the loss ignores, so those have none.
    """
    feature = source.spec[name]
    if feature.dtype.kind not in "iu":
        return []
    if feature.missing is not None and len(feature.shape) == 1:
        return [int(feature.missing)]
    limits = np.iinfo(feature.dtype)
    if f"{name}/present" in source.spec:  # TFDS's optional numbers, and its booleans as int8.
        return [limits.min or limits.max, *[-1] * (feature.dtype == np.int8)]
    if feature.dtype.kind == "i" and feature.shape in ((), (1,)):
        with contextlib.suppress(DataError):  # Reading reports a file that cannot be opened.
            classes = numbering.classes_of(source, {}).get(name)
            return [-1] if classes and -1 not in classes else []
    return []


def guard(
    source: Source,
    labels: Sequence[str],
    *,
    ignored: Sequence[int | None] = (),
    is_predicting: Callable[[], bool] | None = None,
) -> Guard:
    """Returns what fails a batch in which one of the `labels` is missing.

    It adds nothing to the graph for a label that cannot be missing.

    Args:
        source: The examples, before the ops.
        labels: The labels' names, after the ops.
        ignored: The values that the loss leaves out.
        is_predicting: Asked when a label is missing, where only then is it known who reads.
    """

    def suspects(decoded: Batch, batch: Batch) -> Iterator[tuple[str, str, int]]:
        """Yields a label, a feature of the source that it is made from, and a mark of that."""
        for label in labels:
            if label in batch and batch[label].dtype not in (tf.string, tf.bool):
                for name in filter(source.spec.__contains__, _made_from(batch[label], decoded)):
                    marks = _marks(source, name)
                    yield from ((label, name, mark) for mark in marks if mark not in ignored)

    def with_checks(decoded: Batch, batch: Batch) -> Batch:
        result = dict(batch)
        for label, name, mark in suspects(decoded, batch):
            value = batch[label]
            marked = missing = _holds(decoded[name], mark)
            if f"{name}/present" in decoded:
                missing &= ~tf.cast(decoded[f"{name}/present"], tf.bool)
            is_sound = ~tf.reduce_any(missing)
            if value is not decoded[name]:  # An op may have replaced the marks, or made new labels.
                is_sound |= tf.reduce_any(marked != _holds(value, mark))
            if is_predicting is not None:
                is_sound = _or_else(is_sound, is_predicting)
            result[label] = checked(
                result[label],
                is_sound,
                f"The label {label!r} is missing in some examples of {source}, where it reads as "
                f"{mark}. Use a split that has labels, or leave those examples out with "
                "source.filter. To predict, give mode='infer'. If your loss is made for that "
                "value, give InputFn(allow_unlabelled=True).",
            )
        return result

    return with_checks


def _made_from(value: tf.Tensor, batch: Batch) -> list[str]:
    """Returns the features of `batch` that `value` is computed from."""
    if tf.executing_eagerly():  # In tf.data's debug mode, there is no graph to tell.
        return list(batch)
    found, waiting = set(), [value]
    while waiting:
        if (tensor := waiting.pop()).name not in found:
            found.add(tensor.name)
            waiting += tensor.op.inputs
    return [name for name, feature in batch.items() if feature.name in found]


def _holds(value: tf.Tensor, mark: int) -> tf.Tensor:
    """Returns, for each row, whether it holds `mark`."""
    # An op may have cast a label to a dtype that cannot hold the mark.
    is_wide = value.dtype.is_integer and value.dtype.min <= mark <= value.dtype.max
    found = tf.equal(value if is_wide else tf.cast(value, tf.float64), mark)
    return found if value.shape.rank == 1 else tf.reduce_any(found, tf.range(1, tf.rank(value)))


def _or_else(condition: tf.Tensor, function: Callable[[], bool]) -> tf.Tensor:
    """Returns `condition or function()`, so that Python is called only where it is false."""
    return tf.cond(condition, lambda: condition, lambda: call_python(function, [], tf.bool))
