"""A sum within each shard, for local batch norm. No other op in a trace has a result that depends on the sharding."""

import tensorflow as tf

from towers.compat.tensorflow.custom_gradients import custom_gradient
from towers.compat.tensorflow.graphs import call, set_text_attribute

SHARD_SUM = "_towers_shard_sum"


@custom_gradient
def shard_sum(x: tf.Tensor) -> tuple[tf.Tensor, object]:
    """Replaces each example with the sum of those in its shard. Where the op is not sharded, that is the batch."""
    function = tf.function(broadcast_sum, autograph=False).get_concrete_function(tf.TensorSpec(x.shape, x.dtype))
    marked = call(function, [x])
    set_text_attribute(marked.op, SHARD_SUM, "")
    return marked, shard_sum


def broadcast_sum(x: tf.Tensor) -> tf.Tensor:
    return tf.broadcast_to(tf.reduce_sum(x, 0, keepdims=True), tf.shape(x))
