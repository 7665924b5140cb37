"""The verdict on a manual region: how the shards' writes to each variable merge, and whether it combines examples."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

import tensorflow as tf

from towers.compat.keras.variables import is_random_state, name_of
from towers.compiler.functionalize import can_functionalize
from towers.compiler.ir.abstract import BATCH, unknown
from towers.compiler.ir.effects import written_handles
from towers.compiler.ir.inlining import Region, functions_of, read_function
from towers.compiler.ir.lines import line_of
from towers.compiler.ir.nodes import CALLS, Node, ancestors
from towers.compiler.ir.shardings import REPLICATED, VARYING, Sharded, Sharding
from towers.compiler.ir.values import Value
from towers.compiler.manual.analysis.constants import SmallerTrace
from towers.compiler.manual.analysis.linearity import Linearity
from towers.compiler.manual.analysis.propagation import plan_manual_region
from towers.compiler.manual.analysis.scaling import COUNT, Scaling, Summand
from towers.compiler.manual.trace import ShardTrace
from towers.compiler.shapes.inference import ShapeAnalysis
from towers.errors import TowersError


@dataclasses.dataclass(frozen=True)
class SummedState:
    """A variable whose new value holds a sum over the examples.

    It is its old value plus that sum if it `keeps_old`. Else the sum comes in at the `summands`, or without any is all.
    """

    keeps_old: bool
    summands: frozenset[Summand] = frozenset()


@dataclasses.dataclass(frozen=True)
class Verdict:
    """`summed` has variables by their number in the trace; all other state is averaged over the shards.

    The `culprit` is an op that makes a result differ from the global batch's. It `is_sum` that is taken for a mean.
    """

    summed: Mapping[int, SummedState] = dataclasses.field(default_factory=dict)
    culprit: Node | None = None
    is_sum: bool = False


def judge(traces: Mapping[int | None, ShardTrace], trace_at: Callable[[int], ShardTrace]) -> Verdict:
    """Refuses state that the shards' values do not determine. The `traces` are by size of shard, the largest first.

    In a static trace, a constant 4 may or may not be the shard's 4 examples. Where state is made of the examples or of
    such a constant, and before any complaint, `trace_at` is asked for a trace at another size.
    """
    size, trace = next(iter(traces.items()))
    reading = _Reading(trace, size)
    unsure = [number for number, scaling in reading.state.items() if scaling.is_unsure]
    is_of_examples = any(scaling.reduction for scaling in reading.state.values())
    if not size or not (unsure or is_of_examples or reading.unmergeable(traces.values()) or reading.culprit[0]):
        return reading.verdict(traces.values())

    smaller = SmallerTrace.of(reading.analysis)
    size *= smaller.factor
    doubt = f"Only a second trace, for a shard of {size} examples, can tell whether it is a sum or a mean, and that"
    try:
        larger = trace_at(size)
    except Exception as error:
        if unsure:
            raise reading.refusal(unsure[0], f"{doubt} failed with the error above.") from error
        return reading.verdict(traces.values())  # Nothing in it hints at the shard's size, and any complaint stands.
    variables = [list(map(id, each.variables.values())) for each in (larger, trace)]
    if reading.state and variables[0] != variables[1][: len(variables[0])]:
        raise reading.refusal(next(iter(reading.state)), f"{doubt} uses other variables.")
    return _Reading(larger, size, smaller).verdict(traces.values())


class _Reading:
    """The scalings of one trace's results, and of the `state` that it writes, by the variable's number."""

    def __init__(self, trace: ShardTrace, size: int | None, smaller: SmallerTrace | None = None) -> None:
        self._trace, marks = trace, trace.marks
        results = {key: (trace.sums | trace.gathers)[key] for key in (*trace.returned.sums, *trace.returned.gathers)}
        written = {handle for handle in trace.written if not is_random_state(trace.variables[handle])}
        nodes, inlined = _with_calls_inlined(_forward_pass(trace, results.values(), written))
        self.analysis = ShapeAnalysis(
            Region(nodes, list(trace.input_specs), []), trace.input_specs, marks.batch, size or BATCH
        )

        shardings: dict[Value, Sharding] = dict.fromkeys(trace.input_specs, REPLICATED)
        shardings |= dict.fromkeys([*marks.batch, *marks.entries], Sharded(0)) | dict.fromkeys(
            marks.partitions, VARYING
        )
        plan = plan_manual_region(self.analysis, shardings)

        given = {handle: Scaling(frozenset(), frozenset({handle})) for handle in trace.variables} | {marks.size: COUNT}
        masked = {unknown(v, 0).symbols[0]: node for node in trace.nodes for v in node.outputs if v in marks.entries}
        found = Linearity(self.analysis, plan, given, masked, smaller)
        self._results = {key: found.scalings[inlined.get(value, value)] for key, value in results.items()}
        handles = {
            n: handle for n, handle in enumerate(trace.variables) if handle in written and handle in found.writers
        }
        self.state = {number: found.scalings[handle] for number, handle in handles.items()}
        self._writers = {number: found.writers[handle] for number, handle in handles.items()}

    @property
    def culprit(self) -> tuple[Node | None, bool]:
        if combining := next(filter(None, (each.conflict or each.divisor for each in self._results.values())), None):
            return combining, False
        sums = (self._results[key] for key in self._trace.returned.sums)  # A mean was multiplied by the shard's size.
        summing = next((each.reduction for each in sums if each.is_partial and max(each.powers, default=0) > 1), None)
        return summing, summing is not None

    def unmergeable(self, traces: Collection[ShardTrace]) -> list[int]:
        return [number for number in self.state if not (self._is_averaged(number) or self._summed(number, traces))]

    def verdict(self, traces: Collection[ShardTrace]) -> Verdict:
        for number in self.unmergeable(traces):
            raise self.refusal(number, "It is neither a sum nor a mean over the examples.")
        return Verdict({number: own for number in self.state if (own := self._summed(number, traces))}, *self.culprit)

    def refusal(self, number: int, cause: str) -> TowersError:
        node = self.state[number].conflict or self.state[number].divisor or self._writers[number]
        (file, line), variable = line_of(node), list(self._trace.variables.values())[number]
        return TowersError(
            f"The function writes '{name_of(variable)}' with a value that the {node.type} at {file}:{line} makes of "
            f"one shard, and towers cannot merge the shards' values into the global batch's. {cause} "
            "Compute the value from current_tower().all_sum or all_gather, or use towers.function."
        )

    def _is_averaged(self, number: int) -> bool:
        """Whether the mean of the shards' floats, or the first shard's integers, are the global batch's."""
        scaling, dtype = self.state[number], tf.as_dtype(list(self._trace.variables.values())[number].dtype)
        return _is_linear(scaling) and scaling.powers <= {0} and (dtype.is_floating or not scaling.is_partial)

    def _summed(self, number: int, traces: Collection[ShardTrace]) -> SummedState | None:
        scaling = self.state[number]
        if not _is_linear(scaling) or 1 not in scaling.powers or not scaling.powers <= {0, 1}:
            return None
        if scaling.powers == {1} and scaling.bases <= {list(self._trace.variables)[number]}:
            return SummedState(keeps_old=bool(scaling.bases))
        is_separable = scaling.summands and all(_can_take_out(scaling.summands, number, trace) for trace in traces)
        return SummedState(False, scaling.summands) if is_separable else None


def _is_linear(scaling: Scaling) -> bool:
    return not (scaling.conflict or scaling.divisor or scaling.is_unknown)


def _can_take_out(summands: frozenset[Summand], number: int, trace: ShardTrace) -> bool:
    """Whether the variable's new value can be computed once more, without the sums. Each name must be one op's."""
    names, handle = [node.op.source.name for node in trace.nodes if node.op], list(trace.variables)[number]
    is_found = all(names.count(name) == 1 for name, _ in summands)
    return is_found and can_functionalize(node for node in trace.nodes if handle in node.inputs)


def _forward_pass(trace: ShardTrace, results: Collection[Value], written: set[Value]) -> list[Node]:
    """The nodes between the trace's inputs and its results or writes. Assertions and summaries are not among them."""
    nodes = [node for node in trace.nodes if trace.input_specs.keys().isdisjoint(node.outputs)]
    writes = {node for node in nodes if written.intersection(written_handles(node))}
    kept = {*writes, *ancestors(nodes, [*results, *(value for node in writes for value in node.inputs)])}
    return [node for node in nodes if node in kept]


def _with_calls_inlined(nodes: Sequence[Node]) -> tuple[list[Node], dict[Value, Value]]:
    """Also those that are compiled or placed. Returns the nodes, and what has become of the calls' outputs."""
    flat: list[Node] = []
    inlined: dict[Value, Value] = {}
    for node in nodes:
        node = node.renamed(inlined)
        if node.op and node.type in CALLS:
            inner, results = read_function(functions_of(node.op)[0], node.inputs, inlines_xla=True)
            flat += inner
            inlined.update(zip(node.outputs, results, strict=False))
        else:
            flat.append(node)
    return flat, inlined
