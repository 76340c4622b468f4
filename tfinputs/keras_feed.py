"""A dataset as Keras wants it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tfinputs._tf import tf
from tfinputs.errors import ConfigError
from tfinputs.finish import names, pick
from tfinputs.pipeline import EVAL, INFER
from tfinputs.share import share_for
from tfinputs.spec import MASK

if TYPE_CHECKING:
    from tfinputs.input_fn import InputFn

Keys = str | Sequence[str] | None


def dataset(
    fn: InputFn, x: Keys, y: Keys, *, model: Any, mode: str | None, input_context: Any
) -> tf.data.Dataset:
    """See `InputFn.keras`."""
    mode = fn._mode(mode)
    share = share_for(fn._batch_size(None), input_context=input_context)
    fn._check_share(share, mode)
    pad, weight = fn._pads(share, bool(fn.tpu)), 1.0
    if mode == EVAL and pad:
        delivered, real = fn.pipeline.evaluation_rows(share)
        weight = delivered / real
    return fn.pipeline.dataset(
        share,
        mode,
        start_step=fn._first_step(mode),
        pad=pad,
        tpu=bool(fn.tpu),
        divided=input_context is not None,
        convert=functools.partial(
            _for_keras, label=fn.label, x=x, y=y, weight=weight, targets=mode != INFER
        ),
    )


def _for_keras(element: Any, label: Keys, x: Keys, y: Keys, weight: float, targets: bool) -> Any:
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
