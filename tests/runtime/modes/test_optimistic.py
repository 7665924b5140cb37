"""Replicated towers start before their copies are known to be current, and start again if they were not."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import towers
from tests.support.counting import work_on
from tests.support.entry_points import built, plain_step, state_of, step_through
from tests.support.reference import assert_close, assert_replicas_equal, cpus
from tests.support.running_gpus import GPUS, on_gpus, take_traffic
from tests.support.twins import normal
from towers.compiler.scheduling.schedule import Schedule

HOST, *DEVICES = cpus(3)
WIDTH = 96
X, Y = normal(8, WIDTH), normal(8, WIDTH, seed=1)
slow = pytest.mark.slow


def network():
    frozen = layers.Dense(WIDTH, trainable=False)
    return keras.Sequential([keras.Input((WIDTH,)), frozen, layers.Dense(WIDTH), layers.BatchNormalization()])


def momentum():
    return keras.optimizers.SGD(0.1, 0.9)


def assert_every_change_is_seen(step, model, optimizer):
    twin = built(network, momentum, "/cpu:0")
    plain = plain_step(*twin)
    changes = [
        lambda model, optimizer: None,
        lambda model, optimizer: model.layers[1].kernel.assign(normal(WIDTH, WIDTH) / 9),
        lambda model, optimizer: None,
        lambda model, optimizer: model.layers[0].kernel.assign(normal(WIDTH, WIDTH, seed=1) / 9),
        lambda model, optimizer: optimizer.momentums[0].assign(normal(WIDTH, WIDTH, seed=2) / 99),
        lambda model, optimizer: None,
    ]
    for change in changes:
        change(model, optimizer), change(*twin)
        assert_close(step(X, Y), plain(X, Y), 1e-4)
    assert_close(state_of(model, optimizer), state_of(*twin), 1e-4)
    assert assert_replicas_equal([*model.weights, *optimizer.variables])


@pytest.mark.parametrize("entry_point", ["function", pytest.param("tower_fn", marks=slow)])
def test_no_tower_waits_for_the_host_and_none_uses_a_stale_weight(as_gpu, entry_point):
    model, optimizer = built(network, momentum, DEVICES[0])
    step = step_through(entry_point, model, optimizer, DEVICES, xla="auto", batch_norm="sync")
    assert_every_change_is_seen(step, model, optimizer)
    assert work_on(DEVICES[0], step, X, Y).waits == 0


def test_a_step_that_could_fail_on_stale_weights_checks_them_first(as_gpu):
    def loss(model, x, y):
        return tf.reduce_mean(tf.square(tf.debugging.check_numerics(model(x), "not finite") - y))

    model, optimizer = built(network, momentum, DEVICES[0])
    step, weights = step_through("function", model, optimizer, DEVICES, loss, xla="auto"), model.get_weights()
    first = step(X, Y)
    model.set_weights([np.nan * weight for weight in weights])
    with pytest.raises(tf.errors.InvalidArgumentError, match="not finite"):
        step(X, Y)
    model.set_weights(weights)
    assert_close(step(X, Y), first)
    assert work_on(DEVICES[0], step, X, Y).waits > 0


def test_a_loop_inside_a_branch_might_not_end_on_stale_weights(as_gpu):
    with tf.device(DEVICES[0]):
        w = tf.Variable(tf.ones([WIDTH, WIDTH]))

    def losses(x):
        def halved():
            return tf.while_loop(lambda y: ~tf.reduce_all(y < 1), lambda y: [y / 2], [tf.stop_gradient(x @ w)])[0]

        return tf.reduce_mean((x @ w) * tf.stop_gradient(tf.cond(x[0, 0] > 0, halved, lambda: x)), 1)

    step, optimizer = towers.tower_fn(losses, devices=DEVICES), momentum()
    step.step(optimizer, X)
    assert work_on(DEVICES[0], lambda x: step.step(optimizer, x).loss, X).waits > 0


@on_gpus
def test_on_gpus_a_second_attempt_that_is_not_needed_moves_nothing():
    """The simulated GPUs have no XLA, without which a step would check its copies first."""
    moved = []
    for is_optimistic in (False, True):
        with mock.patch.object(Schedule, "can_be_redone", is_optimistic):
            model, optimizer = built(network, momentum, GPUS[0])
            assert_every_change_is_seen(step := step_through("function", model, optimizer, GPUS), model, optimizer)
        take_traffic()
        step(X, Y)
        moved.append({name: sum(gpu.bytes for gpu in gpus) for name, gpus in take_traffic().items()})
    assert moved[1] == pytest.approx(moved[0], abs=256), moved
