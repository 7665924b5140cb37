"""Finds the global ops that update the weights. In data parallelism each tower repeats them on its own copies."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from towers.compat.keras.variables import backend_variable
from towers.compiler.ir.branches import Side, sides_of, with_sides
from towers.compiler.ir.effects import only_uses_variables, written_handles
from towers.compiler.ir.nodes import BRANCHES, HOST, Node
from towers.compiler.ir.spmd import Collective, CrossTowerControlFlow, SingleDeviceNode
from towers.compiler.ir.values import Value


@dataclasses.dataclass(frozen=True, eq=False)
class ReplicatedUpdate:
    """The `weights` that the towers read and the step trains, and all the `variables` that their update uses.

    Those have these `handles`. `nodes` maps each global op of that update to the node that a replica runs for it.
    """

    weights: list[Any]
    variables: list[Any]
    handles: Collection[Value]
    nodes: Mapping[Node, Node]

    @functools.cached_property
    def inputs(self) -> set[Value]:
        return {value for node in self.nodes.values() for value in node.inputs}

    def replica_nodes_for(self, rewritten: Sequence[Node], not_repeated: set[Value]) -> dict[Node, Node]:
        """Maps each of a phase's `rewritten` ops that replicas repeat to the replica's version of it.

        The values that are `not_repeated` are computed once, and sent to the replicas.
        """
        rebuilt = {node.op: own for node, own in self.nodes.items() if own is not node}
        needed, found = set(self.inputs), {}
        for node in reversed(rewritten):
            is_read = not needed.isdisjoint(node.outputs) and not_repeated.isdisjoint(node.outputs)
            if is_read or any(handle in self.handles for handle in written_handles(node)):
                own = found[node] = dataclasses.replace(rebuilt.get(node.op, node), place=None)
                needed.update(own.inputs)
        return dict(reversed(found.items()))


def replicated_update(
    nodes: Sequence[Node], read: Iterable[Value], variables: Mapping[Value, Any]
) -> ReplicatedUpdate | None:
    """`read` are the handles whose values go to the towers. Returns `None` if a replica cannot repeat some write."""
    nodes = [node for node in nodes if not isinstance(node, CrossTowerControlFlow)]
    written = {handle for node in nodes for handle in written_handles(node) if handle in variables}
    weights = [handle for handle in dict.fromkeys(read) if handle in written and is_weight(variables[handle])]
    rebuilt = _branches_to_rebuild(nodes, weights, variables)
    inner = {node: [each for side in sides for each in side.nodes] for node, sides in rebuilt.items()}
    branch_of = {each: node for node, own in inner.items() for each in own}
    writes = {each: written_handles(each) for node in nodes for each in inner.get(node, [node])}

    handles, chosen = set(weights), set[Node]()
    count = -1
    while count != len(handles):  # An op that is chosen may use more variables, whose writes are then needed too.
        count, needed = len(handles), set[Value]()
        for node in reversed(writes):
            is_read = not needed.isdisjoint(node.outputs)
            is_needed = is_read and (node in branch_of or _is_worth_repeating(node, written, variables))
            if is_needed or not handles.isdisjoint(writes[node]):
                chosen.add(node)
                needed.update(node.inputs, branch_of[node].inputs[:1] if node in branch_of else ())
                handles.update(value for value in node.inputs if value in variables)
    if not weights or not all(_can_be_repeated(node, variables) for node in chosen):
        return None
    repeated = {node: node for node in nodes if node in chosen}
    repeated |= {node: _with_only(chosen, node, sides) for node, sides in rebuilt.items()}
    used = [variable for handle, variable in variables.items() if handle in handles]
    return ReplicatedUpdate([variables[handle] for handle in weights], used, handles, repeated)


def is_weight(variable: Any) -> bool:
    own = backend_variable(variable)
    return own.trainable and own.dtype.is_floating and own.shape.is_fully_defined()


def _branches_to_rebuild(
    nodes: Sequence[Node], weights: Collection[Value], variables: Mapping[Value, Any]
) -> dict[Node, Sequence[Side]]:
    """The branches around an update that a replica cannot run as they are, each with its sides.

    Such a branch also trains an embedding table, which is not replicated, or has ops tied to a variable's device.
    """
    used, found = {value for node in nodes for value in node.inputs}, {}
    for node in (node for node in nodes if node.type in BRANCHES and used.isdisjoint(node.outputs)):
        assert node.op is not None
        trained = {handle for handle in written_handles(node) if handle in variables and is_weight(variables[handle])}
        is_tied = any(inner.device or "_class" in inner.attr for inner in node.op.inner_nodes())
        if not trained.isdisjoint(weights) and (is_tied or not trained.issubset(weights)):
            found[node] = sides_of(node)
    return found


def _with_only(chosen: Collection[Node], branch: Node, sides: Sequence[Side]) -> Node:
    kept = ([dataclasses.replace(node, place=None) for node in side.nodes if node in chosen] for side in sides)
    bare = dataclasses.replace(branch, inputs=branch.inputs[:1], outputs=())
    return with_sides(bare, [Side(nodes, ()) for nodes in kept])


def _is_worth_repeating(node: Node, written: set[Value], variables: Mapping[Value, Any]) -> bool:
    """An op on all-gathered values runs once, since a kernel that adds many of them need not round alike twice."""
    if isinstance(node, Collective | SingleDeviceNode) or node.has_effect or not _can_be_repeated(node, variables):
        return False
    return all(value in written for value in node.inputs if value in variables)


def _can_be_repeated(node: Node, variables: Mapping[Value, Any]) -> bool:
    has_own_handles = all(handle in variables for handle in node.handles)
    return has_own_handles and only_uses_variables(node) and (node.place != HOST or node.has_effect)
