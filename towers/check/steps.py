"""The training step that is checked and timed, as a user would write it for one device."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

Step = Callable[..., tf.Tensor]
"""Takes a batch's inputs and labels, updates the model, and returns the loss."""


def losses(model: Any, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True))


def loss_and_gradients(
    model: Any, optimizer: Any, x: tf.Tensor, y: tf.Tensor, global_batch_size: int | None = None
) -> tuple[tf.Tensor, list[Any]]:
    """The loss is the mean over `x`, or with `global_batch_size` this shard's term of the mean over all shards."""
    with tf.GradientTape() as tape:
        each = losses(model, x, y)
        loss = tf.reduce_sum(each) / global_batch_size if global_batch_size else tf.reduce_mean(each)
        scaled = optimizer.scale_loss(loss)
    return loss, tape.gradient(scaled, model.trainable_weights)


def training_step(model: Any, optimizer: Any, global_batch_size: int | None = None, densify: bool = False) -> Step:
    """With `densify`, an embedding's repeated rows are summed before the optimizer squares them, as by `tower_fn`."""

    def step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        loss, gradients = loss_and_gradients(model, optimizer, x, y, global_batch_size)
        optimizer.apply(list(map(tf.convert_to_tensor, gradients)) if densify else gradients, model.trainable_weights)
        return loss

    return step


def on_device(step: Step, device: str) -> Step:
    """The step as a plain `tf.function` on one device."""

    @tf.function
    def placed(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.device(device):
            return step(x, y)

    return placed
