"""The ops of a step that are not sharded, such as the update: their devices, and what they are in one phase."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from towers.compiler.ir.branches import sides_of
from towers.compiler.ir.effects import written_handles
from towers.compiler.ir.nodes import HOST, TOWER, Node, ancestors, free_values
from towers.compiler.ir.spmd import AllGather, Collective, CrossTowerControlFlow, SingleDeviceNode
from towers.compiler.ir.values import Value
from towers.compiler.rules.products import HEAVY
from towers.compiler.scheduling.branchless import finiteness_guards, without_guards
from towers.compiler.scheduling.buckets import norms_of_buckets
from towers.compiler.scheduling.colocation import colocated_inside
from towers.compiler.scheduling.replicated_update import ReplicatedUpdate
from towers.compiler.scheduling.tower_program import Target, TowerIO
from towers.core.pinning import home_of


@dataclasses.dataclass(frozen=True, eq=False)
class GlobalOps:
    """What follows one phase's collectives. It starts by unpacking their buckets.

    Attributes:
        nodes: Each with its device.
        results: What later phases, or the caller, read.
        variables: All of the step's, by handle.
        written: The variables that the nodes write.
        replica_nodes: What a replica runs to make the same update on its own copies. They have no device.
        replica_variables: The variables that those use, by handle.
    """

    nodes: list[Node]
    results: dict[Value, tf.TensorSpec | None]
    variables: Mapping[Value, Any]
    written: Sequence[Any] = ()
    replica_nodes: Sequence[Node] = ()
    replica_variables: Mapping[Value, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls,
        devices: Mapping[Node, str],
        io: TowerIO,
        needed: Collection[Value],
        specs: Mapping[Value, tf.TensorSpec],
        update: ReplicatedUpdate | None,
        variables: Mapping[Value, Any],
        target: Target,
    ) -> "GlobalOps":
        """`devices` has the phase's nodes. Its collectives have been made by then, and are left as aliases."""
        nodes = sorted(devices, key=lambda node: not isinstance(node, Collective))
        placed = [bucket.unpacking_node() for bucket in io.buckets]
        placed += [dataclasses.replace(node, place=devices[node]) for node in nodes]

        repeated, summed = update.nodes if update else {}, {value for b in io.for_replicas for value in b.values}
        chosen = [repeated.get(node, node) for node in nodes if node in repeated or not summed.isdisjoint(node.inputs)]
        unpacking = (bucket.unpacking_node() for bucket in io.for_replicas)
        on_replicas = [dataclasses.replace(node, place=None) for node in (*unpacking, *chosen)]

        wanted = {*needed, *free_values(on_replicas)}
        results = {value: specs.get(value) for node in nodes for value in node.outputs if value in wanted}
        guards = finiteness_guards(placed, variables)
        placed = without_guards(norms_of_buckets(placed, io.buckets, results), guards, results)
        if target.streams_weights:
            placed = [colocated_inside(node, variables) for node in placed]
        on_replicas = norms_of_buckets(on_replicas, io.buckets, results)
        on_replicas = without_guards(
            on_replicas, guards, [v for node in on_replicas for v in node.outputs if v in needed]
        )

        written = {
            handle: variables[handle] for node in nodes for handle in written_handles(node) if handle in variables
        }
        used = {value: variables[value] for node in chosen for value in node.inputs if value in variables}
        return cls(placed, results, variables, list(written.values()), on_replicas, used)

    @property
    def hyperparameters(self) -> list[Any]:
        """The variables that a replica only reads, such as the learning rate."""
        written = set(map(id, self.written))
        return [variable for variable in self.replica_variables.values() if id(variable) not in written]

    def without_effects(self) -> "GlobalOps":
        """Only the nodes that lead to the results, for a step in which no effect does."""
        return GlobalOps(ancestors(self.nodes, self.results), self.results, self.variables)


def devices_of(
    nodes: Sequence[Node], read_by_towers: Iterable[Value], variables: Mapping[Value, Any], target: Target
) -> dict[Node, str]:
    """A node runs with its variable, or else with the first node that reads it.

    An op on all-gathered values is for the first tower's device, unless it is light and leads to a variable. The step's
    results are made on the primary device, or on the host if they grow with the batch.
    """
    first_tower, host = target.first_tower, target.host
    wanted, near_variables, devices = dict.fromkeys(read_by_towers, first_tower), set[Value](), {}
    for node in reversed(nodes):
        homes = [home_of(variables[value]) for value in written_handles(node) or node.inputs if value in variables]
        is_near_variable = bool(homes) or (node.type not in HEAVY and not near_variables.isdisjoint(node.outputs))
        default = host if isinstance(node, AllGather | SingleDeviceNode) else target.primary
        asked = next((wanted[value] for value in node.outputs if value in wanted), default)
        if isinstance(node, CrossTowerControlFlow):
            device, is_near_variable = first_tower, False
        elif homes:
            device = max(homes, key=homes.count)
        elif node.place not in (None, TOWER):
            device = host if node.place == HOST else node.place
        else:
            device = first_tower if node.op and isinstance(node, SingleDeviceNode) and not is_near_variable else asked
        devices[node] = device
        wanted |= {value: device for value in node.inputs if not (_is_free_norm(node) and value in wanted)}
        if len(set(homes)) > 1 and node.type == "If":  # An update under a condition, of variables on several devices.
            inner = [each for side in sides_of(node) for each in side.nodes]
            inside = devices_of(inner, (), variables, target)
            wanted |= {value: inside[each] for each in inner for value in each.inputs if value in node.inputs}
        near_variables.update(node.inputs if is_near_variable else ())
    return devices | _norms_at_their_inputs(nodes, devices)


def _norms_at_their_inputs(nodes: Sequence[Node], devices: Mapping[Node, str]) -> dict[Node, str]:
    """So that a scalar travels for a gradient's norm, and not the gradient."""
    sources = {value: devices[node] for node in nodes for value in node.outputs}
    return {node: sources[node.inputs[0]] for node in nodes if _is_free_norm(node) and node.inputs[0] in sources}


def _is_free_norm(node: Node) -> bool:
    return node.type == "L2Loss" and node.place is None
