"""Python that a step calls finds the variables as it would on one device."""

import time

import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.reference import cpus
from tests.support.twins import same_as_tf_function

ONES = np.ones(6, "f")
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


def late(function):
    """Gives an op that wrongly runs beside it the time to come first."""
    return lambda *args: (time.sleep(0.02), function(*args))[1]


def slowly(value):
    return value + 0 * tf.reduce_sum(tf.linalg.expm(tf.zeros([100, 100]) * value))


def read_after_write(v, x, call=tf.numpy_function):
    with tf.control_dependencies([v.assign_add(slowly(tf.reduce_sum(x)))]):
        return call(lambda: v.numpy(), [], tf.float32)


def write_after_read(v, x):
    seen = tf.numpy_function(late(lambda: v.numpy()), [], tf.float32)
    with tf.control_dependencies([seen]):
        v.assign_add(tf.reduce_sum(x))
    return seen


def python_writes_after_read(v, x):
    before = x * v
    with tf.control_dependencies([before]):
        new = tf.numpy_function(lambda: v.assign_add(1.0).numpy(), [], tf.float32)
    return before * tf.ensure_shape(new, [])


def read_after_python_writes(v, x):
    new = tf.numpy_function(late(lambda: v.assign_add(1.0).numpy()), [], tf.float32)
    with tf.control_dependencies([new + 1]):
        return x * v


def in_a_loop(v, x):
    total = 0.0
    for _ in tf.range(2):
        total += tf.ensure_shape(read_after_write(v, x + 0 * tf.random.normal([6])), [])
    return total


def in_a_branch(v, x):
    with tf.control_dependencies([v.assign_add(slowly(tf.reduce_sum(x)))]):
        return tf.cond(x[0] > 0, lambda: tf.numpy_function(lambda: v.numpy(), [], tf.float32), lambda: 0.0)


STEPS = {
    "numpy_function": read_after_write,
    "py_function": lambda v, x: read_after_write(v, x, tf.py_function),
    "stateless": lambda v, x: read_after_write(v, x, lambda *args: tf.numpy_function(*args, stateful=False)),
    **{
        step.__name__: step
        for step in (write_after_read, python_writes_after_read, read_after_python_writes, in_a_loop, in_a_branch)
    },
}


@pytest.mark.quick(3)
@OPTIONS
@pytest.mark.parametrize("name", STEPS)
def test_function_keeps_the_order(name, options):
    def make():
        variable = tf.Variable(1.0)
        return lambda x: STEPS[name](variable, x), lambda: [variable]

    same_as_tf_function(make, [(ONES,)] * 3, **options)


@OPTIONS
def test_tower_fn_writes_after_python_has_read(options):
    variable, seen = tf.Variable(0.0), []

    @towers.tower_fn(devices=cpus(2), **options)
    def function(x):
        with tf.control_dependencies([tf.numpy_function(late(lambda: seen.append(variable.numpy())), [], [])]):
            variable.assign_add(tf.reduce_sum(x))
        return x

    function(ONES)
    assert set(seen) == {0} and variable == 6


@pytest.mark.parametrize("step", [read_after_write, read_after_python_writes, in_a_branch])
def test_tower_fn_refuses_an_order_that_it_cannot_keep(step):
    variable = tf.Variable(0.0, name="total")
    with pytest.raises(towers.TowersError, match=f"{__file__}.*'total'"):
        towers.tower_fn(lambda x: tf.ensure_shape(tf.reduce_sum(step(variable, x)), []), devices=cpus(2))(ONES)


def test_tower_fn_takes_python_that_is_only_given_a_written_value():
    calls, seen = tf.Variable(0), []

    @towers.tower_fn(devices=cpus(2))
    def function(x):
        with tf.control_dependencies([count := calls.assign_add(1)]):
            x = tf.identity(x)
        tf.numpy_function(lambda count, examples: seen.append(count), [count, x], [])
        return x

    function(ONES)
    assert seen == [1, 1]
