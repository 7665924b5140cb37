"""A TF1 script: `tf.disable_v2_behavior()`, placeholders and a Session. Towers must match the plain graph."""

import itertools
import os

import numpy as np
import tensorflow.compat.v1 as tf

import towers

tf.disable_v2_behavior()
DEVICES = towers.configure_devices(3, kind="cpu")
RANDOM = np.random.default_rng(0)
BATCHES = [(RANDOM.integers(0, 5, (7, 2)), RANDOM.normal(size=(7, 3))) for _ in range(4)]
START = {"kernel_initializer": tf.constant_initializer(RANDOM.normal(size=9)), "kernel_regularizer": tf.nn.l2_loss}


def own_layer(x):
    return x @ tf.get_variable("kernel", [3, 3], initializer=START["kernel_initializer"], regularizer=tf.nn.l2_loss)


def losses(layer, tokens, y):
    table = tf.get_variable("table", [5, 3], initializer=tf.constant_initializer(np.linspace(-1, 1, 15)))
    return (tf.tanh(layer(tf.reduce_mean(tf.gather(table, tokens), 1))) - y) ** 2


def plain(layer, optimizer, *batch):
    loss = tf.reduce_mean(losses(layer, *batch)) + tf.losses.get_regularization_loss()
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        return optimizer.minimize(loss, tf.train.get_global_step())


def with_primitives(layer, optimizer, *batch):
    def tower(*shard):
        return optimizer.compute_gradients(tf.reduce_mean(losses(layer, *shard)) + tf.losses.get_regularization_loss())

    built = towers.build_towers(tower, batch, DEVICES)
    pairs = towers.average_gradients([t.outputs for t in built], [t.size for t in built])
    return optimizer.apply_gradients(pairs, tf.train.get_global_step())


def with_tower_fn(**options):
    def build(layer, optimizer, *batch):
        @towers.tower_fn(devices=DEVICES, **options)
        def function(*shard):
            each = losses(layer, *shard)
            gathered = towers.current_tower().all_gather(each) if "batch_norm" in options else each
            return {"loss": each, "regularization": tf.losses.get_regularization_loss(), "gathered": gathered}

        return function.step(optimizer, *batch, global_step=tf.train.get_global_step()).train_op

    return build


def trained(build, layer, batch_size):
    with tf.Graph().as_default(), tf.Session(config=towers.session_config()) as session:
        inputs = tf.placeholder(tf.int32, [batch_size, 2]), tf.placeholder(tf.float32, [batch_size, 3])
        rate = tf.train.exponential_decay(0.1, tf.train.create_global_step(), 1, 0.5)
        train_op = build(layer, tf.train.GradientDescentOptimizer(rate), *inputs)
        session.run(tf.global_variables_initializer())
        for batch in BATCHES:
            session.run(train_op, dict(zip(inputs, batch, strict=True)))
        return session.run({variable.op.name: variable for variable in tf.global_variables()})


def check(layer, builds):
    expected = trained(plain, layer, None)
    for build, batch_size in itertools.product(builds, (None, 7)):
        actual = trained(build, layer, batch_size)
        assert actual.keys() == expected.keys(), (actual.keys(), expected.keys())
        for name, value in expected.items():
            np.testing.assert_allclose(actual[name], value, atol=1e-5, err_msg=name)


BUILDS = [with_primitives, with_tower_fn(), with_tower_fn(variable_mode="replicated", micro_batches=2)]
if os.environ.get("TF_USE_LEGACY_KERAS"):
    check(lambda x: tf.layers.dense(x, 3, **START), BUILDS)
    check(
        lambda x: tf.layers.batch_normalization(tf.layers.dense(x, 3, **START), training=True),
        [with_tower_fn(batch_norm="sync")],
    )
else:
    check(own_layer, [*BUILDS, with_tower_fn(batch_norm="sync")])
print("equal")
