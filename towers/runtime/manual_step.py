"""The whole step as a graph. `compute` and `commit` read in the order in which a batch goes through it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from towers.api.result import Result
from towers.cluster.workers import Workers
from towers.compat.keras.variables import backend_variable
from towers.compiler.ir.effects import callbacks_in_order
from towers.compiler.ir.nodes import Values
from towers.compiler.manual.returns import merge_outputs
from towers.compiler.scheduling.tower_program import Program, Target, number_in
from towers.core.splitting import Span, whole_batch
from towers.runtime.call_counter import Calls
from towers.runtime.fan_out import FanOut, Programs
from towers.runtime.modes.gradients import Pairs, Summed, norm_of
from towers.runtime.modes.interface import Reduced, VariableMode
from towers.runtime.workers import Across, outline_of, with_a_row


class Computed(NamedTuple):
    """A step before it has changed anything. `state` is what the forward pass wrote, and `kept` is the mode's."""

    result: Result
    state: Values
    is_finite: tf.Tensor
    kept: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """Builds the ops of one kind of call, in the current graph. Without `pairs` it has no gradients."""

    programs: Programs
    outputs: dict[str, Any]
    mode: VariableMode
    target: Target
    is_split: Sequence[bool]
    calls: Calls
    pairs: Pairs | None
    global_step: Any
    workers: Workers | None

    def run(self, *tensors: tf.Tensor) -> Result:
        with callbacks_in_order(self._program.nodes):
            result = self.commit(self.compute(*tensors))
        self.count(result.skipped)
        return result

    def compute(self, *tensors: tf.Tensor) -> Computed:
        with tf.device(self.target.host):
            fan_out, loss_scale = self._split(tensors), self._loss_scale()
            given = self._given(loss_scale)
            weighed = fan_out.total_weight(given)
            towers = fan_out.run(given, weighed)
            with tf.name_scope("reduce"), tf.device(self.target.hub):
                reduced = self.mode.reduce(self._program.layout, towers, fan_out.across)
                return self._merged(reduced, fan_out.rows, loss_scale, weighed)

    def commit(self, computed: Computed) -> Result:
        """Writes the state, and makes the update unless the step is skipped."""
        result, update = computed.result, self.mode.update
        with tf.device(self.target.hub), tf.name_scope("update"):
            if self._is_random:
                self.calls.count()
            self._write_state(computed.state, computed.is_finite)
            if update is None or result._summed is None:
                return result
            skipped = self.mode.apply(result.skipped, result._summed.factor, result._summed.tensors, computed.kept)
            update.optimizer.adjust_loss_scale(computed.is_finite)
        return dataclasses.replace(result, skipped=skipped)

    def count(self, skipped: tf.Tensor) -> Any:
        """Adds the update to `global_step`. It is no part of `commit`, since no function can write a TF1 reference."""
        if self.global_step is None:
            return skipped
        counter = backend_variable(self.global_step)
        with tf.device(counter.device or self.target.host), tf.name_scope("update"):
            return counter.assign_add(tf.cast(tf.logical_not(skipped), counter.dtype.base_dtype))

    def rehearse(self, *tensors: tf.Tensor) -> tf.Tensor:
        """Changes nothing. The result depends on every gradient."""
        return self.compute(*tensors).result.skipped

    def towers_only(self, *tensors: tf.Tensor) -> dict[int, Values]:
        """The part of `compute` before the reduction."""
        with tf.device(self.target.host):
            fan_out, given = self._split(tensors), self._given(self._loss_scale())
            return fan_out.run(given, fan_out.total_weight(given))

    @property
    def _program(self) -> Program:
        """Any one. They differ only in the size of their shard."""
        return next(iter(self.programs.values()))

    def _split(self, tensors: Sequence[tf.Tensor]) -> FanOut:
        devices, options, across = self.mode.devices, self.mode.options, None
        batch = whole_batch([tensor for tensor, is_split in zip(tensors, self.is_split, strict=True) if is_split])
        if None in self.programs:
            batch = Span(0, tf.convert_to_tensor(batch.size))
        if self.workers:
            outline = outline_of(self._program), options.global_clip_norm, self.mode.update is None
            across = Across.meet(self.workers, len(devices), options, outline, batch)
            if None in self.programs:
                tensors = [with_a_row(t) if split else t for t, split in zip(tensors, self.is_split, strict=True)]
        return FanOut(self.programs, devices, tensors, self.is_split, batch, options.parts, self.mode.courier, across)

    def _loss_scale(self) -> Any:
        with tf.device(self.target.hub):
            return self.mode.update.optimizer.loss_scale() if self.mode.update else np.float64(1)

    def _given(self, loss_scale: Any) -> list[Values]:
        """What each tower gets besides its shard."""
        shared = {"loss_scale": loss_scale} | ({"calls": self.calls.so_far()} if self._is_random else {})
        with tf.name_scope("parameters"):
            return [shared | values for values in self.mode.read(self._program.layout)]

    def _merged(self, reduced: Reduced, rows: Any, loss_scale: Any, weighed: tf.Tensor | None) -> Computed:
        """Turns the sums into means, and decides whether the step is skipped."""
        totals, rows = reduced.totals, tf.cast(tf.maximum(rows, 1), tf.float64)
        outputs = merge_outputs(self.outputs, totals, rows)
        state = {name: _mean(total, rows) for name, total in totals.items() if name.startswith(("state/", "added/"))}
        state |= {
            name: total for name, total in totals.items() if name.startswith("summed/")
        }  # Written after the rest.
        if "loss" not in totals:
            return Computed(Result(None, None, outputs, None, tf.constant(False)), state, tf.constant(True), {})
        weight = totals["weight"]
        loss = tf.math.divide_no_nan(totals["loss"], weight)
        if "regularization" in totals:
            loss += totals["regularization"] / tf.cast(rows, loss.dtype)
        if not self.pairs:
            return Computed(Result(loss, weight, outputs, None, tf.equal(weight, 0)), state, tf.constant(True), {})

        factor = tf.convert_to_tensor(1 / loss_scale)
        if weighed is not None:  # A weight that comes from Python code need not come out the same twice.
            factor *= tf.math.divide_no_nan(weighed, tf.cast(weight, tf.float64))
        scaled_norm = norm_of(reduced.gradients)
        is_finite, norm = tf.math.is_finite(scaled_norm), scaled_norm * factor
        if limit := self.mode.options.global_clip_norm:
            factor *= limit / tf.maximum(norm, limit)
        summed = Summed(reduced.gradients, factor)
        if overflows := summed.overflows(self._program.layout):
            is_finite &= ~tf.reduce_any(overflows)
        skipped = tf.logical_or(tf.equal(weight, 0), tf.logical_not(is_finite))
        result = Result(loss, weight, outputs, tf.cast(norm, loss.dtype), skipped, summed, self.pairs)
        return Computed(result, state, is_finite, reduced.kept)

    def _write_state(self, state: Values, is_finite: tf.Tensor) -> None:
        """Statistics of a batch that overflowed are not kept. Counters and seeds always move on."""
        for name, value in state.items():
            variable = self._program.layout.variables[number_in(name)]
            only_if = is_finite if value.dtype.is_floating else None
            self.mode.write(variable, value, add=not name.startswith("state/"), only_if=only_if)

    @functools.cached_property
    def _is_random(self) -> bool:
        return any("calls" in node.inputs for program in self.programs.values() for node in program.nodes)


def _mean(total: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """An integer's total is the first shard's value."""
    with tf.device(total.device):
        return total / tf.cast(rows, total.dtype) if total.dtype.is_floating else total
