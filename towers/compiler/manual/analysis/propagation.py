"""Sharding propagation through a manual region, by the rules and the algorithm that `function` uses.

One thing differs. `function` all-gathers an op's inputs wherever it has no rule, which is always safe. Here an
all-gather means that the user's code combines examples and is wrong, so it must not be a false alarm: an op without a
rule is assumed to keep the examples apart, unless it is known to combine them.
"""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from towers.compiler.ir.abstract import BATCH, AbstractValue, SymbolicDim
from towers.compiler.ir.effects import written_handles
from towers.compiler.ir.inlining import Region
from towers.compiler.ir.nodes import SHAPE_OPS, Node
from towers.compiler.ir.shardings import (
    PARTIAL_SUM,
    REDUCTIONS,
    REPLICATED,
    VARYING,
    Partial,
    Sharded,
    Sharding,
    Varying,
)
from towers.compiler.ir.spmd import Collective
from towers.compiler.ir.values import Value
from towers.compiler.rules.elementwise import ELEMENTWISE
from towers.compiler.rules.op_sharding import OpInfo, OpSharding
from towers.compiler.rules.products import PRODUCTS
from towers.compiler.rules.registry import op_shardings_of
from towers.compiler.shapes.inference import ShapeAnalysis
from towers.compiler.sharding.plan import ShardingPlan
from towers.compiler.sharding.propagation import Propagation

SCATTERS = {
    **dict.fromkeys(
        ["ResourceScatterAdd", "ResourceScatterSub", "ResourceScatterNdAdd", "ResourceScatterNdSub"], (1, 2)
    ),
    **dict.fromkeys(["TensorScatterAdd", "TensorScatterSub"], (1, 2)),
    **dict.fromkeys(["Bincount", "DenseBincount"], (0, 2)),
    **dict.fromkeys(["SegmentSum", "UnsortedSegmentSum"], (1, 0)),
    "HistogramFixedWidth": (0, 0),
    "ScatterNd": (0, 1),
}
"""Ops that add values into a table: the positions of their indices, and of those values."""

_SLICES = frozenset({"Slice", "StridedSlice"})
_STACKS = frozenset({"Pack", "TensorListConcatV2", "TensorListGather", "TensorListStack"})
_REDUCING = frozenset({*REDUCTIONS, "ArgMax", "ArgMin", "EuclideanNorm", "L2Loss", "Mean"})
_WITH_AXES = _REDUCING | {"Cumprod", "Cumsum", "CumulativeLogsumexp", "ReverseV2", "Roll"}
COMBINING = _WITH_AXES | {*PRODUCTS, "LogSoftmax", "NthElement", "Softmax", "TopKV2", "UniqueWithCounts"}
"""Ops that combine examples wherever their rule cannot keep them apart."""


def plan_manual_region(analysis: ShapeAnalysis, inputs: Mapping[Value, Sharding]) -> ShardingPlan:
    """In this plan, an op with sharded inputs and no `OpSharding` is one that combines examples."""
    return ManualPropagation(analysis, False, {}).plan(analysis.region, inputs, set(), is_per_tower=True)


class ManualPropagation(Propagation):
    def plan(
        self,
        region: Region,
        shardings: Mapping[Value, Sharding],
        batch_sized: set[Value],
        is_per_tower: bool,
        results: Sequence[Sharding] = (),
    ) -> ShardingPlan:
        """The code has already decided where everything runs, so one pass forward is enough."""
        self._forward(plan := ShardingPlan(region, dict(shardings), set(), results=results), {}, set(), is_per_tower)
        return plan

    def _control_flow_sharding(
        self, node: Node, shardings: tuple[Sharding, ...], batch_sized: tuple[bool, ...]
    ) -> OpSharding | None:
        if all(sharding == REPLICATED for sharding in shardings):
            return None
        return self._with_planned_bodies(node, shardings, batch_sized, is_per_tower=True)

    def _suits(self, value: Value, sharding: Sharding) -> bool:
        return True

    def _choose(
        self, node: Node, plan: ShardingPlan, from_readers: Mapping[Node, OpSharding], is_per_tower: bool
    ) -> OpSharding | None:
        given = {
            at: own
            for at, value in enumerate(node.inputs)
            if isinstance(own := plan.shardings[value], Sharded | Varying)
        }
        if (
            not given
            or isinstance(node, Collective)
            or node.type in SHAPE_OPS
            or written_handles(node)
            or self._pads(node)
        ):
            return None
        if node.type in SCATTERS:
            if self._scatters_into_a_shared_table(node, given):
                return OpSharding(given, [PARTIAL_SUM])
        elif VARYING not in given.values():
            if chosen := self._by_rule(node, given):
                return chosen
            if self._combines_examples(node, given):
                return None
        if node.type in _REDUCING and self._reduces_all_examples(node, plan):
            return OpSharding(given, [PARTIAL_SUM if node.type in ("L2Loss", "Mean", "Sum") else Partial(node.type)])
        return OpSharding(given, [self._assumed(node, output, given) for output in node.outputs])

    def _by_rule(self, node: Node, given: Mapping[int, Sharding]) -> OpSharding | None:
        options = self._analysis.op_shardings[node]
        if self._analysis.batch == 1 and (node.type in ELEMENTWISE or node.type in COMBINING):
            # A rule would take a dimension of one example for one that is broadcast.
            info = self._analysis.info(node)
            inputs = [_with_open_batch(aval, given.get(at)) for at, aval in enumerate(info.inputs)]
            options = op_shardings_of(OpInfo(info.op, inputs, info.outputs), 1)
        if node.type == "GatherNd":  # Its rule for a partial sum expects indices into the global batch.
            options = [option for option in options if PARTIAL_SUM not in option.outputs]
        return next((option for option in options if all(option.input(at) == given[at] for at in given)), None)

    def _combines_examples(self, node: Node, given: Mapping[int, Sharding]) -> bool:
        info, first = self._analysis.info(node), next(iter(given.values()))
        if any(aval.shape is None for aval in (*info.inputs, *info.outputs)):
            return False
        if node.type in ELEMENTWISE:
            return len(given) > 1
        if node.type in _SLICES and isinstance(first, Sharded) and info.rank() == len(info.result):
            length = info.result[first.dim]
            takes_some = isinstance(length, int) and not self._analysis.is_batch_multiple(length)
            return takes_some and self._analysis.dtypes[node.outputs[0]].is_floating
        return node.type in COMBINING and not (node.type in _WITH_AXES and info.inputs[-1].integers is None)

    def _pads(self, node: Node) -> bool:
        """Whether ragged rows are padded to the length of the shard's longest."""
        if node.type != "RaggedTensorToTensor":
            return False
        asked = self._analysis.avals[node.inputs[0]].numbers or ()
        is_longest = len(asked) == 1 or -1 in asked[1:2]
        return is_longest and isinstance(self._analysis.length(node.outputs[0], 1), SymbolicDim)

    def _scatters_into_a_shared_table(self, node: Node, given: Mapping[int, Sharding]) -> bool:
        """Rather than each example into its own slice of the result."""
        indices = SCATTERS[node.type][0]
        is_by_example = self._analysis.is_batch_multiple(self._analysis.length(node.outputs[0], 0))
        return (
            isinstance(given.get(indices), Sharded) and not is_by_example and given.keys() <= set(SCATTERS[node.type])
        )

    def _reduces_all_examples(self, node: Node, plan: ShardingPlan) -> bool:
        """For an input in which their place is not known. Inside a loop, such as `tf.map_fn`'s, it may be just one."""
        analysis, source = self._analysis, node.inputs[0]
        if analysis.avals[node.outputs[0]].shape != () or plan.region.graph is not None:
            return False
        if not (analysis.dtypes[source].is_floating or node.type == "Sum"):  # Ragged ops take a largest length.
            return False
        shape = analysis.avals[source].shape
        return shape is None or any(isinstance(dim, SymbolicDim) or analysis.is_batch_multiple(dim) for dim in shape)

    def _assumed(self, node: Node, output: Value, given: Mapping[int, Sharding]) -> Sharding:
        """Where the examples are after an op, as far as the shapes tell."""
        analysis, shape = self._analysis, self._analysis.avals[output].shape
        if node.type.startswith("FusedBatchNorm"):  # Its other outputs are the shard's moments, which are averaged.
            return given.get(0, VARYING) if output is node.outputs[0] else REPLICATED
        if not shape or analysis.dtypes[output] == tf.variant or node.type in _STACKS:
            return VARYING
        at, first = next(iter(given.items()))
        is_taken_apart = node.type in (*_SLICES, "ConcatV2", "GatherV2", "Unpack")
        if is_taken_apart and len(shape) < (analysis.avals[node.inputs[0]].rank or 0):
            return VARYING
        if node.type in (*_SLICES, "ConcatV2") and set(given.values()) == {first}:
            return first
        keeps_length = shape[0] == analysis.length(node.inputs[at], 0) or (
            isinstance(shape[0], SymbolicDim) and node.type != "Reshape"
        )
        is_batch_first = shape[0] == analysis.batch != 1 and shape.count(analysis.batch) == 1
        return Sharded(0) if is_batch_first or (keeps_length and set(given.values()) == {Sharded(0)}) else VARYING


def _with_open_batch(aval: AbstractValue, sharding: Sharding | None) -> AbstractValue:
    if not (aval.shape and isinstance(sharding, Sharded)):
        return aval
    return AbstractValue(tuple(BATCH if dim == sharding.dim else length for dim, length in enumerate(aval.shape)))
