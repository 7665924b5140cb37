"""Sharding propagation: chooses for each op whether it runs on shards, and along which dimension.

Any choice gives the right result, since an op only ever runs in an `OpSharding` of its rule, and its inputs are
resharded as that asks. The choice decides only what has to travel.
"""

import dataclasses
import functools
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence

import tensorflow as tf

from towers.compiler.ir.abstract import SymbolicDim
from towers.compiler.ir.effects import acts_outside
from towers.compiler.ir.inlining import Region
from towers.compiler.ir.nodes import LOOPS, SHAPE_OPS, Node
from towers.compiler.ir.shardings import PARTIAL_SUM, REPLICATED, Partial, Sharded, Sharding
from towers.compiler.ir.values import Value
from towers.compiler.rules.op_sharding import OpSharding
from towers.compiler.rules.products import HEAVY
from towers.compiler.rules.reductions import LINEAR
from towers.compiler.shapes.inference import ShapeAnalysis, arguments_of
from towers.compiler.sharding.deferred_sums import deferred_sums
from towers.compiler.sharding.plan import ControlFlowSharding, ShardingPlan

_MAX_BACKWARD_PASSES = 4
_LINEAR_SHAPE_OPS = frozenset({"AddN", "AddV2", "ExpandDims", "Reshape", "Squeeze", "Sum", "Transpose"})
"""Outside a per-tower loop, a partial sum is all-reduced as soon as any other op reads it."""


def plan_sharding(
    analysis: ShapeAnalysis, sharded: Collection[Value], batch_sized: Collection[Value], may_span_towers: bool
) -> ShardingPlan:
    """The inputs that are `sharded` arrive so on dimension 0. The `batch_sized` ones may grow with the batch too."""
    region = analysis.region
    shardings: dict[Value, Sharding] = {
        value: Sharded(0) if value in sharded else REPLICATED for value in region.inputs
    }
    propagation = Propagation(analysis, may_span_towers, deferred_sums(analysis, sharded))
    return propagation.plan(region, shardings, set(batch_sized), False, [REPLICATED] * len(region.outputs))


class Propagation:
    """A region that `is_per_tower` is a loop's body or a branch that each tower runs by itself, with no collective."""

    def __init__(self, analysis: ShapeAnalysis, may_span_towers: bool, deferred_sums: Mapping[Node, int]) -> None:
        self._analysis, self._may_span_towers, self._deferred_sums = analysis, may_span_towers, deferred_sums
        self._of_control_flow = functools.cache(self._control_flow_sharding)
        self._body_plans: dict[Hashable, ShardingPlan] = {}

    def plan(
        self,
        region: Region,
        shardings: Mapping[Value, Sharding],
        batch_sized: set[Value],
        is_per_tower: bool,
        results: Sequence[Sharding] = (),
    ) -> ShardingPlan:
        """Propagates from inputs to outputs, and then backward, so that masks and fills are created already sharded."""
        from_readers: dict[Node, OpSharding] = {}
        unsharded: set[Node] = set()
        passes = 0
        while True:
            plan = ShardingPlan(region, dict(shardings), set(batch_sized), results=results)
            self._forward(plan, from_readers, unsharded, is_per_tower)
            if passes < _MAX_BACKWARD_PASSES and (more := self._backward(plan, unsharded)):
                from_readers, passes = from_readers | more, passes + 1
            elif found := self._ops_that_cannot_be_sharded(plan) - unsharded:
                unsharded, from_readers, passes = unsharded | found, {}, 0
            else:
                return plan

    # From inputs to outputs.

    def _forward(
        self, plan: ShardingPlan, from_readers: Mapping[Node, OpSharding], unsharded: set[Node], is_per_tower: bool
    ) -> None:
        for node in plan.region.nodes:
            if node in unsharded:
                chosen = None
            elif node in self._analysis.bodies:
                arguments = [node.inputs[at] for at in arguments_of(node)]
                given = tuple(_reduced(plan.shardings[value]) for value in arguments)
                chosen = self._of_control_flow(node, given, tuple(value in plan.batch_sized for value in arguments))
            else:
                chosen = self._choose(node, plan, from_readers, is_per_tower)
            outputs = chosen.outputs if chosen else [REPLICATED] * len(node.outputs)
            plan.shardings.update(zip(node.outputs, outputs, strict=True))
            if chosen:
                plan.op_shardings[node] = chosen
                is_cheap = node.type not in HEAVY and not isinstance(chosen, ControlFlowSharding)
                if is_cheap and all(map(plan.is_available_in_full, node.inputs)):
                    plan.recomputable.update(filter(plan.is_sharded, node.outputs))
            if node.type not in SHAPE_OPS and (_is_random(node) or any(map(plan.grows_with_batch, node.inputs))):
                plan.batch_sized.update(value for value in node.outputs if self._may_be_batch_sized(value, plan))

    def _choose(
        self, node: Node, plan: ShardingPlan, from_readers: Mapping[Node, OpSharding], is_per_tower: bool
    ) -> OpSharding | None:
        return (
            self._following_inputs(node, plan)
            or from_readers.get(node)
            or self._on_partial_sums(node, plan, is_per_tower)
            or self._sharding_again(node, plan)
        )

    def _following_inputs(self, node: Node, plan: ShardingPlan) -> OpSharding | None:
        """Of the op shardings that take some input as it is sharded, the one that moves the fewest bytes."""
        sharded = {at: plan.shardings[value] for at, value in enumerate(node.inputs) if plan.is_sharded(value)}
        if not sharded:
            return None

        def traffic(option: OpSharding) -> int:
            gathered = {node.inputs[at] for at in sharded if option.input(at) != sharded[at]} - plan.recomputable
            reduced = {
                value for value, own in zip(node.outputs, option.outputs, strict=True) if isinstance(own, Partial)
            }
            return sum(map(self._analysis.bytes, gathered | reduced))

        options = (
            each for each in self._analysis.op_shardings[node] if any(each.input(at) == sharded[at] for at in sharded)
        )
        return min(options, key=traffic, default=None)

    def _on_partial_sums(self, node: Node, plan: ShardingPlan, is_per_tower: bool) -> OpSharding | None:
        """A linear op on partial sums gives partial sums. So a loop adds up a gradient with no tower waiting."""
        partial = [at for at, value in enumerate(node.inputs) if plan.shardings[value] == PARTIAL_SUM]
        if not partial or any(map(plan.is_sharded, node.inputs)):
            return None
        if partial == [self._deferred_sums.get(node)]:
            return OpSharding({partial[0]: PARTIAL_SUM}, [PARTIAL_SUM])
        if not (is_per_tower or node.type in _LINEAR_SHAPE_OPS):
            return None
        linear = partial[:1] if node.type == "Mul" else list(range(len(node.inputs))[LINEAR.get(node.type, slice(0))])
        dtypes = (self._analysis.dtypes[value] for value in (node.inputs[0], node.outputs[0]))
        is_rounded = node.type in ("Cast", "Mean", "RealDiv") and not all(dtype.is_floating for dtype in dtypes)
        if is_rounded or not (set(partial) <= set(linear) if is_per_tower else partial == linear):
            return None
        return OpSharding(dict.fromkeys(linear, PARTIAL_SUM), [PARTIAL_SUM] * len(node.outputs))

    def _sharding_again(self, node: Node, plan: ShardingPlan) -> OpSharding | None:
        """Heavy ops on values that were all-gathered, drawn or padded go back to the towers."""
        if node.type not in HEAVY:
            return None
        analysis = self._analysis

        def preferences(option: OpSharding) -> Iterator[tuple[bool, int]]:
            for at, dim in option.input_dims.items():
                length = analysis.length(node.inputs[at], dim)
                if node.inputs[at] in plan.batch_sized and analysis.is_batch_multiple(length):
                    yield dim > 0 and length != analysis.batch, dim

        options = [
            each for each in analysis.op_shardings[node] if PARTIAL_SUM not in each.outputs and any(preferences(each))
        ]
        return min(options, key=lambda option: min(preferences(option)), default=None)

    def _may_be_batch_sized(self, value: Value, plan: ShardingPlan) -> bool:
        analysis, shape = self._analysis, self._analysis.avals[value].shape
        is_long = shape is None or any(isinstance(dim, SymbolicDim) or analysis.is_batch_multiple(dim) for dim in shape)
        return is_long and not isinstance(plan.shardings[value], Partial) and analysis.dtypes[value] != tf.resource

    # From readers back to the ops that make their inputs.

    def _backward(self, plan: ShardingPlan, unsharded: set[Node]) -> dict[Node, OpSharding]:
        wanted, found = self._only_sliced(((value, needed) for _, value, needed in plan.reads()), plan), {}
        for node in reversed(plan.region.nodes):
            if node in plan.op_shardings or node in unsharded or node.has_effect:
                continue
            asked = [(port, wanted[value]) for port, value in enumerate(node.outputs) if value in wanted]
            for option in self._analysis.op_shardings[node] if asked else ():
                if option.outputs[asked[0][0]] == asked[0][1] and all(isinstance(x, Sharded) for x in option.outputs):
                    found[node] = option
                    reads = ((node.inputs[at], needed) for at, needed in option.inputs.items())
                    wanted |= {
                        value: own for value, own in self._only_sliced(reads, plan).items() if value not in wanted
                    }
                    break
        return found

    def _only_sliced(self, reads: Iterable[tuple[Value, Sharding]], plan: ShardingPlan) -> dict[Value, Sharding]:
        """The replicated values that these reads would slice, and that could be made sharded instead."""
        return {
            value: needed
            for value, needed in reads
            if isinstance(needed, Sharded) and plan.shardings[value] == REPLICATED and self._suits(value, needed)
        }

    def _suits(self, value: Value, sharding: Sharding) -> bool:
        """Plans shard only dimensions of which each example has a whole number of slices."""
        if not isinstance(sharding, Sharded) or self._is_list(value):
            return True
        return self._analysis.is_batch_multiple(self._analysis.length(value, sharding.dim))

    def _ops_that_cannot_be_sharded(self, plan: ShardingPlan) -> set[Node]:
        """A list or an op's private state cannot be resharded, so its maker and its readers must agree."""
        makers = {value: node for node in plan.region.nodes for value in node.outputs}
        private = {node.outputs[port] for node, chosen in plan.op_shardings.items() for port in chosen.private}
        found = set()
        for reader, value, needed in plan.reads():
            if plan.region.graph and (reader is None or value not in makers):
                continue  # What goes in and out is for the loop or the branch to settle.
            if needed != plan.shardings[value] and (self._is_list(value) or value in private):
                if needed != REPLICATED:
                    found.add(reader)
                elif value not in plan.recomputable:
                    found.add(makers.get(value))
        return {node for node in found if node is not None}

    def _is_list(self, value: Value) -> bool:
        return self._analysis.dtypes[value] == tf.variant

    # Loops and branches.

    def _control_flow_sharding(
        self, node: Node, shardings: tuple[Sharding, ...], batch_sized: tuple[bool, ...]
    ) -> OpSharding | None:
        """One for each tower if that needs no collective, or else one around all towers."""
        if not any(batch_sized) and all(each == REPLICATED for each in shardings) and not _has_random_inside(node):
            return None
        for is_per_tower in [True] * (not acts_outside(node)) + [False] * self._may_span_towers:
            found = self._with_planned_bodies(node, shardings, batch_sized, is_per_tower)
            bodies = found.bodies
            if any(body.op_shardings for body in bodies) and all(self._can_run(body, is_per_tower) for body in bodies):
                return found
        return None

    def _with_planned_bodies(
        self, node: Node, shardings: Sequence[Sharding], batch_sized: Sequence[bool], is_per_tower: bool
    ) -> ControlFlowSharding:
        plan_bodies = self._plan_loop if node.type in LOOPS else self._plan_branches
        given, results, bodies = plan_bodies(node, list(shardings), batch_sized, is_per_tower)
        inputs = {
            at: sharding for at, sharding in zip(arguments_of(node), given, strict=True) if sharding != REPLICATED
        }
        return ControlFlowSharding(inputs, results, bodies=bodies, spans_towers=not is_per_tower)

    def _plan_loop(
        self, node: Node, shardings: list[Sharding], batch_sized: Sequence[bool], is_per_tower: bool
    ) -> tuple[list[Sharding], list[Sharding], list[ShardingPlan]]:
        """A loop's variable keeps one sharding. It is replicated only if no iteration shards it, or would slice it."""
        body, condition = self._analysis.bodies[node]
        shardings, batch_sized = list(map(self._first_that_suits, body.inputs, shardings)), list(batch_sized)
        while True:
            plan = self._plan_body(body, shardings, batch_sized, is_per_tower, list(map(_reduced, shardings)))
            leaving = [_leaving(plan.shardings[value], is_per_tower) for value in body.outputs]
            found = list(map(self._first_that_suits, body.inputs, shardings, leaving, self._wanted_inputs(plan)))
            grown = [was or value in plan.batch_sized for was, value in zip(batch_sized, body.outputs, strict=True)]
            if (found, grown) == (shardings, batch_sized):
                test = self._plan_body(condition, shardings, batch_sized, is_per_tower, [REPLICATED])
                return shardings, shardings, [dataclasses.replace(plan, results=shardings), test]
            shardings, batch_sized = found, grown

    def _plan_branches(
        self, node: Node, shardings: list[Sharding], batch_sized: Sequence[bool], is_per_tower: bool
    ) -> tuple[list[Sharding], list[Sharding], list[ShardingPlan]]:
        def plans(given: Sequence[Sharding], results: Sequence[Sharding] = ()) -> list[ShardingPlan]:
            return [
                self._plan_body(side, given, batch_sized, is_per_tower, results) for side in self._analysis.bodies[node]
            ]

        wanted = map(self._wanted_inputs, plans(shardings))
        shardings = [_first_not_replicated(each) for each in zip(shardings, *wanted, strict=True)]
        leaving = (
            [_leaving(plan.shardings[value], is_per_tower) for value in plan.region.outputs]
            for plan in plans(shardings)
        )
        results = list(map(self._first_that_suits, node.outputs, *leaving))
        return shardings, results, plans(shardings, results)

    def _plan_body(
        self,
        region: Region,
        shardings: Sequence[Sharding],
        batch_sized: Sequence[bool],
        is_per_tower: bool,
        results: Sequence[Sharding],
    ) -> ShardingPlan:
        key = region, tuple(shardings), tuple(batch_sized), is_per_tower, tuple(results)
        if key not in self._body_plans:
            growing = {value for value, grows in zip(region.inputs, batch_sized, strict=True) if grows}
            given = dict(zip(region.inputs, shardings, strict=True))
            self._body_plans[key] = self.plan(region, given, growing, is_per_tower, results)
        return self._body_plans[key]

    def _wanted_inputs(self, body: ShardingPlan) -> list[Sharding]:
        """A replicated input that the body only ever slices had better arrive sharded."""
        reads = [(value, needed) for reader, value, needed in body.reads() if reader]
        read_in_full = {value for value, needed in reads if needed == REPLICATED}
        wanted = self._only_sliced((read for read in reads if read[0] not in read_in_full), body)
        return [wanted.get(value, REPLICATED) for value in body.region.inputs]

    def _first_that_suits(self, value: Value, *shardings: Sharding) -> Sharding:
        """For a value whose length may differ between iterations, or between the sides of a branch."""
        return _first_not_replicated(sharding for sharding in shardings if self._suits(value, sharding))

    def _can_run(self, body: ShardingPlan, is_per_tower: bool) -> bool:
        if is_per_tower:
            inner = (each for each in body.op_shardings.values() if isinstance(each, ControlFlowSharding))
            if any(each.spans_towers for each in inner) or any(body.collectives()):
                return False
        resharded_lists = (
            (v, needed) for _, v, needed in body.reads() if needed != body.shardings[v] and self._is_list(v)
        )
        return all(needed == REPLICATED and value in body.recomputable for value, needed in resharded_lists)


def _reduced(sharding: Sharding) -> Sharding:
    return REPLICATED if isinstance(sharding, Partial) else sharding


def _leaving(sharding: Sharding, is_per_tower: bool) -> Sharding:
    """The sharding in which a value leaves a body. Only a per-tower one hands on partial sums."""
    return sharding if is_per_tower and sharding == PARTIAL_SUM else _reduced(sharding)


def _first_not_replicated(shardings: Iterable[Sharding]) -> Sharding:
    return next((sharding for sharding in shardings if sharding != REPLICATED), REPLICATED)


def _is_random(node: Node) -> bool:
    return node.type.startswith("Stateless") and ("Random" in node.type or "Normal" in node.type)


def _has_random_inside(node: Node) -> bool:
    return node.op is not None and any(kind.startswith("StatelessRandom") for kind in node.op.inner_types())
