"""Makes the rounds of a timetable: for each, the program that the towers run, and the whole work that follows."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from towers.compiler.ir.effects import written_handles
from towers.compiler.ir.nodes import Node, ancestors, outside, prune
from towers.compiler.manual.collectives import SUM
from towers.compiler.scheduling.assertions import with_writes_after_assertions
from towers.compiler.scheduling.branchless import finiteness_guards, without_guards
from towers.compiler.scheduling.buckets import Item, make_buckets, norms_of_buckets, with_packing
from towers.compiler.scheduling.colocation import homes_of_nodes, spread_inside
from towers.compiler.scheduling.global_ops import Mirrored, Work, devices_of, is_weight, mirrored_work
from towers.compiler.scheduling.layer_groups import made_of_weights
from towers.compiler.scheduling.localize import localize
from towers.compiler.scheduling.phases import NUMBERS, timetable
from towers.compiler.scheduling.tower_program import Layout, Program, Target, large_among, number_in
from towers.compiler.sharding.partitioning import Part, ShardedScope, Spanning, for_size, is_part
from towers.compiler.xla.stages import arrival
from towers.devices.names import parse_device

_COPIED = ("ReadVariableOp", "VariableShape")


@dataclasses.dataclass(frozen=True, eq=False)
class Round:
    """`sent` are the whole values that its programs read. `spanning` nodes run last."""

    programs: dict[int | None, Program]
    sent: list[str]
    work: Work
    spanning: list[tuple[Spanning, list["Itinerary"]]]


@dataclasses.dataclass(frozen=True, eq=False)
class Itinerary:
    """The towers get the values of the variables in `read` from the mode."""

    scope: ShardedScope
    rounds: list[Round]
    read: list[Any]
    mirrored: Mirrored | None


def schedule(
    scope: ShardedScope,
    variables: Mapping[str, Any],
    target: Target,
    sizes: Sequence[int | None],
    is_outermost: bool = True,
) -> Itinerary:
    """`sizes` are the shards'. Only the outermost scope's work is mirrored: what a loop writes is passed on."""
    return _Scheduler(with_writes_after_assertions(scope), variables, target, sizes, is_outermost).itinerary()


class _Scheduler:
    def __init__(
        self,
        scope: ShardedScope,
        variables: Mapping[str, Any],
        target: Target,
        sizes: Sequence[int | None],
        may_mirror: bool,
    ) -> None:
        table = timetable(scope, variables, sums_early=target.streams and not target.has_micro_batches)
        self._scope, self._table, self._variables, self._target, self._sizes = scope, table, variables, target, sizes
        self._snapshots = tuple(variables[node.inputs[0]] for node in table.snapshots)
        self._once, self._on_towers = _by_round(table.once), _by_round(table.on_towers)
        self._from_towers = {name for node in table.on_towers for name in node.outputs}

        self._own = [self._tower_nodes(time) for time in range(table.last + 1)]
        last_uses = {name: time for time, nodes in enumerate(self._own) for node in nodes for name in node.inputs}
        # A table's rows can be looked up at home only until it is written.
        self._by_value = {n for n, (_, end) in enumerate(table.lives) if last_uses.get(f"variable/{n}", 0) > end}
        # What the towers read is the same for any size of shard.
        self._inputs = [outside(self._localized(time, sizes[0])) for time in range(table.last + 1)]
        read = {number_in(name) for names in self._inputs for name in names if name.startswith("value/")}
        # Between two writes in one round, a mode has no turn. Such a value is read like any other whole one.
        self._by_mode = sorted(number for number in read if table.lives[number][0] < table.lives[number][1])

        unused = set(table.snapshots) - {table.snapshots[number] for number in read.difference(self._by_mode)}
        whole = [node for node in table.once if node not in unused]
        weights = (table.snapshots[number].inputs[0] for number in self._by_mode)
        self._mirrored = mirrored_work(whole, weights, variables) if may_mirror else None
        self._devices = devices_of(whole, itertools.chain(*self._inputs), variables, target)
        if target.streams:
            self._devices |= homes_of_nodes(whole, variables, table.specs)

    def itinerary(self) -> Itinerary:
        """From the last round back, so that each knows what the later ones need, of the towers and of whole work."""
        rounds, needed = [], set(self._scope.outputs)
        on_towers = set(filter(is_part, self._scope.outputs))
        for time in reversed(range(self._table.last + 1)):
            nodes = [node for node in self._once[time] if node in self._devices]
            spanning = [node for node in nodes if isinstance(node, Spanning)]
            needed.update(name for node in spanning for name in node.inputs)
            on_towers.update(name for node in spanning for name in node.inputs if is_part(name))

            layout, sent = self._layout(time, nodes), list(filter(self._is_sent, self._inputs[time]))
            programs = {size: self._program(time, size, layout, on_towers) for size in self._sizes if time}
            work = self._work([node for node in nodes if node not in spanning], layout, needed)
            rounds.append(Round(programs, sent, work, [(node, self._bodies(node)) for node in spanning]))

            needed.update(sent, (name for node in nodes for name in node.inputs))
            on_towers.update(self._inputs[time], (node.inputs[0] for node in nodes if node.exchange))
        return Itinerary(self._scope, rounds[::-1], [self._snapshots[at] for at in self._by_mode], self._mirrored)

    def _bodies(self, node: Spanning) -> list[Itinerary]:
        return [schedule(body, self._variables, self._target, self._sizes, is_outermost=False) for body in node.bodies]

    def _tower_nodes(self, time: int) -> list[Node]:
        """Micro-batches keep nothing between rounds, so each round computes again all that it needs."""
        table, own = self._table, self._on_towers[time]
        if self._target.has_micro_batches:
            results = [node.inputs[0] for node in self._once[time] if node.exchange]
            checks = [node for node in own if node.has_effect]
            needed = {*checks, *ancestors(list(table.on_towers), [*results, *(n for c in checks for n in c.inputs)])}
            return [node for node in table.on_towers if node in needed]
        return [*self._made_again(outside(own), {name for node in own for name in node.outputs}), *own]

    def _made_again(self, names: Sequence[str], made: set[str]) -> Iterator[Node]:
        for name in names:
            if name not in made and (node := self._copied.get(name)):
                made.update(node.outputs)
                yield from self._made_again(node.inputs, made)
                yield node

    @functools.cached_property
    def _copied(self) -> dict[str, Node]:
        """What is made again in each round that uses it: constants, reads, and what is made of streamed weights."""
        nodes = self._table.on_towers
        copied = {node.outputs[0]: node for node in nodes if node.is_constant or node.type in _COPIED}
        reads = {name: number_in(node.inputs[0]) for name, node in copied.items() if node.type == "ReadVariableOp"}
        weights = [name for name, number in reads.items() if number in self._streamed]
        return copied | (made_of_weights(nodes, weights, reads) if weights else {})

    @functools.cached_property
    def _streamed(self) -> Collection[int]:
        return large_among(self._snapshots) if self._target.streams else ()

    def _localized(self, time: int, size: int | None) -> list[Node]:
        nodes = for_size([self._cut_at_source(node) for node in self._own[time]], size)
        return localize(nodes, self._snapshots, own_streams=False, by_value=self._by_value)[0]

    def _cut_at_source(self, node: Node) -> Node:
        """So that only a tower's own rows travel to it."""
        if isinstance(node, Part) and node.is_cut and node.inputs[0] not in self._from_towers:
            is_given = node.inputs[0] in self._scope.inputs
            first = parse_device(self._target.first_tower)
            return dataclasses.replace(node, place=str(first.host if is_given else first))
        return node

    def _is_sent(self, name: str) -> bool:
        if name.startswith("value/"):
            return number_in(name) not in self._by_mode
        is_given = name in NUMBERS or name.startswith(("variable/", "input/"))
        return not (is_given or is_part(name) or name in self._from_towers)

    def _layout(self, time: int, nodes: Sequence[Node]) -> Layout:
        """The sums that replicated towers need are the `gradients`. Buckets fill in the order of the towers' work."""
        specs, packed = self._table.specs, self._target.packed
        exchanges = sorted((node for node in nodes if node.exchange), key=lambda n: self._positions.get(n.inputs[0], 0))
        gradients, totals, rows = list[Item](), list[Item](), {}
        for node in exchanges:
            (name,), device = node.inputs, self._devices[node]
            if node.exchange == SUM:
                items = gradients if node.outputs[0] in self._read_by_replicas else totals
                items.append(Item(name, specs[name].shape, specs[name].dtype, device, node in self._compressed))
            else:
                rows[name] = device
        reads = tuple(number for number in self._by_mode if self._table.lives[number][0] + 1 == time)
        buckets = make_buckets("gradients", gradients, packed), make_buckets("totals", totals, packed)
        return Layout(self._snapshots, reads, *buckets, rows, packed, {name: specs[name] for name in rows})

    @functools.cached_property
    def _compressed(self) -> set[Node]:
        """The sums that are gradients: they lead to a write of a weight, and no tower computes on with them."""
        if not self._target.compresses:
            return set()
        whole = list(self._table.once)
        weights = {name for name, variable in self._variables.items() if is_weight(variable)}
        updates = (node for node in whole if not weights.isdisjoint(written_handles(node)))
        found = set(ancestors(whole, (name for node in updates for name in node.inputs)))
        found -= set(ancestors(whole, itertools.chain(*self._inputs)))
        specs = {node: self._table.specs[node.inputs[0]] for node in found if node.exchange == SUM}
        return {node for node, spec in specs.items() if spec.dtype.is_floating and spec.shape.rank}

    @functools.cached_property
    def _positions(self) -> dict[str, int]:
        return {name: at for at, node in enumerate(self._table.on_towers) for name in node.outputs}

    @functools.cached_property
    def _read_by_replicas(self) -> set[str]:
        return {name for node in (self._mirrored.nodes if self._mirrored else ()) for name in node.inputs}

    @functools.cached_property
    def _arrivals(self) -> dict[int, list[Node]]:
        """What several rounds take from outside comes to the tower once, in the first of them."""
        times = collections.defaultdict(list)
        for time, names in enumerate(self._inputs):
            for name in names:
                times[name].append(time)
        left_out = {*self._from_towers, *NUMBERS, *(f"value/{number}" for number in self._streamed)}
        shared = (name for name in times if len(times[name]) > 1 and name not in left_out)
        return _by_round({arrival(name): times[name][0] for name in shared})

    def _program(self, time: int, size: int | None, layout: Layout, needed_later: set[str]) -> Program:
        nodes = self._localized(time, size)
        if not self._target.has_micro_batches:
            nodes = [*self._arrivals[time], *nodes]
            made = dict.fromkeys(name for node in nodes for name in node.outputs if not name.startswith("variable/"))
            layout = dataclasses.replace(layout, carried=tuple(name for name in made if name in needed_later))
        nodes = prune(nodes, [*layout.rows, *layout.carried, *(name for each in layout.sums for name in each.names)])
        nodes = with_packing(nodes, layout.sums, self._target.xla is not None, self._target.overlaps)
        return Program.of(nodes, layout, {}, self._target)

    def _work(self, nodes: list[Node], layout: Layout, needed: set[str]) -> Work:
        """It starts from the layout's buckets and rows. Exchanges are left as mere changes of name."""
        variables, unpacking = self._variables, [bucket.unpacking_node() for bucket in layout.gradients]
        nodes = sorted(nodes, key=lambda node: not node.exchange)
        placed = [*unpacking, *(dataclasses.replace(node, place=self._devices[node]) for node in nodes)]
        summed, repeated = (
            {name for node in unpacking for name in node.outputs},
            self._mirrored and self._mirrored.nodes,
        )
        chosen = [node for node in nodes if node in (repeated or ()) or (node.exchange and node.inputs[0] in summed)]
        mirrored = [dataclasses.replace(node, place=None) for node in (*unpacking, *chosen)]

        used = {name: variables[name] for node in chosen for name in node.inputs if name in variables}
        written = {name: variables[name] for node in nodes for name in written_handles(node) if name in variables}
        made = {name for node in nodes for name in node.outputs}
        results = {name: self._table.specs.get(name) for name in sorted(made & {*needed, *outside(mirrored)})}
        guards = finiteness_guards(placed, variables)
        placed, mirrored = (norms_of_buckets(each, layout.gradients, results) for each in (placed, mirrored))
        placed = without_guards(placed, guards, results)
        if self._target.streams:
            placed = [spread_inside(node, variables) for node in placed]
        mirrored = without_guards(
            mirrored, guards, [name for node in mirrored for name in node.outputs if name in needed]
        )
        settings = [variable for name, variable in used.items() if name not in written]
        return Work(placed, results, list(written.values()), mirrored, used, settings, variables)


def _by_round(times: Mapping[Node, int]) -> dict[int, list[Node]]:
    rounds = collections.defaultdict(list)
    for node, time in times.items():
        rounds[time].append(node)
    return rounds
