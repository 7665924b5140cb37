"""`xla: auto` is a rule, and `xla: measure` a trial that leaves no trace."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.gpu_compiler import recorded_programs
from tests.support.reference import assert_close, cpus
from towers.compat.tensorflow import xla
from towers.compiler.xla import kernels
from towers.core.options import StepOptions
from towers.runtime.tuning import trial
from towers.runtime.tuning.choice import Tuning

X = np.ones((4, 4, 4), "f")


@pytest.fixture
def tried(monkeypatch):
    """Runs the trial's candidates, and reports that the last one is the fastest."""
    programs, timer = [], trial._timer

    def rigged(program, *args):
        programs.append(program)
        run, place = timer(program, *args), len(programs)
        return lambda: 0 * run() + 1 / place

    monkeypatch.setattr(trial, "_timer", rigged)
    return programs


def is_compiled(function, *args):
    graph = tf.function(lambda: function(*args).loss).get_concrete_function().graph
    return any(each.attr["_XlaMustCompile"].b for each in graph.as_graph_def().library.function)


def test_the_trial_changes_no_state_and_its_choice_holds_in_a_callers_graph(tried):
    layers = [keras.layers.Dense(4096), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]
    model, optimizer = keras.Sequential([keras.Input((4, 4)), *layers]), keras.optimizers.Adam()
    function = towers.tower_fn(lambda x: tf.nn.dropout(model(x, training=True), 0.5), devices=cpus(2), xla="measure")
    before = [variable.numpy() for variable in model.variables]
    assert not is_compiled(function, X)

    function.prepare(optimizer, X)

    assert (len(tried), function.tuning) == (3, {"xla": True, "packed": False})
    assert_close(model.variables, before, tolerance=0)
    assert not any(np.any(variable) for variable in [function.calls, optimizer.iterations, *optimizer.variables[2:]])
    assert is_compiled(function, X[:2])


@pytest.mark.parametrize("entry_point", [towers.tower_fn, towers.function])
def test_what_xla_cannot_compile_is_left_out_of_a_later_trace(entry_point, caplog):
    kernels._log.cache_clear()
    w = tf.Variable(2.0)

    def loss(x, odd):
        if odd:
            x = tf.boolean_mask(tf.image.resize(x[..., None], (4, 4), "area")[..., 0], x > 0)
        return {"loss": tf.reduce_mean(w * x)}

    function = entry_point(loss, devices=cpus(2))
    function.tuning = {"xla": True}
    for odd in (False, True):
        result = function(X, odd=odd)
        assert_close(result["loss"] if entry_point is towers.function else result.loss, 2)
        assert (f"XLA cannot compile the ResizeArea at {__file__}" in caplog.text) == odd


@pytest.mark.parametrize(
    ("devices", "gpus_compile", "expected"),
    [
        (["/cpu:0", "/cpu:1"], True, Tuning(xla=False, packed=False)),
        (["/gpu:0", "/gpu:1"], True, Tuning(xla=True, packed=True)),
        (["/gpu:0", "/gpu:1"], False, Tuning(xla=False, packed=True)),
        (["/gpu:0", "/cpu:0"], True, Tuning(xla=False, packed=True)),
        (["/job:worker/task:0/gpu:0"], True, Tuning(xla=False, packed=True)),
    ],
)
def test_the_rule(devices, gpus_compile, expected, monkeypatch):
    monkeypatch.setattr(xla, "works_on", lambda _: gpus_compile)
    assert Tuning.by_rule(devices) == expected
    assert not expected.within(StepOptions(), may_compile=False).xla


def test_two_runs_at_the_defaults_agree_bit_for_bit_whatever_the_clock_says(tried):
    def trained():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.layers.Dense(4096), keras.layers.Dropout(0.5), keras.layers.Dense(1)])
        towers.parallelize(model, cpus(3)).compile("adam", "mse")
        model.fit(X, X[..., :1], epochs=3, verbose=0)
        return model.get_weights()

    assert_close(trained(), trained(), tolerance=0)
    assert not tried


@pytest.mark.parametrize("case", ["rule", "given", "forced", "prints", "convolution"])
def test_there_is_no_trial_where_the_choice_is_known(tried, case, capfd):
    w = tf.Variable(tf.ones([1, 4, 1]))

    @towers.tower_fn(devices=cpus(1), xla=False if case == "forced" else "auto" if case == "rule" else "measure")
    def function(x):
        if case == "prints":
            tf.print("once")
        return tf.nn.conv1d(x, w, 1, "SAME") if case == "convolution" else x @ w

    if case == "given":
        function.tuning = {"xla": False, "packed": False}
    function.gradients(X)

    assert (tried, Tuning(**function.tuning)) == ([], Tuning(xla=False, packed=False))
    assert capfd.readouterr().err.count("once") == (case == "prints")


@pytest.mark.parametrize("option", ["auto", "measure", True])
@pytest.mark.parametrize("decorate", [towers.tower_fn, towers.function])
def test_a_layer_that_does_not_support_jit_is_compiled_only_on_request(decorate, option, as_gpu):
    model = keras.Sequential([keras.Input((4, 4)), keras.layers.Dense(2, kernel_initializer="ones")])
    model.layers[0].supports_jit = False
    function = decorate(lambda x: {"loss": tf.reduce_mean(model(x))}, devices=cpus(2), xla=option)
    with recorded_programs() as programs:
        result = function(X)
    assert_close(result["loss"] if decorate is towers.function else result.loss, 4)
    assert bool(programs) == function.tuning["xla"] == (option is True)
