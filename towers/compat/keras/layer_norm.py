"""Keras's layer norm with its gradient in closed form.

Keras spells the layer out and leaves the gradient to autodiff, which takes 47 ops. These take 20.
"""

import contextlib
from typing import Any

import keras
import tensorflow as tf
from keras.src.ops import nn

from towers.compat.hooks import wrapped
from towers.compat.tensorflow.custom_gradients import custom_gradient


def short_layer_norm() -> contextlib.AbstractContextManager[None]:
    """Holds for the current graph alone. A function that is traced inside it may outlive it, and be saved."""
    graph = tf.compat.v1.get_default_graph()

    def normalize(
        spelled_out: Any, x: Any, gamma: Any, beta: Any, axis: Any, epsilon: float | None, rms_scaling: bool
    ) -> Any:
        if rms_scaling or tf.compat.v1.get_default_graph() is not graph or not _is_usual(x, gamma, beta, axis):
            return spelled_out(x, gamma, beta, axis, epsilon, rms_scaling)
        wide = "float64" if x.dtype == tf.float64 else "float32"
        tensors = (keras.ops.convert_to_tensor(item, wide) for item in (x, gamma, beta))
        return tf.cast(_layer_norm(keras.config.epsilon() if epsilon is None else epsilon)(*tensors), x.dtype)

    return wrapped(nn, "_layer_normalization", normalize)


def _is_usual(x: Any, gamma: Any, beta: Any, axis: Any) -> bool:
    """Whether the last axis of a dense batch is normalized, scaled and shifted."""
    return (
        isinstance(x, tf.Tensor)
        and x.dtype.is_floating
        and (x.shape.rank or 0) > 1
        and tf.nest.flatten(axis) in ([-1], [x.shape.rank - 1])
        and all(tuple(getattr(weights, "shape", ())) == (x.shape[-1] or 0,) for weights in (gamma, beta))
    )


def _layer_norm(epsilon: float) -> Any:
    def mean(x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(x, -1, keepdims=True)

    @custom_gradient
    def layer_norm(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> Any:
        centered = x - mean(x)
        inverse = tf.math.rsqrt(mean(tf.square(centered)) + epsilon)
        normal = centered * inverse

        def gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
            upstream, rows = tf.convert_to_tensor(upstream), list(range(x.shape.rank - 1))
            scaled = upstream * gamma
            of_x = (scaled - mean(scaled) - normal * mean(scaled * normal)) * inverse
            return of_x, tf.reduce_sum(upstream * normal, rows), tf.reduce_sum(upstream, rows)

        return normal * gamma + beta, gradients

    return layer_norm
