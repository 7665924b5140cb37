"""`towers.function` traces when `tf.function` does, and takes the arguments that it takes."""

import dataclasses
import logging

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.reference import assert_close, cpus
from tests.support.twins import normal

X = normal(6, 2)


def both(fn, **keywords):
    return tf.function(fn, **keywords), towers.function(fn, devices=cpus(2), **keywords)


@dataclasses.dataclass
class Scaled:
    factor: float
    values: tf.Tensor

    def __tf_flatten__(self):
        return (self.factor,), (self.values,)

    @classmethod
    def __tf_unflatten__(cls, metadata, components):
        return cls(*metadata, *components)


@dataclasses.dataclass(unsafe_hash=True)
class Settings:
    factor: float


LAYERS = [
    lambda x, scale: x * scale,
    lambda x, scale: x - tf.reduce_mean(x, 0),
    lambda x, scale: tf.nn.softmax(x, 1) + tf.cast(tf.shape(x)[0], tf.float32),
    lambda x, scale: x + (x.shape[0] or -1) + 10 * (x.shape[1] or -1),  # Tells which lengths are open.
    lambda x, scale: tf.cumsum(x, 1) + tf.reduce_sum(x),
    lambda x, scale: tf.concat([x, x[:, :1]], 1),
    lambda x, scale: tf.cond(tf.shape(x)[1] > 2, lambda: x * 2, lambda: -x),
]


def random_call(random, variables, has_signature):
    x = normal(*random.choice([1, 2, 4, 5], 2), seed=random.integers(100))
    scales = [2.0, 3.0, np.float32(4), tf.constant(5.0), *variables]
    scale = scales[random.integers(4 if has_signature else len(scales))]
    x = tf.constant(x) if random.integers(2) else x
    return [((x, scale), {}), ((x,), {"scale": scale}), ((), {"x": x, "scale": scale}), ((x,), {})][random.integers(4)]


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 15))])
def test_random_steps_give_the_results_and_the_traces_of_tf_function(seed):
    signature = [tf.TensorSpec([None, None]), tf.TensorSpec([])]
    keywords = [{}, {"reduce_retracing": True}, {"input_signature": signature}][seed % 3]

    def outcome(decorate):
        random, traces = np.random.default_rng(seed), []
        layers, total = random.choice(LAYERS, 4), tf.Variable(0.0)
        variables = [tf.Variable(0.5), tf.Variable(-1.5)]

        def step(x, scale=1.0):
            traces.append(x.shape.as_list())
            for layer in layers:
                x = layer(x, scale)
            total.assign_add(tf.reduce_mean(x * scale))
            return x

        function = decorate(step, **keywords)
        calls = (random_call(random, variables, "input_signature" in keywords) for _ in range(10))
        results = [function(*args, **kwargs) for args, kwargs in calls]
        return [*results, total], (traces, function.experimental_get_tracing_count())

    expected, plain_traces = outcome(tf.function)
    actual, traces = outcome(lambda step, **keywords: towers.function(step, devices=cpus(3), **keywords))
    assert traces == plain_traces
    assert_close(actual, expected)


@pytest.mark.parametrize("entry", ["function", "tower_fn"])
def test_no_length_is_opened_unasked(entry):
    """Keras 3.16 drops time steps where their number is open."""
    layer = keras.layers.TimeDistributed(keras.layers.Dense(1, kernel_initializer="ones"))
    step = getattr(towers, entry)(lambda x: {"y": layer(x)}, devices=cpus(2))
    results = [step(np.ones((2, length, 1), "f")) for length in range(3, 8)]
    assert [np.sum(getattr(result, "outputs", result)["y"]) for result in results] == [6, 8, 10, 12, 14]


@pytest.mark.parametrize("entry", ["function", "tower_fn"])
def test_an_object_is_traced_again_when_tf_function_would(entry):
    def by_metadata(batch):
        return {"y": batch.values * batch.factor}

    def by_attribute(x, settings):
        return {"y": x * settings.factor}

    def sums(decorate):
        first, second, settings, ones = decorate(by_metadata), decorate(by_attribute), Settings(1), tf.ones(6)
        results = [first(Scaled(1, ones)), first(Scaled(10, ones)), second(ones, settings), second(ones, Settings(2))]
        settings.factor = 10
        return [np.sum(getattr(each, "outputs", each)["y"]) for each in (*results, second(ones, settings))]

    expected = sums(tf.function)
    assert expected[:2] == [6, 60]
    decorate = getattr(towers, entry)(devices=cpus(2))
    assert sums(decorate) == expected
    for refusing in (tf.function, decorate):
        with pytest.raises(TypeError, match="immutable/hashable"):
            refusing(by_attribute)(X, dataclasses.make_dataclass("Mutable", ["factor"])(1))


@pytest.mark.parametrize("mode", ["central", "replicated"])
def test_one_trace_trains_whichever_variable_is_passed(mode):
    def outcome(decorate):
        first, second, shared = (tf.Variable([value, 2.0]) for value in (1.0, -1.0, 3.0))

        @decorate
        def step(x, w):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((x * w * shared) ** 2)
            w.assign_sub(0.01 * tape.gradient(loss, w))
            return loss

        losses = [step(X, w) for w in (first, second, first, second)]
        return losses, first, second, step.experimental_get_tracing_count()

    assert_close(outcome(towers.function(devices=cpus(2), variable_mode=mode)), outcome(tf.function))


@pytest.mark.parametrize("entry", ["function", "tower_fn"])
def test_the_result_of_a_write_is_an_argument(entry):
    w = tf.Variable([1.0, 1.0])
    step = getattr(towers, entry)(lambda x, scale: {"y": x * scale}, devices=cpus(2))

    @tf.function
    def outer():
        result = step(X, w.assign_add([1.0, 1.0]))
        return getattr(result, "outputs", result)["y"]

    assert_close([outer(), outer()], [2 * X, 3 * X])


def test_a_capture_that_is_looked_up_in_each_call():
    state = {"scale": tf.constant(1.0)}

    def step(x):
        return x * tf.compat.v1.get_default_graph().capture_call_time_value(lambda: state["scale"], tf.TensorSpec([]))

    function = towers.function(step, devices=cpus(2))
    assert_close(function(X), X)
    state["scale"] = tf.constant(3.0)
    assert_close(function(X), 3 * X)


def test_an_input_signature_casts_checks_and_gives_a_concrete_function():
    class Model(tf.Module):
        @towers.function(input_signature=[tf.TensorSpec([None, 2])], devices=cpus(2))
        def centered(self, x):
            return x - tf.reduce_mean(x, 0)

    centered = Model().centered
    for given in (X.astype("float64"), X.tolist(), X[:1], X[:3]):
        assert_close(centered(given), np.float32(given) - np.mean(given, 0))
    assert_close(centered.get_concrete_function()(tf.constant(X)), X - X.mean(0))
    assert centered.experimental_get_tracing_count() == 1
    with pytest.raises(TypeError, match="Binding inputs"):
        centered(normal(2, 3))


def test_autograph_converts_unless_it_is_turned_off():
    def step(x):
        return x if tf.reduce_sum(x) > 0 else -x

    inner = towers.function(step, devices=cpus(2))
    assert_close(towers.function(lambda x: inner(x), devices=cpus(2))(-(X**2)), X**2)
    with pytest.raises(tf.errors.OperatorNotAllowedInGraphError):
        towers.function(step, devices=cpus(2), autograph=False)(X)


def test_jit_compile_is_the_option_xla():
    for jit_compile in (True, False):
        step = towers.function(tf.square, devices=cpus(2), jit_compile=jit_compile)
        assert_close(step(X), X**2)
        assert step.tuning["xla"] is jit_compile
    with pytest.raises(towers.TowersError, match="one option"):
        towers.function(jit_compile=True, xla=False)


def test_an_open_trace_runs_shapes_that_a_branch_not_taken_could_not(caplog):
    def step(x):
        return tf.cond(tf.shape(x)[1] > 3, lambda: x[:, 3] - tf.reduce_mean(x), lambda: x[:, 0] - tf.reduce_mean(x))

    plain, actual = both(step, input_signature=[tf.TensorSpec([None, None])])
    with caplog.at_level(logging.INFO, "absl"):
        for width in (2, 5, 2):
            assert_close(actual(normal(4, width)), plain(normal(4, width)))
    assert caplog.text.count("keeps its lengths open") == 1


@pytest.mark.parametrize("entry", ["function", "tower_fn"])
def test_many_shapes_warn_once_and_name_the_cure(entry, caplog):
    for reduce_retracing, warnings in [(True, 0), (False, 1)]:
        step = getattr(towers, entry)(tf.square, devices=cpus(2), reduce_retracing=reduce_retracing)
        with caplog.at_level(logging.WARNING):
            for length in range(1, 10):
                step(normal(2, length))
        assert caplog.text.count("reduce_retracing=True") == warnings


def test_report_and_verify_open_no_length():
    shapes = []
    step = towers.function(lambda x: shapes.append(x.shape[0]) or x * 2, devices=cpus(2), reduce_retracing=True)
    assert step.report(X[:2]).share == 1 and step.verify(X[:3]).ok
    step(X)
    assert shapes[-1] == 6
