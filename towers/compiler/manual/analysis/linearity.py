"""Follows the partial results of a manual region's sharding plan to the region's outputs and writes.

The plan says where examples are added up. `function` would all-reduce there, but a manual region goes on with the
shard's partial result. That is still exact if all that follows is linear, which this file finds out: it gives each
value its `Scaling`.
"""

import itertools
from collections.abc import Mapping, Sequence

from towers.compat.batch_norm import is_normalization_op
from towers.compiler.ir.abstract import SymbolicDim, unknown
from towers.compiler.ir.effects import written_handles
from towers.compiler.ir.inlining import Region
from towers.compiler.ir.nodes import LOOPS, SHAPE_OPS, Node, ancestors
from towers.compiler.ir.shardings import PARTIAL_SUM, VARYING, Partial, Sharded, Sharding, Varying
from towers.compiler.ir.spmd import Collective
from towers.compiler.ir.values import Value
from towers.compiler.manual.analysis.constants import SmallerTrace, numbers_in
from towers.compiler.manual.analysis.propagation import COMBINING, SCATTERS
from towers.compiler.manual.analysis.scaling import CONSTANT, COUNT, UNKNOWN, UNSURE, Scaling, added, either, multiplied
from towers.compiler.randomness import formula
from towers.compiler.rules.elementwise import ELEMENTWISE
from towers.compiler.rules.products import PRODUCTS
from towers.compiler.rules.reductions import LINEAR, reduced_axes
from towers.compiler.shapes.inference import ShapeAnalysis, arguments_of
from towers.compiler.sharding.plan import ControlFlowSharding, ShardingPlan

_MULTIPLICATIONS = frozenset({*PRODUCTS, "Mul", "MulNoNan"})
_DIVISIONS = frozenset({"Div", "DivNoNan", "RealDiv"})
_SELECTIONS = frozenset({"Select", "SelectV2"})
_ADDITIONS = frozenset({"Add", "AddN", "AddV2", "Sub"})
_IDEMPOTENT = frozenset({"All", "Any", "Max", "Mean", "Min"})
_COPIES = frozenset({"CheckNumerics", "EnsureShape", "Identity", "ReadVariableOp"})
_OF_FIRST_INPUT = """
    BroadcastTo Cumsum DiagPart GatherNd GatherV2 MatrixDiagPartV3 OptionalFromValue OptionalGetValue ResourceGather
    ReverseV2 StopGradient TensorListFromTensor TensorListGetItem TensorListStack Tile UnsortedSegmentSum
"""
_TERMS = {
    **LINEAR,
    **dict.fromkeys([*_COPIES, *_OF_FIRST_INPUT.split()], slice(1)),
    **dict.fromkeys(_SELECTIONS, slice(1, 3)),
    "Fill": slice(1, 2),
    "TensorListSetItem": slice(2, 3),
}
"""The inputs in which an op is linear."""
_MAX_PASSES = 4


class Linearity:
    """`scalings` has a variable's under its handle, and `writers` the last op that wrote each handle.

    `masked` are the symbols of lengths that depend on the data, each with the op that chose the elements. In a static
    trace, constants are known to stand for the shard's size only by comparison with a `smaller` one.
    """

    def __init__(
        self,
        analysis: ShapeAnalysis,
        plan: ShardingPlan,
        given: Mapping[Value, Scaling],
        masked: Mapping[str, Node],
        smaller: SmallerTrace | None,
    ) -> None:
        self._analysis, self._masked, self._smaller = analysis, dict(masked), smaller
        self._is_sure = smaller is not None or isinstance(analysis.batch, SymbolicDim)
        self._shardings: dict[Value, Sharding] = {}
        self._sharded_ops: set[Node] = set()
        self._batch_norm_moments: set[Node] = set()
        self._sharded_lengths: set[object] = set()
        self._note(plan)
        self._loops: dict[tuple[Node, tuple[Scaling, ...]], list[Scaling]] = {}
        self.scalings = {value: given.get(value, CONSTANT) for value in analysis.region.inputs}
        self.writers: dict[Value, Node] = {}
        self._visit(analysis.region)

    def _note(self, plan: ShardingPlan) -> None:
        self._shardings |= plan.shardings
        self._sharded_ops.update(plan.op_shardings)
        dims = ((value, own.dim) for value, own in plan.shardings.items() if isinstance(own, Sharded))
        self._sharded_lengths.update(itertools.starmap(self._analysis.length, dims))
        self._masked |= {unknown(n.outputs[0], 0).symbols[0]: n for n in plan.op_shardings if n.type == "Where"}
        self._batch_norm_moments |= self._moments_in(plan.region.nodes)
        for chosen in plan.op_shardings.values():
            for body in chosen.bodies if isinstance(chosen, ControlFlowSharding) else ():
                self._note(body)

    def _moments_in(self, nodes: Sequence[Node]) -> set[Node]:
        """The reductions of local batch norm: a normalization reads them, and moving statistics keep them."""
        needed = {value for node in nodes if node.op and is_normalization_op(node.op.source) for value in node.inputs}
        found = set()
        for node in reversed(nodes):
            if any(value in needed and not self._varies(value) for value in node.outputs):
                needed.update(node.inputs)
                found.add(node)
        return found.intersection(ancestors(nodes, (v for node in nodes if written_handles(node) for v in node.inputs)))

    def _varies(self, value: Value) -> bool:
        return isinstance(self._shardings.get(value), Sharded | Varying)

    def _visit(self, region: Region) -> None:
        for node in region.nodes:
            if node in self._analysis.bodies:
                found = self._of_control_flow(node)
            elif handles := written_handles(node):
                self.scalings |= dict.fromkeys(handles, self._of_write(node))
                self.writers |= dict.fromkeys(handles, node)
                found = [CONSTANT] * len(node.outputs)
            else:
                found = self._of_lengths(node) or [self._of_op(node)] * len(node.outputs)
            self.scalings.update(zip(node.outputs, found, strict=True))

    # Constants and shapes.

    def _of_lengths(self, node: Node) -> list[Scaling] | None:
        """For constants, shapes, and what is taken out of shapes."""
        avals = self._analysis.avals
        if (constants := numbers_in(node)) is not None:
            return [self._of_numbers(constants)]
        numbers = [avals[value].numbers or [None] for value in node.outputs]
        if node.type == "Size" and self._varies(node.inputs[0]) and numbers == [[None]]:
            return [COUNT]
        is_from_shape = any(avals[value].numbers and avals[value].rank for value in node.inputs)
        if node.type in SHAPE_OPS or (is_from_shape and all(None not in each for each in numbers)):
            return list(map(self._of_numbers, numbers))
        return None

    def _of_numbers(self, numbers: Sequence[object]) -> Scaling:
        found = {self._of_number(number) for number in numbers if number != 0}
        return CONSTANT if len(found) > 1 else found.pop() if found else Scaling(powers=frozenset())

    def _of_number(self, number: object) -> Scaling:
        batch = self._analysis.batch
        if isinstance(number, SymbolicDim):
            return COUNT if number in self._sharded_lengths and not self._mask_of(number) else self._of_length(number)
        if not isinstance(number, int | float) or not isinstance(batch, int):
            return CONSTANT
        return self._smaller.scaling_of(number) if self._smaller else CONSTANT if number % batch else UNSURE

    def _of_length(self, length: object) -> Scaling:
        if mask := self._mask_of(length):
            return COUNT.replace(reduction=mask)
        return CONSTANT if not self._analysis.is_batch_multiple(length) else COUNT if self._is_sure else UNSURE

    def _mask_of(self, *lengths: object) -> Node | None:
        symbols = (symbol for length in lengths if isinstance(length, SymbolicDim) for symbol in length.symbols)
        return next(filter(None, map(self._masked.get, symbols)), None)

    # Arithmetic.

    def _of_op(self, node: Node) -> Scaling:
        if isinstance(node, Collective) or not node.outputs:
            return CONSTANT
        inputs, sharding = [self.scalings[value] for value in node.inputs], self._shardings.get(node.outputs[0])
        if node.type in SCATTERS and sharding == PARTIAL_SUM:
            return self._of_scatter(node, inputs)
        scaling = self._of_arithmetic(node, inputs)
        if scaling.conflict:
            return Scaling(conflict=scaling.conflict)
        if node not in self._sharded_ops and any(map(self._varies, node.inputs)):
            return Scaling(conflict=node)
        if isinstance(sharding, Partial):
            return self._of_reduction(node, sharding, scaling)
        if node in self._sharded_ops or node.type not in COMBINING - _IDEMPOTENT:
            return scaling
        # A constant may be as long as the shard, such as a weight of 1 for each example.
        lengths = self._reduced_lengths(node) if node.type == "Sum" else self._analysis.info(node).shape()
        count = next((own for own in map(self._of_length, lengths) if own != CONSTANT), CONSTANT)
        return multiplied(scaling, UNKNOWN if count.is_count and node.type != "Sum" else count)

    def _of_arithmetic(self, node: Node, inputs: list[Scaling]) -> Scaling:
        """The scaling of each element of the result, before any reduction over the examples."""
        if divisor := self._reduction_in_divisor(node, inputs):
            return inputs[0].transformed().replace(divisor=divisor)
        if node.type in _SELECTIONS and _guards_a_division(inputs[1:]) and not self._varies(node.inputs[0]):
            inputs = [CONSTANT, *inputs[1:]]
        if self._removes_padding(node, inputs):
            return CONSTANT
        if conflict := _conflict(inputs):
            return Scaling(conflict=conflict)
        if (partial := [each for each in inputs if each.is_partial]) and any(map(self._varies, node.inputs)):
            return Scaling(conflict=partial[0].divisor or partial[0].reduction)
        if node.type in _MULTIPLICATIONS and len(inputs) == 2:
            return self._of_product(node, inputs)
        if node.type in _DIVISIONS and not inputs[1].divisor:
            return self._of_quotient(node, *inputs)

        is_linear = node.type in _TERMS and not self._rounds(node, inputs[0])
        terms = range(len(inputs))[_TERMS[node.type]] if is_linear else range(0)
        others = [at for at in range(len(inputs)) if at not in terms]
        if culprit := next((inputs[at] for at in others if inputs[at].is_partial or inputs[at].divisor), None):
            return Scaling(conflict=culprit.divisor or culprit.reduction)
        counts = [each for each in inputs if each.is_count]
        if node.type == "Maximum" and counts and not self._varies(node.outputs[0]):
            return counts[0].transformed()  # It keeps a division by the number of examples from being one by 0.
        if any(self._is_lost(node, node.inputs[at], inputs[at]) for at in others):
            return UNKNOWN
        if is_linear:
            return added(node, [(at, _as_term(node, at, inputs[at])) for at in terms])
        is_unsure = any(each.is_unsure and not self._varies(v) for v, each in zip(node.inputs, inputs, strict=True))
        return UNSURE if is_unsure and node.type in ELEMENTWISE else CONSTANT

    def _of_product(self, node: Node, inputs: list[Scaling]) -> Scaling:
        for at, (own, factor) in enumerate([inputs, inputs[::-1]]):
            if own.divisor and factor.reduction and not factor.divisor and not self._varies(node.inputs[at]):
                cancels = factor.is_sum and own.powers == {1} and self._are_one_sum(own.divisor, factor.reduction)
                cancels |= factor.is_count and own.divisor.type in ("Mean", "Where")
                return COUNT.replace(reduction=own.divisor, is_count=False, is_unknown=not cancels or own.is_unknown)
        if inputs[0].is_partial and inputs[1].is_partial:
            return Scaling(conflict=inputs[0].reduction)
        return self._noting_a_scale(node, multiplied(*inputs))

    def _are_one_sum(self, one: Node, other: Node) -> bool:
        """Code often writes the sum of a mask twice: as a mean's divisor, and as its weight."""
        nodes = self._analysis.region.nodes
        return one is other or formula(nodes, one.outputs[0]) == formula(nodes, other.outputs[0])

    def _of_quotient(self, node: Node, dividend: Scaling, divisor: Scaling) -> Scaling:
        """Short of a second trace, a sum over a constant multiple of the shard's size is taken for a mean."""
        divisor = divisor.transformed()
        if len(divisor.powers) > 1:
            return dividend.replace(is_unknown=True)
        power = 1 if divisor.is_unsure and 1 in dividend.powers else max(divisor.powers, default=0)
        return self._noting_a_scale(node, multiplied(dividend, divisor.replace(powers=frozenset({-power}))))

    def _noting_a_scale(self, node: Node, scaling: Scaling) -> Scaling:
        """Python may have divided any constant factor by the shard's size."""
        scalars = (v for v in node.inputs if self._analysis.avals[v].shape == () and not self._varies(v))
        has_scale = any(not self.scalings[value].reduction for value in scalars)
        may_matter = 1 in scaling.powers or self._varies(node.outputs[0])
        return scaling.replace(is_unsure=True) if has_scale and may_matter and not self._is_sure else scaling

    def _of_reduction(self, node: Node, sharding: Partial, scaling: Scaling) -> Scaling:
        source, dtype = node.inputs[0], self._analysis.dtypes[node.outputs[0]]
        if node in self._batch_norm_moments:
            return CONSTANT
        if sharding != PARTIAL_SUM:
            return Scaling(conflict=node)
        if node.type == "Mean":
            divisor = node if self._mask_of(*self._reduced_lengths(node)) else scaling.divisor
            is_unsure = scaling.is_unsure and scaling.powers != {0}
            return scaling.replace(reduction=node, is_count=False, divisor=divisor, is_unsure=is_unsure)
        # Ragged and sparse ops add up the lengths of rows, and use the sum as a length.
        is_count = dtype.is_integer and self._shardings[source] == VARYING
        # In a shard of one example, any dimension of length 1 looks like the batch's.
        is_unsure = scaling.is_unsure or self._analysis.batch == 1
        return multiplied(scaling, COUNT).replace(reduction=node, is_count=is_count, is_unsure=is_unsure)

    def _of_scatter(self, node: Node, inputs: list[Scaling]) -> Scaling:
        """The examples choose where their values are added, in a table that all share."""
        indices, values = (inputs[at] for at in SCATTERS[node.type])
        if conflict := indices.conflict or values.conflict or (values.reduction if values.is_partial else None):
            return Scaling(conflict=conflict)
        is_empty = self._analysis.avals[node.inputs[SCATTERS[node.type][1]]].elements == 0  # Bincount then counts.
        total = multiplied(CONSTANT if is_empty or node.type == "HistogramFixedWidth" else values, COUNT)
        total = total.replace(reduction=node, is_count=False)
        return added(node, [(0, inputs[0]), (2, total)]).inseparable() if SCATTERS[node.type] == (1, 2) else total

    def _reduction_in_divisor(self, node: Node, inputs: Sequence[Scaling]) -> Node | None:
        """For a division by a sum over examples. A masked mean's divisor may have been kept from 0 in any way."""
        if node.type not in _DIVISIONS or inputs[0].conflict:
            return None
        conflict, is_scalar = inputs[1].conflict, self._analysis.avals[node.inputs[1]].elements == 1
        return conflict if conflict and conflict.type in ("Sum", "Mean") and is_scalar else inputs[1].reduction

    def _removes_padding(self, node: Node, inputs: Sequence[Scaling]) -> bool:
        """`tf.repeat` pads to the shard's largest count, and then keeps only the elements under a mask."""
        culprits = [each.conflict for each in inputs if each.conflict]
        if not culprits or node.type != "GatherV2" or not self._mask_of(self._analysis.length(node.inputs[1], 0)):
            return False
        return all(each.type == "Max" and self._analysis.dtypes[each.outputs[0]].is_integer for each in culprits)

    def _is_lost(self, node: Node, value: Value, scaling: Scaling) -> bool:
        """Whether an input in which the op is not linear depends on the shard's size, other than as a length."""
        if self._analysis.dtypes[value].is_integer and node.type not in ELEMENTWISE:
            return scaling.is_unknown and not self._varies(node.outputs[0])
        is_guard = self._analysis.dtypes[node.outputs[0]].is_bool and not self._varies(node.outputs[0])
        return scaling.is_unknown or not (scaling.powers <= {0} or is_guard)

    def _rounds(self, node: Node, scaling: Scaling) -> bool:
        """Whether a cast or a mean gives whole numbers for fractions, and so is not linear."""
        if node.type not in ("Cast", "Mean") or scaling.is_count:
            return False
        before, after = (self._analysis.dtypes[values[0]] for values in (node.inputs, node.outputs))
        return not after.is_floating and (node.type == "Mean" or before.is_floating or after.is_bool)

    def _reduced_lengths(self, node: Node) -> list[object]:
        info = self._analysis.info(node)
        axes = reduced_axes(info)
        return [length for axis, length in enumerate(info.shape()) if axes and axis in axes[0]]

    # Writes, loops and branches.

    def _of_write(self, node: Node) -> Scaling:
        """The scaling of the variable's new value."""
        inputs = [self.scalings[value] for value in node.inputs]
        if node.type in SCATTERS and isinstance(self._shardings.get(node.inputs[1]), Sharded):
            return self._of_scatter(node, inputs)
        if any(map(self._varies, node.inputs)):
            return Scaling(conflict=_conflict(inputs) or node)
        if node.type == "AssignVariableOp":
            return inputs[1]
        if node.type in ("AssignAddVariableOp", "AssignSubVariableOp"):
            return added(node, [(0, inputs[0]), (1, inputs[1].transformed())])
        if node.type in SCATTERS and inputs[1].transformed().powers <= {0} and not inputs[1].reduction:
            total = added(node, [(0, inputs[0]), (2, inputs[2].transformed())])
            return total.inseparable().replace(conflict=_conflict(inputs))
        found = either([each.transformed() for each in inputs])
        return found if found.powers <= {0} else Scaling(conflict=node)

    def _of_control_flow(self, node: Node) -> list[Scaling]:
        """How often a loop runs is left out of account: a recurrent layer may stop at the shard's longest sequence."""
        bodies, handles = self._analysis.bodies[node], written_handles(node)
        given, count = [self.scalings[node.inputs[at]] for at in arguments_of(node)], len(node.outputs)
        if node.type in LOOPS:
            if (key := (node, tuple(given))) not in self._loops:  # Or each level of nesting would multiply the passes.
                self._loops[key] = [each.inseparable() for each in self._in_every_iteration(bodies[0], given)]
            self.scalings |= {value: self._loops[key][at] for at, value in enumerate(node.inputs) if value in handles}
            return self._loops[key][:count]
        columns = zip(*(self._results(body, given, [*body.outputs[:count], *handles]) for body in bodies), strict=True)
        conflict = self.scalings[node.inputs[0]].conflict
        decides = conflict is not None and self._analysis.dtypes[conflict.inputs[0]].is_floating
        found = [Scaling(conflict=conflict) if decides and not _guards_a_division(x) else either(x) for x in columns]
        state = [UNKNOWN] * len(handles) if self._varies(node.inputs[0]) else found[count:]
        self.scalings |= {handle: own.inseparable() for handle, own in zip(handles, state, strict=True)}
        return [own.inseparable() for own in found[:count]]

    def _in_every_iteration(self, body: Region, given: list[Scaling]) -> list[Scaling]:
        for _ in range(_MAX_PASSES):
            results = self._results(body, given, body.outputs)
            given, before = [either(pair) for pair in zip(given, results, strict=True)], given
            if given == before:
                break
        return given

    def _results(self, body: Region, given: Sequence[Scaling], wanted: Sequence[Value]) -> list[Scaling]:
        self.scalings |= dict(zip(body.inputs, given, strict=True))
        self._visit(body)
        return [self.scalings[value] for value in wanted]


def _conflict(scalings: Sequence[Scaling]) -> Node | None:
    return next((each.conflict for each in scalings if each.conflict), None)


def _as_term(node: Node, position: int, scaling: Scaling) -> Scaling:
    is_unchanged = node.type in _COPIES or (node.type in _ADDITIONS and (node.type, position) != ("Sub", 1))
    return scaling if is_unchanged else scaling.transformed()


def _guards_a_division(choices: Sequence[Scaling]) -> bool:
    """Whether a choice between these only keeps a masked mean from being 0 / 0."""
    return any(each.divisor for each in choices) and not any(each.conflict for each in choices)
