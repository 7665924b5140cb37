"""The nodes of a GraphDef or of one function: their output types and inputs, in the order TensorFlow adds them."""

import collections
import dataclasses
import heapq
from collections.abc import Iterable, Mapping, Sequence

from towers.compat.tensorflow.registry import FunctionDef, NodeDef, OpDef, find_op
from towers.devices.kernels import attribute
from towers.errors import TowersError

CONTROL = -1
REF = 100  # The DataType of a reference is its base type's plus this.
Library = Mapping[str, FunctionDef]
_MAX_OUTPUTS = 100_000


@dataclasses.dataclass(frozen=True, slots=True)
class StoredNode:
    """`inputs` are (node or argument, port) pairs, and `colocated` the names after `loc:@` in `_class`."""

    proto: NodeDef
    name: str
    outputs: tuple[int, ...]
    inputs: tuple[tuple[str, int], ...]
    colocated: tuple[str, ...]


class Body:
    """Nodes that refer to each other by name."""

    def __init__(self, protos: Iterable[NodeDef], library: Library, arguments: Sequence[str] = ()) -> None:
        self._library = library
        self._protos: dict[str, NodeDef] = {}
        for proto in protos:
            if self._protos.setdefault(proto.name, proto) is not proto:
                raise _damaged(f"two nodes are named '{proto.name}'")
        self.arguments = {name: index for index, name in enumerate(arguments)}
        self.nodes = _in_import_order([self._read(proto) for proto in self._protos.values()])

    def endpoint(self, tensor: str) -> tuple[str, int]:
        """Reads `^node`, `node`, `node:1` or, as functions write it, `node:output_name:1`."""
        name, *rest = tensor.removeprefix("^").split(":")
        if (name not in self._protos and name not in self.arguments) or (rest and not rest[-1].isdecimal()):
            raise _damaged(f"it reads '{tensor}', which is not in it")
        if tensor.startswith("^"):
            return name, CONTROL
        port = int(rest[-1]) if rest else 0
        if len(rest) == 2 and name in self._protos:
            proto = self._protos[name]
            for argument in signature(proto.op, self._library).output_arg:
                if argument.name == rest[0]:
                    break
                port += len(argument_types(proto, [argument]))
        return name, port

    def _read(self, proto: NodeDef) -> StoredNode:
        groups = proto.attr["_class"].list.s if "_class" in proto.attr else ()
        return StoredNode(
            proto,
            proto.name,
            argument_types(proto, signature(proto.op, self._library).output_arg),
            tuple(self.endpoint(tensor) for tensor in proto.input),
            tuple(group[5:].decode(errors="replace") for group in groups if group.startswith(b"loc:@")),
        )


def signature(op: str, library: Library) -> OpDef:
    """An op's or a function's definition. That of an unknown op is empty."""
    return library[op].signature if op in library else find_op(op) or OpDef()


def argument_types(proto: NodeDef, arguments: Iterable[OpDef.ArgDef]) -> tuple[int, ...]:
    """The DataType of each tensor that these input or output arguments stand for in this node."""
    types: list[int] = []
    for argument in arguments:
        if argument.type_list_attr:
            types += attribute(proto, argument.type_list_attr).list.type
            continue
        count = attribute(proto, argument.number_attr).i if argument.number_attr else 1
        if count > _MAX_OUTPUTS:
            raise TowersError(f"Node '{proto.name}' has {count:,} tensors. The limit is {_MAX_OUTPUTS:,}.")
        types += [(argument.type or attribute(proto, argument.type_attr).type) + REF * argument.is_ref] * count
    return tuple(types)


def _in_import_order(nodes: list[StoredNode]) -> list[StoredNode]:
    """Each node after its inputs, and otherwise as stored. Several of the placer's choices follow this order."""
    position = {node.name: index for index, node in enumerate(nodes)}
    back_edges = {node.name for node in nodes if node.proto.op.endswith("NextIteration")}
    waiting, consumers = [], collections.defaultdict(list)
    for index, node in enumerate(nodes):
        skipped = back_edges if back_edges and node.proto.op.endswith("Merge") else ()
        sources = [name for name, _ in node.inputs if name in position and name not in skipped]
        waiting.append(len(sources))
        for name in sources:
            consumers[name].append(index)
    ready, ordered = [index for index, count in enumerate(waiting) if not count], []
    while ready:
        ordered.append(nodes[heapq.heappop(ready)])
        for index in consumers[ordered[-1].name]:
            waiting[index] -= 1
            if not waiting[index]:
                heapq.heappush(ready, index)
    if len(ordered) < len(nodes):
        raise _damaged(f"'{nodes[next(i for i, count in enumerate(waiting) if count)].name}' depends on a cycle")
    return ordered


def _damaged(cause: str) -> TowersError:
    return TowersError(f"The graph is truncated or damaged: {cause}. Copy or export the model again.")
