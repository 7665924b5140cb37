"""One kind of call, from its traces to a function that runs it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from towers.cluster.joining import current_workers
from towers.compat.optimizers import Optimizer
from towers.compat.tensorflow.graphs import call, leave_results_in_place
from towers.compat.tensorflow.handles import eager_function, is_for_eager_calls_only
from towers.compat.tensorflow.variables import backend_variable
from towers.core.splitting import Shards
from towers.devices.names import parse_device
from towers.errors import TowersError
from towers.step.graph.fan_out import shard_sizes
from towers.step.graph.step import Computed, Program
from towers.step.graph.workers import calling_workers, count_workers
from towers.step.modes.gradients import Pairs
from towers.step.modes.replicated import is_replicated
from towers.step.modes.update import Updates
from towers.step.options import StepOptions
from towers.step.passes.order import make_program
from towers.step.passes.products import small_products_apart
from towers.step.result import Result
from towers.step.tracing.nodes import Node
from towers.step.tracing.signature import Signature
from towers.step.tracing.trace import Model, Shard, Trace, trace_tower
from towers.step.tuning.choice import Tuning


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

    def trained(self, used: list[Any]) -> list[Any]:
        """The variables to train, as the model knows them."""
        known = {id(backend_variable(variable)): variable for variable in used}
        asked = used if self.variables is None else self.variables
        candidates = {id(own): own for own in (known.get(id(backend_variable(item)), item) for item in asked)}
        return [item for item in candidates.values() if item.trainable and not tf.as_dtype(item.dtype).is_integer]


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """The traces of one call, from which it can be built with any tuning."""

    traces: dict[int | None, Trace]
    request: Request
    signature: Signature
    devices: Sequence[str]
    options: StepOptions

    @classmethod
    def make(
        cls, model: Model, request: Request, signature: Signature, devices: Sequence[str], options: StepOptions
    ) -> "Traced":
        batch_size = signature.batch_size
        sizes = shard_sizes(batch_size, len(devices), options.micro_batches)
        equal_shards = batch_size // sizes[0] if batch_size and sizes[0] and len(sizes) == 1 else None
        if (workers := count_workers()) > 1:  # The other workers' rows are known only as the step runs.
            batch_size = equal_shards = None
        choose = request.trained if request.gradients else None
        with tf.device(None):
            traces = {
                size: trace_tower(
                    model, signature, Shard(workers * len(devices), size, batch_size, equal_shards), choose
                )
                for size in sizes
            }
        return cls(traces, request, signature, devices, options)

    @property
    def first(self) -> Trace:
        return next(iter(self.traces.values()))

    @property
    def trainable(self) -> list[bool]:
        """The flags that the traces depend on, as they are now."""
        return [variable.trainable for variable in self.first.variables]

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
    def is_on_cpus(self) -> bool:
        return all(parse_device(device).kind == "CPU" for device in self.devices)

    @property
    def host(self) -> str:
        return str(parse_device(self.devices[0]).host)

    def program(
        self,
        tuning: Tuning,
        randomness: Callable[[Sequence[Node]], list[Node]],
        calls: Callable[[], tf.Variable] | None,
    ) -> Program:
        request, trace = self.request, self.first
        if self.has_exchanges and self.options.micro_batches > 1:
            raise TowersError(
                "all_sum and all_gather need the whole batch at once, but micro_batches runs it part by part. "
                "Use micro_batches=1 with this function."
            )
        mirrored = request.optimizer is not None and is_replicated(self.options, self.devices)
        workers = current_workers()
        packed = tuning.packed or workers is not None  # Each bucket is a collective.
        towers = {}
        for size, each in self.traces.items():
            nodes = randomness(small_products_apart(each.nodes) if self.is_on_cpus else each.nodes)
            towers[size] = make_program(each, nodes, self.host, xla=tuning.xla, packed=packed, mirrored=mirrored)
        layout = next(iter(towers.values())).layout
        self._require_alike([program.layout for program in towers.values()])
        if workers:
            workers.start_from_chief(trace.variables)
        is_split = self.signature.is_split
        program = Program(towers, self.devices, self.host, is_split, self.options, calls, workers=workers)
        if request.gradients:
            asked = trace.trained if request.variables is None else request.variables
            numbers = {id(backend_variable(variable)): number for number, variable in enumerate(trace.variables)}
            pairs = Pairs(layout, asked, [numbers.get(id(backend_variable(variable))) for variable in asked])
            program = dataclasses.replace(program, pairs=pairs)
        if request.optimizer is None:
            return program
        optimizer = Optimizer.of(request.optimizer)
        optimizer.build(trace.trained)
        is_mean = all(each.returned.weight_is_size for each in self.traces.values())
        scales = not is_mean or optimizer.scales_loss or self.options.global_clip_norm is not None
        with tf.device(None):
            updates = Updates.trace(optimizer, layout, scales, self.devices if mirrored else ())
        if workers:
            counters = [] if request.global_step is None else [request.global_step]
            workers.start_from_chief([*updates.own.variables.values(), *counters])
        return dataclasses.replace(
            program, optimizer=optimizer, updates=updates, global_step=request.global_step, is_replicated=mirrored
        )

    def _require_alike(self, layouts: list[Any]) -> None:
        def outline(trace: Trace) -> Any:
            return list(map(id, trace.variables)), [node.exchange for node in trace.nodes if node.exchange]

        if layouts[0] != layouts[-1] or outline(self.first) != outline(list(self.traces.values())[-1]):
            sizes = " and of ".join(map(str, self.traces))
            raise TowersError(
                f"The function uses other variables or returns other things for shards of {sizes} examples, so the "
                "towers cannot be merged. Branch on current_tower().size rather than on a static shape."
            )


class Compiled:
    """A program as functions that can be called eagerly or from any graph. Each is traced when it is first needed."""

    def __init__(self, program: Program, signature: Signature) -> None:
        self.program, self._specs = program, signature.specs
        # In a Session, fetching the loss must not train: there, only train_op does.
        is_in_graph = not tf.executing_eagerly() and not tf.inside_function()
        self._waits_for_train_op = program.optimizer is not None and is_in_graph

    @functools.cached_property
    def _for_eager_calls(self) -> Callable[[Sequence[tf.Tensor]], Any]:
        return eager_function(self._run, self._specs)

    @functools.cached_property
    def _for_graphs(self) -> Any:
        return self._trace(self._specs)

    def _run(self, *inputs: Any) -> Computed | Result:
        """A tuple among the inputs stands for the parts of `Shards`."""
        computed = self.program.compute(*(Shards(item) if isinstance(item, tuple) else item for item in inputs))
        if not self._waits_for_train_op:
            self.program.commit(computed)
        leave_results_in_place()
        return computed if self._waits_for_train_op else computed.result

    def _trace(self, specs: Sequence[Any]) -> Any:
        return tf.function(self._run, autograph=False).get_concrete_function(*specs)

    def _call(self, tensors: Sequence[Any]) -> Any:
        if not any(isinstance(item, Shards) for item in tensors):
            if tf.executing_eagerly():
                return self._for_eager_calls(tensors)
            if not is_for_eager_calls_only():
                return call(self._for_graphs, tensors)
        # The trainer's loop or Keras's step, each traced once. No other graph can share what is made for them.
        inputs = [item.parts if isinstance(item, Shards) else item for item in tensors]
        specs = [
            tuple(tf.TensorSpec(part.shape, part.dtype) for part in item) if isinstance(item, tuple) else spec
            for item, spec in zip(inputs, self._specs, strict=True)
        ]
        return call(self._trace(specs), tf.nest.flatten(inputs))

    def __call__(self, tensors: Sequence[Any]) -> Result:
        with tf.device(None), calling_workers():
            returned = self._call(tensors)
        if not self._waits_for_train_op:
            return returned

        def commit() -> tf.Tensor:
            self.program.commit(returned)
            return tf.constant(True)

        with tf.device(None):
            committed = call(tf.function(commit, autograph=False).get_concrete_function(), [])
        result = dataclasses.replace(returned.result, train_op=committed.op)
        result.gradients  # noqa: B018 - unpacked now, since the graph may be finalized before they are asked for.
        return result
