"""Takes an `If` apart into the nodes of its two sides, and builds it again from other nodes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from towers.compat.tensorflow.graphs import leave_results_in_place
from towers.compiler.ir.effects import callbacks_in_order
from towers.compiler.ir.inlining import functions_of, read_function
from towers.compiler.ir.nodes import Node, emit, free_values, prune
from towers.compiler.ir.values import Value


class Side(NamedTuple):
    """Its nodes read the values around the branch directly, by their own ids."""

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
    """The branch with other sides. Whatever else they read is added to its inputs."""
    own = node.inputs[1:]
    inputs = (*own, *dict.fromkeys(value for side in sides for value in free_values(side.nodes) if value not in own))

    def run(side: Side, given: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        with callbacks_in_order(side.nodes):
            emit(side.nodes, values := dict(zip(inputs, given, strict=True)))
        leave_results_in_place()
        return [values[result] for result in side.results]

    def build(condition: tf.Tensor, *given: tf.Tensor) -> list[tf.Tensor]:
        return tf.compat.v1.cond(condition, *(functools.partial(run, side, given) for side in sides), strict=True)

    return node.converted(_RewrittenBranch, build=build, inputs=(node.inputs[0], *inputs), sides=sides)
