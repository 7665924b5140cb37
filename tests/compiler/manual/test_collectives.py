"""Losses that look across the batch equal one device's, with uneven and empty shards."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.reference import assert_close, cpus

SPLITS = [(8, 2, False), (7, 4, False), (3, 4, False), (3, 4, True), (7, 2, True)]


def gradients_of(function, x, is_dynamic):
    if not is_dynamic:
        return function.gradients(x)
    return tf.function(function.gradients, input_signature=[tf.TensorSpec([None, *x.shape[1:]])])(x)


def normal(*shape):
    return np.random.default_rng(0).normal(2, 3, shape).astype("f")


@pytest.mark.quick(4)
@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize(("size", "count", "is_dynamic"), SPLITS)
def test_contrastive_loss(size, count, is_dynamic, xla):
    w, x = tf.Variable(normal(4, 3)), normal(size, 2, 4)

    def contrastive(x, gather, offset):
        left, right = tf.unstack(tf.math.l2_normalize(x @ w, -1), axis=1)
        logits = 3 * tf.matmul(left, gather(right), transpose_b=True)
        return tf.nn.sparse_softmax_cross_entropy_with_logits(offset + tf.range(tf.shape(x)[0]), logits)

    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(contrastive(x, tf.identity, 0))

    @towers.tower_fn(devices=cpus(count), xla=xla)
    def function(x):
        return contrastive(x, towers.current_tower().all_gather, towers.current_tower().offset)

    result = gradients_of(function, x, is_dynamic)
    assert_close((result.loss, result.gradients[0][0]), (loss, tape.gradient(loss, w)))


@pytest.mark.parametrize(("size", "count", "is_dynamic"), SPLITS)
def test_a_loss_of_sums_and_its_gradient_penalty(size, count, is_dynamic):
    w, x = tf.Variable(normal(4, 1) / 9), normal(size, 4)

    def dice(x, total):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.sigmoid(x @ w)
            own = y / total(tf.reduce_sum(y**2))
        return own + tf.reduce_sum(tape.gradient(own, x) ** 2, 1, keepdims=True)

    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(dice(tf.constant(x), tf.identity))

    function = towers.tower_fn(lambda x: dice(x, towers.current_tower().all_sum), devices=cpus(count))
    result = gradients_of(function, x, is_dynamic)
    assert_close((result.loss, result.gradients[0][0]), (loss, tape.gradient(loss, w)))


def keras_norm(**arguments):
    layer = keras.layers.BatchNormalization(momentum=0.9, gamma_initializer=keras.initializers.Constant(2))
    return lambda x: layer(x, training=True, **{key: make(x) for key, make in arguments.items()})


def slim_norm(**arguments):
    slim = towers.load_slim()
    return tf.compat.v1.make_template("norm", lambda x: slim.batch_norm(x, decay=0.9, scale=True, **arguments))


NORMS = {
    "keras": keras_norm,
    "keras-masked": lambda: keras_norm(mask=lambda x: x[..., 0] > 0),
    "slim-fused": slim_norm,
    "slim-unfused": lambda: slim_norm(fused=False),
    "slim-in-place": lambda: slim_norm(updates_collections=None),
    "slim-in-place-unfused": lambda: slim_norm(updates_collections=None, fused=False),
}


@pytest.mark.quick(4)
@pytest.mark.parametrize(("size", "count", "is_dynamic"), [(7, 4, False), (3, 4, True)])
@pytest.mark.parametrize("name", NORMS)
def test_sync_batch_norm(name, size, count, is_dynamic):
    x = normal(size, 2, 2, 3)

    def model():
        norm, w = NORMS[name](), tf.Variable(normal(3, 3))
        return lambda x: tf.sin(norm(x @ w))

    plain, ours = model(), model()
    with tf.GradientTape() as tape:
        y = plain(tf.constant(x))
        loss = tf.reduce_mean(y)
    trained = tape.watched_variables()
    everything = tf.function(plain).get_concrete_function(x).variables

    @towers.tower_fn(devices=cpus(count), batch_norm="sync")
    def function(x):
        y = ours(x)
        return {"loss": y, "y": y}

    result = gradients_of(function, x, is_dynamic)

    def by_name(pairs):
        return {variable.name.split("/")[-1].split(":")[0]: value for value, variable in pairs}

    assert_close(result.outputs["y"], y)
    assert_close(by_name(result.gradients), by_name(zip(tape.gradient(loss, trained), trained, strict=True)))
    statistics = by_name((variable, variable) for variable in function.variables if not variable.trainable)
    assert set(statistics) == {"moving_mean", "moving_variance"}
    assert_close(statistics, {name: by_name((v, v) for v in everything)[name] for name in statistics})


def test_equal_shards_gather_to_a_static_shape():
    shapes = []

    @towers.tower_fn(devices=cpus(4))
    def function(x):
        shapes.append(towers.current_tower().all_gather(x).shape)
        return x

    function(normal(8, 3))
    assert shapes == [(8, 3)]


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (lambda x: tf.map_fn(towers.current_tower().all_sum, x), {}, "inside a branch, a loop"),
        (lambda x: towers.current_tower().all_gather(x[0]), {}, "concatenates on axis 0"),
        (lambda x: towers.current_tower().all_sum(x), {"micro_batches": 2}, "whole batch at once"),
    ],
)
def test_what_cannot_be_exact_is_refused(fn, options, message):
    with pytest.raises(towers.TowersError, match=message):
        towers.tower_fn(fn, devices=cpus(2), **options)(normal(4))
    assert tf.compat.v1.get_variable_scope().caching_device is None


@pytest.mark.parametrize("library", ["keras", "fused"])
def test_a_gradient_penalty_through_sync_batch_norm(library):
    w, layer = tf.Variable([1.0, 2.0, -1.0]), keras.layers.BatchNormalization(center=False, scale=False)
    x = tf.constant(np.random.default_rng(0).normal(size=(7, 1, 1, 3)), tf.float32)

    def normalized(x):
        if library == "keras":
            return layer(x, training=True)
        return tf.compat.v1.nn.fused_batch_norm(x, tf.ones(3), tf.zeros(3))[0]

    def penalty(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            score = tf.reduce_sum(tf.sin(normalized(w * x + x**2)))
        return tf.sin(tape.gradient(score, x))

    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(penalty(x))
    result = towers.tower_fn(penalty, devices=cpus(3), batch_norm="sync", xla=False).gradients(x, variables=[w])
    assert_close((result.loss, result.gradients[0][0]), (loss, tape.gradient(loss, w)), 1e-4)
