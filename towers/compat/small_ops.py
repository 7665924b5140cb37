"""A function of many small CPU ops, each on one thread.

TensorFlow's Adam kernel overrates its own cost, and so hands even a 64x64 variable to the thread pool, which takes
several times as long as the arithmetic. Only `MapDefun` can forbid that for one part of a graph.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from towers.compat.graphs import temporary_variable


def call_unless(condition: tf.Tensor, function: Any, arguments: Sequence[tf.Tensor]) -> None:
    """Maps a concrete function over one row of its first argument, or over none. It must return that argument.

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
