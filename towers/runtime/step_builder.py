"""One kind of call of `function`: its trace, where its rows are, and the step that is built from that."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from towers.cluster.joining import current_workers
from towers.compat.tensorflow.graphs import call
from towers.compiler.ir.effects import acts_outside, callbacks_in_order
from towers.compiler.ir.nodes import Node, emit, prune
from towers.compiler.pipeline import FoundRows, Randomness, find_rows
from towers.compiler.scheduling.colocation import at_their_homes
from towers.compiler.scheduling.schedule import schedule
from towers.compiler.scheduling.split_tables import by_rows
from towers.compiler.sharding.partitioning import Spanning
from towers.compiler.tracing.global_trace import WholeTrace
from towers.core.options import NeedsWholeBatchError, StepOptions
from towers.runtime.call_counter import Calls
from towers.runtime.micro_batches import shard_sizes
from towers.runtime.modes.interface import mode_of
from towers.runtime.runner import Runner
from towers.runtime.step import RoundsStep
from towers.runtime.tuning.choice import Tuning

MAX_ROUNDS_IN_PARTS = 8
"""Each round of micro-batches starts from the inputs again, so many rounds take the square of the time."""


@dataclasses.dataclass(frozen=True, eq=False)
class WholeCall:
    trace: WholeTrace
    rows: FoundRows
    devices: Sequence[str]
    options: StepOptions

    @classmethod
    def of(cls, trace: WholeTrace, randomness: Randomness, devices: Sequence[str], options: StepOptions) -> "WholeCall":
        may_span = options.parts == 1 and not current_workers()
        return cls(trace, find_rows(trace, randomness, may_span), devices, options)

    def step(self, tuning: Tuning, calls: Calls, calls_sync: bool) -> RoundsStep:
        parts, own_rows, workers = self.options.parts, self.trace.own_rows, current_workers()
        sizes = shard_sizes(None if own_rows is None else max(own_rows, 1), len(self.devices), parts)
        if workers:
            workers.start_from_chief(self.trace.variables.values())
        target = tuning.target(self.devices, self.options, self.trace.variables.values())
        rounds = schedule(self.rows.sharded, self.trace.variables, target, sizes)
        if parts > 1 and len(rounds.rounds) - 1 > MAX_ROUNDS_IN_PARTS:
            raise NeedsWholeBatchError(
                f"The towers have to meet {len(rounds.rounds) - 1} times in this step, and micro_batches would run the "
                "batch again for each. Use micro_batches=1 or, if batch norm is the cause, batch_norm='local'."
            )
        written = set(map(id, self.trace.written))
        frozen = [variable for variable in rounds.read if id(variable) not in written]
        mode = mode_of(self.options, self.devices)(
            self.devices, self.options, rounds.read, frozen, calls_sync, None, rounds.mirrored
        )
        return RoundsStep(self.trace, rounds, mode, calls, workers)

    @property
    def can_rehearse(self) -> bool:
        """Whether the step can run without its effects, as it can if none of them has a result."""
        nodes = self.rows.sharded.nodes
        used = {*self.rows.sharded.outputs, *(name for node in nodes for name in node.inputs)}
        return not any(isinstance(n, Spanning) or (acts_outside(n) and used.intersection(n.outputs)) for n in nodes)


def without_towers(
    trace: WholeTrace, randomness: Randomness | None, calls: Calls
) -> Callable[[Sequence[tf.Tensor]], Any]:
    """What runs the function as it was traced, on its dense arguments. With `randomness`, it draws as a step does."""
    nodes: Sequence[Node] = prune(randomness(trace.nodes), trace.results) if randomness else trace.nodes
    is_keyed = any("calls" in node.inputs for node in nodes)
    if not (is_keyed or trace.has_split_table):
        return lambda tensors: call(trace.function, trace.function_inputs(tensors), captures=[])
    if trace.has_split_table:
        nodes = by_rows(at_their_homes(nodes, trace.variables), trace.variables, trace.results)

    def run(*tensors: tf.Tensor) -> Any:
        values = trace.given(tensors)
        if is_keyed:
            values |= {"calls": calls.so_far(), "offset": 0}
        with callbacks_in_order(nodes):
            emit(nodes, values)
        if is_keyed:
            calls.count()
        return trace.returned([values[name] for name in trace.results])

    return Runner(run, trace.own_specs)
