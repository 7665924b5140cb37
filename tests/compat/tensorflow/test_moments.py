"""The moments that take one all-reduce equal TensorFlow's, in their values and their first two derivatives."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.reference import assert_close, cpus
from tests.support.twins import normal, same_as_tf_function
from towers.compat.tensorflow.moments import moments


def derivatives(take, x):
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            mean, variance = take(x)[:2]
            value = tf.reduce_sum(tf.sin(mean) + tf.sqrt(variance + 1))
        slopes = inner.gradient(value, x)
        penalty = tf.reduce_sum(tf.sin(9 * slopes))
    return mean, variance, slopes, outer.gradient(penalty, x)


@pytest.mark.parametrize("seed", range(12))
def test_values_and_derivatives_are_tensorflows(seed):
    random = np.random.default_rng(seed)
    shape, dtype = random.integers(1, 5, random.integers(1, 5)), random.choice(["float32", "float64"])
    axes, keepdims = [0, *(axis for axis in range(1, len(shape)) if random.random() < 0.6)], bool(seed % 2)
    x, all_sum = tf.constant(3 + random.normal(size=shape), dtype), tf.identity if seed % 3 else None
    actual = derivatives(lambda x: moments(all_sum, x, axes, keepdims), x)
    expected = derivatives(lambda x: tf.nn.moments(x, axes, keepdims=keepdims), x)
    assert [(item.shape, item.dtype) for item in actual] == [(item.shape, item.dtype) for item in expected]
    assert_close(actual, expected, 1e-10 if dtype == "float64" else 2e-5)


@pytest.mark.parametrize("axes", [[0], [0, 1]], ids=str)
def test_what_has_no_weight_does_not_count_even_if_it_is_nan(axes):
    x, weights = normal(5, 4, 3), np.random.default_rng(0).integers(0, 3, (5, 4, 1)).astype("f")
    weights[1] = 0
    found = moments(None, tf.constant(np.where(weights, x, np.nan)), axes, False, weights)
    assert_close(found[:2], tf.nn.weighted_moments(x, axes, weights))


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("shape", [(1000, 7), (101, 6, 5, 7)], ids=str)
@pytest.mark.parametrize(("dtype", "finer"), [("float32", 1), ("float64", 1e-7)])
def test_the_variance_of_shards_stays_accurate_when_the_mean_is_large(dtype, finer, shape, xla):
    """Down to a spread of the last bit or two, as of timestamps, and to none."""
    means, spreads = np.array([[1e4, 1e6, 1.7e9, 1.7e9, -(2.0**30), 1e6 + 0.3, 1.7e9], [1, 1, 300, 99, 99, 0, 0]])
    x, axes = (means + finer * spreads * normal(*shape)).astype(dtype), list(range(len(shape) - 1))
    step = towers.function(lambda x: tf.nn.moments(x, axes)[1], devices=cpus(3), xla=xla)
    exact, last_bit = np.var((x - x.reshape(-1, 7)[0]).astype("float64"), tuple(axes)), np.spacing(means.astype(dtype))
    np.testing.assert_array_less(abs(step(x) - exact), 2e-6 * exact + 1e-3 * last_bit**2)
    assert step.report(x).joins == ()


@pytest.mark.parametrize("axes", [[0, 2], [0, -3], [0, 0]], ids=str)
def test_axes_that_tensorflow_refuses_are_refused(axes):
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=r"eduction|uplicate"):
        towers.function(lambda x: tf.nn.moments(x, axes), devices=cpus(2))(normal(6, 2))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("axes", [[0], [0, 1]], ids=str)
def test_what_is_not_finite_gives_tensorflows_moments(axes, dtype):
    x = normal(3, 2, 4).astype(dtype)
    x[0, 0, :3] = np.inf, -np.inf, np.nan
    np.testing.assert_allclose(moments(None, tf.constant(x), axes, False)[:2], tf.nn.moments(x, axes), 1e-5)


def test_a_constant_has_no_negative_variance():
    x = np.broadcast_to(np.float32(1e6) + 1e4 * normal(50), (7, 3, 50))
    variance = towers.function(lambda x: tf.nn.moments(x, [0, 1])[1], devices=cpus(3))(x).numpy()
    assert variance.min() >= 0 and variance.max() < 1e-2


def test_a_gradient_penalty_through_batch_norm():
    def make():
        model = keras.Sequential(
            [keras.Input((4, 3)), keras.layers.BatchNormalization(), keras.layers.Dense(1, "tanh")]
        )

        def step(x):
            with tf.GradientTape() as outer:
                with tf.GradientTape() as inner:
                    inner.watch(x)
                    y = model(x, training=True)
                penalty = tf.reduce_sum(tf.square(inner.gradient(y, x) - 1))
            return outer.gradient(penalty, model.trainable_weights)

        return step, lambda: model.variables

    same_as_tf_function(make, [(normal(7, 4, 3, seed=seed),) for seed in range(2)], tolerance=1e-4)
