"""Makes a step's schedule: for each phase, the program that the towers run, and the global ops that follow."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from towers.compiler.assertions import with_writes_after_assertions
from towers.compiler.ir.effects import written_handles
from towers.compiler.ir.nodes import Node, ancestors, free_values, prune
from towers.compiler.ir.spmd import AllReduce, Collective, CrossTowerControlFlow, ShardedNode, SpmdProgram, for_size
from towers.compiler.ir.values import SHARD_OFFSET, SHARD_SIZE, TOWER_INDEX, Value, VariableHandle, VariableValue
from towers.compiler.scheduling.buckets import Item, make_buckets
from towers.compiler.scheduling.colocation import homes_of_nodes
from towers.compiler.scheduling.global_ops import GlobalOps, devices_of
from towers.compiler.scheduling.layer_groups import large_bytes, made_of_weights
from towers.compiler.scheduling.localize import localize
from towers.compiler.scheduling.phases import PLAIN_READS, assign_phases
from towers.compiler.scheduling.replicated_update import ReplicatedUpdate, is_weight, replicated_update
from towers.compiler.scheduling.tower_program import Gather, Target, TowerIO, TowerProgram
from towers.compiler.xla.stages import arrival


@dataclasses.dataclass(frozen=True, eq=False)
class Phase:
    """In this order: the towers run one of the `programs`, which are by size of shard; the collectives of `io` are
    made; the `global_ops` run; and last the `control_flow` that spans the towers, each op with its bodies' schedules.

    `sent` are the global values that the programs read, besides those that the variable mode brings.
    """

    programs: dict[int | None, TowerProgram]
    sent: list[Value]
    io: TowerIO
    global_ops: GlobalOps
    control_flow: list[tuple[CrossTowerControlFlow, list["Schedule"]]]


@dataclasses.dataclass(frozen=True, eq=False)
class Schedule:
    """The variable mode brings the towers the variables that are `read`, and may repeat the `update` on each."""

    program: SpmdProgram
    phases: list[Phase]
    read: list[Any]
    update: ReplicatedUpdate | None


def schedule(
    program: SpmdProgram,
    variables: Mapping[Value, Any],
    target: Target,
    sizes: Sequence[int | None],
    is_outermost: bool = True,
) -> Schedule:
    """`sizes` are the shards'. An update inside a loop or a branch is not replicated: its result is copied instead."""
    return _Scheduler(with_writes_after_assertions(program), variables, target, sizes, is_outermost).schedule()


class _Scheduler:
    def __init__(
        self,
        program: SpmdProgram,
        variables: Mapping[Value, Any],
        target: Target,
        sizes: Sequence[int | None],
        may_replicate: bool,
    ) -> None:
        self._program, self._variables, self._target, self._sizes = program, variables, target, sizes
        reduces_early = target.streams_weights and not target.has_micro_batches
        assignment = self._assignment = assign_phases(program, variables, reduces_early)
        self._global_nodes, self._tower_nodes = _by_phase(assignment.global_nodes), _by_phase(assignment.tower_nodes)
        self._made_on_towers = {value for node in assignment.tower_nodes for value in node.outputs}

        phases = [self._nodes_of_phase(number) for number in range(assignment.last + 1)]
        last_uses = {value: number for number, nodes in enumerate(phases) for node in nodes for value in node.inputs}
        # A table's rows can be looked up where it lives only until it is written.
        by_value = {
            each.handle for each, life in assignment.snapshots.items() if last_uses.get(each.handle, 0) > life.end
        }
        self._localized = [{size: localize(for_size(nodes, size), by_value) for size in sizes} for nodes in phases]
        self._inputs = [
            list(dict.fromkeys(itertools.chain(*map(free_values, by_size.values())))) for by_size in self._localized
        ]

        all_inputs = set(itertools.chain(*self._inputs))
        read = {each: life for each, life in assignment.snapshots.items() if each.handle.value in all_inputs}
        # The mode reads variables between phases. A value that lasts only within one is read by a global op.
        by_mode = [each for each, life in read.items() if life.start < life.end]
        self._read_in_phase = {each.handle.value: read[each].start + 1 for each in by_mode}
        unused = assignment.snapshots.keys() - (read.keys() - by_mode)
        nodes = [node for node in assignment.global_nodes if node not in unused]
        self._update = (
            replicated_update(nodes, (each.inputs[0] for each in by_mode), variables) if may_replicate else None
        )
        self._devices = devices_of(nodes, all_inputs, variables, target)
        if target.streams_weights:
            self._devices |= homes_of_nodes(nodes, variables, assignment.specs)

    def schedule(self) -> Schedule:
        """From the last phase back, so that each knows what the later ones need, of the towers and of the global ops."""
        phases, needed = [], set(self._program.outputs)
        needed_on_towers = {value for value in self._program.outputs if value.is_local}
        for number in reversed(range(self._assignment.last + 1)):
            nodes = [node for node in self._global_nodes[number] if node in self._devices]
            control_flow = [node for node in nodes if isinstance(node, CrossTowerControlFlow)]
            needed.update(value for node in control_flow for value in node.inputs)
            needed_on_towers.update(value for node in control_flow for value in node.inputs if value.is_local)

            io, sent = self._io(number, nodes), list(filter(self._is_sent, self._inputs[number]))
            programs = {size: self._tower_program(number, size, io, needed_on_towers) for size in self._sizes if number}
            ops = {node: self._devices[node] for node in nodes if node not in control_flow}
            global_ops = GlobalOps.of(
                ops, io, needed, self._assignment.specs, self._update, self._variables, self._target
            )
            phases.append(Phase(programs, sent, io, global_ops, [(node, self._bodies(node)) for node in control_flow]))

            needed.update(sent, (value for node in nodes for value in node.inputs))
            needed_on_towers.update(self._inputs[number], (n.inputs[0] for n in nodes if isinstance(n, Collective)))
        return Schedule(self._program, phases[::-1], [value.variable for value in self._read_in_phase], self._update)

    def _bodies(self, node: CrossTowerControlFlow) -> list[Schedule]:
        return [schedule(body, self._variables, self._target, self._sizes, is_outermost=False) for body in node.bodies]

    # The towers' side.

    def _nodes_of_phase(self, number: int) -> list[Node]:
        """Micro-batches keep nothing between phases, so each phase computes again all that it needs."""
        own, everything = self._tower_nodes[number], list(self._assignment.tower_nodes)
        if self._target.has_micro_batches:
            results = [node.inputs[0] for node in self._global_nodes[number] if isinstance(node, Collective)]
            effects = [node for node in own if node.has_effect]
            needed = {*effects, *ancestors(everything, [*results, *(v for node in effects for v in node.inputs)])}
            nodes = [node for node in everything if node in needed]
        else:
            nodes = [*self._made_again(free_values(own), {value for node in own for value in node.outputs}), *own]
        return list(map(self._sliced_at_source, nodes))

    def _made_again(self, values: Sequence[Value], made: set[Value]) -> Iterator[Node]:
        for value in values:
            if value not in made and (node := self._rematerialized.get(value)):
                made.update(node.outputs)
                yield from self._made_again(node.inputs, made)
                yield node

    @functools.cached_property
    def _rematerialized(self) -> dict[Value, Node]:
        """What is made again in each phase that uses it: constants, reads, and what follows from streamed weights."""
        nodes = self._assignment.tower_nodes
        reads = [node for node in nodes if node.type in PLAIN_READS and isinstance(node.inputs[0], VariableHandle)]
        found = {node.outputs[0]: node for node in (*reads, *(node for node in nodes if node.is_constant))}
        handles = {node.outputs[0]: node.inputs[0] for node in reads if node.type == "ReadVariableOp"}
        weights = [v for v, h in handles.items() if isinstance(h, VariableHandle) and h.value in self._streamed]
        return found | (made_of_weights(nodes, weights, handles) if weights else {})

    @functools.cached_property
    def _streamed(self) -> dict[Value, int]:
        """The weights that a tower fetches when it needs them, with their bytes."""
        values = (each.handle.value for each in self._assignment.snapshots if self._target.streams_weights)
        return {value: size for value in values if (size := large_bytes(value.variable))}

    def _sliced_at_source(self, node: Node) -> Node:
        """So that only a tower's own shard travels to it."""
        if isinstance(node, ShardedNode) and node.is_slice and node.inputs[0] not in self._made_on_towers:
            is_given = node.inputs[0] in self._program.inputs
            return dataclasses.replace(node, place=self._target.host if is_given else self._target.first_tower)
        return node

    def _is_sent(self, value: Value) -> bool:
        return not (value.is_local or value in self._read_in_phase or value in self._made_on_towers)

    @functools.cached_property
    def _arrivals(self) -> dict[int, list[Node]]:
        """What several phases take from outside comes to the tower once, in the first of them."""
        phases = collections.defaultdict(list)
        for number, values in enumerate(self._inputs):
            for value in values:
                phases[value].append(number)
        left_out = {*self._made_on_towers, SHARD_OFFSET, SHARD_SIZE, TOWER_INDEX, *self._streamed}
        shared = (value for value in phases if len(phases[value]) > 1 and value not in left_out)
        return _by_phase({arrival(value): phases[value][0] for value in shared})

    def _tower_program(self, number: int, size: int | None, io: TowerIO, needed_later: set[Value]) -> TowerProgram:
        nodes, carried = self._localized[number][size], []
        if not self._target.has_micro_batches:
            nodes = [*self._arrivals[number], *nodes]
            made = dict.fromkeys(value for node in nodes for value in node.outputs)
            carried = [value for value in made if value in needed_later and not isinstance(value, VariableHandle)]
        nodes = prune(nodes, [*io.gathers, *carried, *(value for bucket in io.buckets for value in bucket.values)])
        return TowerProgram.of(nodes, io, carried, self._streamed, self._target)

    # The collectives.

    def _io(self, number: int, nodes: Sequence[Node]) -> TowerIO:
        """Buckets fill in the order in which the towers compute their items."""
        specs, packed = self._assignment.specs, self._target.packed
        collectives = [node for node in nodes if isinstance(node, Collective)]
        # Where gradients have buckets of their own, a scalar such as the batch's weight is not worth another all-
        # reduce.
        sends_scalars = any(isinstance(node, AllReduce) and node.is_gradient for node in collectives)
        for_replicas, others, gathers = list[Item](), list[Item](), {}
        for node in sorted(collectives, key=lambda node: self._positions.get(node.inputs[0], 0)):
            (value,), device = node.inputs, self._devices[node]
            if isinstance(node, AllReduce):
                spec, is_gradient = specs[value], node.is_gradient or node in self._gradients
                is_sent = sends_scalars and not is_gradient and spec.shape.rank == 0
                items = for_replicas if node.outputs[0] in self._read_by_update and not is_sent else others
                items.append(Item(value, spec.shape, spec.dtype, device, is_gradient))
            else:
                gathers[value] = Gather(specs[value], device)
        reads: list[VariableValue] = [value for value, phase in self._read_in_phase.items() if phase == number]
        return TowerIO(reads, packed, make_buckets(for_replicas, packed), make_buckets(others, packed), gathers)

    @functools.cached_property
    def _gradients(self) -> set[Node]:
        """The sums that may be compressed: they lead to a write of a weight, and no tower computes on with them."""
        if not self._target.compresses:
            return set()
        nodes = list(self._assignment.global_nodes)
        weights = {handle for handle, variable in self._variables.items() if is_weight(variable)}
        updates = (node for node in nodes if not weights.isdisjoint(written_handles(node)))
        found = set(ancestors(nodes, (value for node in updates for value in node.inputs)))
        found -= set(ancestors(nodes, itertools.chain(*self._inputs)))
        specs = {node: self._assignment.specs[node.inputs[0]] for node in found if isinstance(node, AllReduce)}
        return {node for node, spec in specs.items() if spec.dtype.is_floating and spec.shape.rank}

    @functools.cached_property
    def _positions(self) -> dict[Value, int]:
        return {value: at for at, node in enumerate(self._assignment.tower_nodes) for value in node.outputs}

    @functools.cached_property
    def _read_by_update(self) -> set[Value]:
        return {value for node in (self._update.nodes.values() if self._update else ()) for value in node.inputs}


def _by_phase(phases: Mapping[Node, int]) -> dict[int, list[Node]]:
    nodes = collections.defaultdict(list)
    for node, number in phases.items():
        nodes[number].append(node)
    return nodes
