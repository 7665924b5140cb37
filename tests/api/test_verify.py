"""`verify` compares with plain TensorFlow, fails where the result differs, and leaves everything as it was."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import towers
from tests.support.reference import assert_close, cpus
from tests.support.twins import normal, training
from towers.compiler.rules import registry

X, Y = normal(8, 4), normal(8, 2, seed=1)


def dense(*hidden):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((4,)), layers.Dense(3, name="first"), *hidden, layers.Dense(2)])


def squared_error(model, x, y):
    return tf.reduce_mean((model(x + tf.random.normal(tf.shape(x)), training=True) - y) ** 2)


@pytest.mark.quick(1)
@pytest.mark.parametrize("mode", ["central", "replicated"])
def test_it_passes_under_adam_with_gradients_that_are_only_rounding_and_changes_nothing(mode):
    outcomes = []
    for verifies in (True, False):
        model = dense(layers.BatchNormalization(), layers.Dropout(0.2, seed=1))
        step, state = training(model, squared_error, keras.optimizers.Adam())
        step = towers.function(step, devices=cpus(3), seed=0, xla=False, variable_mode=mode)
        losses = [step(X, Y)]
        if verifies:
            found = towers.verify(step, X, Y)
            assert found.ok and found.max_error < 1e-4, found
        outcomes.append(([*losses, step(X, Y)], [variable.numpy() for variable in state()]))
    assert_close(*outcomes, 0)


def test_it_finds_a_fault_in_the_engine_that_shows_only_in_state(monkeypatch):
    monkeypatch.setitem(registry.RULES, "Cumsum", lambda use: [use.along(0)])
    total = tf.Variable(tf.zeros(4), name="running")
    step = towers.function(lambda x: total.assign_add(tf.reduce_sum(tf.cumsum(x), 0))[:0], devices=cpus(2))
    found = step.verify(X)
    assert not found.ok and found.worst == "running" and found.max_error > 0.1
    assert not total.numpy().any()


def test_it_finds_one_through_a_keras_model(monkeypatch):
    monkeypatch.setitem(registry.RULES, "Roll", lambda use: [use.along(0)])
    model = towers.parallelize(dense(layers.Lambda(lambda h: tf.roll(h, 1, 0))), cpus(2))
    model.compile("adam", "mse")
    assert not towers.verify(model, X, Y).ok


def test_it_checks_the_batch_norm_that_runs():
    for batch_norm, is_exact in [("sync", True), ("local", False)]:
        model = towers.parallelize(dense(layers.BatchNormalization()), cpus(2), batch_norm=batch_norm)
        model.compile("sgd", "mse")
        assert towers.verify(model, X, Y).ok is is_exact


@pytest.mark.parametrize("entry", [towers.function, towers.tower_fn])
def test_it_checks_the_trace_with_an_open_length_that_runs(entry):
    w = tf.Variable(1.0)
    step = entry(lambda x: tf.reduce_mean(x * w) * (x.shape[1] or 1), devices=cpus(2), reduce_retracing=True)
    step(X)
    assert step.verify(X).ok and not step.verify(X[:, :3]).ok


def bank(model, memory):
    """towers cannot see what the Python op does to the examples, and takes its result for each one's own."""

    def loss(x, y):
        centered = tf.ensure_shape(tf.numpy_function(lambda batch: batch - batch.mean(0), [y], y.dtype), y.shape)
        memory.assign(tf.reduce_mean(centered**2, 0))
        return (model(x) - y) ** 2

    return loss


@pytest.mark.parametrize(
    ("make", "worst"),
    [
        (lambda model, _: lambda x, y: tf.nn.log_softmax(model(x) @ tf.transpose(y))[:, 0], ""),
        (lambda model, _: lambda x, y: (tf.roll(model(x), 1, 0) - y) ** 2, ""),
        (lambda model, _: lambda x, y: tf.reduce_sum((model(x) - y) ** 2), ""),
        (bank, "memory"),
    ],
)
def test_it_fails_where_examples_are_combined_under_tower_fn(make, worst):
    model, memory = dense(), tf.Variable(tf.zeros(2), trainable=False, name="memory")
    before = model.get_weights()
    found = towers.tower_fn(make(model, memory), devices=cpus(2)).verify(X, Y)
    assert not found.ok and found.worst.startswith(worst), found
    assert_close([model.get_weights(), memory], [before, np.zeros(2)], 0)


def test_tensor_float_32_is_off_meanwhile_and_an_error_restores_everything():
    seen, count = [], tf.Variable(0.0)

    def note():
        seen.append(tf.config.experimental.tensor_float_32_execution_enabled())
        if len(seen) == 4:
            raise ValueError("enough")

    @towers.function(devices=cpus(2))
    def step(x):
        with tf.control_dependencies([count.assign_add(tf.reduce_sum(x))]):
            tf.py_function(note, [], [])

    with pytest.raises(tf.errors.InvalidArgumentError, match="enough"):
        step.verify(X)
    assert seen == [False] * 4 and tf.config.experimental.tensor_float_32_execution_enabled()
    assert count == 0


def test_what_it_cannot_take_is_refused():
    for attempt, message in [
        (lambda: towers.verify(dense(), X, Y), "under parallelize"),
        (lambda: towers.verify(towers.parallelize(dense(), cpus(2)), X, Y), "Compile the model"),
        (lambda: towers.verify(towers.parallelize(dense(), cpus(2))), "x and y"),
    ]:
        with pytest.raises(towers.TowersError, match=message):
            attempt()
