"""Keras's layer norm with its gradient in closed form.

Keras spells the layer out and leaves the gradient to autodiff, which takes 47 ops. These take 20.
"""

import contextlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from towers.compat.hooks import Probe, hooked
from towers.compat.keras.overrides import is_foreign
from towers.compat.tensorflow.custom_gradients import custom_gradient
from towers.compat.tensorflow.graphs import eager_mode
from towers.compat.tensorflow.moments import variance_holds_the_mean
from towers.compat.versions import KERAS


def short_layer_norm() -> contextlib.AbstractContextManager[None]:
    """Applies to the current graph only, since a function that is traced inside it may outlive it, and be saved."""
    graph = tf.compat.v1.get_default_graph()

    def call(spelled_out: Any, layer: Any, inputs: Any) -> Any:
        is_patched = is_foreign(keras.layers.LayerNormalization.call)
        is_short = tf.compat.v1.get_default_graph() is graph and not is_patched and _is_usual(layer, inputs)
        return _short_call(layer, inputs) if is_short and PROBE.allows() else spelled_out(layer, inputs)

    return hooked(keras.layers.LayerNormalization, "call", call)


def _short_call(layer: Any, inputs: tf.Tensor) -> tf.Tensor:
    wide = "float64" if inputs.dtype == tf.float64 else "float32"
    tensors = (keras.ops.convert_to_tensor(item, wide) for item in (inputs, layer.gamma, layer.beta))
    return tf.cast(_layer_norm(layer.epsilon)(*tensors), layer.compute_dtype)


def _is_usual(layer: Any, x: Any) -> bool:
    """Whether the last axis of a dense batch is normalized, scaled and shifted."""
    return (
        isinstance(x, tf.Tensor)
        and x.dtype.is_floating
        and (x.shape.rank or 0) > 1
        and not getattr(layer, "rms_scaling", False)
        and tf.nest.flatten(layer.axis) in ([-1], [x.shape.rank - 1])
        and all(weights is not None and weights.shape == x.shape[-1:] for weights in (layer.gamma, layer.beta))
    )


def _equals_keras() -> bool:
    """Compares the value, the gradients and a second derivative with those of Keras's own layer."""

    def derivatives(x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
        first = tf.gradients(tf.sin(y), [x, layer.gamma.value, layer.beta.value])
        return [y, *first, *tf.gradients(tf.sin(first[0]), x)]

    def both() -> list[Any]:
        x = tf.constant([[1.0, 2, 4], [0, -3, 1]])
        return [derivatives(x, _short_call(layer, x)), derivatives(x, layer.call(x))]

    with eager_mode(), tf.device("/cpu:0"):
        gamma = keras.initializers.Constant(2)
        layer = keras.layers.LayerNormalization(epsilon=0.1, gamma_initializer=gamma, dtype="float32")
        layer.build((2, 3))
        short, own = tf.function(both, autograph=False).get_concrete_function()()
        return all(np.allclose(one, other, atol=1e-4) for one, other in zip(short, own, strict=True))


PROBE = Probe("The short form of layer norm", KERAS, _equals_keras)


def _layer_norm(epsilon: float) -> Any:
    def mean(x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(x, -1, keepdims=True)

    @custom_gradient
    def layer_norm(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> Any:
        center = mean(x)
        centered = x - center
        inverse = tf.math.rsqrt(mean(tf.square(centered)) + epsilon)
        normal = centered * inverse

        def gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
            upstream, leading_axes = tf.convert_to_tensor(upstream), list(range(x.shape.rank - 1))
            scaled = upstream * gamma
            spread = (x - tf.stop_gradient(center)) * inverse if variance_holds_the_mean() else normal
            of_x = (scaled - mean(scaled) - spread * mean(scaled * normal)) * inverse
            return of_x, tf.reduce_sum(upstream * normal, leading_axes), tf.reduce_sum(upstream, leading_axes)

        return normal * gamma + beta, gradients

    return layer_norm
