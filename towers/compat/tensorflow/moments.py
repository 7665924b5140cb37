"""A mean and a variance that take one all-reduce, where `tf.nn.moments` takes two, one after the other."""

import contextvars
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.smart_cond import smart_constant_value

AllSum = Callable[[tf.Tensor], tf.Tensor]


class Moments(NamedTuple):
    """`size` is how many elements each mean is of, in a shape that broadcasts against a mean with `keepdims`."""

    mean: tf.Tensor
    variance: tf.Tensor
    size: tf.Tensor


def moments(
    all_sum: AllSum | None,
    x: tf.Tensor,
    axes: Sequence[int],
    keepdims: bool,
    weights: tf.Tensor | None = None,
    is_fused: bool = False,
) -> Moments:
    """The moments over these axes, and over any shards that `all_sum` adds. `is_fused`: as `FusedBatchNorm` has them.

    In float32, E[x²] - E[x]² loses all digits when the mean is large. So each example is centered on its own mean,
    and only its sums are shifted back and added up, in float64. There is no wider type for float64 itself, which
    is centered on the global mean, at the price of a second all-reduce.
    """
    dtype, axes = x.dtype, sorted(axis % x.shape.rank for axis in axes)
    x = x if dtype == tf.float64 else tf.cast(x, tf.float32)
    if weights is not None:
        weights = tf.broadcast_to(tf.cast(weights, x.dtype), tf.shape(x))
        x = tf.where(tf.equal(weights, 0), tf.zeros([], x.dtype), x)  # What is masked may be NaN.

    def over_all_shards(x: tf.Tensor) -> Moments:
        sums, squares, size = _sums_by_example(x, [axis for axis in axes if axis], weights)
        if all_sum is None and weights is None:
            (sums, squares), size = _added([sums, squares], axes, all_sum), _size(x, axes)
        else:
            sums, squares, size = _added([sums, squares, tf.broadcast_to(size, tf.shape(sums))], axes, all_sum)
        divide = tf.divide if weights is None else tf.math.divide_no_nan
        mean = divide(sums, size)
        if weights is None and not is_fused and variance_holds_the_mean():
            # The second term equals mean², but has no second derivative, as if the mean were a constant.
            variance = divide(squares, size) - (held := tf.stop_gradient(mean)) * (2 * mean - held)
        else:
            variance = divide(squares, size) - tf.square(mean)
        return Moments(mean, variance - tf.stop_gradient(tf.minimum(variance, 0)), size)  # Rounding may go below 0.

    mean, variance, size = over_all_shards(x)
    if dtype == tf.float64:
        mean, variance, _ = over_all_shards(x - (origin := _finite_constant(mean)))
        mean += origin
    mean, variance = (tf.cast(value if keepdims else tf.squeeze(value, axes), dtype) for value in (mean, variance))
    return Moments(mean, variance, tf.cast(size, x.dtype))


def _sums_by_example(x: tf.Tensor, axes: Sequence[int], weights: tf.Tensor | None) -> list[tf.Tensor]:
    """The sums of x, of x² and of the weights, in float64. With `axes`, only what is left of them is so wide."""

    def weighted(values: tf.Tensor) -> tf.Tensor:
        return values if weights is None else values * tf.cast(weights, values.dtype)

    def total(values: tf.Tensor) -> tf.Tensor:
        return _wide(tf.reduce_sum(values, axes, True) if axes else values)

    size = _size(x, axes) if weights is None else total(weights)
    if not axes:
        return [weighted(x := _wide(x)), weighted(tf.square(x)), size]
    if weights is None:
        center = tf.reduce_mean(x, axes, True)
    else:
        center = tf.cast(tf.math.divide_no_nan(total(weighted(x)), size), x.dtype)
    center = _finite_constant(center)
    # Written as both x - center and center - x, so that XLA fuses each into its sum, and stores no shared difference.
    sums, squares = total(weighted(x - center)), total(weighted(tf.square(center - x)))
    shifted = size * (center := _wide(center)) + sums
    return [shifted, squares + center * (shifted + sums), size]


def _added(sums: Sequence[tf.Tensor], axes: Sequence[int], all_sum: AllSum | None) -> list[tf.Tensor]:
    """The examples' sums, added up as one tensor."""
    stacked = tf.reduce_sum(_stacked(sums), 0, True) if 0 in axes else _stacked(sums)
    return tf.unstack(all_sum(stacked) if all_sum else stacked, len(sums), 1)


def _stacked(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """`tf.stack(tensors, 1)` as selections, which XLA fuses into a sum. A concatenation is a kernel of its own."""
    stacked, *others = (tf.expand_dims(tensor, 1) for tensor in tensors)
    positions = np.arange(len(tensors)).reshape(-1, *[1] * (stacked.shape.rank - 2))
    for position, other in enumerate(others, 1):
        stacked = tf.where(positions == position, other, stacked)
    return stacked


def _size(x: tf.Tensor, axes: Sequence[int]) -> tf.Tensor:
    lengths = [x.shape.as_list()[axis] or tf.shape(x, tf.int64)[axis] for axis in axes]
    return _wide(tf.convert_to_tensor(math.prod(lengths), tf.int64))


def _finite_constant(center: tf.Tensor) -> tf.Tensor:
    """Taking an infinite center from an infinite element would make the mean NaN, where TensorFlow's is infinite."""
    return tf.where(tf.math.is_finite(center := tf.stop_gradient(center)), center, tf.zeros([], center.dtype))


def _wide(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, tf.float64)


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
