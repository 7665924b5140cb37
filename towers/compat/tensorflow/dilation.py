"""Lets a dilated convolution be sharded along the batch dimension.

TensorFlow computes it as space-to-batch, a plain convolution, and batch-to-space. Its space-to-batch puts the block
index before the example's, which spreads every example over the entire batch dimension. The convolution does not
depend on that order, so these versions keep each example's blocks together.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from towers.compat.hooks import Hook, Probe
from towers.compat.tensorflow.graphs import eager_mode
from towers.compat.versions import TENSORFLOW

_FEATURE = "Dilated convolutions on shards"


def _convolve() -> tf.Tensor:
    with eager_mode(), tf.device("/cpu:0"):
        images, kernel = tf.reshape(tf.range(70.0), [2, 5, 7, 1]), tf.reshape(tf.range(4.0), [2, 2, 1, 1])
        return tf.nn.convolution(images, kernel, padding="SAME", dilations=[2, 3])


_CALL, _TO_BATCH, _TO_SPACE = (
    Hook(_FEATURE, TENSORFLOW, f"tensorflow.python.ops.{target}", _convolve)
    for target in (
        "nn_ops:_WithSpaceToBatch._with_space_to_batch_call",
        "array_ops:space_to_batch_nd",
        "array_ops:batch_to_space_nd",
    )
)


@contextlib.contextmanager
def dilating_by_example() -> Iterator[None]:
    with _CALL.using(_by_example) if PROBE.allows() else contextlib.nullcontext():
        yield


def _by_example(call: Any, dilated: Any, inp: tf.Tensor, *args: Any, **kwargs: Any) -> tf.Tensor:
    if inp.shape.rank is None:
        return call(dilated, inp, *args, **kwargs)
    with _TO_BATCH.using(_to_batch), _TO_SPACE.using(_to_space):
        return call(dilated, inp, *args, **kwargs)


def _to_batch(_: Any, input: tf.Tensor, block_shape: Any, paddings: Any) -> tf.Tensor:
    blocks = [int(block) for block in tf.get_static_value(tf.convert_to_tensor(block_shape))]
    count, none = len(blocks), tf.zeros([1, 2], tf.int32)
    padded = tf.pad(input, tf.concat([none, paddings, *[none] * (input.shape.rank - 1 - count)], 0))
    batch_size, *lengths = _lengths(padded)
    spatial, rest = [length // block for length, block in zip(lengths, blocks, strict=False)], lengths[count:]
    apart = tf.reshape(padded, [batch_size, *(n for pair in zip(spatial, blocks, strict=True) for n in pair), *rest])
    order = [0, *range(2, 2 * count + 1, 2), *range(1, 2 * count, 2), *range(2 * count + 1, apart.shape.rank)]
    return tf.reshape(tf.transpose(apart, order), [batch_size * math.prod(blocks), *spatial, *rest])


def _to_space(_: Any, input: tf.Tensor, block_shape: Any, crops: Any) -> tf.Tensor:
    blocks = [int(block) for block in tf.get_static_value(tf.convert_to_tensor(block_shape))]
    count, (pieces, *lengths) = len(blocks), _lengths(input)
    batch_size, rest = pieces // math.prod(blocks), lengths[count:]
    apart = tf.reshape(input, [batch_size, *blocks, *lengths])
    order = [
        0,
        *(at + step for at in range(1, count + 1) for step in (count, 0)),
        *range(2 * count + 1, apart.shape.rank),
    ]
    spatial = [length * block for length, block in zip(lengths, blocks, strict=False)]
    restored = tf.reshape(tf.transpose(apart, order), [batch_size, *spatial, *rest])
    fixed = tf.get_static_value(crops := tf.convert_to_tensor(crops))
    margins = [tf.unstack(pair, 2) for pair in tf.unstack(crops, count)] if fixed is None else fixed.tolist()
    kept = (slice(start, length - end) for length, (start, end) in zip(spatial, margins, strict=True))
    return restored[(slice(None), *kept)]


def _lengths(tensor: tf.Tensor) -> list[Any]:
    return [tf.shape(tensor)[axis] if length is None else length for axis, length in enumerate(tensor.shape.as_list())]


def _equals_tensorflow() -> bool:
    own = _convolve()
    with _CALL.using(_by_example), eager_mode():
        return bool(tf.reduce_all(tf.equal(_convolve(), own)))


PROBE = Probe(_FEATURE, TENSORFLOW, _equals_tensorflow)
