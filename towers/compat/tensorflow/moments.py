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

_COARSE_BITS = 12
"""Their squares have 24 of float64's 53 bits, which leaves room for the exact sum of 2²⁹ alike ones."""


class Moments(NamedTuple):
    """`size` is how many elements each mean is of, in a shape that broadcasts against a mean with `keepdims`."""

    mean: tf.Tensor
    variance: tf.Tensor
    size: tf.Tensor


class _Sums(NamedTuple):
    """In float64. The sum of x is `coarse + rest`, and that of x² is `coarse_squares + rest_of_squares`."""

    coarse: tf.Tensor
    coarse_squares: tf.Tensor
    rest: tf.Tensor
    rest_of_squares: tf.Tensor


def moments(
    all_sum: AllSum | None,
    x: tf.Tensor,
    axes: Sequence[int],
    keepdims: bool,
    weights: tf.Tensor | None = None,
    is_fused: bool = False,
) -> Moments:
    """The moments over these axes, and over any shards that `all_sum` adds. `is_fused`: as `FusedBatchNorm` has them.

    E[x²] - E[x]² loses digits when the mean is large, even in float64. So each example is centered on its own mean,
    and each sum travels in two parts: a coarse one of so few bits that float64 adds it up exactly, and the small rest.
    That is not enough for a float64 `x`, which is centered on the global mean, at the price of a second all-reduce.
    """
    dtype, axes = x.dtype, sorted(axis % x.shape.rank for axis in axes)
    x = x if dtype == tf.float64 else tf.cast(x, tf.float32)
    if weights is not None:
        weights = tf.broadcast_to(tf.cast(weights, x.dtype), tf.shape(x))
        x = tf.where(tf.equal(weights, 0), tf.zeros([], x.dtype), x)  # What is masked may be NaN.

    def over_all_shards(x: tf.Tensor) -> Moments:
        own, size = _sums_by_example(x, [axis for axis in axes if axis], weights)
        if all_sum is None and weights is None:
            totals, size = _added(own, axes, all_sum), _size(x, axes)
        else:
            *totals, size = _added([*own, tf.broadcast_to(size, tf.shape(own.coarse))], axes, all_sum)
        return _moments_of(_Sums(*totals), size, tf.divide if weights is None else tf.math.divide_no_nan, holds_mean)

    holds_mean = weights is None and not is_fused and variance_holds_the_mean()
    mean, variance, size = over_all_shards(x)
    if dtype == tf.float64:
        mean, variance, _ = over_all_shards(x - (origin := _finite_constant(mean)))
        mean += origin
    mean, variance = (tf.cast(value if keepdims else tf.squeeze(value, axes), dtype) for value in (mean, variance))
    return Moments(mean, variance, tf.cast(size, x.dtype))


def _sums_by_example(x: tf.Tensor, axes: Sequence[int], weights: tf.Tensor | None) -> tuple[_Sums, tf.Tensor]:
    """Each example's sums over these axes, and that of its weights. Only what is left of the axes becomes float64."""

    def total(values: tf.Tensor) -> tf.Tensor:
        weighted = values if weights is None else values * weights
        return _wide(tf.reduce_sum(weighted, axes, True) if axes else weighted)

    if weights is None:
        size, center = _size(x, axes), tf.reduce_mean(x, axes, True) if axes else x
    else:
        size = total(tf.ones_like(x))
        center = tf.cast(tf.math.divide_no_nan(total(x), size), x.dtype)
    center = _finite_constant(center)
    # Written as both x - center and center - x, so that XLA fuses each into its sum, and stores no shared difference.
    offsets, squares = total(x - center), total(tf.square(center - x))
    coarse = _leading_bits(center := _wide(center))
    rest = (lost := size * (center - coarse)) + offsets
    rest_of_squares = squares + center * (rest + offsets) + coarse * lost
    return _Sums(coarse_sum := size * coarse, coarse_sum * coarse, rest, rest_of_squares), size


def _moments_of(sums: _Sums, size: tf.Tensor, divide: Callable[..., tf.Tensor], holds_mean: bool) -> Moments:
    """Shifts the sums to an origin near the mean. The large terms cancel first, which they do exactly."""
    coarse, coarse_squares = tf.stop_gradient(sums.coarse), tf.stop_gradient(sums.coarse_squares)
    origin = _leading_bits(tf.stop_gradient(divide(coarse, size)))
    offset = divide((coarse - (at_origin := size * origin)) + sums.rest, size)
    squares = divide((coarse_squares - at_origin * origin) + sums.rest_of_squares, size)
    if holds_mean:  # The last term equals offset², but has no second derivative, as if the mean were a constant.
        variance = squares - 2 * origin * offset - (held := tf.stop_gradient(offset)) * (2 * offset - held)
    else:
        variance = squares - (2 * origin + offset) * offset
    variance -= tf.stop_gradient(tf.minimum(variance, 0))  # Rounding may go below 0.
    return Moments(origin + offset, variance, size)


def _leading_bits(wide: tf.Tensor) -> tf.Tensor:
    """By a mask, since XLA may leave out a cast to a narrower type and back."""
    return tf.bitcast(tf.bitwise.bitwise_and(tf.bitcast(wide, tf.int64), -1 << (53 - _COARSE_BITS)), tf.float64)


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
