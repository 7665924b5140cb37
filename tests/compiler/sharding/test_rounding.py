"""Sums over micro-batches and towers are taken in float32, and rounded to half precision once."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.reference import cpus

HALVES = pytest.mark.parametrize("dtype", [tf.bfloat16, pytest.param(tf.float16, marks=pytest.mark.slow)])
OPTIONS = pytest.mark.parametrize(
    "options",
    [{}, *(pytest.param(each, marks=pytest.mark.slow) for each in ({"variable_mode": "replicated"}, {"xla": True}))],
    ids=str,
)
BATCH_SIZES = {tf.bfloat16: 1024, tf.float16: 8192}
"""Enough for a running sum of ones to stop growing."""


@HALVES
@OPTIONS
def test_function_over_many_micro_batches(dtype, options):
    size, weight = BATCH_SIZES[dtype], tf.Variable(tf.ones([1, 1], dtype))

    @towers.function(devices=cpus(2), micro_batches=size // 2, **options)
    def step(x):
        with tf.GradientTape() as tape:
            total = tf.reduce_sum(x @ weight)
        weight.assign_add(tape.gradient(total, weight))
        return tf.reduce_mean(x), total

    assert [float(value) for value in step(tf.ones([size, 1], dtype))] == [1, size]
    assert float(weight[0, 0]) == size


@HALVES
@OPTIONS
def test_tower_fn_over_many_micro_batches(dtype, options):
    size, weight = BATCH_SIZES[dtype], keras.Variable(1.0, dtype=dtype.name)
    function = towers.tower_fn(lambda x: x * weight, devices=cpus(2), micro_batches=size // 2, **options)
    result = function.step(keras.optimizers.SGD(0.5), tf.ones([size], dtype))
    assert (float(result.gradients[0][0]), result.gradients[0][0].dtype, float(weight.value)) == (1, dtype, 0.5)


@pytest.mark.parametrize("width", [1, None])
def test_a_shards_sum_does_not_overflow_where_the_batchs_does_not(width):
    def step(x):
        return tf.reduce_sum(x, 0), tf.reduce_sum(tf.reduce_sum(x, 0)), tf.reduce_sum(tf.abs(x), 0)

    spread = towers.function(step, devices=cpus(2))
    caller = tf.function(lambda x: spread(x), [tf.TensorSpec([4, width], tf.float16)])
    results = caller(np.array([[40000], [40000], [-40000], [-39968]], "float16"))
    assert [np.asarray(value).item() for value in results] == [32, 32, np.inf]


def test_all_sum_adds_in_float32():
    function = towers.tower_fn(lambda x: {"sum": towers.current_tower().all_sum(x)}, devices=cpus(4))
    assert set(function(np.array([40000, 40000, -40000, -39968], "float16")).outputs["sum"].numpy()) == {32}


def test_a_gradient_that_is_too_large_for_float16_is_skipped():
    weight = keras.Variable(0.0, dtype="float16")
    function = towers.tower_fn(lambda x: x * weight * 2, devices=cpus(4))
    assert function.step(keras.optimizers.SGD(), np.full(4, 60000, "float16")).skipped and float(weight.value) == 0


def test_average_gradients_adds_in_float32():
    variable, one = tf.Variable(tf.ones([1], tf.bfloat16)), tf.ones([1], tf.bfloat16)
    for gradient in (one, tf.IndexedSlices(one, tf.constant([0]), tf.constant([1]))):
        ((mean, _),) = towers.average_gradients([[(gradient, variable)]] * 600)
        assert mean.dtype == tf.bfloat16 and float(tf.convert_to_tensor(mean)[0]) == 1
