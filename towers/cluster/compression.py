"""An all-reduce across workers that sends 16-bit floats. Every worker still gets the same bits."""

import tensorflow as tf

from towers.cluster.collectives import HOST, Ring

_BLOCK = 1024
_LARGEST = 2.0**14
"""A quarter of what float16 holds, which leaves room for the rounding of every partial sum."""


def compressed_sum(ring: Ring, name: str, value: tf.Tensor, lane: int, dtype: tf.DType) -> tf.Tensor:
    """`value` has a static shape. A number that is not finite on any worker gives one that is not finite on all."""
    with tf.device(HOST):
        if dtype == tf.bfloat16:  # It has float32's range.
            return tf.cast(ring.all_reduce(name, tf.cast(value, dtype), lane, widens=False), value.dtype)
        count, wide = value.shape.num_elements(), tf.float64 if value.dtype == tf.float64 else tf.float32
        block = min(count, _BLOCK)
        blocks = tf.reshape(tf.pad(tf.reshape(tf.cast(value, wide), [-1]), [[0, -count % block]]), [-1, block])
        # No partial sum exceeds the sum of the workers' largest numbers. Scaled to that, small ones survive too.
        bounds = ring.all_reduce(f"{name}/bounds", tf.reduce_max(tf.abs(blocks), 1, keepdims=True), lane)
        scaled = tf.cast(tf.math.divide_no_nan(blocks, bounds) * _LARGEST, dtype)
        total = tf.cast(ring.all_reduce(name, scaled, lane, widens=False), wide) / _LARGEST * bounds
        return tf.reshape(tf.cast(tf.reshape(total, [-1])[:count], value.dtype), value.shape)
