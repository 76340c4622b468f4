"""Compiles runs of numeric ops into one pass with XLA, where that is faster.

Compiled arithmetic may be rounded differently. So the choice looks only at one row's shape and
dtype, never at the batch size, which changes with the number of hosts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tfinputs._tf import tf
from tfinputs.ops.base import BuiltIn, rehearsing
from tfinputs.spec import Batch, length_key

Step = tuple[BuiltIn, Any]  # An op, and what it has drawn.

# Calling compiled code costs what a few passes over a batch of 28 x 28 rows do, and compiling
# holds up the first batch, so small rows and cheap runs are left as they are.
_LEAST_VALUES = 32 * 32 * 3
_LEAST_PASSES = 3


def _suits(value: tf.Tensor) -> bool:
    # A row shape that varies would be compiled anew for every batch.
    large = (value.shape[1:].num_elements() or 0) >= _LEAST_VALUES
    return large and value.dtype != tf.string and tf.test.is_built_with_xla() and not rehearsing()


def compiled_for(value: tf.Tensor, function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `function`, compiled if the rows of `value` are large and of a fixed shape."""
    if not _suits(value) or tf.executing_eagerly():
        return function
    return tf.function(function, jit_compile=True, autograph=False)


def admits(op: BuiltIn, batch: Batch) -> bool:
    """Returns whether `op` may join a run that starts at `batch`."""
    keys = op._fusable()
    return bool(keys) and all(
        key in batch and length_key(key) not in batch and _suits(batch[key]) for key in keys
    )


def run(steps: Sequence[Step], batch: Batch) -> Batch:
    """Returns `batch` after a run of admitted ops."""
    inputs = {key: batch[key] for op, _ in steps for key in op._fusable()}
    passes = dict.fromkeys(inputs, 0)
    for op, _ in steps:
        for key in op._fusable():
            passes[key] += op._passes(batch[key])

    def apply(features: Batch, drawn: Sequence[tf.Tensor]) -> Batch:
        for (op, _), values in zip(steps, drawn, strict=True):
            features = op._apply(features, values)
        return features

    dearest = max(passes, key=passes.__getitem__, default="")
    worth_it = passes.get(dearest, 0) >= _LEAST_PASSES
    function = compiled_for(batch[dearest], apply) if worth_it else apply
    return {**batch, **function(inputs, [drawn for _, drawn in steps])}
