"""The stored nodes that must move together, across functions: by `_class`, or by a variable, table or list."""

import collections
from collections.abc import Iterator
from typing import Any

from towers.compat.tensorflow.registry import AttrValue, GraphDef, NodeDef
from towers.placement.predict.op_traits import RESOURCE, VARIANT
from towers.placement.read.stored import CONTROL, REF, Body, Library, StoredNode, argument_types, signature

_HANDLES = (RESOURCE, VARIANT)
_CALLS = {"PartitionedCall", "If", "Case", "While"}

# A function's name ("" for the main graph), a node or argument in it, and for a call's result its port.
_Key = tuple[str, str, int | None]


def is_call(node: NodeDef, library: Library) -> bool:
    """Whether the node only hands its inputs to functions, whose ops are placed one by one."""
    return node.op in library or node.op.removeprefix("Stateful").removeprefix("Stateless") in _CALLS


def functions_in(value: AttrValue) -> list[Any]:
    """An attribute's references to functions. Each has the function's `name`."""
    return [func for func in (value.func, *value.list.func) if func.name]


def functions_used(node: NodeDef, library: Library) -> list[str]:
    """The functions that the node itself may run."""
    used = [func.name for key, value in node.attr.items() if not key.startswith("_") for func in functions_in(value)]
    return [name for name in (node.op, *used) if name in library]


def functions_reached(nodes: list[NodeDef], library: Library) -> set[str]:
    """The functions that these nodes may run, directly or through others."""
    reached: set[str] = set()
    pending = list(nodes)
    while pending:
        for name in set(functions_used(pending.pop(), library)) - reached:
            reached.add(name)
            pending += library[name].node_def
    return reached


def library_of(graph: GraphDef) -> Library:
    return {function.signature.name: function for function in graph.library.function}


def tied_groups(graph: GraphDef) -> list[list[tuple[str, NodeDef]]]:
    """Every node, with the name of its function, in exactly one group."""
    library = library_of(graph)
    bodies = {"": Body(graph.node, library)} | {
        name: Body(function.node_def, library, [argument.name for argument in function.signature.input_arg])
        for name, function in library.items()
    }
    calls = {(scope, n.name) for scope, body in bodies.items() for n in body.nodes if is_call(n.proto, library)}
    parents: dict[_Key, _Key] = {}

    def root(key: _Key) -> _Key:
        key = key if key[:2] in calls else (key[0], key[1], None)
        while parents.setdefault(key, key) != key:
            parents[key] = parents[parents[key]]
            key = parents[key]
        return key

    for scope, body in bodies.items():
        for node in body.nodes:
            for one, other in _ties(scope, node, bodies, library):
                parents[root(one)] = root(other)
    groups = collections.defaultdict(list)
    for scope, body in bodies.items():
        for node in body.nodes:
            groups[root((scope, node.name, None))].append((scope, node.proto))
    return list(groups.values())


def _ties(scope: str, node: StoredNode, bodies: dict[str, Body], library: Library) -> Iterator[tuple[_Key, _Key]]:
    this = (scope, node.name, None)
    yield from ((this, (scope, name, None)) for name in node.colocated)
    inputs = [(scope, name, port) for name, port in node.inputs if port != CONTROL]
    if not is_call(node.proto, library):
        types = argument_types(node.proto, signature(node.proto.op, library).input_arg)
        yield from ((this, key) for key, dtype in zip(inputs, types, strict=False) if dtype in _HANDLES or dtype > REF)
        return
    for name in functions_used(node.proto, library):
        function = library[name]
        # From the end, because If and Case keep their first input for themselves.
        for key, argument in zip(reversed(inputs), reversed(function.signature.input_arg), strict=False):
            if argument.type in _HANDLES:
                yield key, (name, argument.name, None)
            if argument.type == VARIANT:  # Unlike a variable's handle, a list really passes through the call.
                yield key, this
        for port, result in enumerate(function.signature.output_arg):
            if result.type in _HANDLES:
                yield (scope, node.name, port), (name, *bodies[name].endpoint(function.ret.get(result.name, "")))
