"""One kind of call: its traces, and the step that is built from them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from towers.cluster.joining import current_workers
from towers.compat.optimizers import Optimizer
from towers.compiler.ir.nodes import Node
from towers.compiler.manual.meetings import RowFindings, examine, writes_state
from towers.compiler.manual.signature import Signature
from towers.compiler.manual.trace import Shard, Trace, UserFunction, trace_tower
from towers.compiler.pipeline import Randomness, run_passes
from towers.compiler.scheduling.layer_groups import Relay
from towers.compiler.scheduling.tower_program import Program, Target
from towers.core.options import NeedsWholeBatchError, StepOptions
from towers.errors import TowersError
from towers.runtime.call_counter import Calls
from towers.runtime.fan_out import Programs
from towers.runtime.manual_step import Step
from towers.runtime.micro_batches import shard_sizes
from towers.runtime.modes.gradients import Pairs
from towers.runtime.modes.interface import mode_of
from towers.runtime.modes.update import Update
from towers.runtime.tuning.choice import Tuning
from towers.runtime.workers import count_workers


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """What a call asks for, beyond the forward pass."""

    gradients: bool = False
    variables: Sequence[Any] | None = None
    optimizer: Any = None
    global_step: Any = None

    @property
    def key(self) -> tuple[Any, ...]:
        variables = None if self.variables is None else tuple(map(id, self.variables))
        return self.gradients, variables, id(self.optimizer), id(self.global_step)


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """A request on a signature, traced for each size of shard. Its step can be built with any tuning."""

    traces: dict[int | None, Trace]
    request: Request
    signature: Signature
    devices: Sequence[str]
    options: StepOptions
    function: UserFunction
    shard: Shard

    @classmethod
    def trace(
        cls,
        function: UserFunction,
        request: Request,
        signature: Signature,
        devices: Sequence[str],
        options: StepOptions,
    ) -> "Call":
        batch_size = signature.batch_size
        sizes = shard_sizes(batch_size, len(devices), options.parts)
        equal_shards = batch_size // sizes[0] if batch_size and sizes[0] and len(sizes) == 1 else None
        if (workers := count_workers()) > 1:  # The other workers' rows are known only as the step runs.
            batch_size = equal_shards = None
        shards = [Shard(workers * len(devices), size, batch_size, equal_shards) for size in sizes]
        with tf.device(None):
            traces = {
                shard.size: trace_tower(function, signature, shard, request.gradients, request.variables)
                for shard in shards
            }
        return cls(traces, request, signature, devices, options, function, shards[0])

    def step(self, tuning: Tuning, randomness: Randomness, calls: Calls, calls_sync: bool) -> Step:
        request, trace, workers = self.request, self.first, current_workers()
        target = tuning.target(self.devices, self.options, trace.variables)
        programs = self._programs(target, randomness)
        program = next(iter(programs.values()))
        if workers:
            workers.start_from_chief(trace.variables)
        update = None if request.optimizer is None else self._update(program)
        if workers and update:
            counters = [] if request.global_step is None else [request.global_step]
            workers.start_from_chief([*update.variables.values(), *counters])
        written = {*program.layout.written, *(program.layout.trained if update else ())}
        read = [trace.variables[number] for number in program.layout.reads]
        frozen = [trace.variables[number] for number in program.layout.reads if number not in written]
        mode = mode_of(self.options, self.devices)(self.devices, self.options, read, frozen, calls_sync, update)
        asked = trace.trained if request.variables is None else request.variables
        pairs = Pairs(program.layout, asked) if request.gradients else None
        outputs, is_split = trace.returned.outputs, self.signature.is_split
        return Step(programs, outputs, mode, target, is_split, calls, pairs, request.global_step, workers)

    @property
    def first(self) -> Trace:
        return next(iter(self.traces.values()))

    @property
    def trainable(self) -> list[bool]:
        """The flags that the traces depend on, as they are now."""
        return [switch.trainable for switch in self.first.switches]

    @property
    def captures_callers_tensors(self) -> bool:
        """Whether the traces use tensors of an enclosing `tf.function`, and so end with it."""
        return any(
            tf.is_symbolic_tensor(item) and item.graph.building_function for item in self.first.captures.values()
        )

    @property
    def has_exchanges(self) -> bool:
        return any(node.exchange for node in self.first.nodes)

    @property
    def has_shards(self) -> bool:
        """Whether the batch may run as more than one shard."""
        return self.shard.batch_size != 1 and self.shard.towers * self.options.parts > 1

    @property
    def meeting(self) -> Node | None:
        """An op at which rows meet outside `all_sum`, `all_gather`, the loss's own mean and state that is summed."""
        return self.findings.meeting

    @functools.cached_property
    def findings(self) -> RowFindings:
        return examine(self.traces, self._forward_pass_at)

    @property
    def is_open(self) -> bool:
        """Whether one step serves inputs of several shapes."""
        return self.signature.is_relaxed or not all(spec.shape.is_fully_defined() for spec in self.signature.specs)

    def _forward_pass_at(self, size: int) -> Trace:
        """What `all_gather` gives is left open, or its length would seem to grow with the shard."""
        shard = dataclasses.replace(self.shard, size=size, equal_shards=None)
        with tf.device(None):
            return trace_tower(self.function, self.signature, shard, False, self.request.variables)

    def _programs(self, target: Target, randomness: Randomness) -> Programs:
        if self.has_exchanges and target.has_micro_batches:
            raise NeedsWholeBatchError(
                "all_sum and all_gather need the whole batch at once, but micro_batches runs it part by part. "
                "Use micro_batches=1 with this function."
            )
        weight = self._weight_per_row()
        tallies = self.findings.tallies if self.has_shards and writes_state(self.first) else {}
        programs = {size: run_passes(trace, target, randomness, weight, tallies) for size, trace in self.traces.items()}
        first, *others = map(_outline, programs.values())
        if any(other != first for other in others):
            sizes = " and of ".join(map(str, self.traces))
            raise TowersError(
                f"The function uses other variables or returns other things for shards of {sizes} examples, so the "
                "towers cannot be merged. Branch on current_tower().size rather than on a static shape."
            )
        return programs

    def _weight_per_row(self) -> int | None:
        """What every row of the batch weighs, if the shapes say so. Another worker's shapes may say less."""
        if current_workers():
            return 1 if self.first.returned.is_shards_mean else None
        weights = {trace.returned.weight_per_row for trace in self.traces.values()}
        return weights.pop() if len(weights) == 1 else None

    def _update(self, program: Program) -> Update:
        optimizer = Optimizer.of(self.request.optimizer)
        optimizer.build(self.first.trained)
        uses_factor = optimizer.scales_loss or self.options.global_clip_norm is not None or program.weighing is not None
        return Update.trace(optimizer, program.layout, uses_factor)


def _outline(program: Program) -> object:
    exchanges = [(n.leaving, n.fetched) if isinstance(n, Relay) else n.exchange for n in program.nodes if n.exchange]
    return program.layout, list(map(id, program.layout.variables)), exchanges
