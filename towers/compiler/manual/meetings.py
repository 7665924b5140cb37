"""Finds, in a shard's trace, the state that rows are added into, and where rows meet without the towers' knowing."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import tensorflow as tf

from towers.compat.keras.variables import is_random_state, name_of
from towers.compiler.ir.abstract import BATCH, Open
from towers.compiler.ir.effects import written_handles
from towers.compiler.ir.lines import line_of
from towers.compiler.ir.nodes import READS, Node, ancestors, read_function
from towers.compiler.manual.counts import Baseline, Counts
from towers.compiler.manual.following import Follower
from towers.compiler.manual.growth import FIXED, SOMEHOW, Growth, Summand, count, key_of
from towers.compiler.manual.trace import Trace
from towers.compiler.shapes.inference import Region, Survey
from towers.errors import TowersError

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_PLAIN_USES = READS - {"ResourceGatherNd"} | {"AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"}


@dataclasses.dataclass(frozen=True)
class Tally:
    """How a variable's new value holds a sum over rows.

    It is its old value plus the sum if it `keeps_old`. Else the sum comes in at the `summands`, or without any is all.
    """

    keeps_old: bool
    summands: frozenset[Summand] = frozenset()


@dataclasses.dataclass(frozen=True)
class RowFindings:
    """The `tallies` by their variables' numbers, and an op at which rows meet on their way to a result.

    `is_sum` if that result is taken for a mean.
    """

    tallies: Mapping[int, Tally] = dataclasses.field(default_factory=dict)
    meeting: Node | None = None
    is_sum: bool = False


def writes_state(trace: Trace) -> bool:
    return any(_written(trace, trace.nodes))


def examine(traces: Mapping[int | None, Trace], trace_at: Callable[[int], Trace]) -> RowFindings:
    """Reads the first of the traces, which are by size, and refuses state that the shards' values do not determine.

    It calls `trace_at` only if written state is in doubt.
    """
    size, trace = next(iter(traces.items()))
    reading = _Reading(trace, size)
    doubtful = [handle for handle, growth in reading.state.items() if _is_in_doubt(growth, size)]
    if size and doubtful:
        baseline = Baseline.of(reading.survey)
        rows, writer = size * baseline.factor, reading.writers[doubtful[0]]
        cause = f"Only a second trace, for a shard of {rows} examples, can tell whether it is a sum or a mean, and that"
        try:
            larger = trace_at(rows)
        except Exception as error:
            raise _cannot_merge(trace, doubtful[0], writer, f"{cause} failed with the error above.") from error
        if list(map(id, larger.variables)) != list(map(id, trace.variables[: len(larger.variables)])):
            raise _cannot_merge(trace, doubtful[0], writer, f"{cause} uses other variables.")
        reading = _Reading(larger, rows, baseline)
    tallies = {}
    for handle, growth in reading.state.items():
        number = _number_of(handle)
        if tally := _tally(handle, growth, traces.values()):
            tallies[number] = tally
        elif not _is_averaged(growth, tf.as_dtype(trace.variables[number].dtype)):
            node = growth.met or growth.over or reading.writers[handle]
            raise _cannot_merge(trace, handle, node, "It is neither a sum nor a mean over the examples.")
    return reading.findings(tallies)


def _cannot_merge(trace: Trace, handle: str, node: Node, cause: str) -> TowersError:
    file, line = line_of(node)
    return TowersError(
        f"The function writes '{name_of(trace.variables[_number_of(handle)])}' with a value that the {node.type} at "
        f"{file}:{line} makes of one shard, and towers cannot merge the shards' values into the whole batch's. {cause} "
        "Compute the value from current_tower().all_sum or all_gather, or use towers.function."
    )


def _number_of(handle: str) -> int:
    return int(handle.partition("/")[2])


class _Reading:
    """The growth of a trace's results, and of the `state` that it writes, by handle."""

    def __init__(self, trace: Trace, size: int | None, baseline: Baseline | None = None) -> None:
        self.trace, wanted = trace, [*trace.returned.sums, *trace.returned.rows]
        nodes, renamed = _opened(_forward_pass(trace, wanted))
        self._results = {name: renamed[name] for name in wanted}
        batch, marks = size or BATCH, trace.marks
        self.survey = Survey(Region(nodes, list(trace.inputs), []), trace.inputs, marks.rows, batch)

        given = {
            f"variable/{n}": Growth(frozenset(), frozenset({f"variable/{n}"})) for n in range(len(trace.variables))
        }
        given |= dict.fromkeys(marks.rows, Growth(has_rows=True, axis=0))
        given |= dict.fromkeys([*marks.entries, *marks.partitions], SOMEHOW.but(axis=0))
        given |= {marks.size: count(), marks.batch_size: FIXED}
        counts, makers = Counts(batch, baseline), {name: node for node in nodes for name in node.outputs}
        for name in makers.keys() & marks.entries:
            if isinstance(length := (self.survey.facts[name].shape or (0,))[0], Open):
                counts.symbols.update(dict.fromkeys(length.symbols, makers[name]))

        follower = Follower(self.survey, counts, given)
        self._growths, self.writers = follower.growths, follower.writers
        self.state = {handle: follower.growths[handle] for handle in _written(trace, nodes) if handle in self.writers}

    def findings(self, tallies: Mapping[int, Tally]) -> RowFindings:
        results = {name: self._growths[source] for name, source in self._results.items()}
        if met := next(filter(None, (growth.met or growth.over for growth in results.values())), None):
            return RowFindings(tallies, met)
        for name in self.trace.returned.sums:  # A mean has been multiplied by the shard's size here.
            if (growth := results[name]).is_pooled and growth.is_sure and max(growth.powers, default=0) > 1:
                return RowFindings(tallies, growth.pool, is_sum=True)
        return RowFindings(tallies)


def _is_in_doubt(growth: Growth, size: int | None) -> bool:
    return growth.is_doubtful or (size == 1 and (growth.has_rows or growth.met is not None))


def _tally(handle: str, growth: Growth, traces: Collection[Trace]) -> Tally | None:
    if growth.has_rows or growth.met or growth.over or 1 not in growth.powers or not growth.powers <= {0, 1}:
        return None
    if growth.powers == {1} and growth.bases <= {handle}:
        return Tally(keeps_old=bool(growth.bases))
    is_apart = growth.summands and all(_can_take_out(growth.summands, handle, trace) for trace in traces)
    return Tally(False, growth.summands) if is_apart else None


def _can_take_out(summands: frozenset[Summand], handle: str, trace: Trace) -> bool:
    """Whether the variable's new value can be computed once more, without the sums."""
    reads = {(key_of(node), name) for node in trace.nodes for name in node.inputs}
    return summands <= reads and all(node.type in _PLAIN_USES for node in trace.nodes if handle in node.inputs)


def _is_averaged(growth: Growth, dtype: tf.DType) -> bool:
    """Whether the mean of the shards' floats, or the first shard's integers, are the whole batch's."""
    if growth.has_rows or growth.met or growth.over or not growth.powers <= {0}:
        return False
    return dtype.is_floating or not growth.is_pooled


def _written(trace: Trace, nodes: Sequence[Node]) -> Iterator[str]:
    handles = {handle for node in nodes for handle in written_handles(node)}
    for number, variable in enumerate(trace.variables):
        if f"variable/{number}" in handles and not is_random_state(variable):
            yield f"variable/{number}"


def _forward_pass(trace: Trace, results: Sequence[str]) -> list[Node]:
    """The nodes that lead to a result or to a write. Assertions and summaries do not."""
    handles = set(_written(trace, trace.nodes))
    writes = {node for node in trace.nodes if handles.intersection(written_handles(node))}
    kept = {*writes, *ancestors(trace.nodes, [*results, *(name for node in writes for name in node.inputs)])}
    return [node for node in trace.nodes if node in kept]


def _opened(nodes: Sequence[Node]) -> tuple[list[Node], dict[str, str]]:
    """Plain ops, in place of aliases and of compiled or placed calls; and the new names of those nodes' outputs."""
    opened: list[Node] = []
    names: dict[str, str] = {}
    for node in nodes:
        inputs = tuple(names.get(name, name) for name in node.inputs)
        if node.op is None:
            names.update(zip(node.outputs, inputs, strict=True))
        elif node.type in _CALLS:
            inner, results = read_function(node.op.function_graphs("f")[0], inputs, f"{key_of(node)}/", opens_xla=True)
            opened += inner
            names.update(zip(node.outputs, results, strict=False))
        else:
            opened.append(node if inputs == node.inputs else dataclasses.replace(node, inputs=inputs))
    return opened, names
