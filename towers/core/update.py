"""The one rule for an update from a batch's summed gradients: unscale, check, clip, and apply or skip."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from towers.compat.keras.variables import is_overwritten
from towers.compat.optimizers import Optimizer, clip_factor, squared_norm
from towers.core.averaging import Gradient


class CheckedUpdate(NamedTuple):
    """`gradients` are those given, times `factor` if there is one. `norm` is theirs before clipping."""

    gradients: list[Gradient]
    factor: tf.Tensor | None
    norm: tf.Tensor
    is_finite: tf.Tensor
    skipped: tf.Tensor


def update_unless_skipped(
    optimizer: Optimizer | None,
    pairs: Sequence[tuple[Gradient, Any]],
    weight: tf.Tensor,
    factor: tf.Tensor | None,
    clip_norm: float | None = None,
    before: Callable[[tf.Tensor], None] | None = None,
    on_their_devices: bool = False,
) -> CheckedUpdate:
    """The update is skipped if the batch has no `weight`, or a gradient is not finite.

    Args:
        optimizer: Without one, the gradients are only checked and scaled.
        pairs: Each gradient with its variable. A sparse one must have each row once.
        weight: The batch's total.
        factor: Undoes the loss scale, if there is one.
        clip_norm: The limit of the gradients' global norm.
        before: Is told whether the gradients are finite, before any variable is written.
        on_their_devices: Whether each variable's arithmetic is pinned to its device.
    """
    gradients, variables = zip(*pairs, strict=True)
    norm = tf.sqrt(squared_norm([gradient for gradient, variable in pairs if not is_overwritten(variable)]))
    is_finite = tf.math.is_finite(norm)
    if factor is not None:
        norm *= (factor := tf.cast(factor, norm.dtype))
    if clip_norm:
        factor = clip_factor(norm, clip_norm) if factor is None else factor * clip_factor(norm, clip_norm)
    scaled = [as_applied(gradient, variable, factor) for gradient, variable in pairs]
    for given, narrowed in zip(gradients, scaled, strict=True):
        if narrowed.dtype == tf.float16 != given.dtype:  # Finite in float32 is not yet finite in float16.
            is_finite &= ~tf.reduce_any(tf.math.is_inf(narrowed))
    is_due = tf.logical_and(tf.not_equal(weight, 0), is_finite)

    if before:
        before(is_finite)
    if optimizer:
        tf.cond(is_due, lambda: optimizer.apply(scaled, variables, on_their_devices), lambda: None)
        optimizer.adjust_loss_scale(is_finite)
    return CheckedUpdate(scaled, factor, norm, is_finite, tf.logical_not(is_due))


def as_applied(gradient: Gradient, variable: Any, factor: tf.Tensor | None) -> Gradient:
    """Scaled, and in the variable's dtype. Keras takes some gradients for the variable's new value, and scales none."""
    if factor is not None and not is_overwritten(variable):
        gradient = tf.math.scalar_mul(tf.cast(factor, gradient.dtype), gradient)
    return gradient if isinstance(gradient, tf.IndexedSlices) else tf.cast(gradient, variable.dtype)
