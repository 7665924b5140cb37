"""What XLA can compile, and where."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from absl import logging

from towers.compat.tensorflow import registry
from towers.compat.tensorflow.graphs import eager_mode


@functools.cache
def kernels(device_type: str) -> dict[str, list[registry.KernelDef]]:
    """XLA's kernels for a "CPU" or a "GPU", by op. TensorFlow registers them when it first compiles something."""
    _compile_on("/cpu:0")
    found: dict[str, list[registry.KernelDef]] = {}
    for kernel in registry.get_all_registered_kernels().kernel:
        if kernel.device_type == f"XLA_{device_type}_JIT":
            found.setdefault(kernel.op, []).append(kernel)
    return found


@functools.cache
def works_on_the_cards() -> bool:
    """Whether the GPUs are NVIDIA's, and CUDA's compiler is there."""
    cards = tf.config.get_visible_devices("GPU")
    if not cards or not all("compute_capability" in tf.config.experimental.get_device_details(card) for card in cards):
        return False
    try:
        _compile_on("/gpu:0")
    except tf.errors.OpError as error:
        logging.warning(
            "XLA is off, since it does not work on this machine: %s", error.message.strip().splitlines()[-1]
        )
        return False
    return True


def can_lower(function: Any, specs: Sequence[tf.TensorSpec]) -> bool:
    """Takes a compiled `tf.function` through the first and quickest part of its compilation."""
    try:
        with eager_mode(), tf.device(None):
            function.experimental_get_compiler_ir(*specs)(stage="hlo_serialized", device_name="/device:CPU:0")
    except (ValueError, tf.errors.OpError):
        return False
    return True


def _compile_on(device: str) -> None:
    with tf.init_scope(), eager_mode(), tf.device(None), tf.device(device):
        tf.function(lambda x: tf.exp(x), autograph=False, jit_compile=True).get_concrete_function(tf.TensorSpec([]))(
            tf.constant(1.0)
        )
