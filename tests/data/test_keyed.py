import gc

import keras
import numpy as np
import pytest
import tensorflow as tf

from towers.data.keyed import call_keyed

IMAGE = np.arange(192, dtype="float32").reshape(8, 8, 3)
NOISE, GENERATOR = keras.layers.GaussianNoise(0.5), tf.random.Generator.from_seed(1)
DRAWS = {
    "uniform": lambda: tf.random.uniform([8]),
    "integers": lambda: tf.random.uniform([8], 0, 100, tf.int32),
    "normal": lambda: tf.random.normal([8]),
    "truncated": lambda: tf.random.truncated_normal([8]),
    "categorical": lambda: tf.random.categorical(tf.zeros([1, 50]), 8),
    "shuffle": lambda: tf.random.shuffle(tf.range(20)),
    "box": lambda: tf.image.sample_distorted_bounding_box([99, 99, 3], [[[0.0, 0, 1, 1]]])[2],
    "gamma": lambda: tf.random.gamma([8], 2.0),
    "loop": lambda: tf.map_fn(lambda _: tf.random.uniform([]), tf.zeros(5)),
    "keras layer": lambda: NOISE(tf.zeros([8]), training=True),
    "generator": lambda: GENERATOR.normal([8]),
    "hue": lambda: tf.image.random_hue(IMAGE, 0.4),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_depends_only_on_the_key_and_its_place(name):
    draw = DRAWS[name]

    @tf.function(autograph=False)
    def twice(key):
        return call_keyed(key, lambda: tf.stack([draw(), draw()]))

    tf.random.set_seed(None)
    first, again, other = (twice(tf.constant(key, tf.int64)).numpy() for key in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other) and not np.array_equal(first[0], first[1])


def keyed(fn, keys):
    function = tf.function(lambda key: call_keyed(key, fn), autograph=False)
    return np.array([function(tf.constant(key, tf.int64)) for key in keys])


def test_a_loop_draws_anew_in_each_iteration():
    assert len(np.unique(keyed(DRAWS["loop"], [1]))) == 5


def test_an_image_and_its_mask_get_the_same_flip():
    layers = [keras.layers.RandomFlip(seed=seed) for seed in (1, 1, 2)]

    def flipped():
        return tf.stack(
            [*(tf.image.random_flip_left_right(IMAGE, seed) for seed in (1, 1, 2)), *(f(IMAGE) for f in layers)]
        )

    draws = keyed(flipped, range(12))
    for image, mask, other in (draws[:, :3].swapaxes(0, 1), draws[:, 3:].swapaxes(0, 1)):
        assert np.array_equal(image, mask) and not np.array_equal(image, other)
        assert len(np.unique(image, axis=0)) > 1


def test_a_draw_inside_a_branch_does_not_follow_its_condition():
    def draw():
        return tf.random.uniform([], seed=1) if tf.random.uniform([], seed=1) < 0.5 else 0.0

    assert keyed(draw, range(40)).max() > 0.5


def test_a_python_function_outlives_the_trace_that_it_was_copied_from():
    def noisy():
        return tf.numpy_function(np.negative, [tf.random.uniform([])], tf.float32)

    function = tf.function(lambda key: call_keyed(key, noisy)).get_concrete_function(key := tf.constant(1, tf.int64))
    gc.collect()
    assert -1 < function(key) < 0
