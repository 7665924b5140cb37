"""Where towers cannot give the right result, the error says whose fault that is."""

import pytest
import tensorflow as tf

import towers
from tests.support.reference import assert_close, cpus
from towers.compiler.rules import registry
from towers.compiler.xla import stages

ONES = tf.ones([6, 1])


def fail(*_):
    raise KeyError("value/3")


def test_a_bug_in_an_ops_rule_names_the_op_and_its_line(monkeypatch):
    def step(x):
        return tf.cumsum(x, 1)

    monkeypatch.setitem(registry.RULES, "Cumsum", fail)
    where = f"Cumsum at {__file__}:{step.__code__.co_firstlineno + 1}"
    for attempt in (towers.function(step, devices=cpus(2)), towers.function(step, devices=cpus(2)).report):
        with pytest.raises(towers.TowersError, match=rf"{where}.*towers' fault.*KeyError\('value/3'\)"):
            attempt(ONES)


@pytest.mark.parametrize("entry", [towers.function, towers.tower_fn])
def test_a_bug_anywhere_else_names_a_line_of_the_users(monkeypatch, entry):
    monkeypatch.setattr(stages, "_without_aliases", fail)
    with pytest.raises(towers.TowersError, match=rf"{__file__}:\d+\. This is towers' fault"):
        entry(lambda x: tf.square(x), devices=cpus(2))(ONES)


@pytest.mark.parametrize("entry", [towers.function, towers.tower_fn])
def test_the_users_own_error_stays_as_it_is(entry):
    with pytest.raises(KeyError, match="missing"):
        entry(lambda x: {}["missing"], devices=cpus(2))(ONES)


def test_a_tape_around_a_function_that_was_traced_without_one_is_refused():
    w = tf.Variable(1.0)
    step = towers.function(lambda x: tf.reduce_sum(x * w * tf.stop_gradient(x * w)), devices=cpus(2))
    outer = tf.function(lambda x: step(x))
    assert outer(ONES) == 6
    with pytest.raises(towers.TowersError, match="gradient inside the step"), tf.GradientTape():
        outer(ONES)
    with tf.GradientTape() as tape:
        loss = step(ONES)
    assert_close(tape.gradient(loss, w), 6)


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("entry", [towers.function, towers.tower_fn])
def test_symbolic_gradients_through_a_step_are_refused(entry, is_open):
    @tf.custom_gradient
    def reversed_gradient(x):
        return tf.identity(x), tf.negative

    w = tf.Variable(1.0)
    step = entry(lambda x: tf.reduce_mean(reversed_gradient(x * w)), devices=cpus(2))

    def gradient(x):
        result = step(x)
        return tf.gradients(getattr(result, "loss", result), w)

    with pytest.raises(towers.TowersError, match="gradient inside the step"):
        tf.function(gradient, [tf.TensorSpec([None if is_open else 6, 1])])(ONES)
