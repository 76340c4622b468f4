"""Reads the graph of a user's op, and refuses what would make batches differ from run to run.

It refuses only what it can see to be so, and follows rows only through common TensorFlow ops
outside loops and branches. The rest is tried on a sample, by `value_ranges.py`.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfinputs import hashing
from tfinputs._tf import tf
from tfinputs.errors import ConfigError
from tfinputs.ops import graphs, ranges
from tfinputs.spec import Batch, length_key

_RANDOM = re.compile(
    "Random(?!IndexShuffle).*|(Parameterized)?TruncatedNormal|Multinomial|SampleDistorted.*|Rng.*"
    "|Stateful(?!PartitionedCall).*|NonDeterministicInts|.*CandidateSampler|Timestamp"
)
_CHANGES_STATE = re.compile(
    "Assign.*|Resource(Scatter|Apply|StridedSliceAssign).*|LookupTable(Insert|Remove).*"
    "|IteratorGetNext.*"
)
_DRAWS = re.compile("Stateless(Random(?!Get).*|.*TruncatedNormal.*|Multinomial|Shuffle|Sample.*)")

# Ops whose result has its rows where their inputs have them, and is made of their values.
_ELEMENTWISE = re.compile(f"{graphs.ELEMENTWISE}|ConcatV2")
# The same, but of their first input alone. The others are sizes or axes.
_OF_FIRST = re.compile(
    "ExpandDims|OneHot|Pad|PadV2|Reshape|Resize.*|ScaleAndTranslate|Squeeze|StridedSlice"
)
# Ops whose result depends on where an image ends.
_OF_WHOLE_IMAGE = re.compile("AdjustContrast.*|Resize.*|ScaleAndTranslate")
# Ops that combine or move values along the axes that their last input names.
_ALONG = re.compile("All|Any|ArgM..|Cum(sum|prod)|GatherV2|Max|Mean|Min|Prod|ReverseV2|Roll|Sum")
# Other ops that cannot move a value to another row.
_HARMLESS = re.compile(
    "Const|Shape|Size|Rank|Range|Fill|.*Like|Assert|NoOp|ReadVariableOp|LookupTableFindV2|AsString"
    "|String(To.*|Lower|Upper|Length|Strip)"
)

# Rounding may depend on a row's place in its batch, and now and then tips an integer over.
_TOLERANCE, _MOST_DIFFERING = 0.01, 0.02


def require_stateless(name: str, graph: Any, operations: Sequence[Any]) -> None:
    """Refuses the op called `name` if its `operations` keep a state from batch to batch."""
    for node in graphs.nodes_in(graph, operations):
        if _RANDOM.fullmatch(node.op):
            cause = "draws from TensorFlow's own generator, as tf.random and tf.image.random_* do"
        elif _CHANGES_STATE.fullmatch(node.op):
            cause = "changes a variable or another state, as Keras's random layers do"
        else:
            continue
        raise ConfigError(
            f"The op {name} {cause} ({node.op}), so a resumed job would get other batches. Take "
            "`seeds` as a second argument and draw with ops.uniform, ops.normal or ops.integers, "
            "or use ops.ApplyPerExample(lambda example, seed: ...) and give seed=[seed, 0] to "
            "tf.image.stateless_random_* or tf.random.stateless_*. Keras layers can go in the "
            "model."
        )


class _Facts(NamedTuple):
    """What is known of one tensor."""

    fault: str = ""  # Why it depends on the rest of the batch.
    by_row: bool = False  # Its first axis is the batch's rows.
    padded: bool = False
    seeded: bool = False  # It is computed from the seeds.


def require_row_wise(
    name: str,
    operations: Sequence[Any],
    call: Callable[..., Batch],
    given: Batch,
    seeds: tf.Tensor,
    result: Batch,
) -> None:
    """Refuses the op called `name` if a row of its `result` depends on the rest of the batch.

    `operations` are those that `call(given, seeds)` has added to the graph.
    """
    rows = seeds.shape[0]
    if not all(_is_understood(operation, rows) for operation in operations):
        _try_on_sample(name, call, given, seeds)
    if rows is None or rows < 2:
        return
    known = [
        (value, _Facts(by_row=True, padded=length_key(key) in given))
        for key, value in given.items()
        if not key.startswith("_")
    ]
    known.append((seeds, _Facts(by_row=True, seeded=True)))
    facts = graphs.propagate(operations, known, functools.partial(_step, name, rows), _Facts())
    for value in result.values():
        if fault := facts(value).fault:
            raise _refusal(name, fault)


def _is_understood(operation: Any, rows: int) -> bool:
    """Returns whether `_step` knows where `operation` puts a row."""
    kind, tensors = operation.type, [*operation.inputs[:1], *operation.outputs[:1]]
    if kind == "Pack":
        return not operation.inputs[0].shape.rank  # A list of sizes.
    if kind == "Reshape":
        return len({tuple(t.shape[:1]) == (rows,) for t in tensors if t.shape}) <= 1
    return any(k.fullmatch(kind) for k in (_ELEMENTWISE, _OF_FIRST, _ALONG, _HARMLESS))


def _step(name: str, rows: int, operation: Any, given: list[_Facts]) -> _Facts:
    kind, shape = operation.type, operation.outputs[0].shape
    seeded = not kind.startswith(("Shape", "Size")) and any(fact.seeded for fact in given)
    has_rows = bool(shape.rank) and shape[0] == rows
    if _DRAWS.fullmatch(kind):
        if seeded:
            raise _refusal(name, _one_seed(kind))
        return _Facts(fault=_one_seed(kind) if has_rows else "")
    if _ELEMENTWISE.fullmatch(kind):
        pairs = zip(given, operation.inputs, strict=True)
        carriers = [fact for fact, t in pairs if fact.by_row and t.shape.rank == shape.rank]
    elif _OF_FIRST.fullmatch(kind) or _ALONG.fullmatch(kind):
        given = given[:1]
        carriers = [fact for fact in given if fact.by_row]
    else:
        return _Facts(seeded=seeded)
    padded = any(fact.padded for fact in carriers)
    fault = max(given).fault or (_fault(operation, padded, has_rows) if carriers else "")
    return _Facts(fault, bool(carriers) and has_rows and not fault, padded, seeded)


def _fault(operation: Any, padded: bool, has_rows: bool) -> str:
    """Returns what is wrong, if anything, with an operation whose first input has the rows."""
    kind, shape = operation.type, operation.inputs[0].shape
    mixes = (
        f"mixes the rows of a batch ({kind} along its first axis). Use ops.ApplyPerExample for "
        "what concerns one example, and ops.Normalize with fixed numbers for statistics. To mix "
        "rows on purpose, use ops.Mix, the training step or `map` on the finished dataset."
    )
    takes_padding = (
        f"takes padding for values ({kind} along a padded axis), and a batch is padded to its "
        "longest row. Use ops.ApplyPerExample, which sees no padding."
    )
    varying = [axis for axis in range(1, shape.rank or 0) if padded and shape[axis] is None]
    if _OF_WHOLE_IMAGE.fullmatch(kind) and varying:
        return takes_padding
    if kind == "StridedSlice":
        sliced = graphs.sliced_axes(operation)
        if any(min(sliced[axis]) < 0 for axis in varying if axis in sliced):  # As in x[:, -1].
            return takes_padding
        return mixes if 0 in sliced and not (has_rows and sliced[0][1] == 1) else ""
    named = tf.get_static_value(operation.inputs[-1]) if _ALONG.fullmatch(kind) else None
    if named is None or not shape.rank:
        return ""
    axes = {axis % shape.rank for axis in named.reshape(-1).tolist()}
    if 0 in axes and (kind != "GatherV2" or has_rows):
        return mixes
    return takes_padding if kind in ("Mean", "ReverseV2", "Roll") and axes & {*varying} else ""


def _one_seed(kind: str) -> str:
    return (
        f"draws for a whole batch from one seed ({kind}). Draw with ops.uniform, ops.normal or "
        "ops.integers, or use ops.ApplyPerExample(lambda example, seed: ...) and seed=[seed, 0]."
    )


def _refusal(name: str, fault: str) -> ConfigError:
    return ConfigError(f"Batches would differ with the number of hosts, as the op {name} {fault}")


def _try_on_sample(name: str, call: Callable[..., Batch], batch: Batch, seeds: tf.Tensor) -> None:
    """Has the op `name` refused if `call(batch, seeds)` gives a row otherwise among other rows."""

    def test() -> tf.Tensor:
        # A few rows, over and over: other places and neighbours, but the same shapes.
        rows = seeds.shape[0]
        order = hashing.randint(np.arange(rows), min(rows - 1, 3))
        once, differences = call(batch, seeds), []
        for picks in (order, rows - 1 - order):  # One set may happen to hold the batch's extremes.
            again = call({key: _rows(batch[key], picks) for key in batch}, _rows(seeds, picks))
            differences += [_differ(_rows(once[key], picks), again[key]) for key in once]
        return tf.reduce_any(differences)

    refusal = (
        f"Batches would differ with the number of hosts or after resuming, as the op {name} gave a "
        "row another result among other rows. It mixes rows, or draws without `seeds`. Use "
        "ops.ApplyPerExample for what concerns one example, source.map and its rng for Python "
        "code, and ops.Mix for mixup. Else do it in the training step."
    )
    ranges.record(ranges.Suspicion(refusal, test, seeds))


def _rows(value: tf.Tensor, order: Any) -> tf.Tensor:
    return tf.ensure_shape(tf.gather(value, order), value.shape)


def _differ(one: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    # An op that pads to its longest row gives another shape, so only what both have is compared.
    shared = tf.minimum(tf.shape(one), tf.shape(other))
    one, other = (tf.slice(value, 0 * shared, shared) for value in (one, other))
    if one.dtype.is_floating or one.dtype.is_complex:
        one, other = (tf.cast(value, tf.complex128) for value in (one, other))
        size = tf.abs(one) + tf.abs(other)
        usual = tf.reduce_mean(tf.where(tf.math.is_finite(size), size, 0))
        wrong = tf.abs(one - other) > _TOLERANCE * (size + usual) / 4
    else:
        wrong = tf.not_equal(one, other)
    return tf.reduce_mean(tf.cast(wrong, tf.float32)) > _MOST_DIFFERING
