"""The pass over whole work on spread variables: a weight, its gradient and what is made of them stay at its home."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.tensorflow.graphs import leave_results_in_place
from towers.compiler.ir.effects import callbacks_in_order, written_handles
from towers.compiler.ir.nodes import TOWER, Node, emit, outside, prune, read_function
from towers.compiler.scheduling.layer_groups import is_large
from towers.compiler.scheduling.tower_program import home_of
from towers.compiler.sharding.partitioning import Once, Spanning

BRANCHES = ("If", "StatelessIf")
_branches = itertools.count()


def homes_of_nodes(
    nodes: Sequence[Node], variables: Mapping[str, Any], specs: Mapping[str, tf.TensorSpec]
) -> dict[Node, str]:
    """For the nodes that use a variable, or a large value that leads to one or comes from one."""
    large, found = _large_values(nodes, specs), dict[Node, str]()
    homes = _leading_to_variables(nodes, variables, large)
    for node in (node for node in nodes if node.place in (None, TOWER) and not isinstance(node, Spanning)):
        own = (home_of(variables[name]) for name in node.inputs if name in variables)
        near = (homes[name] for name in (*node.outputs, *node.inputs) if name in homes)
        if node.type not in BRANCHES and (home := next(own, None) or next(near, None)):
            found[node] = home
            homes |= {} if isinstance(node, Once) else dict.fromkeys(large.intersection(node.outputs), home)
    return found


def at_their_homes(nodes: Sequence[Node], variables: Mapping[str, Any]) -> list[Node]:
    homes = homes_of_nodes(nodes, variables, {})
    return [spread_inside(dataclasses.replace(node, place=homes.get(node, node.place)), variables) for node in nodes]


def spread_inside(node: Node, variables: Mapping[str, Any]) -> Node:
    """TensorFlow would run all the arithmetic of a branch on one device."""
    if node.type not in BRANCHES or isinstance(node, Spanning) or variables.keys().isdisjoint(node.inputs):
        return node
    return as_branch(node, [(at_their_homes(nodes, variables), results) for nodes, results in sides_of(node)])


def as_branch(node: Node, sides: Sequence[tuple[Sequence[Node], Sequence[str]]]) -> Node:
    """The branch with these nodes and results as its sides. It takes what they read besides its own inputs."""
    inputs = (*node.inputs[1:], *(name for nodes, _ in sides for name in outside(nodes) if name not in node.inputs[1:]))

    def run(nodes: Sequence[Node], results: Sequence[str], given: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        with callbacks_in_order(nodes):
            emit(nodes, values := dict(zip(inputs, given, strict=True)))
        leave_results_in_place()
        return [values[name] for name in results]

    def build(test: tf.Tensor, *given: tf.Tensor) -> list[tf.Tensor]:
        return tf.compat.v1.cond(test, *(functools.partial(run, *side, given) for side in sides), strict=True)

    return dataclasses.replace(node, build=build, inputs=(node.inputs[0], *inputs))


def sides_of(node: Node) -> Iterator[tuple[list[Node], list[str]]]:
    """The nodes and the results of each side of a branch."""
    assert node.op is not None
    for name in ("then_branch", "else_branch"):
        prefix = f"branch/{next(_branches)}/"
        nodes, results = read_function(node.op.function_graphs(name)[0], node.inputs[1:], prefix)
        yield prune(nodes, results), results


def _leading_to_variables(nodes: Sequence[Node], variables: Mapping[str, Any], large: set[str]) -> dict[str, str]:
    homes: dict[str, str] = {}
    for node in reversed(nodes):
        if node.type in BRANCHES:
            for inner, _ in sides_of(node):
                inside = _leading_to_variables(inner, variables, _large_values(inner, {}))
                homes |= {name: inside[name] for name in node.inputs if name in inside}
        elif not isinstance(node, Once):
            own = (home_of(variables[name]) for name in written_handles(node) if name in variables)
            if home := next(own, None) or next((homes[name] for name in node.outputs if name in homes), None):
                homes |= dict.fromkeys(large.intersection(node.inputs), home)
    return homes


def _large_values(nodes: Sequence[Node], specs: Mapping[str, tf.TensorSpec]) -> set[str]:
    large = {name for name, spec in specs.items() if is_large(spec)}
    for node in nodes:
        if node.op:
            source = node.op.source
            pairs = (*zip(node.inputs, source.inputs, strict=False), *zip(node.outputs, source.outputs, strict=False))
            large.update(name for name, tensor in pairs if is_large(tensor) or _is_open(tensor))
    return large


def _is_open(tensor: tf.Tensor) -> bool:
    """Such as a table's gradient, made dense inside a branch that does not know its shape."""
    return tensor.dtype.is_floating and not tensor.shape.is_fully_defined()
