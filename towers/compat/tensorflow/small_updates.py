"""Two of TensorFlow's ways to speed up large ops on a CPU slow down small ones. These turn them off."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from towers.compat.tensorflow.graphs import temporary_variable


def keep_unfused(product: tf.Tensor) -> None:
    """oneDNN's fused matmul and bias has a fixed cost that a small product does not earn back."""
    product.op._set_attr("_grappler_do_not_remove", tf.compat.v1.AttrValue(b=True))


def call_unless(condition: tf.Tensor, function: Any, arguments: Sequence[tf.Tensor]) -> None:
    """Maps a concrete function over one row of its first argument, or over none. It must return that argument.

    The Adam kernel overrates its own cost, and hands even a 64x64 variable to the thread pool, which takes several
    times as long as the arithmetic. Only `MapDefun` can keep the ops of one part of a graph to one thread each.

    The function's variables must be on the current device, which must be a CPU. XLA cannot compile the call.
    """
    first, *others = arguments
    done = tf.raw_ops.MapDefun(
        arguments=[first[None][tf.cast(condition, tf.int32) :]],
        captured_inputs=[*others, *function.captured_inputs],
        output_types=[first.dtype],
        output_shapes=[first.shape],
        f=function,
        max_intra_op_parallelism=1,
    )
    temporary_variable(done[0])  # MapDefun passes for pure, and would be pruned but for this use.
