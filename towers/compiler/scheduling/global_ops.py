"""The pass over a step's whole work: the device of each node, and which nodes replicated towers repeat."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.keras.variables import backend_variable
from towers.compiler.ir.effects import only_uses_variables, written_handles
from towers.compiler.ir.nodes import HOST, TOWER, Node, ancestors, read_function
from towers.compiler.manual.collectives import GATHER
from towers.compiler.rules.products import HEAVY
from towers.compiler.scheduling.tower_program import Target, home_of
from towers.compiler.sharding.partitioning import Once, Spanning


@dataclasses.dataclass(frozen=True, eq=False)
class Work:
    """One round's whole nodes, each with its device. Later rounds, or the caller, read the `results`.

    The `mirrored` ones lead to writes of weights, and have no device. They use the `mirrored_variables`, by the name
    of their handle, among which the `settings` are only read. `variables` are all of the step's.
    """

    nodes: list[Node]
    results: dict[str, tf.TensorSpec | None]
    written: list[Any]
    mirrored: list[Node]
    mirrored_variables: dict[str, Any]
    settings: list[Any]
    variables: Mapping[str, Any]

    def without_effects(self) -> "Work":
        """The nodes that lead to the results, for work in which no effect does."""
        nodes = ancestors(self.nodes, self.results)
        return Work(nodes, self.results, [], [], {}, [], self.variables)


@dataclasses.dataclass(frozen=True, eq=False)
class Mirrored:
    """The `weights` that a step's towers read and it trains, the `nodes` that do that, and all their `variables`."""

    weights: list[Any]
    variables: list[Any]
    nodes: frozenset[Node]


def mirrored_work(nodes: Sequence[Node], read: Iterable[str], variables: Mapping[str, Any]) -> Mirrored | None:
    """`read` are the handles whose values go to the towers. Nothing, if some write cannot be made twice."""
    nodes = [node for node in nodes if not isinstance(node, Spanning)]
    writes = {node: written_handles(node) for node in nodes}
    written = {handle for handles in writes.values() for handle in handles if handle in variables}
    weights = [name for name in dict.fromkeys(read) if name in written and is_weight(variables[name])]
    handles, chosen = set(weights), set[Node]()
    while True:
        count, needed = len(handles), set[str]()
        for node in reversed(nodes):
            is_needed = not needed.isdisjoint(node.outputs) and _is_worth_repeating(node, written, variables)
            if is_needed or not handles.isdisjoint(writes[node]):
                chosen.add(node)
                needed.update(node.inputs)
                handles.update(name for name in node.inputs if name in variables)
        if len(handles) == count:
            break
    if not weights or not all(_can_be_repeated(node, variables) for node in chosen):
        return None
    used = [variable for name, variable in variables.items() if name in handles]
    return Mirrored([variables[name] for name in weights], used, frozenset(chosen))


def is_weight(variable: Any) -> bool:
    own = backend_variable(variable)
    return own.trainable and own.dtype.is_floating and own.shape.is_fully_defined()


def _is_worth_repeating(node: Node, written: set[str], variables: Mapping[str, Any]) -> bool:
    """Work on joined rows is done once, since kernels that add rows up need not round alike twice."""
    if node.exchange or node.has_effect or isinstance(node, Once) or not _can_be_repeated(node, variables):
        return False
    return all(name in written for name in node.inputs if name in variables)


def _can_be_repeated(node: Node, variables: Mapping[str, Any]) -> bool:
    pairs = zip(node.inputs, node.op.source.inputs, strict=False) if node.op else ()
    has_own_handles = all(name in variables for name, tensor in pairs if tensor.dtype == tf.resource)
    return has_own_handles and only_uses_variables(node) and (node.place != HOST or node.has_effect)


def devices_of(
    nodes: Sequence[Node], read_by_towers: Iterable[str], variables: Mapping[str, Any], target: Target
) -> dict[Node, str]:
    """A node runs with its variable, or else with the first node that reads it.

    Work on joined rows is for the first tower's device, unless it is light and leads to a variable. Results are
    made at the hub, but rows are joined for the caller on the host.
    """
    first_tower, host = target.first_tower, target.host
    wanted, at_homes, devices = dict.fromkeys(read_by_towers, first_tower), set[str](), {}
    for node in reversed(nodes):
        homes = [home_of(variables[name]) for name in written_handles(node) or node.inputs if name in variables]
        is_at_home = bool(homes) or (node.type not in HEAVY and not at_homes.isdisjoint(node.outputs))
        asked = next((wanted[name] for name in node.outputs if name in wanted), host if _has_rows(node) else target.hub)
        if isinstance(node, Spanning):
            device, is_at_home = first_tower, False
        elif homes:
            device = max(homes, key=homes.count)
        elif node.place not in (None, TOWER):
            device = host if node.place == HOST else node.place
        else:
            device = first_tower if node.op and isinstance(node, Once) and not is_at_home else asked
        devices[node] = device
        wanted |= dict.fromkeys(node.inputs, device)
        if len(set(homes)) > 1 and node.type == "If":  # An update under a condition, of variables that are spread.
            wanted |= _wanted_by_branches(node, variables, target)
        at_homes.update(node.inputs if is_at_home else ())
    return devices


def _has_rows(node: Node) -> bool:
    return node.exchange == GATHER or isinstance(node, Once)


def _wanted_by_branches(node: Node, variables: Mapping[str, Any], target: Target) -> dict[str, str]:
    assert node.op is not None
    graphs = (graph for attribute in ("then_branch", "else_branch") for graph in node.op.function_graphs(attribute))
    inner = [each for at, graph in enumerate(graphs) for each in read_function(graph, node.inputs[1:], f"{at}/")[0]]
    devices = devices_of(inner, (), variables, target)
    return {name: devices[each] for each in inner for name in each.inputs if name in node.inputs}
