"""Runs the step around a manual region, and gives its `Result`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from towers.api.result import GradientLayout, PackedGradients, Result
from towers.compat.keras.variables import backend_variable
from towers.compat.tensorflow.graphs import call
from towers.compiler.manual.lowering import ManualProgram
from towers.compiler.manual.returns import Key, Kind
from towers.compiler.manual.trace import ShardTrace
from towers.runtime.runner import Runner
from towers.runtime.step import Step, StepState


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """What a call asks for, beyond the forward pass. `global_step` counts the updates."""

    gradients: bool = False
    variables: Sequence[Any] | None = None
    optimizer: Any = None
    global_step: Any = None

    @property
    def key(self) -> tuple[Any, ...]:
        variables = None if self.variables is None else tuple(map(id, self.variables))
        return self.gradients, variables, id(self.optimizer), id(self.global_step)


class ManualStep:
    def __init__(self, step: Step, lowered: ManualProgram, trace: ShardTrace, request: Request) -> None:
        self.step, self._request, self._global_step = step, request, request.global_step
        items = {k.number: v for k, v in lowered.operands.items() if isinstance(k, Key) and k.kind == Kind.GRADIENT}
        dense = set(items.values())
        buckets = [b for phase in step.schedule.phases for b in phase.io.buckets if not dense.isdisjoint(b.values)]
        asked = trace.trained if request.variables is None else request.variables
        self._layout = GradientLayout(buckets, items, list(trace.variables.values()), asked)

    def runner(self) -> Callable[[Sequence[tf.Tensor]], Result]:
        is_for_a_session = not (tf.executing_eagerly() or tf.inside_function())
        trains = self._request.optimizer is not None
        if is_for_a_session and trains:
            return self._with_train_op
        return Runner(self.run, self.step.interface.specs, self.step.is_compiled)

    def run(self, *tensors: tf.Tensor) -> Result:
        result = self._result(self.step.evaluate(tensors))
        self._count(self._increment(result))
        return result

    def _with_train_op(self, tensors: Sequence[tf.Tensor]) -> Result:
        """For a `Session`, in which fetching the loss must not train: the writes go into a function of their own."""
        step, ops = self.step, self.step.schedule.phases[-1].global_ops
        captured = step.interface.captured
        needed = [value for value in ops.inputs if value not in captured]

        def compute(*given: tf.Tensor) -> Any:
            state = step.evaluate_without_effects(given)
            return self._result(state), {v: state.values[v] for v in needed if v in state.values}, state.replicas

        result, values, replicas = Runner(compute, step.interface.specs)(tensors)

        def commit() -> tf.Tensor:
            step.commit(StepState(captured | values, {}, {device: dict(own) for device, own in replicas.items()}))
            return self._increment(result)

        # No arithmetic may come between this call and `train_op`. Grappler would make that wait for the update in the
        # call's place, and if it then simplified the arithmetic away, would drop the update with it.
        with tf.device(None):
            increment = call(tf.function(commit, autograph=False).get_concrete_function(), [])
            finished = dataclasses.replace(result, train_op=tf.group(self._count(increment)))
        finished.gradients  # noqa: B018 - unpacked now, since the graph may be finalized before they are asked for.
        return finished

    def _result(self, state: StepState) -> Result:
        found, buckets = self.step.returned(state), [state.values[bucket.value] for bucket in self._layout.buckets]
        packed = None if found.grad_norm is None else PackedGradients(buckets, found.factor, found.gathered)
        return Result(found.loss, found.weight, found.outputs, found.grad_norm, found.skipped, packed, self._layout)

    def _increment(self, result: Result) -> tf.Tensor:
        if self._global_step is None:
            return result.skipped
        with tf.device(result.skipped.device):
            return tf.cast(tf.logical_not(result.skipped), backend_variable(self._global_step).dtype.base_dtype)

    def _count(self, increment: tf.Tensor) -> Any:
        """It is not part of the traced update, since no function can write a TF1 reference variable."""
        if self._global_step is None:
            return increment
        counter = backend_variable(self._global_step)
        with tf.device(counter.device or "/cpu:0"), tf.name_scope("global_step"):
            return counter.assign_add(increment)
