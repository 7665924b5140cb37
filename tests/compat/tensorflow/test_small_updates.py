"""An eager step's update of small variables on a CPU is mapped over one element or none. Every other is a branch."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.reference import cpus
from towers.compat.tensorflow.handles import for_eager_calls_only

FINITE, NOT_FINITE = tf.ones([4]), tf.constant([1, 1, 1, np.nan])


def training(size=3, second_device="/cpu:0", **options):
    with tf.device("/cpu:0"):
        first, optimizer, steps = tf.Variable(tf.zeros(size)), keras.optimizers.SGD(1.0), tf.Variable(0)
    with tf.device(second_device):
        second = tf.Variable(0.0)
    function = towers.tower_fn(lambda x: x * (first[0] + second), devices=cpus(2), xla=False, **options)

    def state():
        return [float(value) for value in (first[0], second, optimizer.iterations.value, steps)]

    return lambda x: function.step(optimizer, x, global_step=steps).skipped, state


@pytest.mark.parametrize(
    ("settings", "is_mapped"),
    [
        ({}, True),
        ({"size": 1 << 20}, False),
        ({"second_device": "/cpu:1"}, False),
        ({"variable_mode": "replicated"}, False),
    ],
    ids=str,
)
def test_a_step_updates_once_and_a_skipped_one_not_at_all(settings, is_mapped):
    step, state = training(**settings)
    assert [bool(step(x)) for x in (FINITE, NOT_FINITE, FINITE)] == [False, True, False]
    assert state() == [-2, -2, 2, 2]
    assert ("update/MapDefun" in {op.name for op in towers.trace_placement(step, FINITE).ops}) == is_mapped


def test_a_loop_whose_results_nothing_reads_still_trains():
    step, state = training()
    step(FINITE)

    @tf.function
    def loop():
        for_eager_calls_only()
        for _ in tf.range(3):
            step(FINITE)

    loop()
    assert state() == [-4, -4, 4, 4]


def test_grappler_may_strip_assertions():
    step, state = training()
    tf.config.optimizer.set_experimental_options({"debug_stripper": True})
    try:
        step(FINITE)
    finally:
        tf.config.optimizer.set_experimental_options({"debug_stripper": False})
    assert state() == [-1, -1, 1, 1]


def test_a_caller_can_compile_a_step_that_it_has_traced_before():
    step, state = training()
    traced = tf.function(step)
    traced(FINITE)
    compiled = tf.function(lambda x: traced(x), jit_compile=True)
    assert [bool(compiled(x)) for x in (FINITE, NOT_FINITE)] == [False, True]
    assert state() == [-2, -2, 2, 2]


def test_map_defun_still_passes_for_pure():
    assert not tf.function(lambda: None).get_concrete_function().graph.op_def_for_type("MapDefun").is_stateful
