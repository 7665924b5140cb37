"""Replicated towers keep equal copies, and know when to refresh them."""

import sys
import types

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.reference import assert_close, assert_replicas_equal, cpus
from towers.core.options import StepOptions
from towers.runtime.modes.central import CentralMode
from towers.runtime.modes.interface import variable_home

X = np.ones(4, "f")


def replicated(fn, count=2):
    return towers.tower_fn(fn, devices=cpus(count), variable_mode="replicated", xla=False)


def test_a_new_learning_rate_and_an_assign_are_seen():
    w, optimizer = tf.Variable(0.0), keras.optimizers.SGD(1.0)
    function = replicated(lambda x: {"loss": w * x, "w": w * x}, 4)
    function.step(optimizer, X)
    optimizer.learning_rate = 2.0
    function.step(optimizer, X)
    assert_close(function.step(optimizer, X).outputs["w"], -3 * X)

    w.assign(7.0)
    assert_close(function(X).outputs["w"], 7 * X)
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
        function.step(optimizer, X)
        assert restored.w == saved.w == 1.5


@pytest.mark.parametrize(
    ("options", "devices", "home"),
    [
        ({}, ["/gpu:0", "/gpu:1"], "/gpu:0"),
        ({"variable_device": "/cpu:0"}, ["/gpu:0", "/gpu:1"], "/cpu:0"),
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


def halving():
    w = tf.Variable([1.0, 2.0, 3.0])

    def forward(x):
        w.assign(w * 0.5)
        return w * x

    return forward, [w]


def spectral_norm():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), keras.layers.SpectralNormalization(keras.layers.Dense(3))])
    return lambda x: model(x, training=True), model.weights


@pytest.mark.parametrize("make", [halving, spectral_norm])
def test_a_write_in_the_forward_pass_reaches_every_copy(make):
    (ours, weights), (plain, expected), x = make(), make(), np.random.default_rng(0).normal(size=(7, 3)).astype("f")
    optimizer, plain_optimizer = (keras.optimizers.SGD(0.1, 0.5) for _ in range(2))
    function, trained = replicated(lambda x: (ours(x) - 1) ** 2, 3), [item for item in expected if item.trainable]
    for number in range(20):
        if number % 5 == 4:
            function(x), plain(x)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((plain(x) - 1) ** 2)
        plain_optimizer.apply(tape.gradient(loss, trained), trained)
        assert_close(function.step(optimizer, x).loss, loss)
    assert_close(weights, expected)
    assert assert_replicas_equal(weights) == {"CPU:1", "CPU:2"}


USES = {
    "dense on 4": (cpus(4), lambda w: w + 0),
    "dense on 2": (cpus(2), lambda w: w + 0),
    "dense on 1": (cpus(1), lambda w: w + 0),
    "dense on others": (["/cpu:3", "/cpu:5"], lambda w: w + 0),
    "gathers": (cpus(4), lambda w: tf.gather(w, [0])),
}


@pytest.mark.quick(3)
@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_functions_that_share_a_variable_and_an_optimizer_see_each_others_updates(seed, in_function):
    """In any order, and also where the first was built before the second had made its copies."""
    random, w, optimizer = np.random.default_rng(seed), tf.Variable([0.0]), keras.optimizers.SGD(1.0, momentum=0.5)

    def step_of(devices, read):
        function = towers.tower_fn(
            lambda x: {"loss": read(w) * x, "w": read(w) * x}, devices=devices, variable_mode="replicated", xla=False
        )
        step = lambda: function.step(optimizer, X).outputs["w"]  # noqa: E731
        return tf.function(step, autograph=False) if in_function else step

    steps = [step_of(*USES[name]) for name in random.choice(list(USES), 3, replace=False)]
    expected = velocity = 0.0
    for step in random.choice(steps, 10):
        assert_close(step(), expected * X)
        velocity = 0.5 * velocity - 1
        expected += velocity


def test_a_new_mode_is_one_file_and_its_name(monkeypatch):
    class HalvingMode(CentralMode):
        def reduce(self, io, towers, workers, values, replicas):
            super().reduce(io, towers, workers, values, replicas)
            values |= {bucket.value: values[bucket.value] / 2 for bucket in io.buckets if bucket.is_gradient}

    monkeypatch.setitem(sys.modules, "towers.runtime.modes.halving", types.SimpleNamespace(HalvingMode=HalvingMode))
    monkeypatch.setattr(StepOptions, "mode_on", lambda *_: "halving")
    w = tf.Variable(0.0)
    towers.tower_fn(lambda x: w * x, devices=cpus(2), xla=False).step(keras.optimizers.SGD(1.0), X)
    assert w == -0.5
