"""`tf.custom_gradient` without its leak."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import ops


def custom_gradient(fn: Callable[..., tuple[tf.Tensor, Any]]) -> Callable[..., tf.Tensor]:
    """For a traced function with one result.

    TensorFlow registers each use for ever, and with it the graph and all its variables. This hands it to the op.
    """

    def with_gradient(*arguments: tf.Tensor) -> tf.Tensor:
        result = tf.custom_gradient(fn)(*arguments)
        name = result.op.get_attr("_gradient_op_type").decode()
        result.op._gradient_function = ops._gradient_registry._registry.pop(name)["type"]
        return result

    return with_gradient
