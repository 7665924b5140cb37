"""Keeps a weight's gradient, and all that is computed from it, on the weight's device, where the weights are spread."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from towers.compiler.ir.branches import Side, sides_of, with_sides
from towers.compiler.ir.effects import written_handles
from towers.compiler.ir.nodes import BRANCHES, TOWER, Node
from towers.compiler.ir.spmd import CrossTowerControlFlow, SingleDeviceNode
from towers.compiler.ir.values import Value
from towers.compiler.scheduling.layer_groups import is_large
from towers.core.pinning import home_of


def homes_of_nodes(
    nodes: Sequence[Node], variables: Mapping[Value, Any], specs: Mapping[Value, tf.TensorSpec]
) -> dict[Node, str]:
    """The device of each node that uses a variable, or a large value that flows into a variable or out of one."""
    large, found = _large_values(nodes, specs), dict[Node, str]()
    homes = _leading_to_variables(nodes, variables, large)
    for node in (node for node in nodes if node.place in (None, TOWER) and not isinstance(node, CrossTowerControlFlow)):
        own = (home_of(variables[value]) for value in node.inputs if value in variables)
        near = (homes[value] for value in (*node.outputs, *node.inputs) if value in homes)
        if node.type not in BRANCHES and (home := next(own, None) or next(near, None)):
            found[node] = home
            homes |= {} if isinstance(node, SingleDeviceNode) else dict.fromkeys(large.intersection(node.outputs), home)
    return found


def colocated(nodes: Sequence[Node], variables: Mapping[Value, Any]) -> list[Node]:
    homes = homes_of_nodes(nodes, variables, {})
    return [colocated_inside(dataclasses.replace(node, place=homes.get(node, node.place)), variables) for node in nodes]


def colocated_inside(node: Node, variables: Mapping[Value, Any]) -> Node:
    """Colocates the ops inside a branch, all of whose arithmetic TensorFlow would otherwise run on one device."""
    if node.type not in BRANCHES or isinstance(node, CrossTowerControlFlow) or variables.keys().isdisjoint(node.inputs):
        return node
    return with_sides(node, [Side(colocated(nodes, variables), results) for nodes, results in sides_of(node)])


def one_at_a_time(nodes: Sequence[Node]) -> list[Node]:
    """Has the ops that make large values on one device wait for each other, in the order in which they were traced.

    TensorFlow starts every op that is ready, and so would hold the temporaries of all variables' updates at once.
    """
    large, latest, ordered = _large_values(nodes, {}), dict[str | None, Value](), []
    for node in nodes:
        if node.type in BRANCHES and node.handles:
            node = with_sides(node, [Side(one_at_a_time(inner), results) for inner, results in sides_of(node)])
        elif node.op and not (node.is_constant or node.handles) and (made := large.intersection(node.outputs)):
            previous, latest[node.place] = latest.get(node.place), min(made)
            node = _after(previous, node) if previous else node
        ordered.append(node)
    return ordered


def _after(earlier: Value, node: Node) -> Node:
    def build(*inputs: tf.Tensor) -> Sequence[tf.Tensor]:
        with tf.control_dependencies(inputs[-1:]):
            return node.build(*inputs[:-1])

    return dataclasses.replace(node, build=build, inputs=(*node.inputs, earlier))


def _leading_to_variables(nodes: Sequence[Node], variables: Mapping[Value, Any], large: set[Value]) -> dict[Value, str]:
    homes: dict[Value, str] = {}
    for node in reversed(nodes):
        if node.type in BRANCHES:
            for inner, _ in sides_of(node):
                inside = _leading_to_variables(inner, variables, _large_values(inner, {}))
                homes |= {value: inside[value] for value in node.inputs if value in inside}
        elif not isinstance(node, SingleDeviceNode):
            own = (home_of(variables[value]) for value in written_handles(node) if value in variables)
            if home := next(own, None) or next((homes[value] for value in node.outputs if value in homes), None):
                homes |= dict.fromkeys(large.intersection(node.inputs), home)
    return homes


def _large_values(nodes: Sequence[Node], specs: Mapping[Value, tf.TensorSpec]) -> set[Value]:
    large = {value for value, spec in specs.items() if is_large(spec)}
    for node in nodes:
        if node.op:
            source = node.op.source
            pairs = (*zip(node.inputs, source.inputs, strict=False), *zip(node.outputs, source.outputs, strict=False))
            large.update(value for value, tensor in pairs if is_large(tensor) or _may_be_large(tensor))
    return large


def _may_be_large(tensor: tf.Tensor) -> bool:
    """A table's gradient has no static shape when it is made dense inside a branch."""
    return tensor.dtype.is_floating and not tensor.shape.is_fully_defined()
