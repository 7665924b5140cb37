"""Assigns each node of an SPMD program to a phase.

In each phase the towers run their nodes, the collectives follow, and then global ops run once. Phase 0 has only global
ops. There are as few phases as the longest chain of collectives allows. The towers' nodes keep their order, except that
one is moved forward if it would otherwise add a phase, as in a second branch with a batch norm of its own. Collectives
and global ops are put off for as long as possible, so that many small sums travel in one bucket.
"""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from towers.compiler.ir import spmd
from towers.compiler.ir.effects import is_callback, ordered_by_effects, written_handles
from towers.compiler.ir.nodes import Node
from towers.compiler.ir.values import Value, VariableHandle
from towers.compiler.scheduling.layer_groups import is_large
from towers.compiler.scheduling.sides import Placed, Snapshot

_Phases = dict[Node, int]
_Waits = dict[Node, list[tuple[Node, int]]]
"""For each node, those that it must follow, each with the least number of phases between the two."""


class Lifetime(NamedTuple):
    """A snapshot equals its variable from the end of phase `start` to the end of phase `end`."""

    start: int
    end: int


@dataclasses.dataclass(frozen=True, eq=False)
class PhaseAssignment:
    """The phase of each node, in program order. A cheap node that both sides need is among both sides' nodes."""

    tower_nodes: _Phases
    global_nodes: _Phases
    snapshots: dict[Snapshot, Lifetime]
    specs: dict[Value, tf.TensorSpec]
    last: int

    @functools.cached_property
    def by_phase(self) -> list[tuple[list[Node], list[Node]]]:
        """Each phase's nodes on the towers, and its global ones."""
        phases: list[tuple[list[Node], list[Node]]] = [([], []) for _ in range(self.last + 1)]
        for side, nodes in enumerate((self.tower_nodes, self.global_nodes)):
            for node, number in nodes.items():
                phases[number][side].append(node)
        return phases


def assign_phases(
    placed: Sequence[Placed], variables: Mapping[Value, Any], specs: dict[Value, tf.TensorSpec], reduces_early: bool
) -> PhaseAssignment:
    """If it `reduces_early`, a large all-reduce is made as soon as it can be, so that the towers free its operands."""
    waits = _waits(placed, variables)
    control_flow = [node for node, _ in placed if isinstance(node, spmd.CrossTowerControlFlow)]
    earliest = _earliest(placed, waits, {})
    last = max([*earliest.values(), *(earliest[node] + 1 for node in control_flow)], default=0)
    deadlines = _latest(waits, dict.fromkeys(earliest, last) | dict.fromkeys(control_flow, last - 1))
    earliest = _earliest(placed, waits, deadlines)
    on_towers = {node: earliest[node] for node, is_on_towers in placed if is_on_towers}
    latest = _latest(waits, dict.fromkeys(earliest, last) | on_towers | {node: earliest[node] for node in control_flow})
    global_nodes = {node: phase for node, phase in latest.items() if node not in on_towers}
    if reduces_early:
        sums = (node for node in global_nodes if isinstance(node, spmd.AllReduce))
        global_nodes |= {node: earliest[node] for node in sums if is_large(specs[node.inputs[0]])}
    return PhaseAssignment(on_towers, global_nodes, _lifetimes(global_nodes, last), specs, last)


def _waits(placed: Sequence[Placed], variables: Mapping[Value, Any]) -> _Waits:
    """A node follows the makers of its inputs, and earlier effects. Cross-tower control flow ends a phase."""
    on_towers = dict(placed)
    makers = {(value, side): node for node, side in placed for value in node.outputs}
    makers |= {(node.handle, False): node for node in on_towers if isinstance(node, Snapshot)}
    before = ordered_by_effects([node for node, side in placed if not side], variables)
    for first, second in itertools.pairwise(node for node, side in placed if side and _is_ordered_on_towers(node)):
        before[second].append(first)

    def gap(first: Node, second: Node) -> bool:
        return not on_towers[first] and (on_towers[second] or isinstance(first, spmd.CrossTowerControlFlow))

    waits: _Waits = {}
    for node, side in placed:
        sources = (makers.get((value, side)) or makers.get((value, not side)) for value in node.inputs)
        waits[node] = [(each, gap(each, node)) for each in (*before[node], *filter(None, sources))]
    return waits


def _is_ordered_on_towers(node: Node) -> bool:
    """Workers may have other traces of a manual region, and must still agree on the phase of each collective."""
    uses_a_resource = not all(isinstance(handle, VariableHandle) for handle in node.handles)
    return node.has_effect or uses_a_resource or isinstance(node, spmd.ManualNode)


def _earliest(placed: Sequence[Placed], waits: _Waits, deadlines: _Phases) -> _Phases:
    """The first possible phase of each node. One on the towers stays behind those before it, until its deadline."""
    phases, current = dict[Node, int](), 1
    for node, is_on_towers in placed:
        least = min(current, deadlines.get(node, 1)) if is_on_towers else any(value.is_local for value in node.inputs)
        phases[node] = max([int(least), *(phases[each] + gap for each, gap in waits[node])])
        current = max(current, phases[node] if is_on_towers else 0)
    return phases


def _latest(waits: _Waits, limits: _Phases) -> _Phases:
    phases = dict(limits)
    for node in reversed(waits):
        for each, gap in waits[node]:
            phases[each] = min(phases[each], phases[node] - gap)
    return phases


def _lifetimes(global_nodes: _Phases, last: int) -> dict[Snapshot, Lifetime]:
    last_written, current, lifetimes = dict[Value, int](), dict[Value, Snapshot](), dict[Snapshot, Lifetime]()
    for node, phase in global_nodes.items():
        if isinstance(node, Snapshot):
            current[node.inputs[0]] = node
            lifetimes[node] = Lifetime(last_written.get(node.inputs[0], 0), last)
        written = written_handles(node)
        last_written |= dict.fromkeys(written, phase)
        for handle in list(current) if is_callback(node.op) else written:  # Python may assign any variable.
            if snapshot := current.pop(handle, None):
                lifetimes[snapshot] = lifetimes[snapshot]._replace(end=phase)
    return lifetimes
