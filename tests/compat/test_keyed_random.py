import numpy as np
import pytest
import tensorflow as tf

from towers.compat.keyed_random import keyed_random

IMAGE = np.arange(192, dtype="float32").reshape(8, 8, 3)
DRAWS = {
    "uniform": lambda: tf.random.uniform([8]),
    "integers": lambda: tf.random.uniform([8], 0, 100, tf.int32),
    "normal": lambda: tf.random.normal([8], seed=3),
    "truncated": lambda: tf.random.truncated_normal([8]),
    "categorical": lambda: tf.random.categorical(tf.zeros([1, 50]), 8),
    "shuffle": lambda: tf.random.shuffle(tf.range(20)),
    "box": lambda: tf.image.sample_distorted_bounding_box([99, 99, 3], [[[0.0, 0, 1, 1]]])[2],
    "hue": lambda: tf.image.random_hue(IMAGE, 0.4),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_depends_only_on_the_key_and_its_place(name):
    @tf.function(autograph=False)
    def twice(key):
        with keyed_random(key):
            return tf.stack([DRAWS[name](), DRAWS[name]()])

    first, again, other = (twice(tf.constant(key, tf.int64)).numpy() for key in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other) and not np.array_equal(first[0], first[1])


def test_a_loop_still_draws_anew_on_each_turn():
    @tf.function(autograph=False)
    def draws(key):
        with keyed_random(key):
            return tf.map_fn(lambda _: tf.random.uniform([]), tf.zeros(5))

    assert len(set(draws(tf.constant(1, tf.int64)).numpy())) == 5


def test_tensorflow_still_needs_it():
    draw = tf.function(lambda: tf.random.uniform([8], seed=1), autograph=False)
    assert not np.array_equal(draw(), draw())
