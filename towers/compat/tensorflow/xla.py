"""What XLA can compile, and where."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from absl import logging
from tensorflow.python.ops import handle_data_util, while_v2

from towers.compat.hooks import Hook
from towers.compat.tensorflow import registry
from towers.compat.tensorflow.graphs import call, eager_mode
from towers.compat.tensorflow.variables import hidden_variable
from towers.compat.versions import TENSORFLOW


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


def can_lower(function: Any, arguments: Sequence[tf.Tensor]) -> bool:
    """Takes a concrete function through the first and quickest part of its compilation, for arguments like these."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return False  # A Session turns the function's loops into ops that XLA does not know.
    specs = [tf.TensorSpec(item.shape, item.dtype) for item in arguments if item.dtype != tf.resource]

    def on_variables(*tensors: tf.Tensor) -> Any:
        others = iter(tensors)
        return call(
            function, [variables[at].handle if at in variables else next(others) for at in range(len(arguments))]
        )

    try:
        with tf.init_scope(), eager_mode(), tf.device(None), tf.device("/cpu:0"):
            variables = {at: _variable_like(item) for at, item in enumerate(arguments) if item.dtype == tf.resource}
            compiled = tf.function(on_variables, autograph=False, jit_compile=True)
            compiled.experimental_get_compiler_ir(*specs)(stage="hlo_serialized")
    except (ValueError, tf.errors.OpError):
        return False
    return True


def tracing_loops_for_xla() -> contextlib.AbstractContextManager[None]:
    """A loop's gradient would otherwise keep the length of a list in another list, where XLA needs a constant."""

    def leave(move: Any, graph: Any, op_type: str, *args: Any, **kwargs: Any) -> Any:
        if not op_type.startswith("TensorList"):
            return move(graph, op_type, *args, **kwargs)
        return super(while_v2._WhileBodyGradFuncGraph, graph)._create_op_internal(op_type, *args, **kwargs)

    return _MOVING.using(leave) if _MOVING.probe.allows() else contextlib.nullcontext()


def _differentiate_a_loop() -> None:
    def gradient(x: tf.Tensor) -> Any:
        return tf.gradients(tf.map_fn(tf.square, x), x)

    tf.function(gradient, autograph=False).get_concrete_function(tf.TensorSpec([2]))


_MOVING = Hook(
    "Compiling loops",
    TENSORFLOW,
    "tensorflow.python.ops.while_v2:_WhileBodyGradFuncGraph._move_op_to_forward_graph",
    _differentiate_a_loop,
)


def _variable_like(handle: tf.Tensor) -> tf.Variable:
    (held,) = handle_data_util.get_resource_handle_data(handle).shape_and_type
    return hidden_variable(lambda: tf.zeros(tf.TensorShape(held.shape), held.dtype), "trial", "/cpu:0")


def _compile_on(device: str) -> None:
    with tf.init_scope(), eager_mode(), tf.device(None), tf.device(device):
        tf.function(lambda x: tf.exp(x), autograph=False, jit_compile=True).get_concrete_function(tf.TensorSpec([]))(
            tf.constant(1.0)
        )
