"""The state of TensorFlow's runtime, which has no public accessor."""

import functools

import tensorflow as tf
from tensorflow.python.client import device_lib
from tensorflow.python.eager import context


def has_started() -> bool:
    """Whether the devices have been created, and so can no longer be changed."""
    return context.context()._context_handle is not None


def runtime_config() -> tf.compat.v1.ConfigProto:
    """Everything set through `tf.config`. Reading it does not start the runtime."""
    return context.context().config


@functools.cache
def gpu_memory() -> dict[str, int]:
    """The bytes that the allocator of each GPU may hand out, by a name such as /device:GPU:0."""
    context.ensure_initialized()
    return {device.name: device.memory_limit for device in device_lib.list_local_devices(runtime_config())}
