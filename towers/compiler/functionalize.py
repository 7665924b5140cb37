"""Turns the reads and writes of a variable into arithmetic on its value, so that a tower needs no handle of it."""

import collections
import functools
from collections.abc import Iterable, Sequence

import tensorflow as tf

from towers.compiler.ir.nodes import Node, alias, compute
from towers.compiler.ir.values import Value

_WRITES = {"AssignVariableOp": lambda old, new: new, "AssignAddVariableOp": tf.add, "AssignSubVariableOp": tf.subtract}
_SIMPLE_USES = frozenset({"ReadVariableOp", "ResourceGather", "VariableShape", *_WRITES})


def users_of(nodes: Sequence[Node]) -> collections.defaultdict[Value, list[Node]]:
    users = collections.defaultdict[Value, list[Node]](list)
    for node in nodes:
        for value in dict.fromkeys(node.inputs):
            users[value].append(node)
    return users


def can_functionalize(uses: Iterable[Node]) -> bool:
    """Branches, loops and rarer ops need a handle."""
    return all(node.type in _SIMPLE_USES for node in uses)


def functionalize(uses: Iterable[Node], value: Value) -> tuple[dict[Node, Node], Value]:
    """The node that replaces each of the `uses` of a variable that starts as `value`, and its final value."""
    replacements = {}
    for node in uses:
        assert node.op is not None
        if node.type in _WRITES:
            old, value = value, Value()
            replacements[node] = compute(value, _WRITES[node.type], old, node.inputs[1], label=node.type)
        elif node.type == "ResourceGather":
            gather = functools.partial(tf.gather, batch_dims=node.op.attrs["batch_dims"].i)
            replacements[node] = compute(node.outputs[0], gather, value, node.inputs[1], label="GatherV2")
        elif node.type == "VariableShape":
            shape = functools.partial(tf.shape, out_type=node.op.source.outputs[0].dtype)
            replacements[node] = compute(node.outputs[0], shape, value, label="Shape")
        else:
            replacements[node] = alias(node.outputs[0], value)
    return replacements, value
