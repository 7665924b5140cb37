"""Unfolds If, Case and While into Switch and Merge nodes around calls, as TensorFlow does before it places them.

The nodes, their devices and their order all matter: each can decide where a neighbour goes.
"""

from collections.abc import Iterable, Sequence

import tensorflow as tf

from towers.compat.tensorflow.registry import FunctionDef, NodeDef
from towers.devices.kernels import attribute
from towers.errors import TowersError
from towers.placement.read.graph import Graph, GraphNode, Tensor, dtype_of, stored_device

OPS = frozenset({"If", "StatelessIf", "Case", "StatelessCase", "While", "StatelessWhile"})
_FORWARDS = frozenset({"Identity", "IdentityN", "Enter", "Exit", "Switch", "Merge", "NextIteration"})
_LOOP_EDGES = {("LoopCond", "Switch"), ("Enter", "Merge")}


def functions(proto: NodeDef) -> list[str]:
    """The names of the functions that one of `OPS` runs."""
    if proto.op.endswith("Case"):
        return [branch.name for branch in attribute(proto, "branches").list.func]
    roles = ("then_branch", "else_branch") if proto.op.endswith("If") else ("cond", "body")
    return [attribute(proto, role).func.name for role in roles]


def unfold(graph: Graph, node: GraphNode, called: Sequence[FunctionDef]) -> list[GraphNode]:
    """Replaces `node`, and returns the calls that it leaves to be inlined."""
    if not node.inputs or any(edge.port >= len(node.outputs) for edge in node.consumers):
        raise TowersError(f"Node '{node.name}' has the wrong inputs or outputs for {node.op}. Export the model again.")
    return (_unfold_loop if node.op.endswith("While") else _unfold_branches)(_Builder(graph, node), called)


def pass_on_tpus(graph: Graph) -> None:
    """An inlined node that only forwards what comes from a TPU asks for that TPU too. No other device is passed on."""
    queue = [node for node in graph.nodes if getattr(stored_device(node.device), "kind", None) == "TPU"]
    for source in queue:
        for node in (edge.target for edge in source.consumers):
            if node.op in _FORWARDS and not node.device and (node.is_glue or node.function):
                asked = {each.device for each, _ in node.tensors if (each.op, node.op) not in _LOOP_EDGES}
                if asked == {source.device}:
                    node.device = source.device
                    queue.append(node)


class _Builder:
    """Adds nodes under the name of the node that they replace."""

    def __init__(self, graph: Graph, node: GraphNode) -> None:
        self.graph, self.node = graph, node

    def name(self, role: str) -> str:
        return self.graph.new_name(f"{self.node.name}/{role}")

    def add(
        self, role: str, op: str, inputs: Sequence[Tensor] = (), after: Iterable[GraphNode] = (), ports: int = 1
    ) -> GraphNode:
        """A node on the replaced node's device."""
        return self.graph.add_glue(self.name(role), op, self.node.device, inputs, after, ports)

    def follow(
        self, role: str, op: str, inputs: Sequence[Tensor], after: Iterable[GraphNode] = (), ports: int = 1
    ) -> GraphNode:
        """A node on its first input's device."""
        return self.graph.add_glue(self.name(role), op, inputs[0][0].device, inputs, after, ports)

    def call(self, name: str, function: FunctionDef, inputs: Sequence[Tensor], after: GraphNode) -> GraphNode:
        op, outputs = function.signature.name, tuple(output.type for output in function.signature.output_arg)
        return self.graph.add(
            GraphNode(name, op, NodeDef(op=op), self.node.device, outputs, is_glue=True), inputs, [after]
        )

    def finish(self, outputs: Sequence[Tensor], done: GraphNode, after: Iterable[GraphNode]) -> None:
        self.graph.add_glue(self.node.name, "IdentityN" if outputs else "NoOp", self.node.device, outputs, after)
        self.graph.replace(self.node, outputs, done)


def _unfold_branches(build: _Builder, branches: Sequence[FunctionDef]) -> list[GraphNode]:
    node, count = build.node, len(branches)
    selector, *inputs = node.tensors
    if is_if := node.op.endswith("If"):
        op, roles, ports = "Switch", ["then", "else"], [1, 0]
        selector_role, pivot_roles, merge_role = "switch_pred", ["pivot_f", "pivot_t"], "output"
    else:
        op, roles, ports = "_SwitchN", [f"branch{port}" for port in range(count)], list(range(count))
        selector_role, pivot_roles, merge_role = "branch_index", [f"pivot_{port}" for port in ports], "merge"
    names = [build.name(role) for role in roles]
    first = build.add(selector_role, op, [selector, selector], [edge.source for edge in node.controls], count)
    pivots = [build.add(role, "Identity", [(first, port)]) for port, role in enumerate(pivot_roles)]
    switches = [build.follow(tensor[0].name, op, [tensor, selector], ports=count) for tensor in inputs]
    calls = [
        build.call(name, branch, [(switch, port) for switch in switches], pivots[port])
        for name, branch, port in zip(names, branches, ports, strict=True)
    ]
    merges = [build.add(merge_role, "Merge", [(call, port) for call in calls]) for port in range(len(node.outputs))]
    done = build.add("branch_executed", "Merge", [(pivots[port], 0) for port in ports], calls)
    if is_if:
        for switch, (source, _) in zip(switches, inputs, strict=True):
            switch.colocated = [source.name]
        for glue in [first, *pivots, *calls, *merges, done]:
            glue.colocated = node.colocated
    build.finish([(merge, 0) for merge in merges], done, [done])
    return calls


def _unfold_loop(build: _Builder, called: Sequence[FunctionDef]) -> list[GraphNode]:
    graph, node, (condition, body), inputs = build.graph, build.node, called, build.node.tensors
    condition_name, body_name = build.name("cond"), build.name("body")
    enters = [build.follow("enter", "Enter", [tensor]) for tensor in inputs]
    if node.controls:
        start = build.add("LoopControlInputs", "NoOp", after=[edge.source for edge in node.controls])
        for enter in enters:
            graph.add(enter, after=[start])
    # A resource that the body hands back as it came enters the loop once, and does not go round.
    returned = set(body.ret.values())
    constant = {index for index, argument in enumerate(body.signature.input_arg) if argument.name in returned}
    carried = [i for i, tensor in enumerate(inputs) if dtype_of(tensor) != tf.resource or i not in constant]
    merges = {i: build.follow("merge", "Merge", [(enters[i], 0)]) for i in carried}
    arguments = [(merges.get(i, enter), 0) for i, enter in enumerate(enters)]
    test = build.call(condition_name, condition, arguments, merges[carried[0]])
    go_on = build.add("LoopCond", "LoopCond", [(test, 0)])
    switches = {
        i: build.follow(f"{inputs[i][0].name}_switch", "Switch", [(merges[i], 0), (go_on, 0)], ports=2) for i in carried
    }
    pivot = build.add("loop_body_control", "Identity", [(switches[carried[0]], 1)])
    arguments = [(switches[i], 1) if i in switches else (enter, 0) for i, enter in enumerate(enters)]
    step = build.call(body_name, body, arguments, pivot)
    exits = {i: build.follow("exit", "Exit", [(switches[i], 0)]) for i in carried}
    done = build.add("LoopExecuted", "NoOp", after=exits.values())
    build.finish([(exits[i], 0) if i in exits else tensor for i, tensor in enumerate(inputs)], done, [])
    for i, merge in merges.items():
        again = graph.add_glue(build.name("next_iteration"), "NextIteration", merge.device, [(step, i)], [step])
        graph.connect(again, 0, merge, 1)
    return [test, step]
