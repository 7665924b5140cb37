"""Complete programs as people write them, each against plain TensorFlow."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.reference import assert_close, cpus

v1 = tf.compat.v1
X = np.random.default_rng(0).normal(size=(7, 4)).astype("f")


def assert_gradients_equal_plain(fn, *batch, tolerance=2e-5, **options):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.cast(fn(*tf.nest.map_structure(tf.constant, batch)), tf.float32))
    result = towers.tower_fn(fn, devices=cpus(3), **{"xla": False, **options}).gradients(*batch)
    gradients, variables = zip(*result.gradients, strict=True)
    assert_close((result.loss, gradients), (loss, tape.gradient(loss, variables)), tolerance)


def test_a_bare_decorator_uses_the_configured_devices():
    towers.configure_devices(3)
    function = towers.tower_fn(lambda x: {"count": tf.fill(x.shape[:1], towers.current_tower().count)})
    assert list(function(X).outputs["count"]) == [3] * 7


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-6), ("mixed_bfloat16", 3e-2), ("float16", 5e-3)])
def test_precisions(dtype, tolerance):
    layer = keras.layers.Dense(2, "tanh", dtype=dtype)
    assert_gradients_equal_plain(lambda batch: layer(batch["x"]) ** 2, {"x": X}, tolerance=tolerance)


def test_recomputed_and_custom_gradients():
    layer = keras.layers.Dense(4, "tanh")
    layer.build(X.shape)
    kernel = layer.kernel.value

    @tf.custom_gradient
    def reversed_gradient(x):
        return tf.identity(x), lambda gradient: -gradient

    assert_gradients_equal_plain(lambda x: reversed_gradient(tf.recompute_grad(lambda x: tf.sin(x @ kernel))(x)), X)


def test_masked_attention_with_a_tied_table():
    table, attention = keras.layers.Embedding(9, 4, mask_zero=True), keras.layers.MultiHeadAttention(2, 2)

    def fn(tokens):
        x = table(tokens)
        logits = tf.matmul(attention(x, x, use_causal_mask=True), table.embeddings, transpose_b=True)
        return tf.nn.sparse_softmax_cross_entropy_with_logits(tokens, logits)

    assert_gradients_equal_plain(fn, np.array([[1, 2, 0], [3, 0, 0], [4, 4, 8], [5, 6, 7]], "i"), micro_batches=2)


def test_a_dataset_loop_inside_a_function_with_a_v1_optimizer():
    ours, plain = tf.Variable(tf.ones(4)), tf.Variable(tf.ones(4))
    data, optimizer = tf.data.Dataset.from_tensor_slices(X).batch(3), v1.train.AdamOptimizer(0.1)
    function = towers.tower_fn(lambda x: (ours * x) ** 2, devices=cpus(2))

    @tf.function
    def epoch():
        for x in data:
            function.step(optimizer, x)

    epoch()

    plain_optimizer = v1.train.AdamOptimizer(0.1)
    for x in data:
        plain_optimizer.minimize(lambda x=x: tf.reduce_mean((plain * x) ** 2), var_list=[plain])
    assert_close(ours, plain)


def test_a_function_may_close_over_its_callers_tensors():
    w = tf.Variable(2.0)

    @tf.function
    def gradient(x, scale):
        return towers.tower_fn(lambda x: scale * w * x, devices=cpus(2)).gradients(x).gradients[0][0]

    assert_close([gradient(tf.ones(size), tf.constant(3.0)) for size in (3, 4)], [3, 3])


@pytest.mark.slow
def test_a_monitored_session_saves_on_four_towers_and_restores_on_others(tmp_path):
    slim = towers.load_slim()

    def train(count, folder, steps, **options):
        with tf.Graph().as_default():

            @towers.tower_fn(devices=cpus(count), batch_norm="sync", **options)
            def function(x):
                x = slim.fully_connected(x, 2, tf.sin, slim.batch_norm, weights_initializer=tf.ones_initializer())
                return (x - 1) ** 2

            step = v1.train.get_or_create_global_step()
            result = function.step(v1.train.MomentumOptimizer(0.1, 0.9), tf.constant(X), global_step=step)
            verdict, variables = function.verify(tf.constant(X)), {v.op.name: v for v in v1.global_variables()}
            arguments = {"checkpoint_dir": str(tmp_path / folder), "config": towers.session_config()}
            with v1.train.MonitoredTrainingSession(save_summaries_steps=None, **arguments) as session:
                assert session.run(verdict.ok)
                for _ in range(steps):
                    session.run(result.train_op)
                return session.run(variables)

    train(4, "resumed", 1, variable_mode="replicated")
    train(3, "resumed", 1, variable_mode="replicated")
    assert_close(train(1, "resumed", 1), train(1, "unbroken", 3))


def test_primitives_build_a_keras_model_on_first_use_inside_a_function():
    layer, optimizer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros"), keras.optimizers.SGD(1.0)

    def tower(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(layer(x))
        return list(zip(tape.gradient(loss, layer.weights), layer.weights, strict=True))

    @tf.function(input_signature=[tf.TensorSpec([None, 4])])
    def step(x):
        built = towers.build_towers(tower, (x,), cpus(4), variable_device="/cpu:5")
        optimizer.apply_gradients(towers.average_gradients([t.outputs for t in built], [t.size for t in built]))

    step(X[:3])
    assert layer.kernel.handle.device.endswith("CPU:5")
    assert_close(layer.kernel, -X[:3].mean(0)[:, None])


def test_a_python_number_that_keeps_changing_is_pointed_out(caplog, monkeypatch):
    monkeypatch.setattr("towers.api.entry_point._SUSPICIOUS_TRACES", 3)
    function = towers.tower_fn(lambda x, scale: x * scale, devices=cpus(1))
    for scale in range(4):
        function(X, scale)
    assert caplog.text.count("Pass numbers that change as tensors") == 1
