"""Compares the towers with one device."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from towers.cluster.joining import alone
from towers.compat.tensorflow.graphs import call
from towers.step.call import Call, Request
from towers.step.graph.calls import Calls
from towers.step.options import StepOptions
from towers.step.passes.randomness import without_randomness
from towers.step.result import Result
from towers.step.tracing.signature import Signature
from towers.step.tracing.trace import UserFunction
from towers.step.tuning.choice import Tuning

TOLERANCE, HALF_PRECISION_TOLERANCE = 1e-3, 5e-2
_NOISE_FLOOR = 1e-2
"""A gradient is measured against at least this part of the global norm. A bias before batch norm has only noise."""


@dataclasses.dataclass(frozen=True)
class Verification:
    """`max_error` is the largest relative error among the loss and the gradients. Tensors, inside a graph."""

    ok: Any
    max_error: Any

    def __tf_flatten__(self) -> tuple[None, tuple[Any, Any]]:
        return None, (self.ok, self.max_error)

    @classmethod
    def __tf_unflatten__(cls, metadata: None, components: tuple[Any, Any]) -> "Verification":
        return cls(*components)


@alone()
def verify(
    function: UserFunction,
    signature: Signature,
    tensors: Sequence[tf.Tensor],
    devices: Sequence[str],
    options: StepOptions,
    tuning: Tuning,
) -> Verification:
    request = Request(gradients=True)
    plain = dataclasses.replace(function, sync_batch_norm=False)
    one = Call.trace(plain, request, signature, devices[:1], options.model_copy(update={"micro_batches": 1}))
    synced = dataclasses.replace(function, sync_batch_norm=True)
    many = Call.trace(synced, request, signature, devices, options)
    if many.has_exchanges and options.micro_batches > 1:  # Batch norm cannot be synced over micro-batches.
        many = Call.trace(synced, request, signature, devices, one.options)
    steps = [
        one.step(Tuning(packed=False), without_randomness, Calls()),
        many.step(tuning, without_randomness, Calls()),
    ]

    def compare(*tensors: tf.Tensor) -> tf.Tensor:
        return _max_error(*(step.compute(*tensors).result for step in steps))

    with tf.device(None), tf.device(many.host):
        error = call(tf.function(compare, autograph=False).get_concrete_function(*signature.specs), tensors)
        dtypes = {tensor.dtype for node in one.first.nodes if node.op for tensor in node.op.source.outputs}
        ok = error <= (HALF_PRECISION_TOLERANCE if dtypes & {tf.float16, tf.bfloat16} else TOLERANCE)
    return Verification(bool(ok), float(error)) if tf.executing_eagerly() else Verification(ok, error)


def _max_error(expected: Result, actual: Result) -> tf.Tensor:
    """Infinite where anything is not finite."""
    assert expected.gradients is not None and actual.gradients is not None
    pairs = [
        (one.values, other.values) if isinstance(one, tf.IndexedSlices) else (one, other)
        for one, other in zip(_in_row_order(expected), _in_row_order(actual), strict=True)
    ]
    floor = _NOISE_FLOOR * _norm(tf.stack([_norm(one) for one, _ in pairs]))
    errors = [_relative(one, other, floor) for one, other in pairs] + [_relative(expected.loss, actual.loss, floor)]
    return tf.reduce_max(tf.where(tf.math.is_finite(errors), errors, float("inf")))


def _in_row_order(result: Result) -> list[Any]:
    def ordered(rows: tf.IndexedSlices) -> tf.IndexedSlices:
        order = tf.argsort(rows.indices)
        return tf.IndexedSlices(tf.gather(rows.values, order), tf.gather(rows.indices, order))

    gradients = (gradient for gradient, _ in result.gradients or () if gradient is not None)
    return [ordered(gradient) if isinstance(gradient, tf.IndexedSlices) else gradient for gradient in gradients]


def _relative(expected: tf.Tensor, actual: tf.Tensor, floor: tf.Tensor) -> tf.Tensor:
    def distance() -> tf.Tensor:
        return _norm(tf.cast(actual, tf.float64) - tf.cast(expected, tf.float64))

    same_rows = tf.equal(tf.size(expected), tf.size(actual))
    error = tf.cond(same_rows, distance, lambda: tf.constant(float("inf"), tf.float64))
    return error / tf.maximum(tf.maximum(_norm(expected), floor), 1e-30)


def _norm(tensor: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(2 * tf.nn.l2_loss(tf.cast(tensor, tf.float64)))
