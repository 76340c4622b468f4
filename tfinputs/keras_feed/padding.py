"""Refuses a Keras model whose numbers would count padding: whole rows, or the ends of labels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tfinputs._tf import tf
from tfinputs.errors import ConfigError
from tfinputs.spec import Batch, length_key

_MEAN_REDUCTIONS = ("auto", "sum_over_batch_size", "mean")
_ENOUGH_BATCHES = 4
_COUNTS = ("TruePositives", "TrueNegatives", "FalsePositives", "FalseNegatives", "Sum")


def row_weights(weights: tf.Tensor, label: tf.Tensor, model: Any) -> tf.Tensor:
    """Returns a weight for each row, in a shape that Keras can apply to the loss of `label`."""
    rank = label.shape.rank
    weights = tf.reshape(weights, [-1] + [1] * (rank - 1))
    if rank < 2:
        return tf.ensure_shape(weights, label.shape)
    # The IoU metrics flatten their weights, and so need one for each class number. A loss may have
    # reduced the label's last axis, so it otherwise gets none along that axis.
    is_flattened = any(getattr(m, "sparse_y_true", False) for m in _metrics(model, weighted=True))
    axes = rank if is_flattened else rank - 1
    shape = tf.concat([tf.shape(label)[:axes], tf.ones([rank - axes], tf.int32)], 0)
    return tf.ensure_shape(
        tf.broadcast_to(weights, shape), label.shape[:axes] + [1] * (rank - axes)
    )


def check_rows(model: Any, labels: Sequence[tf.TensorSpec], remedy: str) -> None:
    """Raises unless weights can hide padding rows from all that `model.evaluate` reports."""
    if plain := _metrics(model, weighted=False):
        raise ConfigError(
            f"Keras gives no weights to metrics=, so {_name(plain[0])} would count the padding "
            f"rows of this evaluation. Compile it as weighted_metrics=, or {remedy}."
        )
    if (reason := next(_spoiled(model, labels), None)) is not None:
        raise ConfigError(
            f"This evaluation has padding rows, which weights hide only from means and ratios "
            f"over rows (the loss and weighted_metrics=). But {reason}. Change that, or {remedy}."
        )


def check_tokens(model: Any, is_even: bool) -> None:
    """Raises unless `model.evaluate` gives means over the places whose weight is 1."""
    reductions = {getattr(loss, "reduction", "mean") for loss in _losses(model)}
    if plain := _metrics(model, weighted=False):
        fault = f"gives no weights to metrics=. Compile {_name(plain[0])} as weighted_metrics="
    elif odd := sorted(map(str, reductions - {*_MEAN_REDUCTIONS, "sum", "none", None})):
        fault = f"averages reduction={odd[0]!r} over batches. Leave `reduction` out"
    elif _masks_outputs(model) or any(x is not None for x in ignored_classes(model)):
        fault = "averages a masked loss over batches. Leave mask_zero and ignore_class out"
    elif not is_even and _metrics(model, weighted=True):
        fault = "counts each batch's own padding. Fix the length with source.pack or ops.PadOrTrim"
    else:
        return
    raise ConfigError(
        f"This evaluation would not be the mean over the places of weight 1, since Keras {fault}."
    )


def _spoiled(model: Any, labels: Sequence[tf.TensorSpec]) -> Iterator[str]:
    """Yields each reason why the weights of padding rows would not give the exact numbers."""
    for metric in _metrics(model, weighted=True):
        if isinstance(metric, tf.keras.metrics.MeanMetricWrapper):
            metric = metric._fn
        kind = metric if isinstance(metric, str) else type(metric).__name__
        if kind in _COUNTS or getattr(metric, "num_regressors", False):
            yield f"the metric {_name(metric)} depends on a count"
        elif not isinstance(metric, tf.keras.metrics.Metric):
            if _gives_one_number(getattr(metric, "call", metric), model, labels):
                yield f"the metric {_name(metric)} gives one number for a whole batch"
        elif not _is_builtin(type(metric).update_state):
            yield f"the metric {_name(metric)} has an update_state of its own"
    for loss in _losses(model):
        if getattr(loss, "reduction", "mean") not in _MEAN_REDUCTIONS:
            yield f"the loss {_name(loss)} has reduction={loss.reduction!r}"
        if _ignored_class(loss) is not None:
            yield f"the loss {_name(loss)} has an ignore_class, and so is not a mean over rows"
        if _gives_one_number(getattr(loss, "call", loss), model, labels):
            yield f"the loss {_name(loss)} gives one number for a whole batch"
    if _masks_outputs(model):
        yield "the model masks its outputs, so its loss is not a mean over rows"
    for method in ("test_step", "compute_loss", "compute_metrics"):
        if not _is_builtin(getattr(type(model), method)):
            yield f"the model has a {method} of its own"
    for layer in model._flatten_layers():
        # A layer adds such terms only while it runs, so they are looked for in its code.
        used = getattr(getattr(type(layer).call, "__code__", None), "co_names", ())
        if layer.activity_regularizer or {"add_loss", "add_metric", "update_state"} & set(used):
            yield f"the layer {layer.name!r} adds a loss or metric, which gets no weights"


def with_lengths(name: str, features: Batch) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns a label and its lengths. A sequence without any ends before its closing zeros."""
    label = features[name]
    if length_key(name) in features:
        return label, features[length_key(name)]
    rows, width = tf.unstack(tf.shape(label))
    if not label.dtype.is_integer:
        return label, tf.fill([rows], width)
    signs = tf.sign(tf.cast(label, tf.float32))
    ends = tf.reduce_max(tf.where(signs > 0, tf.range(width) + 1, 0), axis=1)
    # A negative value is padding of the user's own, and beside it 0 is a class.
    return label, tf.where(tf.reduce_any(signs < 0) | (ends == tf.reduce_max(ends)), width, ends)


def zero_padded(batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> tuple[bool, bool]:
    """Returns whether zeros pad a label, and whether 0 may also be one of its classes.

    `batches` holds the label and its lengths. It is read until a few batches have shown padding.
    """
    is_padded = is_class = False
    shown = 0
    for label, lengths in batches:
        if label.dtype.kind not in "biuf" or shown == _ENOUGH_BATCHES:
            break
        flat, lengths = label.reshape(len(label), -1), lengths.reshape(len(label), -1)
        # The last value of a row is padding, whichever of its axes is short.
        short = ~np.isin(lengths, label.shape[1:]).all(axis=1)
        if label.size and short.any():
            is_padded, shown = is_padded or not flat[short, -1].any(), shown + 1
        if label.dtype.kind != "f":
            is_class |= label.ndim > 2 or (np.count_nonzero(flat, axis=1) < lengths[:, 0]).any()
    return is_padded, bool(is_class)


def check_label(model: Any, name: str, zero_is_class: bool) -> None:
    """Raises unless `model` can leave out the zeros that pad the label `name`."""
    losses = _losses(model)
    # CTC takes 0 for its blank. A loss of the user's can mask zeros if no real class is 0.
    if _masks_outputs(model) or any(_ignored_class(x) == 0 or _name(x) == "'ctc'" for x in losses):
        return
    is_own = not all(_is_builtin(getattr(loss, "fn", loss)) for loss in losses) or not losses
    if is_own and not zero_is_class:
        return
    raise ConfigError(
        f"The label {name!r} varies in length, and Keras would take the zeros that pad it for real "
        f"values, such as class 0. Pad it with ops.PadOrTrim({name!r}, length, value=-1) and give "
        "the loss ignore_class=-1; or mask the model's output, as Embedding(mask_zero=True) does; "
        f"or name {length_key(name)!r} in x= or y=, and mask by it yourself."
    )


def _losses(model: Any) -> list[Any]:
    return [loss for loss in tf.nest.flatten(getattr(model, "loss", None)) if loss is not None]


def _metrics(model: Any, *, weighted: bool) -> list[Any]:
    """Returns the metrics as they were given to `compile`."""
    compiled = getattr(model, "_compile_metrics", None)  # Keras 2 has it under the other name.
    if not hasattr(model, "_compile_metrics"):
        compiled = model.compiled_metrics
    given = getattr(compiled, "_user_weighted_metrics" if weighted else "_user_metrics", None)
    return [metric for metric in tf.nest.flatten(given) if metric is not None]


def _name(thing: Any) -> str:
    return repr(getattr(thing, "name", None) or getattr(thing, "__name__", thing))


def _is_builtin(thing: Any) -> bool:
    return isinstance(thing, str) or thing.__module__.startswith(("keras.", "tf_keras."))


def ignored_classes(model: Any) -> list[int | None]:
    """Returns the `ignore_class` of each of the model's losses."""
    return list(map(_ignored_class, _losses(model)))


def _ignored_class(loss: Any) -> int | None:
    return getattr(loss, "_fn_kwargs", {}).get("ignore_class")


def _masks_outputs(model: Any) -> bool:
    if outputs := getattr(model, "outputs", None):
        return any(getattr(output, "_keras_mask", None) is not None for output in outputs)
    # Only a model that was built from its inputs says so itself.
    return any(
        getattr(layer, "mask_zero", False) or isinstance(layer, tf.keras.layers.Masking)
        for layer in model._flatten_layers()
    )


def _gives_one_number(function: Any, model: Any, labels: Sequence[tf.TensorSpec]) -> bool:
    """Returns whether a loss or metric function reduces made-up rows to a scalar."""

    def ones(like: Any) -> Any:
        array = np.ones([2, *(size or 2 for size in like.shape[1:])], np.float32)
        return tf.keras.layers.Identity(name="ones")(array)  # A tensor of Keras's back end.

    if isinstance(function, str):
        return function.lower() in ("dice", "tversky")
    for label in labels:
        for output in [*(getattr(model, "outputs", None) or ()), label]:
            # The function may belong to another pair, and fail on this one in any way.
            with contextlib.suppress(Exception):
                if len(function(ones(label), ones(output)).shape) == 0:
                    return True
    return False
