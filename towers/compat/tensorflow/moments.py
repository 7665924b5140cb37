"""A mean and a variance that take one all-reduce, where `tf.nn.moments` takes two, one after the other."""

import contextvars
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf
from tensorflow.python.framework.smart_cond import smart_constant_value

AllSum = Callable[[tf.Tensor], tf.Tensor]


class Moments(NamedTuple):
    mean: tf.Tensor
    variance: tf.Tensor
    size: tf.Tensor


def moments(
    all_sum: AllSum,
    x: tf.Tensor,
    axes: Sequence[int],
    keepdims: bool,
    weights: tf.Tensor | None = None,
    is_fused: bool = False,
) -> Moments:
    """The moments over these axes and over the shards that `all_sum` adds. `is_fused`: as `FusedBatchNorm` has them.

    In float32, E[x²] - E[x]² loses all digits when the mean is large. So each example is centered on its own mean,
    and only its sums are shifted back and added up, in float64. There is no wider type for float64 itself, which
    is centered on the global mean, at the price of a second all-reduce.
    """
    dtype, axes = x.dtype, sorted(axis % x.shape.rank for axis in axes)
    x = x if dtype == tf.float64 else tf.cast(x, tf.float32)
    if weights is not None:
        weights = tf.broadcast_to(tf.cast(weights, x.dtype), tf.shape(x))
        x = tf.where(tf.equal(weights, 0), tf.zeros([], x.dtype), x)  # What is masked may be NaN.

    def about(origin: tf.Tensor | None) -> Moments:
        sums = tf.stack(_sums_by_example(x if origin is None else x - origin, [a for a in axes if a], weights), 1)
        size, first, second = tf.unstack(all_sum(tf.reduce_sum(sums, 0, True) if 0 in axes else sums), 3, 1)
        divide = tf.divide if weights is None else tf.math.divide_no_nan
        mean = divide(first, size)
        holds_mean = weights is None and not is_fused and variance_holds_the_mean()
        center = tf.stop_gradient(mean) if holds_mean else None
        variance = divide(second, size) - (tf.square(mean) if center is None else center * (2 * mean - center))
        variance -= tf.stop_gradient(tf.minimum(variance, 0))  # Rounding may take it below 0.
        return Moments(mean if origin is None else mean + origin, variance, size)

    found = about(tf.stop_gradient(about(None).mean) if dtype == tf.float64 else None)
    mean, variance, size = (value if keepdims else tf.squeeze(value, axes) for value in found)
    return Moments(tf.cast(mean, dtype), tf.cast(variance, dtype), tf.cast(size, x.dtype))


def _sums_by_example(x: tf.Tensor, axes: Sequence[int], weights: tf.Tensor | None) -> list[tf.Tensor]:
    """The sums of the weights, of x and of x², in float64. Only what is left after the reduction is that wide."""

    def wide(tensor: tf.Tensor) -> tf.Tensor:
        return tf.cast(tensor, tf.float64)

    def total(values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(values if weights is None else values * weights, axes, True)

    if not axes:
        size = tf.ones_like(x := wide(x)) if weights is None else wide(weights)
        return [size, size * x, size * tf.square(x)]
    if weights is None:
        center, lengths = tf.reduce_mean(x, axes, True), [x.shape[axis] or tf.shape(x)[axis] for axis in axes]
        size = tf.fill(tf.shape(center), wide(math.prod(lengths)))
    else:
        size = tf.reduce_sum(weights, axes, True)
        center, size = tf.math.divide_no_nan(total(x), size), wide(size)
    deviations = x - (center := tf.stop_gradient(center))
    center, first, second = wide(center), wide(total(deviations)), wide(total(tf.square(deviations)))
    shifted = size * center + first
    return [size, shifted, second + center * (shifted + first)]


@functools.cache
def variance_holds_the_mean() -> bool:
    """Whether `tf.nn.moments` stops the gradient through the mean, as older versions do.

    That changes only second derivatives. Our replacement must do the same, or a gradient penalty would differ from
    one device's.
    """
    with tf.Graph().as_default():
        x = tf.constant([1.0, 2.0])
        _, variance = contextvars.Context().run(tf.nn.moments, x, [0])  # Without the caller's hooks.
        (slopes,) = tf.gradients(variance, x)
        (curvatures,) = tf.gradients(slopes[0], x)
        return bool(smart_constant_value(curvatures[1]) == 0)
