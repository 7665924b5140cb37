"""The one op of a whole batch's trace whose result depends on the shards. Local batch norm is written with it."""

import tensorflow as tf

from towers.compat.tensorflow.custom_gradients import custom_gradient
from towers.compat.tensorflow.graphs import call, set_text_attribute

SHARD_SUM = "_towers_shard_sum"


@custom_gradient
def shard_sum(rows: tf.Tensor) -> tuple[tf.Tensor, object]:
    """Each row becomes the sum of the rows in its shard. Where the op runs whole, the batch is one shard."""
    function = tf.function(sum_over_rows, autograph=False).get_concrete_function(tf.TensorSpec(rows.shape, rows.dtype))
    marked = call(function, [rows])
    set_text_attribute(marked.op, SHARD_SUM, "")
    return marked, shard_sum


def sum_over_rows(rows: tf.Tensor) -> tf.Tensor:
    return tf.broadcast_to(tf.reduce_sum(rows, 0, keepdims=True), tf.shape(rows))
