"""A function that finds its variables by name behaves as one that is passed their handles."""

import gc

import keras
import pytest
import tensorflow as tf

import towers
from tests.support.reference import cpus
from towers.compat.tensorflow.handles import eager_function


def passed(function):
    return len(function.args[0].keywords["captures"])


def test_variables_of_one_name_stay_apart_on_their_devices():
    variables = []
    for number, device in enumerate(["/cpu:0", "/cpu:0", "/cpu:1"]):
        with tf.device(device):
            variables.append(tf.Variable(float(number), name="same"))
    function = eager_function(lambda step: [variable.assign_add(step) for variable in variables], [tf.TensorSpec([])])
    variables[1].assign(10.0)

    assert [float(value) for value in function([tf.constant(0.5)])] == [0.5, 10.5, 2.5]
    assert [float(variable) for variable in variables] == [0.5, 10.5, 2.5]
    assert passed(function) == 0


@pytest.mark.parametrize("name", ['a", device="b', "größe", "back\\slash", "two words"])
def test_any_name(name):
    variable = tf.Variable(1.0, name=name)
    assert float(eager_function(lambda: variable.assign_add(1.0), [])([])) == float(variable) == 2.0


def test_reads_and_writes_keep_their_order_through_branches_and_loops():
    variable = tf.Variable(1.0)

    def body():
        before = variable.read_value()
        tf.cond(before > 0, lambda: variable.assign(variable * 3), variable.read_value)
        tf.while_loop(lambda n: n < 2, lambda n: [n + tf.sign(variable.assign_add(1.0))], [0.0])
        return before, variable.read_value()

    function = eager_function(body, [])
    assert [tuple(map(float, function([]))) for _ in range(2)] == [(1, 5), (5, 17)]
    assert passed(function) == 0


def test_the_function_keeps_its_variables_alive():
    held = [tf.Variable(4.0)]
    function = eager_function(lambda: held[0].read_value(), [])
    held.clear()
    gc.collect()
    assert float(function([])) == 4.0


def test_a_table_is_still_passed():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [7]), -1)
    function = eager_function(table.lookup, [tf.TensorSpec([], tf.int32)])
    assert int(function([tf.constant(1)])) == 7
    assert passed(function) > 0


def test_a_callers_function_orders_a_step_among_its_own_uses_also_after_an_eager_step():
    weight, optimizer, x = tf.Variable(0.0), keras.optimizers.SGD(1.0), tf.ones([2])
    function = towers.tower_fn(lambda x: x * weight, devices=cpus(2), xla=False)
    function.step(optimizer, x)

    @tf.function(autograph=False)
    def around():
        slow = tf.reduce_sum(tf.linalg.inv(tf.eye(300) + 0 * weight))
        weight.assign(slow)
        return function.step(optimizer, x).loss, weight.read_value()

    assert tuple(map(float, around())) == (300, 299)
