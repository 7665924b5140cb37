"""Replicated towers keep equal copies, and know when to refresh them."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.reference import assert_close, cpus
from towers.step.modes.interface import variable_home
from towers.step.options import StepOptions

X = np.ones(4, "f")


def replicated(fn, count=2):
    return towers.tower_fn(fn, devices=cpus(count), variable_mode="replicated", xla=False)


def test_a_new_learning_rate_is_seen_and_an_assign_after_sync():
    w, optimizer = tf.Variable(0.0), keras.optimizers.SGD(1.0)
    function = replicated(lambda x: {"loss": w * x, "w": w * x}, 4)
    function.step(optimizer, X)
    optimizer.learning_rate = 2.0
    function.step(optimizer, X)
    assert_close(function.step(optimizer, X).outputs["w"], -3 * X)

    w.assign(7.0)
    assert_close(function(X).outputs["w"], 7 * X)
    function.sync()
    assert_close(function.step(optimizer, X).outputs["w"], 7 * X)


def test_two_functions_share_the_copies():
    w = tf.Variable(0.0)
    steps = [(replicated(lambda x: {"loss": w * x, "w": w * x}), keras.optimizers.SGD(1.0)) for _ in range(2)]
    assert_close(
        [function.step(optimizer, X).outputs["w"] for function, optimizer in steps * 2], [-n * X for n in range(4)]
    )


def test_a_checkpoint_holds_no_copies_and_restores_on_other_counts(tmp_path):
    def make(count):
        w, optimizer = tf.Variable(0.0), keras.optimizers.SGD(1.0, momentum=0.5)
        function = replicated(lambda x: (w - x) ** 2 / 2, count)
        function.prepare(optimizer, X)
        return function, optimizer, tf.train.Checkpoint(w=w, optimizer=optimizer)

    function, optimizer, saved = make(4)
    function.step(optimizer, X)
    path = saved.write(str(tmp_path / "four"))
    function.step(optimizer, X)
    for count in (1, 3):
        function, optimizer, restored = make(count)
        restored.read(path).assert_consumed()
        function.sync()
        function.step(optimizer, X)
        assert restored.w == saved.w == 1.5


@pytest.mark.parametrize(
    ("options", "devices", "home"),
    [
        ({}, ["/gpu:0", "/gpu:1"], "/cpu:0"),
        ({"variable_mode": "auto"}, ["/gpu:1"], "/gpu:1"),
        ({"variable_mode": "auto"}, ["/cpu:1", "/cpu:2"], "/cpu:0"),
        ({"variable_mode": "auto", "variable_device": "/gpu:1"}, ["/gpu:0", "/gpu:1"], "/gpu:1"),
    ],
)
def test_where_new_variables_go(options, devices, home):
    assert variable_home(StepOptions(**options), devices) == home


def test_spread_variables_are_refused():
    with towers.pin_variables(cpus(2), policy="round_robin"):
        one, other = tf.Variable(1.0), tf.Variable(1.0)
    with pytest.raises(towers.TowersError, match="needs the trained variables on one device"):
        replicated(lambda x: one * other * x).step(keras.optimizers.SGD(), X)
