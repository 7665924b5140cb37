"""The training step that is checked and timed, as a user would write it."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from towers.core.options import parse_options
from towers.core.pinning import pin_variables

CLASSES = 10


def losses(model: Any, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True))


def training_step(
    model: Any, optimizer: Any, replicas: int = 1, is_dense: bool = False
) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    """`replicas` is for a `tf.distribute` strategy, which adds up their gradients.

    With `is_dense`, an embedding's repeated rows are summed before the optimizer squares them, as by `tower_fn`.
    """

    def step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(losses(model, x, y)) / replicas
            scaled = optimizer.scale_loss(loss)
        gradients = tape.gradient(scaled, model.trainable_weights)
        optimizer.apply(list(map(tf.convert_to_tensor, gradients)) if is_dense else gradients, model.trainable_weights)
        return loss

    return step


def variables_for(devices: list[str], options: dict[str, Any]) -> Any:
    """A scope that makes variables where a step with these options wants them."""
    return pin_variables(devices[0] if parse_options(options).mode_on(devices) == "replicated" else "/cpu:0")
