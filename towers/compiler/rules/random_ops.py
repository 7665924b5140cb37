"""Rules for random ops. Each tower draws its own slice, along dimension 0, of the numbers that one device would draw.

Philox makes 16 bytes from each value of a counter, so a draw can start anywhere in the stream. A distribution that
rejects samples, such as the truncated normal, cannot.
"""

from collections.abc import Iterator

import tensorflow as tf

from towers.compat.tensorflow.graphs import OpRecord
from towers.compiler.rules.op_sharding import OpInfo, OpSharding, Shard, corresponding, entries


def _draw(info: OpInfo) -> Iterator[OpSharding]:
    if info.result:
        yield corresponding({}, [0], shape_inputs={0: 0}, build=_draw_shard)


def _draw_shard(op: OpRecord, shard: Shard, *inputs: tf.Tensor) -> list[tf.Tensor]:
    assert op.shapes is not None
    shape, key, counter, *others = inputs
    per_count, elements = 2 if op.source.outputs[0].dtype.size == 8 else 4, op.shapes[0].num_elements()
    is_aligned = isinstance(shard.size, int) and elements is not None and elements % (shard.size * per_count) == 0
    count = tf.reduce_prod(tf.cast(shape, tf.int64)) if elements is None else tf.constant(elements, tf.int64)
    start = count // tf.cast(shard.size, tf.int64) * tf.cast(shard.offset, tf.int64)
    words = tf.bitcast(counter, tf.int64)
    low = words[:1] + start // per_count
    carry = tf.cast((words[:1] < 0) & (low >= 0), tf.int64)  # The words are unsigned, so -1 is the largest.
    counter = tf.bitcast(tf.concat([low, words[1:] + carry], 0), tf.uint64)
    if is_aligned:
        return op.copy(shape, key, counter, *others)
    length = tf.cast([count + per_count], shape.dtype)
    (flat,) = op.with_shapes([tf.TensorShape([None])]).copy(length, key, counter, *others)
    return [tf.reshape(tf.slice(flat, [start % per_count], [count]), shape)]


RULES = entries(_draw, "StatelessRandomUniformV2 StatelessRandomNormalV2 StatelessRandomUniformIntV2")
