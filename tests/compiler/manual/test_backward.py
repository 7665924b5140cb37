"""A tower's backward pass holds the values that one device's does, not merely multiples of them."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.reference import assert_close, cpus

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(7, 5)).astype("f")
MASK = (RANDOM.random((7, 5)) < 0.6).astype("f")


@tf.custom_gradient
def clipped(x):
    return tf.identity(x), lambda upstream: tf.clip_by_value(upstream, -0.03, 0.03)


LOSSES = {
    "scalar": lambda each, x, mask: {"loss": tf.reduce_mean(each)},
    "rank 1": lambda each, x, mask: {"loss": tf.reduce_mean(each, 1)},
    "rank 2": lambda each, x, mask: {"loss": each},
    "weighted": lambda each, x, mask: {"loss": each, "weight": mask},
    "weighted by the model": lambda each, x, mask: {"loss": each, "weight": tf.stop_gradient(tf.sigmoid(each))},
    "scalar of tokens": lambda each, x, mask: {
        "loss": tf.reduce_sum(each * mask) / tf.reduce_sum(mask),
        "weight": tf.reduce_sum(mask),
    },
    "boolean mask": lambda each, x, mask: {"loss": tf.boolean_mask(each, mask > 0)},
    "boolean mask and penalty": lambda each, x, mask: {
        "loss": tf.boolean_mask(each[:, 0], x[:, 0] > 0),
        "regularization": tf.reduce_mean(each**2),
    },
    "weight and penalty": lambda each, x, mask: {"loss": each, "weight": mask, "regularization": tf.reduce_mean(each)},
}


@pytest.mark.quick(5)
@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize("is_open", [False, True], ids=["static", "open"])
@pytest.mark.parametrize("name", LOSSES)
def test_a_gradient_that_is_clipped_on_its_way(name, is_open, micro_batches):
    ours, plain = tf.Variable(tf.ones(5)), tf.Variable(tf.ones(5))

    def returned(w, x, mask):
        return LOSSES[name](clipped(w * x) ** 2, x, mask)

    function = towers.tower_fn(
        lambda *batch: returned(ours, *batch), devices=cpus(3), xla=False, micro_batches=micro_batches
    )
    optimizer, specs = keras.optimizers.SGD(0.5), [tf.TensorSpec([None, 5])] * 2
    step = tf.function(lambda *batch: function.step(optimizer, *batch).loss, specs if is_open else None)
    for _ in range(3):
        with tf.GradientTape() as tape:
            whole = returned(plain, X, MASK)
            weight = whole.get("weight", tf.ones_like(whole["loss"]))
            loss = tf.reduce_sum(whole["loss"] * weight) / tf.reduce_sum(weight) + whole.get("regularization", 0)
        plain.assign_sub(0.5 * tape.gradient(loss, plain))

        assert_close((step(X, MASK), ours), (loss, plain))


def test_a_mask_does_not_cut_the_compiled_tower_in_two():
    w = tf.Variable(tf.ones([5, 5]))
    function = towers.tower_fn(lambda x, mask: {"loss": x @ w, "weight": mask}, devices=cpus(2), xla=True)
    graph = tf.function(lambda: function.gradients(X[:6], MASK[:6]).loss).get_concrete_function().graph.as_graph_def()
    products = [[node.op for node in each.node_def].count("MatMul") for each in graph.library.function]
    assert list(filter(None, products)) == [2]


def test_a_weight_that_python_draws_anew_each_time_is_still_divided_by():
    w, draws = tf.Variable(1.0), np.random.default_rng(0)

    @towers.tower_fn(devices=cpus(2), xla=False, micro_batches=2)
    def function(x):
        weight = tf.ensure_shape(tf.numpy_function(lambda x: draws.random(x.shape, "f"), [x], tf.float32), x.shape)
        return {"loss": w * x, "weight": weight}

    result = function.step(keras.optimizers.SGD(1.0), X)
    assert_close(1 - w, result.loss)


@pytest.mark.parametrize("has_mask", [False, True])
def test_float16_skips_no_step_of_a_loss_for_each_pixel(has_mask):
    x, mask = RANDOM.random((4, 128, 128, 1), "f"), np.ones((4, 128, 128, 1), "f")

    def make():
        layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", dtype="mixed_float16")
        layer.build(x.shape)
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), initial_scale=128.0)
        return lambda x: (tf.cast(layer(x), tf.float32) - 4) ** 2, layer.weights, optimizer

    (ours, weights, optimizer), (plain, expected, plain_optimizer) = make(), make()
    function = towers.tower_fn(
        lambda x, mask: {"loss": ours(x), "weight": mask if has_mask else None}, devices=cpus(2), xla=False
    )
    for _ in range(5):
        with tf.GradientTape() as tape:
            loss = plain_optimizer.scale_loss(tf.reduce_mean(plain(x)))
        plain_optimizer.apply(tape.gradient(loss, expected), expected)
        assert not function.step(optimizer, x, mask).skipped
    assert_close((weights, optimizer.dynamic_scale), (expected, 128), 2e-2)


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    "options", [{}, {"variable_mode": "replicated"}, {"micro_batches": 2, "global_clip_norm": 1e3}], ids=str
)
def test_float8_has_plain_fits_weights_and_ranges(options):
    def trained(wrap):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(5, use_bias=False)])
        model.quantize("float8")
        wrap(model).compile(keras.optimizers.SGD(0.1), "mse", jit_compile=False)
        model.fit(X, MASK, batch_size=5, epochs=3, shuffle=False, verbose=0)
        return model.get_weights()

    actual = trained(lambda model: towers.parallelize(model, cpus(3), xla=False, **options))
    for one, other in zip(actual, trained(lambda model: model), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-9)


def test_another_variable_that_is_overwritten_takes_a_gradient_and_nothing_else():
    w, bias = keras.Variable(1.0, name="own"), keras.Variable(0.0)
    w.overwrite_with_gradient = True

    @tf.custom_gradient
    def noting_the_mean(x, w):
        return x, lambda upstream: (upstream, tf.reduce_mean(x))

    towers.tower_fn(lambda x: w * x + bias, devices=cpus(2), xla=False).step(keras.optimizers.SGD(), X)
    assert_close(w, X.mean())
    with pytest.raises(towers.TowersError, match="'own' is overwritten with a value that is not a gradient"):
        towers.tower_fn(lambda x: noting_the_mean(x, w + 0), devices=cpus(2)).gradients(X)
