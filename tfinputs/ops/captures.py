"""Copies what ops have captured in eager mode into a graph such as Estimator's."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Sequence
from typing import Any

from tfinputs._tf import tf
from tfinputs.dense.graph import DRY_RUN, in_dry_run
from tfinputs.errors import ConfigError
from tfinputs.ops.graphs import nodes_in


def copy_into_graph() -> None:
    """Replaces the eager tensors, tables and variables that the function being traced has captured.

    That is needed only if the function belongs to a `tf.Graph`.
    """
    if tf.executing_eagerly() or in_dry_run():
        return
    graph = tf.compat.v1.get_default_graph()
    if not graph.building_function:
        return
    captures = graph.function_captures
    needed = not tf.compat.v1.executing_eagerly_outside_functions()
    for key, tensor in list(captures.by_val_external.items()):
        if tf.is_symbolic_tensor(tensor) and getattr(tensor.graph, "name", None) == DRY_RUN:
            raise ConfigError(
                f"An op keeps the tensor {tensor.name!r} from an earlier call, as a Keras layer "
                "does that is built on first use. Ops are traced more than once: build the layer, "
                "or call it on some data, before making the InputFn."
            )
        if needed and isinstance(tensor, tf.__internal__.EagerTensor):
            with tf.init_scope():
                if tensor.dtype == tf.resource:
                    copy = _resource(tensor, list(nodes_in(graph, graph.get_operations())))
                else:
                    copy = tf.constant(tensor.numpy(), tensor.dtype)
            captures.add_or_replace(key, copy, captures.by_val_internal[key])


def _resource(handle: tf.Tensor, nodes: Sequence[Any]) -> tf.Tensor:
    """Returns a handle to a copy, which is filled when an iterator over the dataset is set up."""
    # A handle does not tell what it holds, so each type that the function reads is tried in turn.
    tables = {
        (n.attr["Tin"].type, n.attr["Tout"].type) for n in nodes if n.op == "LookupTableFindV2"
    }
    variables = {
        n.attr["dtype"].type for n in nodes if n.op in ("ReadVariableOp", "ResourceGather")
    }
    raw, name = tf.raw_ops, f"tfinputs_{uuid.uuid4().hex}"
    for key_type, value_type in tables:
        found = _read(
            raw.LookupTableExportV2, table_handle=handle, Tkeys=key_type, Tvalues=value_type
        )
        if found and found[1].shape.rank == 1:
            copy = raw.HashTableV2(key_dtype=key_type, value_dtype=value_type, shared_name=name)
            filling = raw.LookupTableImportV2(table_handle=copy, keys=found[0], values=found[1])
            return _after(filling, copy)
    for dtype in variables:
        if found := _read(raw.ReadVariableOp, resource=handle, dtype=dtype):
            copy = raw.VarHandleOp(dtype=dtype, shape=found[0].shape, shared_name=name)
            return _after(raw.AssignVariableOp(resource=copy, value=found[0]), copy)
    raise ConfigError(
        "An op has captured a resource that was made in eager mode, and only lookup tables and "
        "variables can be copied into Estimator's graph. Make it inside the op's function."
    )


def _read(operation: Any, **arguments: Any) -> list[tf.Tensor]:
    """Returns an operation's eager results as constants of the graph, or none if it fails."""
    results = []
    with tf.__internal__.eager_context.eager_mode(), contextlib.suppress(tf.errors.OpError):
        results = [(t.numpy(), t.dtype) for t in tf.nest.flatten(operation(**arguments))]
    return [tf.constant(*result) for result in results]


def _after(operation: Any, handle: tf.Tensor) -> tf.Tensor:
    with tf.control_dependencies([operation]):
        return tf.identity(handle)
