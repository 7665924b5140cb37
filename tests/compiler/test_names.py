"""No name of the user's means anything to towers."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.reference import assert_close, cpus
from tests.support.twins import normal, same_as_tf_function

SCOPES = ["value", "variable", "input", "capture", "argument", "gradient", "op"]
BATCHES = [(normal(7, 3, seed=seed),) for seed in range(2)]
OPTIONS = pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            pytest.param(options, marks=pytest.mark.slow)
            for options in ({"variable_mode": "replicated"}, {"micro_batches": 2}, {"xla": True})
        ),
    ],
    ids=str,
)


class Model:
    """Its ops, captures and variables have the names that the passes use, and `centre` looks across the batch."""

    def __init__(self, centre):
        self.centre, self.shift = centre, tf.constant(normal(3, 200))
        self.weights = [keras.Variable(1 + normal(3) / 9, name=f"{scope}@0 x") for scope in SCOPES]
        self.counts = [tf.Variable([0, 0], name=name) for name in ("StateVariable", "seed_generator_state_count")]

    def __call__(self, x):
        for scope, weight in zip(SCOPES, self.weights, strict=True):
            with tf.name_scope(f"{scope}/"), tf.name_scope("0"):
                x = tf.multiply(x + self.shift[:, 0], weight, name="size")
                x = tf.tanh(x - self.centre(x))
        for count in self.counts:
            count.assign_add(tf.fill([2], tf.shape(x)[0]))
        return x**2


@OPTIONS
def test_function(options, monkeypatch):
    monkeypatch.setattr("towers.runtime.step_builder.MAX_PHASES_WITH_MICRO_BATCHES", 99)

    def make():
        model, optimizer = Model(lambda x: tf.reduce_mean(x, 0)), keras.optimizers.SGD(0.1)

        def step(value):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(value))
            optimizer.apply(tape.gradient(loss, model.weights), model.weights)
            return {"value/0": loss, "x@0": value}

        return step, lambda: [*model.weights, *model.counts]

    same_as_tf_function(make, BATCHES, devices=cpus(2), **options)


@OPTIONS
def test_tower_fn(options):
    ours, plain = (Model(lambda x: 0.1) for _ in range(2))
    function = towers.tower_fn(
        lambda input: {"loss": ours(input), "gradient/0": input}, devices=cpus(2), **{"xla": False} | options
    )
    optimizer = keras.optimizers.SGD(0.1, name="value")
    for (x,) in BATCHES:
        np.testing.assert_array_equal(function.step(optimizer, x).outputs["gradient/0"], x)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(plain(tf.constant(x)))
        keras.optimizers.SGD(0.1).apply(tape.gradient(loss, plain.weights), plain.weights)
    assert_close(ours.weights, plain.weights)
    assert_close(ours.counts, plain.counts)
