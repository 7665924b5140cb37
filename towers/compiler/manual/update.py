"""What follows a manual region's collectives, traced as ordinary ops: sums become means, and variables are written."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from towers.compat.keras.variables import backend_variable
from towers.compat.ledger import Ledger
from towers.compat.optimizers import Optimizer
from towers.compiler.ir.nodes import trace_function
from towers.compiler.manual.returns import Key, Kind, ResultKey, merge_outputs
from towers.compiler.manual.trace import ShardTrace
from towers.core.averaging import Gradient, sum_duplicate_rows
from towers.core.pinning import home_of
from towers.core.update import update_unless_skipped

FIRST_WEIGHT = "first_weight"
"""With micro-batches, the batch's total weight as an earlier pass found it. The gradients were divided by that."""


class Outcome(NamedTuple):
    """What the traced function returns. The region reads `loss_scale`, so its ops are moved in front of the region.

    Dense gradients are left in their buckets, and are to be multiplied by `factor`. `gathered` has the others.
    """

    loss_scale: tf.Tensor
    outputs: dict[str, Any]
    skipped: tf.Tensor
    loss: tf.Tensor | None = None
    weight: tf.Tensor | None = None
    grad_norm: tf.Tensor | None = None
    factor: tf.Tensor | None = None
    gathered: dict[int, Gradient] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    """For the region that `trace` is a shard of. Without an `optimizer` it writes only the forward pass's state."""

    trace: ShardTrace
    optimizer: Optimizer | None
    clip_norm: float | None
    host: str

    def traced(self, specs: Mapping[ResultKey, tf.TensorSpec]) -> tuple[Any, dict[int, Any]]:
        """A concrete function of the batch's size and the collectives' results; and its variables, by handle id."""
        ledger = Ledger()
        ledger.note(self.trace.variables.values())

        def update(batch_size: tf.Tensor, *totals: tf.Tensor) -> Outcome:
            with ledger.recording():
                return self._run(tf.cast(tf.maximum(batch_size, 1), tf.float64), dict(zip(specs, totals, strict=True)))

        if self.optimizer:
            self.optimizer.build(self.trace.trained)
        function = trace_function(update, [tf.TensorSpec([], tf.int32), *specs.values()])
        return function, ledger.owners(function.graph)

    def _run(self, batch_size: tf.Tensor, totals: Mapping[ResultKey, tf.Tensor]) -> Outcome:
        loss_scale = tf.convert_to_tensor(self.optimizer.loss_scale() if self.optimizer else 1.0, tf.float64)
        outputs = merge_outputs(self.trace.returned.outputs, totals, batch_size, self.host)
        outcome = Outcome(loss_scale, outputs, skipped=tf.constant(False))
        if "loss" in totals:
            loss, weight = tf.math.divide_no_nan(totals["loss"], totals["weight"]), totals["weight"]
            if "regularization" in totals:
                loss += totals["regularization"] / tf.cast(batch_size, loss.dtype)
            outcome = outcome._replace(loss=loss, weight=weight, skipped=tf.equal(weight, 0))
        if not (gradients := self._gradients(totals)):
            self._write_state(totals, batch_size, None)
            return outcome

        factor = 1 / loss_scale if self.optimizer and self.optimizer.scales_loss else None
        if FIRST_WEIGHT in totals:  # A weight that comes from Python code need not come out the same twice.
            ratio = tf.cast(tf.math.divide_no_nan(totals[FIRST_WEIGHT], weight), tf.float64)
            factor = ratio if factor is None else factor * ratio
        variables = list(self.trace.variables.values())
        pairs = [(gradient, variables[number]) for number, gradient in gradients.items()]
        write_state = functools.partial(self._write_state, totals, batch_size)
        is_spread = len({home_of(variable) for _, variable in pairs}) > 1
        done = update_unless_skipped(self.optimizer, pairs, weight, factor, self.clip_norm, write_state, is_spread)
        gathered = {
            n: own for n, own in zip(gradients, done.gradients, strict=True) if Key(Kind.GRADIENT, n) not in totals
        }
        norm = tf.cast(done.norm, loss.dtype)
        return outcome._replace(skipped=done.skipped, grad_norm=norm, factor=done.factor, gathered=gathered)

    def _gradients(self, totals: Mapping[ResultKey, tf.Tensor]) -> dict[int, Gradient]:
        """By the number of their variable, in that order."""
        gradients, variables = {}, list(self.trace.variables.values())
        for key, total in ((key, total) for key, total in totals.items() if isinstance(key, Key)):
            with tf.device(home_of(variable := variables[key.number])):
                if key.kind == Kind.GRADIENT:
                    gradients[key.number] = total
                elif key.kind == Kind.FLOAT8_RANGE:
                    gradients[key.number] = tf.reduce_max(total, 0)
                elif key.kind == Kind.SPARSE_VALUES:
                    shape = tf.constant(tf.TensorShape(variable.shape).as_list(), tf.int64)
                    gradients[key.number] = sum_duplicate_rows(
                        total, totals[Key(Kind.SPARSE_INDICES, key.number)], shape
                    )
        return dict(sorted(gradients.items(), key=lambda item: item[0]))

    def _write_state(
        self, totals: Mapping[ResultKey, tf.Tensor], batch_size: tf.Tensor, is_finite: tf.Tensor | None
    ) -> None:
        """Statistics of a batch that overflowed are not kept. Counters and seeds always move on."""
        variables = list(self.trace.variables.values())
        for key, total in totals.items():
            if isinstance(key, Key) and key.kind in (Kind.AVERAGED_VALUE, Kind.AVERAGED_CHANGE, Kind.SUMMED_CHANGE):
                variable, is_change = backend_variable(variables[key.number]), key.kind != Kind.AVERAGED_VALUE
                if key.kind != Kind.SUMMED_CHANGE and total.dtype.is_floating:
                    total /= tf.cast(batch_size, total.dtype)
                value = tf.cast(total, variable.dtype)
                if is_finite is not None and total.dtype.is_floating:
                    value = tf.where(
                        is_finite, value, tf.zeros([], variable.dtype) if is_change else variable.read_value()
                    )
                (variable.assign_add if is_change else variable.assign)(value, read_value=False)
