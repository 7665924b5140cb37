"""Finds where a sum over the towers is cheaper later: linear ops that make a small value of a large one.

LoRA is the usual case. The gradient of a whole kernel is only multiplied by the two thin factors, so each tower does
that with its own part, and the thin results are summed.
"""

import collections
from collections.abc import Collection

from towers.compiler.ir.nodes import Node
from towers.compiler.rules.registry import MEASURES
from towers.compiler.shapes.inference import Survey

_PRODUCTS = frozenset({"BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum", "MatMul", "Mul"})
_OF_FIRST_INPUT = frozenset({"Cast", "ExpandDims", "RealDiv", "Reshape", "Squeeze", "Sum", "Transpose"})


def narrowing(survey: Survey, rows: Collection[str]) -> dict[Node, int]:
    """The nodes that had better get parts, each with the position of that input."""
    scope, from_rows = survey.scope, set(rows)
    readers: dict[str, list[Node]] = collections.defaultdict(list)
    for node in (node for node in scope.nodes if node.type not in MEASURES):
        if not from_rows.isdisjoint(node.inputs):
            from_rows.update(node.outputs)
        for name in from_rows.intersection(node.inputs):
            readers[name].append(node)

    def is_linear(node: Node, name: str) -> bool:
        is_alone = [each for each in node.inputs if each in from_rows] == [name]
        takes_it = node.type in _PRODUCTS or (node.type in _OF_FIRST_INPUT and node.inputs[0] == name)
        return is_alone and takes_it and all(survey.dtypes[each].is_floating for each in (name, *node.outputs))

    least, found = dict[str, int](), dict[Node, int]()
    for name in reversed([name for node in scope.nodes for name in node.outputs if name in from_rows]):
        least[name] = survey.bytes(name)
        if name not in scope.outputs and all(is_linear(node, name) for node in readers[name]):
            later = sum(least[node.outputs[0]] for node in readers[name])
            if 2 * later < least[name]:
                least[name] = later
                found |= {node: node.inputs.index(name) for node in readers[name]}
    return found
