"""Groups a phase's global ops into stages for XLA, so that an optimizer's update is one program on each device.

A stage takes its variables' handles, and so updates them in place. The ops that replicas repeat get stages of their
own, which every device calls: two different programs might round differently, and the copies would drift.
"""

import collections
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from towers.compat.keras.variables import backend_variable
from towers.compiler.ir.branches import Side, sides_of, with_sides
from towers.compiler.ir.effects import ordered_by_effects
from towers.compiler.ir.nodes import BRANCHES, Node, prune
from towers.compiler.ir.spmd import SingleDeviceNode
from towers.compiler.ir.values import Value
from towers.compiler.scheduling.sides import Snapshot
from towers.compiler.scheduling.tower_program import Target
from towers.compiler.xla.kernels import can_compile_with_variables
from towers.compiler.xla.rematerialization import fused_from_inputs, with_recomputed
from towers.compiler.xla.stages import constants_of, stage
from towers.core.pinning import home_of
from towers.devices.names import same_device

_FEWEST_OPS = 6
"""Below this many ops, compiling saves no time."""


class _Kind(NamedTuple):
    """Nodes of one kind can share a stage."""

    device: str
    is_repeated: bool


@dataclasses.dataclass(frozen=True, eq=False)
class GlobalStages:
    """`repeated` maps each op of the update to the one that a replica runs. `of` adds an entry for each such stage."""

    variables: Mapping[Value, Any]
    target: Target
    repeated: dict[Node, Node]

    def of(self, nodes: Sequence[Node], results: Collection[Value], left_out: Collection[Node] = ()) -> list[Node]:
        constants = {node.outputs[0]: node for node in nodes if node.is_constant}
        others = [node for node in nodes if not node.is_constant]
        before, kinds = ordered_by_effects(others, self.variables), dict[Node, _Kind | None]()
        makers = {value: node for node in others for value in node.outputs}
        for node in others:
            before[node] += (sources := [makers[value] for value in node.inputs if value in makers])
            if node.is_alias:  # It is no op, and stays with its source so that XLA need not copy that.
                kinds[node] = kinds[sources[0]] if sources else None
            else:
                kinds[node] = None if node in left_out else self._kind(node)

        staged, needed = list[Node](), set(results)
        for kind, group in reversed(_groups(others, kinds, before)):
            if kind and _is_worth_compiling(group):
                outputs = tuple(value for node in group for value in node.outputs if value in needed)
                if not kind.is_repeated:  # So that XLA makes one kernel of a batch norm's two moving statistics.
                    repeated = (node for node in others if kinds[node] == _Kind(kind.device, True))
                    group = with_recomputed(group, fused_from_inputs(repeated))
                group = [self._stage(kind, constants_of(group, constants, None) + group, outputs)]
            else:
                group = list(map(self._inside_a_branch, group))
            staged += reversed(group)
            needed.update(value for node in group for value in node.inputs)
        return prune([*constants.values(), *reversed(staged)], results)

    def _kind(self, node: Node) -> _Kind | None:
        """Ops on all-gathered values, such as a sparse update, are left out: their lengths change with the batch."""
        device = next((each for each in self.target.devices if same_device(each, node.place or "")), None)
        if not device or isinstance(node, SingleDeviceNode | Snapshot) or self._differs_on_replicas(node):
            return None
        held = [self.variables.get(handle) for handle in node.handles]
        if any(item is None or not same_device(home_of(item), device) for item in held):
            return None
        has_shapes = all(backend_variable(item).shape.is_fully_defined() for item in held)
        assert self.target.xla
        is_compilable = has_shapes and can_compile_with_variables(node, self.target.xla)
        return _Kind(device, node in self.repeated) if is_compilable else None

    def _differs_on_replicas(self, node: Node) -> bool:
        return self.repeated.get(node, node).build is not node.build

    def _stage(self, kind: _Kind, body: Sequence[Node], outputs: tuple[Value, ...]) -> Node:
        def without(refused: Mapping[Node, str]) -> list[Node]:
            left_out = {node for node, own in zip(body, bare, strict=True) if own in refused}
            pieces = dataclasses.replace(self, repeated={}).of(body, outputs, left_out)
            return [dataclasses.replace(node, place=None) for node in pieces]

        bare = [dataclasses.replace(node, place=None) for node in body]
        call = stage(bare, outputs, self.target.xla, without)
        call = dataclasses.replace(call, place=kind.device, has_effect=any(node.has_effect for node in body))
        if kind.is_repeated:
            self.repeated[call] = dataclasses.replace(call, place=None)
        return call

    def _inside_a_branch(self, node: Node) -> Node:
        """A branch around the update of variables on several devices has stages in its sides."""
        if node.type not in BRANCHES or node in self.repeated or not self.target.streams_weights or not node.handles:
            return node
        sides = []
        for nodes, results in sides_of(node):
            placed = [dataclasses.replace(each, place=each.place or node.place) for each in nodes]
            sides.append(Side(self.of(placed, results), results))
        return with_sides(node, sides)


def _is_worth_compiling(nodes: Sequence[Node]) -> bool:
    inner = sum(1 for node in nodes if node.op for _ in node.op.inner_nodes())
    return inner + sum(not node.is_alias for node in nodes) >= _FEWEST_OPS


def _groups(
    nodes: Sequence[Node], kinds: Mapping[Node, _Kind | None], before: Mapping[Node, Sequence[Node]]
) -> list[tuple[_Kind | None, list[Node]]]:
    """Divides the nodes into few groups of one kind each, in an order in which they can run.

    The commonest kind goes first into as few runs as possible, which are numbered odd. The other nodes go between
    those, as late as they can, and are divided in turn.
    """
    counts = collections.Counter(filter(None, map(kinds.__getitem__, nodes)))
    if not counts:
        return [(None, list(nodes))]
    ((main, _),), numbers = counts.most_common(1), dict[Node, int]()
    for node in nodes:
        after = max((numbers.get(each, 0) for each in before[node]), default=0)
        numbers[node] = after | 1 if kinds[node] == main else after + after % 2
    latest = dict.fromkeys((node for node in nodes if kinds[node] != main), (max(numbers.values()) | 1) + 1)
    for node in reversed(nodes):
        number = numbers[node] = latest.get(node, numbers[node])
        latest |= {each: min(latest[each], number - number % 2) for each in before[node] if each in latest}
    runs = collections.defaultdict(list)
    for node in nodes:
        runs[numbers[node]].append(node)
    divided = ([(main, run)] if number % 2 else _groups(run, kinds, before) for number, run in sorted(runs.items()))
    return [group for groups in divided for group in groups]
