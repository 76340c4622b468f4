"""Reads the graph of a user's op, and refuses what would make batches differ from run to run.

It refuses only what it can see to be so, and follows rows only through common TensorFlow ops
outside loops and branches. The rest is tried on a sample, by `suspicions.py`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tfinputs._tf import tf
from tfinputs.errors import ConfigError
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
_ELEMENTWISE = re.compile(
    "Abs|Add|AddV2|Adjust.*|BiasAdd|Cast|ClipByValue|DivNoNan|EnsureShape|Equal|Exp|Floor|Greater.*"
    "|Identity|Less.*|Log|Log1p|Logical.*|Maximum|Minimum|Mul|Neg|NotEqual|Pow|RealDiv|Round|Rsqrt"
    "|Select.*|Sqrt|Square|SquaredDifference|StopGradient|Sub|Tanh|ConcatV2"
    "|Bitwise.*|FloorDiv|FloorMod|RightShift|Relu|Sigmoid|Softmax|Softplus|Sin|Cos|ComplexAbs"
)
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


def can_follow(operations: Sequence[Any], rows: int) -> bool:
    """Returns whether `require_row_wise` knows where each of `operations` puts a row."""
    for operation in operations:
        kind, tensors = operation.type, [*operation.inputs[:1], *operation.outputs[:1]]
        if kind == "Pack" and not operation.inputs[0].shape.rank:  # A list of sizes.
            continue
        if not any(k.fullmatch(kind) for k in (_ELEMENTWISE, _OF_FIRST, _ALONG, _HARMLESS)):
            return False
        if (
            kind == "Reshape"
            and len({tuple(t.shape[:1]) == (rows,) for t in tensors if t.shape}) > 1
        ):
            return False
    return True


def nodes_in(graph: Any, operations: Iterable[Any]) -> Iterator[Any]:
    """Yields the definitions of a graph's `operations`, and of those in the functions they call."""
    waiting = [operation.node_def for operation in operations if operation.type != "Const"]
    library = None
    while waiting:
        yield (node := waiting.pop())
        for attribute in node.attr.values():
            for name in filter(None, (f.name for f in (attribute.func, *attribute.list.func))):
                if library is None:
                    library = {f.signature.name: f for f in graph.as_graph_def().library.function}
                if name in library:
                    waiting.extend(library.pop(name).node_def)


def require_stateless(name: str, graph: Any, operations: Sequence[Any]) -> None:
    """Refuses the op called `name` if its `operations` keep a state from batch to batch."""
    for node in nodes_in(graph, operations):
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


def require_row_wise(
    name: str, operations: Sequence[Any], given: Batch, seeds: tf.Tensor, result: Batch
) -> None:
    """Refuses the op called `name` if a row of its `result` depends on the rest of the batch."""
    rows = seeds.shape[0]
    if rows is None or rows < 2:
        return
    facts = {
        value.ref(): _Facts(by_row=True, padded=length_key(key) in given)
        for key, value in given.items()
        if not key.startswith("_")
    }
    facts[seeds.ref()] = _Facts(by_row=True, seeded=True)
    _follow(name, operations, facts, rows)
    for value in result.values():
        if fault := facts.get(value.ref(), _Facts()).fault:
            raise _refusal(name, fault)


class _Facts(NamedTuple):
    """What is known of one tensor."""

    by_row: bool = False  # Its first axis is the batch's rows.
    padded: bool = False
    seeded: bool = False  # It is computed from the seeds.
    fault: str | None = None


def _follow(name: str, operations: Iterable[Any], facts: dict[Any, _Facts], rows: int) -> None:
    """Adds the results of `operations` to `facts`, whose keys are each tensor's `ref()`."""
    for operation in operations:
        given = [facts.get(tensor.ref(), _Facts()) for tensor in operation.inputs]
        if operation.type.endswith("PartitionedCall"):  # A call of a tf.function.
            body = operation.graph._get_function(operation.get_attr("f").name).graph
            inner = {t.ref(): fact for t, fact in zip(body.inputs, given, strict=False)}
            _follow(name, body.get_operations(), inner, rows)
            for ours, theirs in zip(operation.outputs, body.outputs, strict=False):
                facts[ours.ref()] = inner.get(theirs.ref(), _Facts())
        elif operation.outputs and operation.inputs:
            facts |= dict.fromkeys(
                (tensor.ref() for tensor in operation.outputs), _step(name, operation, given, rows)
            )


def _step(name: str, operation: Any, given: list[_Facts], rows: int) -> _Facts:
    kind, shape = operation.type, operation.outputs[0].shape
    seeded = not kind.startswith(("Shape", "Size")) and any(fact.seeded for fact in given)
    has_rows = bool(shape.rank) and shape[0] == rows
    if _DRAWS.fullmatch(kind):
        if seeded:
            raise _refusal(name, _one_seed(kind))
        return _Facts(fault=_one_seed(kind) if has_rows else None)
    if _ELEMENTWISE.fullmatch(kind):
        pairs = zip(given, operation.inputs, strict=True)
        carriers = [fact for fact, t in pairs if fact.by_row and t.shape.rank == shape.rank]
    elif _OF_FIRST.fullmatch(kind) or _ALONG.fullmatch(kind):
        given = given[:1]
        carriers = [fact for fact in given if fact.by_row]
    else:
        return _Facts(seeded=seeded)
    padded = any(fact.padded for fact in carriers)
    fault = next((fact.fault for fact in given if fact.fault), None)
    fault = fault or (_fault(operation, padded, has_rows) if carriers else None)
    return _Facts(bool(carriers) and has_rows and not fault, padded, seeded, fault)


def _fault(operation: Any, padded: bool, has_rows: bool) -> str | None:
    """Returns what is wrong with an operation whose first input has the batch's rows."""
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
    if kind == "StridedSlice" and _reads_from_end(operation, varying):
        return takes_padding
    if kind == "StridedSlice":  # Its masks have a bit for each index, and the first is ours.
        masks = ("ellipsis_mask", "new_axis_mask")
        if any(operation.get_attr(mask) & 1 for mask in masks):
            return None
        steps = tf.get_static_value(operation.inputs[3], partial=True)
        return None if has_rows and (steps is None or steps[0] == 1) else mixes
    if not _ALONG.fullmatch(kind) or not shape.rank:
        return None
    if (named := tf.get_static_value(operation.inputs[-1])) is None:
        return None
    axes = {axis % shape.rank for axis in named.reshape(-1).tolist()}
    if 0 in axes and (kind != "GatherV2" or has_rows):
        return mixes
    return takes_padding if kind in ("Mean", "ReverseV2", "Roll") and axes & {*varying} else None


def _reads_from_end(operation: Any, axes: Sequence[int]) -> bool:
    """Returns whether a slice is like `x[:, -1]` or `x[:, ::-1]` along any of `axes`."""
    starts, _, steps = (tf.get_static_value(index) for index in operation.inputs[1:])
    if starts is None or steps is None or operation.get_attr("new_axis_mask"):
        return False
    ellipsis, rank = operation.get_attr("ellipsis_mask"), operation.inputs[0].shape.rank or 0
    for place, (start, step) in enumerate(zip(starts, steps, strict=True)):
        axis = place + rank - len(starts) if 0 < ellipsis < 1 << place else place
        if axis in axes and min(start, step) < 0:
            return True
    return False


def _one_seed(kind: str) -> str:
    return (
        f"draws for a whole batch from one seed ({kind}). Draw with ops.uniform, ops.normal or "
        "ops.integers, or use ops.ApplyPerExample(lambda example, seed: ...) and seed=[seed, 0]."
    )


def _refusal(name: str, fault: str) -> ConfigError:
    return ConfigError(f"Batches would differ with the number of hosts, as the op {name} {fault}")
