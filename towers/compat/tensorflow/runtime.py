"""The state of TensorFlow's runtime, which has no public accessor."""

import tensorflow as tf
from tensorflow.python.eager import context


def has_started() -> bool:
    """Whether the devices have been created, and so can no longer be changed."""
    return context.context()._context_handle is not None


def runtime_config() -> tf.compat.v1.ConfigProto:
    """Everything set through `tf.config`. Reading it does not start the runtime."""
    return context.context().config
