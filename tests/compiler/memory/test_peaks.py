"""The predicted peak, against sums worked out on paper and against TensorFlow's allocator."""

import pytest
import tensorflow as tf

import towers
from tests.support.running_gpus import on_gpus
from tests.support.sized_models import NAMES, measured_peaks, sized
from towers.compiler.memory.peaks import predict_peaks

DEVICE, BLOCK = "/cpu:1", 64 * 64 * 4


def blocks_held(compute):
    """`compute` gets a square from the host, and its result is summed."""
    total = tf.Variable(0.0)

    def run(x):
        with tf.device(DEVICE):
            result = tf.reduce_sum(compute(tf.identity(x)))
        total.assign(result)

    [peak] = predict_peaks(run, [tf.TensorSpec([64, 64])], [DEVICE])
    return round(peak.activations / BLOCK)


def squared(x, times=1):
    for _ in range(times):
        x = x @ x
    return x


def with_gradient(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = squared(x, 10)
    return tape.gradient(y, x, y)


def test_a_tensor_is_freed_after_its_last_reader():
    assert blocks_held(lambda x: squared(x, 10)) == 2


def test_views_and_work_in_place_take_nothing():
    assert blocks_held(lambda x: tf.tanh(tf.reshape(x, [32, 128])) + 1) == 1


def test_work_that_nothing_needs_takes_nothing():
    assert blocks_held(lambda x: [tf.tile(x, [9, 1]), x][1]) == 1


def test_a_backward_pass_keeps_the_activations():
    assert 11 <= blocks_held(with_gradient) <= 13


def test_a_function_and_a_branch_are_inlined():
    inner = tf.function(lambda x: tf.tile(x, [3, 1]))
    assert blocks_held(lambda x: tf.cond(x[0, 0] > 0, lambda: inner(x) * 2, lambda: tf.zeros([192, 64]))) == 4


def test_a_loop_keeps_each_iterations_activations_for_the_backward_pass():
    def scanned(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.scan(lambda state, row: tf.tanh(state + row), x, x)[-1]
        return tape.gradient(y, x)

    assert 64 <= blocks_held(scanned) <= 5 * 64


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["central", "replicated", "sharded"])
@pytest.mark.parametrize("name", NAMES)
@on_gpus
def test_the_plan_is_within_15_percent_of_the_allocator(name, mode):
    settings = sized(name, step={"variable_mode": mode})
    predicted = [use.peak for use in towers.plan(config=settings, gpus=4).memory]
    assert max(predicted) == pytest.approx(max(measured_peaks(settings)), rel=0.15, abs=1 << 18)
