import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.reference import assert_close


def average(*gradients, weights=None):
    variable, other = tf.Variable(0.0), tf.Variable(0.0)
    tower_grads = [[(gradient, variable), (tf.constant(0.0), other)] for gradient in gradients]
    return towers.average_gradients(tower_grads, weights)[0][0]


def rows(indices, values):
    return tf.IndexedSlices(tf.constant(values, tf.float32), tf.constant(indices), tf.constant([4]))


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_equals_the_dense_weighted_mean(seed):
    random = np.random.default_rng(seed)
    count = random.integers(1, 6)
    weights = random.integers(0, 4, count) + np.eye(count)[0]
    kinds = [
        lambda: tf.constant(random.random(4), tf.float32),
        lambda: rows(random.integers(0, 4, 3), random.random(3)),
    ]
    gradients = [
        kinds[random.integers(seed % 2, 2)]() if n == 0 or random.random() < 0.8 else None for n in range(count)
    ]
    dense = [np.zeros(4) if gradient is None else tf.convert_to_tensor(gradient).numpy() for gradient in gradients]

    assert_close(average(*gradients, weights=weights), np.average(dense, 0, weights))


def test_none_counts_as_zero_unless_all_are():
    assert average(tf.constant(4.0), None) == 2
    assert average(None, None) is None


def test_sparse_rows_stay_sparse_and_are_summed():
    mean = average(rows([0, 1, 1], [2, 2, 2]), rows([1, 3], [2, 2]))
    assert dict(zip(mean.indices.numpy(), mean.values.numpy(), strict=True)) == {0: 1, 1: 3, 3: 1}


def test_weight_zero_hides_nan():
    def mean(weights):
        return average_of(tf.constant(np.nan), tf.constant(3.0), weights)

    variable = tf.Variable(0.0)

    def average_of(one, other, weights):
        return towers.average_gradients([[(one, variable)], [(other, variable)]], weights)[0][0]

    assert mean([0, 2]) == tf.function(mean)(tf.constant([0, 2])) == 3


def test_the_mean_is_taken_on_the_variables_device():
    with tf.device("/cpu:3"):
        variable = tf.Variable(0.0)
    [(mean, _)] = towers.average_gradients([[(tf.constant(1.0), variable)]] * 2)
    assert mean.device == variable.device


ONE, A, B = tf.constant(1.0), tf.Variable(0.0, name="a"), tf.Variable(0.0, name="b")


@pytest.mark.parametrize(
    ("tower_grads", "weights", "message"),
    [
        ([], None, "no towers"),
        ([[ONE]], None, "pairs"),
        ([[(ONE, A)], []], None, "Tower 1 has 0 gradients"),
        ([[(ONE, A)], [(ONE, B)]], None, "Tower 1 has variable 'b' where tower 0 has another, 'a'"),
        ([[(None, A)]], None, r"no gradient for any variable \(a\)"),
        ([[(ONE, A)]], [1, 2], "2 weights for 1 towers"),
        ([[(ONE, A)]], [-1], "0 or more"),
    ],
)
def test_bad_input(tower_grads, weights, message):
    with pytest.raises(towers.TowersError, match=message):
        towers.average_gradients(tower_grads, weights)
