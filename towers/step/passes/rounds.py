"""Makes the rounds of a timetable: for each, the program that the towers run, and the whole work that follows."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from towers.devices.names import parse_device
from towers.step.passes.localize import localize
from towers.step.passes.packing import Bucket, Item, make_buckets, norms_of_buckets, packing_nodes
from towers.step.passes.program import Layout, Program, number_in
from towers.step.passes.randomness import draws_outside_xla
from towers.step.passes.stages import arrival, into_stages
from towers.step.passes.timing import NUMBERS, Timetable, timetable
from towers.step.passes.work import Mirrored, Work, devices_of, mirrored_work
from towers.step.rows.sharding import Part, Sharded, Spanning, for_size, is_part
from towers.step.tracing.effects import written_handles
from towers.step.tracing.exchange import SUM
from towers.step.tracing.nodes import Node, ancestors, prune

_COPIED = ("ReadVariableOp", "VariableShape")


@dataclasses.dataclass(frozen=True)
class Setting:
    """What the passes must know of the step that the rounds are for. `sizes` are those of its shards."""

    first_tower: str
    sizes: Sequence[int | None]
    has_micro_batches: bool
    xla: bool
    packed: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Round:
    """`sent` are the whole values that its programs read. `spanning` nodes run last."""

    programs: dict[int | None, Program]
    sent: list[str]
    work: Work
    spanning: list[tuple[Spanning, list["Itinerary"]]]


@dataclasses.dataclass(frozen=True, eq=False)
class Itinerary:
    scope: Sharded
    rounds: list[Round]
    mirrored: Mirrored | None


def schedule(scope: Sharded, variables: Mapping[str, Any], setting: Setting, is_outermost: bool = True) -> Itinerary:
    return _Scheduler(scope, timetable(scope, variables), variables, setting).schedule(is_outermost)


class _Scheduler:
    def __init__(self, scope: Sharded, table: Timetable, variables: Mapping[str, Any], setting: Setting) -> None:
        self._scope, self._table, self._variables, self._setting = scope, table, variables, setting
        self._snapshots = tuple(variables[node.inputs[0]] for node in table.snapshots)
        self._once, self._on_towers = _by_round(table.once), _by_round(table.on_towers)
        self._from_towers = {name for node in table.on_towers for name in node.outputs}
        self._times = range(table.last + 1)

    def schedule(self, is_outermost: bool) -> Itinerary:
        table = self._table
        own = [self._tower_nodes(time) for time in self._times]
        last_uses = {name: time for time, nodes in enumerate(own) for node in nodes for name in node.inputs}
        by_value = {n for n, (_, end) in enumerate(table.lives) if last_uses.get(f"variable/{n}", 0) > end}
        # What the towers read is the same for any size of shard.
        localized = [self._localizer(nodes, by_value) for nodes in own]
        samples = [make(self._setting.sizes[0]) for make in localized]
        read = sorted({number_in(name) for nodes in samples for name in _outside(nodes) if name.startswith("value/")})
        # Between two writes in one round, a mode has no turn. Such a value is read like any other whole one.
        by_mode = {number for number in read if table.lives[number][0] < table.lives[number][1]}
        unused = {node for number, node in enumerate(table.snapshots) if number in by_mode or number not in read}
        once = [node for node in table.once if node not in unused]
        weights = (table.snapshots[number].inputs[0] for number in by_mode)
        mirrored = mirrored_work(once, weights, self._variables) if is_outermost else None
        outside = {name for nodes in samples for name in _outside(nodes)}
        devices = devices_of(once, outside, self._variables, self._setting.first_tower)

        rounds, needed = [], set(self._scope.outputs)
        on_towers = set(filter(is_part, self._scope.outputs))
        repeated = {name for node in (mirrored.nodes if mirrored else ()) for name in node.inputs}
        uses = collections.Counter(name for nodes in samples for name in _outside(nodes))
        first_uses = {name: time for time in reversed(self._times) for name in _outside(samples[time])}
        for time in reversed(self._times):
            nodes = [node for node in self._once[time] if node not in unused]
            spanning = [node for node in nodes if isinstance(node, Spanning)]
            on_towers.update(name for node in spanning for name in node.inputs if is_part(name))
            needed.update(name for node in spanning for name in node.inputs)
            reads = tuple(number for number in sorted(by_mode) if table.lives[number][0] + 1 == time)
            layout = self._layout(nodes, reads, devices, repeated)
            arriving = [name for name in _outside(samples[time]) if uses[name] > 1 and first_uses[name] == time]
            programs = self._programs(localized[time], layout, on_towers, arriving, devices) if time else {}
            work = self._work([node for node in nodes if node not in spanning], layout, devices, mirrored, needed)
            sent = [name for name in _outside(samples[time]) if self._is_sent(name, by_mode)]
            bodies = [
                (n, [schedule(body, self._variables, self._setting, False) for body in n.bodies]) for n in spanning
            ]
            rounds.append(Round(programs, sent, work, bodies))
            needed.update(sent, (name for node in nodes for name in node.inputs))
            on_towers.update(_outside(samples[time]), (node.inputs[0] for node in nodes if node.exchange))
        return Itinerary(self._scope, rounds[::-1], mirrored)

    def _tower_nodes(self, time: int) -> list[Node]:
        """Micro-batches keep nothing between rounds, so each round computes again all that it needs."""
        table, own = self._table, self._on_towers[time]
        if self._setting.has_micro_batches:
            results = [node.inputs[0] for node in self._once[time] if node.exchange]
            checks = [node for node in own if node.has_effect]
            needed = {*checks, *ancestors(list(table.on_towers), [*results, *(n for c in checks for n in c.inputs)])}
            return [node for node in table.on_towers if node in needed]
        earlier = (self._copied.get(name) for name in _outside(own))
        return [*dict.fromkeys(filter(None, earlier)), *own]

    @functools.cached_property
    def _copied(self) -> dict[str, Node]:
        """Constants and reads, which are made again in each round that uses them."""
        return {node.outputs[0]: node for node in self._table.on_towers if node.is_constant or node.type in _COPIED}

    def _localizer(self, nodes: Sequence[Node], by_value: set[int]) -> Callable[[int | None], list[Node]]:
        def localized(size: int | None) -> list[Node]:
            own = draws_outside_xla(for_size([self._cut_at_source(node) for node in nodes], size))
            return localize(own, self._snapshots, own_streams=False, by_value=by_value)[0]

        return localized

    def _cut_at_source(self, node: Node) -> Node:
        """So that only a tower's own rows travel to it."""
        if isinstance(node, Part) and node.is_cut and node.inputs[0] not in self._from_towers:
            is_given = node.inputs[0] in self._scope.inputs
            first = parse_device(self._setting.first_tower)
            return dataclasses.replace(node, place=str(first.host if is_given else first))
        return node

    def _is_sent(self, name: str, by_mode: set[int]) -> bool:
        if name.startswith("value/"):
            return number_in(name) not in by_mode
        return not (
            is_part(name) or name in self._from_towers or name in NUMBERS or name.startswith(("variable/", "input/"))
        )

    def _layout(
        self, nodes: Sequence[Node], reads: tuple[int, ...], devices: Mapping[Node, str], repeated: set[str]
    ) -> Layout:
        """The sums that replicated towers need are the `gradients`."""
        specs, packed = self._table.specs, self._setting.packed
        items: dict[bool, list[Item]] = {True: [], False: []}
        rows = {}
        for node in (node for node in nodes if node.exchange):
            (name,), spec = node.inputs, specs[node.inputs[0]]
            if node.exchange == SUM:
                items[node.outputs[0] in repeated].append(Item(name, spec.shape, spec.dtype, devices[node]))
            else:
                rows[name] = devices[node]
        ready = self._positions
        gradients, totals = (sorted(items[key], key=lambda item: ready.get(item.name, 0)) for key in (True, False))
        buckets = make_buckets("gradients", gradients, packed), make_buckets("totals", totals, packed)
        return Layout(self._snapshots, reads, *buckets, rows, packed, {name: specs[name] for name in rows})

    @functools.cached_property
    def _positions(self) -> dict[str, int]:
        return {name: at for at, node in enumerate(self._table.on_towers) for name in node.outputs}

    def _programs(
        self,
        localized: Callable[[int | None], list[Node]],
        layout: Layout,
        needed_later: set[str],
        arriving: Sequence[str],
        devices: Mapping[Node, str],
    ) -> dict[int | None, Program]:
        programs, setting = {}, self._setting
        for size in setting.sizes:
            nodes, carried = localized(size), tuple[str, ...]()
            if not setting.has_micro_batches:
                nodes = [
                    *(arrival(name) for name in arriving if name not in self._from_towers and name not in NUMBERS),
                    *nodes,
                ]
                made = (name for node in nodes for name in node.outputs if not name.startswith("variable/"))
                carried = tuple(name for name in dict.fromkeys(made) if name in needed_later)
            results = [*layout.results, *carried]
            nodes = prune([*nodes, *packing_nodes(layout.sums, setting.xla)], results)
            programs[size] = Program(
                into_stages(nodes, results, setting.xla), dataclasses.replace(layout, carried=carried), {}
            )
        return programs

    def _work(
        self,
        nodes: list[Node],
        layout: Layout,
        devices: Mapping[Node, str],
        mirrored: Mirrored | None,
        needed: set[str],
    ) -> Work:
        """It starts from the layout's buckets and rows. Exchanges are left as mere changes of name."""
        variables, specs = self._variables, self._table.specs
        unpacking = [_unpacking(bucket) for bucket in layout.gradients]
        exchanges = [node for node in nodes if node.exchange]
        ordered = [*exchanges, *(node for node in nodes if not node.exchange)]
        placed = [*unpacking, *(dataclasses.replace(node, place=devices[node]) for node in ordered)]
        shorter = functools.partial(norms_of_buckets, buckets=layout.gradients, needed=needed)
        summed = {name for node in unpacking for name in node.outputs}
        chosen = [n for n in ordered if mirrored and (n in mirrored.nodes or (n.exchange and n.inputs[0] in summed))]
        used = {name: variables[name] for node in chosen for name in node.inputs if name in variables}
        written = {name: variables[name] for node in nodes for name in written_handles(node) if name in variables}
        for_replicas = {name for node in chosen for name in node.inputs} - {
            name for node in chosen for name in node.outputs
        }
        made = (name for node in nodes for name in node.outputs)
        return Work(
            shorter(placed),
            {name: specs.get(name) for name in made if name in needed or name in for_replicas},
            list(written.values()),
            shorter([dataclasses.replace(node, place=None) for node in (*unpacking, *chosen)]),
            used,
            [variable for name, variable in used.items() if name not in written],
        )


def _unpacking(bucket: Bucket) -> Node:
    return Node(bucket.unpack, (bucket.name,), bucket.names, place=bucket.home)


def _by_round(times: Mapping[Node, int]) -> dict[int, list[Node]]:
    rounds = collections.defaultdict(list)
    for node, time in times.items():
        rounds[time].append(node)
    return rounds


def _outside(nodes: Sequence[Node]) -> list[str]:
    """What the nodes read that none of them makes."""
    made = {name for node in nodes for name in node.outputs}
    return list(dict.fromkeys(name for node in nodes for name in node.inputs if name not in made))
