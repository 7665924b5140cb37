"""`xla: auto` is settled by a trial that leaves no trace."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.reference import assert_close, cpus
from towers.step.tuning import trial
from towers.step.tuning.choice import Tuning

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
    function = towers.tower_fn(lambda x: tf.nn.dropout(model(x, training=True), 0.5), devices=cpus(2))
    before = [variable.numpy() for variable in model.variables]
    assert not is_compiled(function, X)

    function.prepare(optimizer, X)

    assert (len(tried), function.tuning) == (3, {"xla": True, "packed": False})
    assert_close(model.variables, before, tolerance=0)
    assert not any(np.any(variable) for variable in [function.calls, optimizer.iterations, *optimizer.variables[2:]])
    assert is_compiled(function, X[:2])


def test_what_xla_cannot_compile_runs_without_it(tried):
    w = tf.Variable(1.0)
    function = towers.tower_fn(
        lambda x: w * tf.math.zero_fraction(tf.histogram_fixed_width(x, [0.0, 2.0], 4)), devices=cpus(2)
    )
    assert function.gradients(X).loss == 0.75
    assert (len(tried), function.tuning["xla"]) == (2, False)


@pytest.mark.parametrize("case", ["given", "forced", "prints", "convolution"])
def test_there_is_no_trial_where_the_choice_is_known(tried, case, capfd):
    w = tf.Variable(tf.ones([1, 4, 1]))

    @towers.tower_fn(devices=cpus(1), xla=False if case == "forced" else "auto")
    def function(x):
        if case == "prints":
            tf.print("once")
        return tf.nn.conv1d(x, w, 1, "SAME") if case == "convolution" else x @ w

    if case == "given":
        function.tuning = {"xla": False}
    function.gradients(X)

    assert (tried, Tuning(**function.tuning)) == ([], Tuning())
    assert capfd.readouterr().err.count("once") == (case == "prints")
