"""Takes an `If` apart into the nodes of its two sides, and builds it again from other nodes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from towers.compat.tensorflow.graphs import leave_results_in_place
from towers.compiler.ir.effects import callbacks_in_order
from towers.compiler.ir.inlining import functions_of, read_function
from towers.compiler.ir.nodes import Node, evaluate, free_values, prune
from towers.compiler.ir.values import Value


class Side(NamedTuple):
    """The "then" or the "else" of a branch. Its nodes read the values of the enclosing program directly."""

    nodes: Sequence[Node]
    results: Sequence[Value]


@dataclasses.dataclass(frozen=True, eq=False)
class _RewrittenBranch(Node):
    sides: Sequence[Side] = ()


def sides_of(node: Node) -> Sequence[Side]:
    """The side for a true condition, and then the other."""
    if isinstance(node, _RewrittenBranch):
        return node.sides
    assert node.op is not None
    read = (read_function(graph, node.inputs[1:]) for graph in functions_of(node.op))
    return [Side(prune(nodes, results), results) for nodes, results in read]


def with_sides(node: Node, sides: Sequence[Side]) -> Node:
    """The branch with new sides. Any outer values that they newly read are added to its inputs."""
    own = node.inputs[1:]
    inputs = (*own, *dict.fromkeys(value for side in sides for value in free_values(side.nodes) if value not in own))

    def run(side: Side, given: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        with callbacks_in_order(side.nodes):
            results = evaluate(side.nodes, dict(zip(inputs, given, strict=True)), side.results)
        leave_results_in_place()
        return results

    def build(condition: tf.Tensor, *given: tf.Tensor) -> list[tf.Tensor]:
        return tf.compat.v1.cond(condition, *(functools.partial(run, side, given) for side in sides), strict=True)

    return node.converted(_RewrittenBranch, build=build, inputs=(node.inputs[0], *inputs), sides=sides)
