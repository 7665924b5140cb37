"""Finds where an all-reduce is cheaper later, after linear ops that make a small value of a large one.

LoRA is the usual case. The gradient of the full kernel is only multiplied by the two thin factors, so each tower does
that with its own partial sum, and the thin results are summed.
"""

import collections
from collections.abc import Collection

from towers.compiler.ir.nodes import SHAPE_OPS, Node
from towers.compiler.ir.values import Value
from towers.compiler.shapes.inference import ShapeAnalysis

_PRODUCTS = frozenset({"BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum", "MatMul", "Mul"})
_OF_FIRST_INPUT = frozenset({"Cast", "ExpandDims", "RealDiv", "Reshape", "Squeeze", "Sum", "Transpose"})


def deferred_sums(analysis: ShapeAnalysis, sharded: Collection[Value]) -> dict[Node, int]:
    """The nodes that should read a partial sum, each with the position of that input."""
    region, from_batch = analysis.region, set(sharded)
    readers: dict[Value, list[Node]] = collections.defaultdict(list)
    for node in (node for node in region.nodes if node.type not in SHAPE_OPS):
        if not from_batch.isdisjoint(node.inputs):
            from_batch.update(node.outputs)
        for value in from_batch.intersection(node.inputs):
            readers[value].append(node)

    def is_linear(node: Node, value: Value) -> bool:
        is_alone = [each for each in node.inputs if each in from_batch] == [value]
        takes_it = node.type in _PRODUCTS or (node.type in _OF_FIRST_INPUT and node.inputs[0] == value)
        return is_alone and takes_it and all(analysis.dtypes[each].is_floating for each in (value, *node.outputs))

    # Going backward, `least` is the fewest bytes that must be all-reduced for a value, at it or after it.
    least, found = dict[Value, int](), dict[Node, int]()
    for value in reversed([value for node in region.nodes for value in node.outputs if value in from_batch]):
        least[value] = analysis.bytes(value)
        if value not in region.outputs and all(is_linear(node, value) for node in readers[value]):
            later = sum(least[node.outputs[0]] for node in readers[value])
            if 2 * later < least[value]:
                least[value] = later
                found |= {node: node.inputs.index(value) for node in readers[value]}
    return found
