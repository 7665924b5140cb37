"""Random ops that give the same numbers with XLA and without, and that never take a seed to the host.

Both make the same raw bits from a key and a counter. But XLA turns them into floats in its own way, and cuts a seed to
32 bits; and the GPU's kernel that scrambles a seed runs on the host. So those steps are written out here.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from towers.compat.hooks import Probe
from towers.compat.tensorflow.graphs import eager_mode
from towers.compat.versions import TENSORFLOW

_PHILOX = 1
_SCRAMBLING_KEY = 0x02461E29_3EC8F720
_LEAST_UNIFORM = 1e-7


def key_and_counter(seed: tf.Tensor) -> list[tf.Tensor]:
    """`StatelessRandomGetKeyCounter`: one block of Philox, with the seed as its counter."""
    words = _bits([2], tf.constant([_SCRAMBLING_KEY], tf.uint64), _unsigned(tf.cast(seed, tf.int64)), tf.int64)
    return [_unsigned(words[:1]), _unsigned(words * tf.constant([0, 1], tf.int64))]


def uniform(dtype: tf.DType, shape: Any, key: tf.Tensor, counter: tf.Tensor) -> tf.Tensor:
    """`StatelessRandomUniformV2`: the low bits of a word are the fraction."""
    fraction = {tf.bfloat16: 7, tf.float16: 10, tf.float32: 23, tf.float64: 52}[dtype]
    words, exact = _bits(shape, key, counter, tf.int64 if dtype == tf.float64 else tf.int32), tf.float32
    if dtype == tf.float64:  # Its first half is the high one.
        words, exact = tf.bitwise.left_shift(words, 32) | (tf.bitwise.right_shift(words, 32) & 0xFFFFFFFF), dtype
    return tf.cast(tf.cast(words & ((1 << fraction) - 1), exact) * 2.0**-fraction, dtype)


def normal(dtype: tf.DType, shape: Any, key: tf.Tensor, counter: tf.Tensor) -> tf.Tensor:
    """`StatelessRandomNormalV2`: Box and Muller's transform of each pair of uniform numbers."""
    count = tf.reduce_prod(shape)
    pairs = uniform(dtype if dtype == tf.float64 else tf.float32, [(count + 1) // 2, 2], key, counter)
    radius, angle = tf.sqrt(-2 * tf.math.log(tf.maximum(pairs[:, :1], _LEAST_UNIFORM))), 2 * math.pi * pairs[:, 1:]
    flat = tf.reshape(tf.concat([radius * tf.sin(angle), radius * tf.cos(angle)], 1), [-1])
    return tf.cast(tf.reshape(flat[:count], shape), dtype)


def _bits(shape: Any, key: tf.Tensor, counter: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.raw_ops.StatelessRandomUniformFullIntV2(shape=shape, key=key, counter=counter, alg=_PHILOX, dtype=dtype)


def _unsigned(words: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(words, tf.uint64)


def _as_op(draw: Callable[..., tf.Tensor]) -> Callable[..., list[tf.Tensor]]:
    return lambda op, shape, key, counter, alg: [draw(op.source.outputs[0].dtype, shape, key, counter)]


ON_THE_DEVICE = {"StatelessRandomGetKeyCounter": lambda op, seed: key_and_counter(seed)}
"""Stand-ins for `graphs.standing_in`."""
UNDER_XLA = ON_THE_DEVICE | {"StatelessRandomUniformV2": _as_op(uniform), "StatelessRandomNormalV2": _as_op(normal)}
ALIKE_UNDER_XLA = frozenset({"StatelessRandomUniformFullIntV2", "StatelessRandomUniformIntV2"})


def _draws(is_own: bool) -> list[tf.Tensor]:
    seed, shape = tf.constant([3 << 40, -4], tf.int64), [3, 3]
    if is_own:
        return [draw(tf.float32, shape, *key_and_counter(seed)) for draw in (uniform, normal)]
    return [tf.random.stateless_uniform(shape, seed), tf.random.stateless_normal(shape, seed)]


def _equals_tensorflow(xla: bool) -> bool:
    with eager_mode(), tf.device("/cpu:0"):
        own = tf.function(_draws, autograph=False, jit_compile=True) if xla else _draws
        return np.allclose(own(True), _draws(False), atol=1e-5)


PROBE = Probe("Scrambling seeds on the device", TENSORFLOW, lambda: _equals_tensorflow(xla=False))
XLA_PROBE = Probe("Compiling random ops", TENSORFLOW, lambda: _equals_tensorflow(xla=True))
