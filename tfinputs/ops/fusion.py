"""Compiles runs of numeric ops into one pass with XLA, where that is faster.

Compiled arithmetic may be rounded differently. So the choice looks only at one row's shape and
dtype, never at the batch size, which changes with the number of hosts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tfinputs._tf import tf
from tfinputs.dense.graph import in_dry_run
from tfinputs.ops.base import BuiltIn
from tfinputs.ops.notes import noted, notes_of
from tfinputs.spec import Batch, length_key

Step = tuple[BuiltIn, Any, Batch]  # An op, what it has drawn, and the batch that it was given.

# Calling compiled code costs what a few passes over a batch of 28 x 28 rows do, and compiling
# holds up the first batch, so small rows and cheap runs are left as they are.
_LEAST_VALUES = 32 * 32 * 3
_LEAST_PASSES = 3


def _suits(value: tf.Tensor) -> bool:
    # A row shape that varies would be compiled anew for every batch.
    large = (value.shape[1:].num_elements() or 0) >= _LEAST_VALUES
    compiles = tf.test.is_built_with_xla() and not (in_dry_run() or tf.executing_eagerly())
    return large and value.dtype != tf.string and compiles


def compiled_for(value: tf.Tensor, function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `function`, compiled if the rows of `value` are large and of a fixed shape."""
    return tf.function(function, jit_compile=True, autograph=False) if _suits(value) else function


def admits(op: BuiltIn, batch: Batch) -> bool:
    """Returns whether `op` may join a run, when it is given `batch`."""
    keys = op._fusable(batch)
    return bool(keys) and all(
        key in batch and length_key(key) not in batch and _suits(batch[key]) for key in keys
    )


def fused(steps: Sequence[Step], result: Batch) -> Batch:
    """Returns the `result` of a run of admitted ops, from one compiled call if that is faster.

    The ops have been traced one by one already, which checks them and gives the notes. TensorFlow
    prunes those nodes once nothing uses them.
    """
    passes: dict[str, int] = {}
    for op, _, given in steps:
        for key in op._fusable(given):
            passes[key] = passes.get(key, 0) + op._passes(steps[0][2][key])
    if max(passes.values(), default=0) < _LEAST_PASSES:
        return result
    start = steps[0][2]

    def apply(features: Batch, drawn: Sequence[tf.Tensor]) -> Batch:
        features = noted(features, notes_of(start))
        for (op, _, _), values in zip(steps, drawn, strict=True):
            features = op._apply(features, values)
        return dict(features)

    inputs = {key: start[key] for key in passes}
    function = tf.function(apply, jit_compile=True, autograph=False)
    return noted(result | function(inputs, [drawn for _, drawn, _ in steps]), notes_of(result))
