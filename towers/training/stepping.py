"""One training step, written for one device. `function` shards it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from towers.compat.keras.statistics import Statistics
from towers.compat.optimizers import Optimizer
from towers.core.averaging import no_gradient_error, sum_duplicate_rows
from towers.core.update import update_unless_skipped
from towers.training.job import Job


class Stepped(NamedTuple):
    loss: tf.Tensor
    weight: tf.Tensor
    skipped: tf.Tensor


def train_on(job: Job, optimizer: Optimizer, batch: Sequence[Any]) -> Stepped:
    """The update is skipped if the batch has no weight, or its gradient is not finite."""
    statistics = Statistics(job.model.variables.values())
    scale = optimizer.loss_scale() if optimizer.scales_loss else None
    with tf.GradientTape() as tape:
        loss, weight = job.objective.training(*batch)
        scaled = loss if scale is None else loss * tf.cast(scale, loss.dtype)
    found = zip(tape.gradient(scaled, job.trainable), job.trainable, strict=True)
    pairs = [(_with_distinct_rows(gradient), variable) for gradient, variable in found if gradient is not None]
    if not pairs:
        raise no_gradient_error(job.trainable)
    update = update_unless_skipped(optimizer, pairs, weight, None if scale is None else 1 / scale)
    statistics.restore_unless(update.is_finite)
    return Stepped(loss, weight, update.skipped)


def _with_distinct_rows(gradient: Any) -> Any:
    """Keras's optimizers are wrong on rows that repeat an index."""
    is_sparse = isinstance(gradient, tf.IndexedSlices)
    return sum_duplicate_rows(gradient.values, gradient.indices, gradient.dense_shape) if is_sparse else gradient
