"""Global ops are those that run once and not on every tower, such as the update. This module gives them devices."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from towers.compiler.ir.branches import sides_of
from towers.compiler.ir.effects import written_handles
from towers.compiler.ir.nodes import HOST, TOWER, Node, ancestors, free_values
from towers.compiler.ir.spmd import AllGather, CrossTowerControlFlow, SingleDeviceNode
from towers.compiler.ir.values import Value
from towers.compiler.rules.products import HEAVY
from towers.compiler.scheduling.colocation import one_at_a_time
from towers.compiler.scheduling.global_stages import GlobalStages
from towers.compiler.scheduling.tower_program import Target
from towers.core.pinning import home_of


class Staged(NamedTuple):
    """What runs on the variables themselves, and what a replica runs on its copies."""

    at_home: list[Node]
    on_replicas: list[Node]


@dataclasses.dataclass(frozen=True, eq=False)
class GlobalOps:
    """The global ops that follow one phase's collectives. They start by unpacking the reduced buckets.

    Attributes:
        nodes: The ops, each with its device as its `place`.
        results: The values that later phases, or the caller, read.
        variables: All of the step's variables, by handle.
        written: The variables that the nodes write.
        repeated: For each node of a replicated update, the one that a replica runs on its copies, with no device.
        target: With one that has XLA, the nodes are compiled.
    """

    nodes: list[Node]
    results: dict[Value, tf.TensorSpec | None]
    variables: Mapping[Value, Any]
    written: Sequence[Any] = ()
    repeated: Mapping[Node, Node] = dataclasses.field(default_factory=dict)
    target: Target | None = None

    @property
    def inputs(self) -> list[Value]:
        return free_values([*self.nodes, *self.repeated.values()])

    @property
    def is_compiled(self) -> bool:
        """A `tf.Graph` may have uninitialized variables, or those of TF1, which XLA cannot take."""
        is_asked = self.target is not None and self.target.xla is not None
        return is_asked and tf.compat.v1.executing_eagerly_outside_functions()

    @functools.cached_property
    def staged(self) -> Staged:
        nodes, repeated = self.nodes, dict(self.repeated)
        if self.target and self.is_compiled:
            nodes = GlobalStages(self.variables, self.target, repeated).of(nodes, self.results)
        if self.target and self.target.streams_weights:
            nodes = one_at_a_time(nodes)
        return Staged(nodes, [repeated[node] for node in nodes if node in repeated])

    @functools.cached_property
    def replica_variables(self) -> dict[Value, Any]:
        """The variables that a replica uses, by handle."""
        used = (value for node in self.repeated.values() for value in node.inputs)
        return {value: self.variables[value] for value in used if value in self.variables}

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
    """The device of each node: that of its variable, or else that of the first node that reads its result.

    An op on all-gathered values runs on the first tower's device, unless it is cheap and feeds a variable. The step's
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
        wanted |= {value: device for value in node.inputs if not (_is_unplaced_norm(node) and value in wanted)}
        if len(set(homes)) > 1 and node.type == "If":  # An update under a condition, of variables on several devices.
            inner = [each for side in sides_of(node) for each in side.nodes]
            inside = devices_of(inner, (), variables, target)
            wanted |= {value: inside[each] for each in inner for value in each.inputs if value in node.inputs}
        near_variables.update(node.inputs if is_near_variable else ())
    return devices | _norms_at_their_inputs(nodes, devices)


def _norms_at_their_inputs(nodes: Sequence[Node], devices: Mapping[Node, str]) -> dict[Node, str]:
    """Puts each norm where its input is made, so that a scalar travels and not the gradient."""
    sources = {value: devices[node] for node in nodes for value in node.outputs}
    return {node: sources[node.inputs[0]] for node in nodes if _is_unplaced_norm(node) and node.inputs[0] in sources}


def _is_unplaced_norm(node: Node) -> bool:
    return node.type == "L2Loss" and node.place is None
