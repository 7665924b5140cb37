"""Builds the graph that TensorFlow's placer sees: function calls inlined, conditionals and loops unfolded."""

import collections
import graphlib
from collections.abc import Iterable, Sequence

from towers.compat.tensorflow.registry import FunctionDef, GraphDef, NodeDef
from towers.devices.kernels import attribute
from towers.errors import TowersError
from towers.placement.read import control_flow
from towers.placement.read.graph import Graph, GraphNode, Tensor, stored_device
from towers.placement.read.stored import CONTROL, Body, Library

MAX_NODES = 2_000_000
MAX_DEPTH = 200
CALL_OPS = ("PartitionedCall", "StatefulPartitionedCall")


def inlined(graph_def: GraphDef) -> Graph:
    """Calls that XLA compiles, or that are marked `_noinline`, stay single nodes, as they do in TensorFlow."""
    graph = Graph({function.signature.name: function for function in graph_def.library.function})
    _check_size(graph_def, graph.library)
    _add_body(graph, Body(graph_def.node, graph.library))
    bodies: dict[str, Body] = {}
    queue = collections.deque(graph.nodes)
    while queue:
        node = queue.popleft()
        names = _inlined_functions(node.proto, graph.library)
        if names and node.op not in CALL_OPS and node.op not in graph.library:
            queue += control_flow.unfold(graph, node, [graph.library[name] for name in names])
        elif names:
            function = graph.library[names[0]]
            if names[0] not in bodies:
                arguments = [argument.name for argument in function.signature.input_arg]
                bodies[names[0]] = Body(function.node_def, graph.library, arguments)
            queue += _inline(graph, node, function, bodies[names[0]])
    control_flow.pass_on_tpus(graph)
    return graph


def _inlined_functions(proto: NodeDef, library: Library) -> list[str]:
    if proto.op in control_flow.OPS:
        names = control_flow.functions(proto)
    elif proto.op in CALL_OPS or proto.op in library:
        names = [proto.op if proto.op in library else attribute(proto, "f").func.name]
    else:
        return []
    if missing := [name for name in names if name not in library]:
        raise TowersError(f"Node '{proto.name}' calls '{missing[0]}', which is not in the graph. Export it again.")
    if attribute(proto, "_XlaMustCompile").b or attribute(proto, "_xla_compile_id").s:
        return []
    if proto.op in control_flow.OPS:
        return names if attribute(proto, "_lower_using_switch_merge").b else []
    marks = library[names[0]].attr
    return [] if "api_implements" in marks or ("_noinline" in marks and marks["_noinline"].b) else names


def _check_size(graph_def: GraphDef, library: Library) -> None:
    """Nested calls multiply, so the size is worked out before anything is built."""

    def callees(protos: Iterable[NodeDef]) -> list[str]:
        return [name for proto in protos for name in _inlined_functions(proto, library)]

    bodies = {name: function.node_def for name, function in library.items()} | {"": graph_def.node}
    calls = {name: callees(protos) for name, protos in bodies.items()}
    size: dict[str, int] = {}
    depth: dict[str, int] = {}
    try:
        for name in graphlib.TopologicalSorter(calls).static_order():
            size[name] = len(bodies[name]) + sum(size[callee] for callee in calls[name])
            depth[name] = max((depth[callee] + 1 for callee in calls[name]), default=0)
    except graphlib.CycleError as error:
        raise TowersError(f"Function '{error.args[1][0]}' calls itself, so it cannot be inlined and placed.") from None
    if size[""] > MAX_NODES or depth[""] > MAX_DEPTH:
        raise TowersError(
            f"With its functions inlined, this graph has over {MAX_NODES:,} nodes or calls over {MAX_DEPTH} deep, "
            "which are the limits. Export one signature at a time."
        )


def _add_body(graph: Graph, body: Body, prefix: str = "", arguments: Sequence[GraphNode] = ()) -> dict[str, GraphNode]:
    nodes = dict(zip(body.arguments, arguments, strict=True))
    for stored in body.nodes:
        proto = stored.proto
        nodes[stored.name] = graph.add(GraphNode(prefix + stored.name, proto.op, proto, proto.device, stored.outputs))
    edges = []
    for stored in body.nodes:
        node = nodes[stored.name]
        node.colocated = [nodes[name].name if name in nodes else name for name in stored.colocated]
        edges += [(name, port, node, slot) for slot, (name, port) in enumerate(stored.inputs)]
    for name, port, node, slot in sorted(edges, key=lambda edge: body.arguments.get(edge[0], -1)):
        graph.connect(nodes[name], port, node, CONTROL if port == CONTROL else slot)
    return nodes


def _inline(graph: Graph, call: GraphNode, function: FunctionDef, body: Body) -> list[GraphNode]:
    """Replaces `call` by the function's nodes, and returns those."""
    results = [function.ret.get(output.name, "") for output in function.signature.output_arg]
    if len(call.inputs) != len(body.arguments) or any(edge.port >= len(results) for edge in call.consumers):
        raise TowersError(f"Node '{call.name}' does not fit the function that it calls. Export the model again.")
    multi_device = call.op in CALL_OPS or call.is_glue

    def barrier(role: str, after: Iterable[GraphNode]) -> GraphNode:
        return graph.add_glue(graph.new_name(f"Func/{call.name}/{role}"), "NoOp", call.device, after=after)

    def forward(role: str, tensor: Tensor, device: str, after: Iterable[GraphNode] = ()) -> GraphNode:
        name = graph.new_name(f"Func/{call.name}/{role}")
        node = graph.add_glue(name, "Identity", device if multi_device else call.device, [tensor], after)
        node.colocated = [tensor[0].name] if multi_device else []
        return node

    start = [barrier("input_control_node", [edge.source for edge in call.controls])] if call.controls else []
    arguments = [forward("input", tensor, tensor[0].device, start) for tensor in call.tensors]
    nodes = _add_body(graph, body, f"{call.name}/", arguments)
    added = [nodes[stored.name] for stored in body.nodes]
    for node in added:
        node.function = function.signature.name
        node.device = _inherited(node.device, call.device) if multi_device else call.device
        if start and not node.controls and (not node.inputs or node.op in CALL_OPS or node.op in graph.library):
            graph.connect(start[0], CONTROL, node, CONTROL)
    outputs = [forward("output", (nodes[name], port), "") for name, port in map(body.endpoint, results)]
    effects = [nodes[body.endpoint(name)[0]] for name in function.control_ret.values()] if multi_device else outputs
    done = barrier("output_control_node", effects or start)
    tensors = [(output, 0) for output in outputs]
    graph.replace(call, tensors, done)
    graph.add_glue(call.name, "IdentityN" if outputs else "NoOp", call.device, tensors, [done])
    return added


def _inherited(own: str, caller: str) -> str:
    inner, outer = stored_device(own), stored_device(caller)
    return str(inner.over(outer)) if own and inner and outer else own or caller
