"""Rewrites a tower's ops to take each variable as a value, so that they need no handle on another device."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import tensorflow as tf

from towers.compat.keras.variables import backend_variable
from towers.compat.tensorflow.graphs import temporary_variable
from towers.compat.tensorflow.split_variables import SplitVariable
from towers.compiler.functionalize import can_functionalize, functionalize, users_of
from towers.compiler.ir.nodes import TOWER, Node, compute, constant, gathers_rows
from towers.compiler.ir.values import Value, VariableHandle


def localize(nodes: Sequence[Node], by_value: Collection[VariableHandle]) -> list[Node]:
    """The nodes with each `VariableHandle` replaced by its value.

    A table that is only gathered from keeps its handle, and is looked up where it lives, unless it is `by_value`.
    """
    users, temporaries = users_of(nodes), []
    replaced: dict[Node, Node | None] = {}
    for handle in [value for value in users if isinstance(value, VariableHandle)]:
        if handle not in by_value and (lookups := _lookups(handle, users)):
            replaced |= lookups
        elif can_functionalize(users[handle]):
            replaced |= functionalize(users[handle], handle.value)[0]
        else:
            temporaries.append(compute(handle, temporary_variable, handle.value, place=TOWER))
    return [*temporaries, *(new for node in nodes if (new := replaced.get(node, node)))]


def _lookups(handle: VariableHandle, users: Mapping[Value, list[Node]]) -> dict[Node, Node | None]:
    """Replacements for the uses of a variable that is only gathered from; nothing for any other variable."""
    table = backend_variable(handle.value.variable)

    def uses() -> Iterator[tuple[Node, Value]]:
        for node in users[handle]:
            if node.type == "ReadVariableOp":  # Keras reads all of the table, and gathers from that.
                yield from ((user, node.outputs[0]) for user in users[node.outputs[0]])
            else:
                yield node, handle

    def gather(resource: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
        found = tf.raw_ops.ResourceGather(resource=resource, indices=indices, dtype=table.dtype)
        return tf.ensure_shape(found, indices.shape.concatenate(table.shape[1:]))

    replaced: dict[Node, Node | None] = dict.fromkeys(users[handle])
    for node, source in uses():
        if node.op is None or node.inputs.count(source) > 1 or not table.shape.is_fully_defined():
            return {}
        if node.type in ("Shape", "VariableShape"):
            replaced[node] = constant(node.outputs[0], table.shape.as_list(), node.op.source.outputs[0].dtype)
        elif node.inputs[0] != source or not gathers_rows(node):
            return {}
        elif isinstance(table, SplitVariable):
            replaced[node] = compute(node.outputs[0], table.look_up, node.inputs[1], place=TOWER)
        else:
            replaced[node] = compute(node.outputs[0], gather, handle, node.inputs[1], place=table.device or TOWER)
    return replaced
