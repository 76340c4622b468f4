"""Reads the TensorFlow graph that a user's op has built."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from tfinputs._tf import tf

Fact = TypeVar("Fact", bound=Any)

# The types of operations that compute each value from those at the same place of their inputs.
ELEMENTWISE = (
    "Abs|Add|AddV2|Adjust.*|BiasAdd|Cast|ClipByValue|DivNoNan|EnsureShape|Equal|Exp|Floor|Greater.*"
    "|Identity|Less.*|Log|Log1p|Logical.*|Maximum|Minimum|Mul|Neg|NotEqual|Pow|RealDiv|Round|Rsqrt"
    "|Select.*|Sqrt|Square|SquaredDifference|StopGradient|Sub|Tanh"
    "|Bitwise.*|FloorDiv|FloorMod|RightShift|Relu|Sigmoid|Softmax|Softplus|Sin|Cos|ComplexAbs"
)


def _called(node: Any) -> list[str]:
    """Returns the names of the functions that an operation's definition refers to."""
    return [
        f.name for value in node.attr.values() for f in (value.func, *value.list.func) if f.name
    ]


def nodes_in(graph: Any, operations: Iterable[Any]) -> Iterator[Any]:
    """Yields the definitions of a graph's `operations`, and of those in the functions they call."""
    waiting = [operation.node_def for operation in operations if operation.type != "Const"]
    library = None
    while waiting:
        yield (node := waiting.pop())
        for name in _called(node):
            if library is None:
                library = {f.signature.name: f for f in graph.as_graph_def().library.function}
            if name in library:
                waiting.extend(library.pop(name).node_def)


def propagate(
    operations: Iterable[Any],
    known: Iterable[tuple[tf.Tensor, Fact]],
    step: Callable[[Any, list[Fact]], Fact],
    unknown: Fact,
    loops: bool = False,
) -> Callable[[tf.Tensor], Fact]:
    """Returns a function that gives a fact about each tensor, worked out from the `known` ones.

    `step(operation, facts about its inputs)` gives the fact about an operation's results. A
    `tf.function` or a branch is followed inside, and of several branches the greatest fact counts.
    With `loops`, so is one turn of a loop.
    """
    facts = collections.defaultdict(lambda: unknown, {t.ref(): fact for t, fact in known})
    for operation in operations:
        given = [facts[tensor.ref()] for tensor in operation.inputs]
        kind = operation.type.removeprefix("Stateless")
        is_branch, is_loop = kind in ("If", "Case"), loops and kind == "While"
        if is_branch or is_loop or kind.endswith("PartitionedCall"):
            names = [operation.get_attr("body").name] if is_loop else _called(operation.node_def)
            for name in names:
                body = operation.graph._get_function(name).graph
                arguments = zip(body.inputs, given[is_branch:], strict=False)  # Not the condition.
                inner = propagate(body.get_operations(), arguments, step, unknown, loops)
                for ours, theirs in zip(operation.outputs, body.outputs, strict=False):
                    facts[ours.ref()] = max(facts[ours.ref()], inner(theirs))
        elif given and operation.outputs:
            facts |= dict.fromkeys((t.ref() for t in operation.outputs), step(operation, given))
    return lambda tensor: facts[tensor.ref()]


def sliced_axes(operation: Any) -> dict[int, tuple[int, int]]:
    """Returns the start and the step along each axis that a StridedSlice does not take whole.

    A start that is not static counts as 0, and such a step as 1.
    """
    count = operation.inputs[1].shape[0] or 0
    starts, _, steps = (tf.get_static_value(t, partial=True) for t in operation.inputs[1:])
    # Each mask has a bit for each index between the brackets.
    ellipsis, new, no_start, no_end = (
        operation.get_attr(f"{name}_mask") for name in ("ellipsis", "new_axis", "begin", "end")
    )
    found, axis = {}, 0
    for place in range(count):
        start, step = (None if values is None else values[place] for values in (starts, steps))
        if ellipsis >> place & 1:
            axis += (operation.inputs[0].shape.rank or 0) - (count - 1 - new.bit_count())
        elif not new >> place & 1:
            if not ((no_start & no_end) >> place & 1 and step == 1):
                found[axis] = start or 0, step or 1
            axis += 1
    return found
