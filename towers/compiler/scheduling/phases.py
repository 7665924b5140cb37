"""Assigns each node of an SPMD program to a phase.

In each phase the towers run their nodes, the collectives follow, and then global ops run once. Phase 0 has only global
ops. The towers' nodes keep their order, and start a new phase only where one must wait for a global value. Collectives
and global ops are put off for as long as possible, so that many small sums travel in one bucket.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from towers.compat.keras.variables import backend_variable
from towers.compiler.ir import spmd
from towers.compiler.ir.effects import is_callback, only_uses_variables, written_handles
from towers.compiler.ir.nodes import HOST, TOWER, Node, compute
from towers.compiler.ir.values import Value, VariableHandle, VariableValue
from towers.compiler.scheduling.layer_groups import is_large

PLAIN_READS = ("ReadVariableOp", "VariableShape")
_OUTSIDE_WORLD = Value(label="outside_world")
"""Ops with other effects than on variables are ordered as if they all wrote this."""
_Placed = tuple[Node, bool]
"""A node, and whether it runs on the towers or among the global ops."""
_Phases = dict[Node, int]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Snapshot(Node):
    """Reads a variable for the towers, whose ops know it by this `handle` until it is next written."""

    handle: VariableHandle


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


def assign_phases(program: spmd.SpmdProgram, variables: Mapping[Value, Any], reduces_early: bool) -> PhaseAssignment:
    """`variables` are those that the variable mode manages, by handle."""
    specs = dict(program.specs)
    placed = list(_with_snapshots(_by_side(program, variables, specs), variables))
    predecessors = _predecessors(placed, variables)
    on_towers, earliest = _earliest(placed, predecessors)
    ends = (phase + isinstance(node, spmd.CrossTowerControlFlow) for node, phase in earliest.items())
    last = max([*on_towers.values(), *ends], default=0)
    latest = dict.fromkeys(earliest, last)
    for node, is_on_towers in reversed(placed):
        if isinstance(node, spmd.CrossTowerControlFlow):
            latest[node] = earliest[node]
        deadline = on_towers[node] - 1 if is_on_towers else latest[node]
        latest |= {each: min(latest[each], deadline) for each in predecessors[node] if each in latest}
    if reduces_early:  # A large all-reduce is made as soon as it can be, so that the towers can free their operands.
        sums = (node for node in latest if isinstance(node, spmd.AllReduce))
        latest |= {node: earliest[node] for node in sums if is_large(specs[node.inputs[0]])}
    return PhaseAssignment(on_towers, latest, _lifetimes(latest, last), specs, last)


def _by_side(
    program: spmd.SpmdProgram, variables: Mapping[Value, Any], specs: dict[Value, tf.TensorSpec]
) -> list[_Placed]:
    """Puts each node on the towers, among the global ops, or both, depending on which side reads its results."""
    needed = {True: {value for value in program.outputs if value.is_local}, False: set(program.outputs)}
    placed: list[_Placed] = []
    for node in reversed(program.nodes):
        if isinstance(node, spmd.ShardedNode):
            for value in (value for value in node.outputs if not value.is_local and value in needed[False]):
                placed += reversed(_from_first_tower(value, specs))
            sides = [True]
        elif _runs_anywhere(node, variables):
            sides = [side for side in (True, False) if not needed[side].isdisjoint(node.outputs)]
        else:
            sides = [False]
        for is_on_towers in sides:
            placed.append((node if is_on_towers or len(sides) == 1 else dataclasses.replace(node), is_on_towers))
            for value in node.inputs:
                needed[is_on_towers or value.is_local].add(value)
    return placed[::-1]


def _runs_anywhere(node: Node, variables: Mapping[Value, Any]) -> bool:
    if node.type in PLAIN_READS:
        return node.inputs[0] in variables
    if isinstance(node, spmd.Collective | spmd.SingleDeviceNode) or node.has_effect or node.place not in (None, TOWER):
        return False
    return not node.handles


def _from_first_tower(value: Value, specs: dict[Value, tf.TensorSpec]) -> list[_Placed]:
    """Fetches a global value that only the towers can work out, such as the shape of a tensor of theirs."""
    sent, gathered, spec = Value(is_local=True), Value(), specs[value]
    send, receive = tf.identity, tf.identity
    if spec.dtype == tf.variant:  # TensorFlow cannot concatenate lists.
        send, receive = tf.io.serialize_tensor, lambda text: tf.io.parse_tensor(text, tf.variant)
        spec = tf.TensorSpec([], tf.string)
    specs[sent] = tf.TensorSpec(tf.TensorShape([None]).concatenate(spec.shape), spec.dtype)
    return [
        (compute(sent, lambda tensor: tf.expand_dims(send(tensor), 0), value, place=HOST), True),
        (spmd.all_gather(gathered, sent), False),
        (compute(value, lambda stacked: receive(tf.gather(stacked, 0)), gathered, place=HOST), False),
    ]


def _with_snapshots(placed: Sequence[_Placed], variables: Mapping[Value, Any]) -> Iterator[_Placed]:
    """Adds the snapshots. No node on a tower writes a variable, so one snapshot serves all until the next write."""
    current: dict[Value, Value] = {}
    for node, is_on_towers in placed:
        if not is_on_towers:
            for handle in written_handles(node):
                current.pop(handle, None)
            yield node, False
            continue
        for handle in dict.fromkeys(value for value in node.inputs if value in variables and value not in current):
            own = current[handle] = VariableHandle(VariableValue(variables[handle]))
            read = functools.partial(_read, backend_variable(variables[handle]))
            yield Snapshot(read, (handle,), (own.value,), label="snapshot", handle=own), False
        yield node.renamed(current), True


def _read(variable: tf.Variable, handle: tf.Tensor) -> list[tf.Tensor]:
    return [tf.ensure_shape(tf.raw_ops.ReadVariableOp(resource=handle, dtype=variable.dtype), variable.shape)]


def _predecessors(placed: Sequence[_Placed], variables: Mapping[Value, Any]) -> dict[Node, list[Node]]:
    """For each node, those that it must follow: the makers of its inputs, and earlier uses of the same variables."""
    makers = {(value, side): node for node, side in placed for value in node.outputs}
    makers |= {(node.handle, False): node for node, _ in placed if isinstance(node, Snapshot)}
    found = _ordered_by_effects([node for node, is_on_towers in placed if not is_on_towers], variables)
    for node, side in placed:
        sources = (makers.get((value, side)) or makers.get((value, not side)) for value in node.inputs)
        found[node] += filter(None, sources)
    return found


def _ordered_by_effects(nodes: Sequence[Node], variables: Mapping[Value, Any]) -> dict[Node, list[Node]]:
    """The control dependencies that a `tf.function` would add."""
    writers: dict[Value, list[Node]] = collections.defaultdict(list)
    readers: dict[Value, list[Node]] = collections.defaultdict(list)
    before: dict[Node, list[Node]] = collections.defaultdict(list)
    for node in nodes:
        used, written = {value for value in node.inputs if value in variables}, set(written_handles(node))
        if not used.issuperset(node.handles) or not only_uses_variables(node):
            used, written = used | {_OUTSIDE_WORLD}, written | {_OUTSIDE_WORLD}
        if is_callback(node.op):  # It may read any variable, or assign one that has been read.
            before[node] += [user for handle in variables for user in (*writers[handle], *readers[handle])]
            used |= {handle for handle in variables if handle not in written}
        for handle in used:
            before[node] += writers[handle]
            if handle in written:
                before[node] += readers.pop(handle, [])
                writers[handle] = [node]
            else:
                readers[handle].append(node)
    return before


def _earliest(placed: Sequence[_Placed], predecessors: Mapping[Node, list[Node]]) -> tuple[_Phases, _Phases]:
    """The first possible phase of each tower node and of each global one. Cross-tower control flow ends a phase."""
    on_towers, earliest, current = dict[Node, int](), dict[Node, int](), 1
    for node, is_on_towers in placed:
        before = predecessors[node]
        if is_on_towers:
            current = on_towers[node] = max([current, *(earliest[each] + 1 for each in before if each in earliest)])
        else:
            phases = (on_towers.get(n) or earliest[n] + isinstance(n, spmd.CrossTowerControlFlow) for n in before)
            earliest[node] = max([int(any(value.is_local for value in node.inputs)), *phases])
    return on_towers, earliest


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
