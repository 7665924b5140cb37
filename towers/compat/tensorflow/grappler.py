"""Has TensorFlow optimize a step's graph once.

By default it runs all its passes twice, and converts the graph to MLIR and back for two more. On a step, whose
shapes are known and whose functions are flat, that finds nothing, and takes half of the time.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context


def optimized_once(call: Callable[..., Any], *args: Any) -> Any:
    """Makes an eager call of a function. The options are this thread's, and the user's other ones stay."""
    runtime = context.context()
    before = runtime.function_call_options
    runtime.function_call_options = _once(before.executor_type, before.config_proto_serialized)
    try:
        return call(*args)
    finally:
        runtime.function_call_options = before


@functools.lru_cache(16)
def _once(executor_type: str | None, serialized: bytes) -> Any:
    config = tf.compat.v1.ConfigProto.FromString(serialized)
    rewriting = config.graph_options.rewrite_options
    rewriting.meta_optimizer_iterations, rewriting.disable_tfg_optimizer = rewriting.ONE, True
    if not tf.config.get_visible_devices("GPU"):  # These two passes only ever rewrite ops on GPUs.
        rewriting.layout_optimizer, rewriting.memory_optimization = rewriting.OFF, rewriting.NO_MEM_OPT
    return context.FunctionCallOptions(executor_type, config)
