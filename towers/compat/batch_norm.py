"""Makes Keras's and slim's batch norm take their moments over all towers."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from towers.compat.hooks import Hook
from towers.compat.slim.repair import load_slim, slim_is_imported
from towers.compat.tensorflow.moments import variance_holds_the_mean
from towers.compat.versions import KERAS, TENSORFLOW, TF_KERAS

AllSum = Callable[[tf.Tensor], tf.Tensor]


def _hook(library: Any, target: str, normalize: Callable[[tf.Tensor], object]) -> Hook:
    def use() -> None:
        with tf.Graph().as_default():
            normalize(tf.zeros([2, 1, 1, 1]))

    return Hook("Sync batch norm", library, target, use)


def _slim_unfused(x: tf.Tensor, **settings: Any) -> None:
    load_slim().batch_norm(x, fused=False, updates_collections=None, **settings)


_KERAS = _hook(
    KERAS, "keras.layers:BatchNormalization._moments", lambda x: keras.layers.BatchNormalization()(x, training=True)
)
_FUSED = _hook(
    TENSORFLOW,
    "tensorflow.python.ops.gen_nn_ops:fused_batch_norm_v3",
    lambda x: tf.compat.v1.nn.fused_batch_norm(x, [1.0], [0.0]),
)
_TF_KERAS = _hook(
    TF_KERAS,
    "tf_keras.src.layers.normalization.batch_normalization:BatchNormalizationBase._calculate_mean_and_var",
    lambda x: importlib.import_module("tf_keras").layers.BatchNormalization(fused=False)(x, training=True),
)
_SLIM = (
    _hook(TENSORFLOW, "tensorflow.python.ops.nn:moments", _slim_unfused),
    _hook(
        TENSORFLOW, "tensorflow.python.ops.nn:weighted_moments", lambda x: _slim_unfused(x, batch_weights=[1.0, 1.0])
    ),
)


@contextlib.contextmanager
def synced_batch_norm(all_sum: AllSum) -> Iterator[None]:
    """Inside the block, every batch norm that is traced sums its moments with `all_sum`."""

    def keras_moments(_: Any, layer: Any, inputs: tf.Tensor, mask: Any) -> Any:
        weights = None if mask is None else tf.expand_dims(mask, layer.axis)
        axes = [axis for axis in range(inputs.shape.rank) if axis != layer.axis % inputs.shape.rank]
        return _moments(all_sum, inputs, axes, False, weights)[:2]

    def layer_moments(_: Any, layer: Any, inputs: tf.Tensor, axes: Any, keep_dims: bool, mask: Any = None) -> Any:
        return _moments(all_sum, inputs, axes, keep_dims, None if mask is None else mask[..., None])[:2]

    def slim_moments(local: Any, x: tf.Tensor, axes: Any, weights: Any = None, **keep: bool) -> Any:
        if 0 not in axes:  # Layer, group and instance norm.
            return local(x, axes, *([] if weights is None else [weights]), **keep)
        return _moments(all_sum, x, axes, any(keep.values()), weights)[:2]

    with contextlib.ExitStack() as stack:
        stack.enter_context(_KERAS.using(keras_moments))
        stack.enter_context(_FUSED.using(functools.partial(_fused, all_sum)))
        if "tf_keras" in sys.modules:
            stack.enter_context(_TF_KERAS.using(layer_moments))
        for hook in _SLIM if slim_is_imported() else ():
            stack.enter_context(hook.using(slim_moments))
        yield


def _moments(
    all_sum: AllSum,
    x: tf.Tensor,
    axes: Sequence[int],
    keepdims: bool,
    weights: tf.Tensor | None = None,
    is_fused: bool = False,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Mean, variance and count. Two passes, since E[x²] - E[x]² loses all digits when the mean is large."""
    dtype, axes = x.dtype, list(axes)
    x = tf.cast(x, tf.float64 if dtype == tf.float64 else tf.float32)
    weights = None if weights is None else tf.broadcast_to(tf.cast(weights, x.dtype), tf.shape(x))

    def total(values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(values if weights is None else values * weights, axes, keepdims=True)

    sums = total(x)
    rows = tf.cast(tf.reduce_prod(tf.gather(tf.shape(x), [axis % x.shape.rank for axis in axes])), x.dtype)
    counts = tf.fill(tf.shape(sums), rows) if weights is None else tf.reduce_sum(weights, axes, keepdims=True)
    sums, counts = tf.unstack(all_sum(tf.stack([sums, counts])), 2)
    counts = tf.stop_gradient(counts)
    mean = tf.math.divide_no_nan(sums, counts)
    holds_mean = weights is None and not is_fused and variance_holds_the_mean()
    centered = x - (tf.stop_gradient(mean) if holds_mean else mean)
    variance = tf.math.divide_no_nan(all_sum(total(tf.square(centered))), counts)
    mean, variance, counts = (value if keepdims else tf.squeeze(value, axes) for value in (mean, variance, counts))
    return tf.cast(mean, dtype), tf.cast(variance, dtype), counts


def _fused(all_sum: AllSum, local: Any, x: Any, scale: Any, offset: Any, mean: Any, variance: Any, **attrs: Any) -> Any:
    """`FusedBatchNormV3`, which corrects the variance that it reports for the size of the sample."""
    if not attrs["is_training"]:
        return local(x, scale, offset, mean, variance, **attrs)
    channels = 1 if attrs["data_format"].startswith("NC") else x.shape.rank - 1
    axes = [axis for axis in range(x.shape.rank) if axis != channels]
    wide = tf.cast(x, scale.dtype)
    batch_mean, batch_variance, count = _moments(all_sum, wide, axes, keepdims=True, is_fused=True)
    shape = [-1 if axis == channels else 1 for axis in range(x.shape.rank)]
    y = tf.nn.batch_normalization(
        wide, batch_mean, batch_variance, tf.reshape(offset, shape), tf.reshape(scale, shape), attrs["epsilon"]
    )
    batch = [tf.reshape(value, [-1]) for value in (batch_mean, batch_variance * count / tf.maximum(count - 1, 1))]
    rate = attrs["exponential_avg_factor"]
    if rate != 1:
        batch = [(1 - rate) * old + rate * new for old, new in zip((mean, variance), batch, strict=True)]
    return tf.cast(y, x.dtype), *batch, None, None, None
