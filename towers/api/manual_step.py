"""Runs the step around a manual region, and gives its `Result`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from towers.api.result import GradientLayout, PackedGradients, Result
from towers.compat.keras.variables import backend_variable
from towers.compat.tensorflow.graphs import call
from towers.compiler.ir.nodes import free_values
from towers.compiler.manual.lowering import ManualProgram
from towers.compiler.manual.returns import Key, Kind
from towers.runtime.runner import Runner
from towers.runtime.step import Step, StepState


class ManualStep:
    """`variables` are the region's, and `asked` those whose gradients the caller gets. `global_step` counts updates."""

    def __init__(
        self,
        step: Step,
        lowered: ManualProgram,
        variables: Sequence[Any],
        asked: Sequence[Any],
        global_step: Any = None,
    ) -> None:
        self.step, self._global_step = step, global_step
        items = {k.number: v for k, v in lowered.results.items() if isinstance(k, Key) and k.kind == Kind.GRADIENT}
        dense = set(items.values())
        buckets = [b for phase in step.schedule.phases for b in phase.io.buckets if not dense.isdisjoint(b.values)]
        self._layout = GradientLayout(buckets, items, variables, asked)

    def run(self, *tensors: tf.Tensor) -> Result:
        result = self._result(self.step.evaluate(tensors))
        self._count(self._increment(result))
        return result

    def with_train_op(self, tensors: Sequence[tf.Tensor]) -> Result:
        """For a `Session`, in which fetching the loss must not train: the writes go into a function of their own."""
        step, ops = self.step, self.step.schedule.phases[-1].global_ops
        captured = step.interface.captured
        needed = [value for value in free_values([*ops.nodes, *ops.replica_nodes]) if value not in captured]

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
        outcome, packed = self.step.returned(state), None
        if outcome.grad_norm is not None:
            packed = PackedGradients(
                [state.values[b.value] for b in self._layout.buckets], outcome.factor, outcome.gathered
            )
        return Result(
            outcome.loss, outcome.weight, outcome.outputs, outcome.grad_norm, outcome.skipped, packed, self._layout
        )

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
