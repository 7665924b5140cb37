"""The nodes of a served graph that each device gets a copy of."""

from collections.abc import Callable, Iterable, Mapping

from towers.compat.tensorflow.registry import AttrValue, FunctionDef, GraphDef, NodeDef
from towers.devices.names import DeviceName
from towers.placement.read.serving import needed, node_name, tensor_name
from towers.placement.read.stored import Library
from towers.placement.rewrite.moves import Moves
from towers.placement.rewrite.placing import rewrite_graph
from towers.placement.rewrite.ties import functions_in, functions_reached, library_of

_INLETS = "inlets/"


class Template:
    """Holds one subgraph per signature, since two signatures may feed the same nodes at different points.

    Nodes without inputs, such as variables, tables and constants, are there once and serve every subgraph.
    """

    def __init__(self, source: GraphDef) -> None:
        self._source = {node.name: node for node in source.node}
        self._library = library_of(source)
        self._nodes: dict[str, NodeDef] = {}

    def add_subgraph(self, prefix: str, wanted: Iterable[str], fed: Mapping[str, int]) -> Callable[[str], str]:
        """Adds what makes `wanted` from the `fed` tensors, given with their dtypes. Returns old names to new."""
        inlets = {tensor_name(tensor): f"{_INLETS}{prefix}/{index}" for index, tensor in enumerate(fed)}
        for inlet, dtype in zip(inlets.values(), fed.values(), strict=True):
            self._nodes[inlet] = NodeDef(name=inlet, op="Placeholder", attr={"dtype": AttrValue(type=dtype)})

        def rename(tensor: str) -> str:
            if tensor.startswith("^"):
                return f"^{rename(tensor[1:])}"
            scope = prefix if self._source[node_name(tensor)].input else "shared"
            return inlets.get(tensor_name(tensor), f"{scope}/{tensor}")

        for node in needed(self._source, wanted, inlets):
            copy = _renamed(node, f"{prefix if node.input else 'shared'}/{node.name}", map(rename, node.input))
            copy.attr.pop("_class", None)
            _suffix(copy.attr, "frame_name", prefix)
            self._nodes[copy.name] = copy
        return rename

    def copy_to(self, out: GraphDef, name: str, device: DeviceName, wiring: Mapping[str, str]) -> None:
        """Adds a copy on `device`, under the scope `name`, which reads `wiring[inlet]` in place of each inlet."""
        graph = GraphDef(node=self._nodes.values())
        graph.library.function.extend(_functions_needed(list(graph.node), self._library))
        rewrite_graph(graph, Moves(everything=device))
        for node in graph.node:
            if not node.name.startswith(_INLETS):
                inputs = [in_replica(name, tensor, wiring) for tensor in node.input]
                out.node.append(_set_apart(_renamed(node, f"{name}/{node.name}", inputs), name, self._library))
        for function in graph.library.function:
            function.signature.name += f"_{name}"
            _suffix(function.attr, "api_implements", name)
            for training_only in ("forward_function_name", "backward_function_name"):
                function.attr.pop(training_only, None)
            for node in function.node_def:
                _set_apart(node, name, self._library)
            out.library.function.append(function)


def in_replica(replica: str, tensor: str, wiring: Mapping[str, str]) -> str:
    """The name that a tensor of the template has in one copy."""
    if tensor.startswith("^"):
        return f"^{node_name(in_replica(replica, tensor[1:], wiring))}"
    return wiring.get(tensor, f"{replica}/{tensor}")


def _functions_needed(nodes: list[NodeDef], library: Library) -> list[FunctionDef]:
    """The functions that the nodes call, and the alternatives that TensorFlow may swap in, such as cuDNN's LSTM."""

    def interface(name: str) -> bytes:
        return library[name].attr["api_implements"].s if "api_implements" in library[name].attr else b""

    interfaces = {interface(name) for name in functions_reached(nodes, library)} - {b""}
    alternatives = [NodeDef(op=name) for name in library if interface(name) in interfaces]
    return [library[name] for name in sorted(functions_reached(nodes + alternatives, library))]


def _set_apart(node: NodeDef, replica: str, library: Library) -> NodeDef:
    """Points a node at this copy's own functions, variables, tables and loops."""
    if node.op in library:
        node.op += f"_{replica}"
    for func in (func for value in node.attr.values() for func in functions_in(value) if func.name in library):
        func.name += f"_{replica}"
    _suffix(node.attr, "shared_name", replica)
    _suffix(node.attr, "frame_name", replica)
    return node


def _renamed(node: NodeDef, name: str, inputs: Iterable[str]) -> NodeDef:
    return NodeDef(name=name, op=node.op, input=inputs, device=node.device, attr=node.attr)


def _suffix(attrs: Mapping[str, AttrValue], key: str, suffix: str) -> None:
    if key in attrs and attrs[key].s:
        attrs[key].s += f"_{suffix}".encode()
