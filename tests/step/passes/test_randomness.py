"""Every tower, micro-batch and call draws its own numbers, and a seed repeats them."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.reference import cpus

ONES = np.ones((4, 64), "f")


def in_a_loop(x):
    return tf.map_fn(lambda row: tf.nn.dropout(row, 0.5, seed=1), x)


def in_a_branch(x):
    return tf.cond(tf.reduce_sum(x) > 0, lambda: tf.nn.dropout(x, 0.5, seed=1), lambda: x)


def with_generator():
    generator = tf.random.Generator.from_seed(1)
    return lambda x: x * generator.normal(tf.shape(x))


def with_keras():
    layer = keras.layers.Dropout(0.5, seed=1)
    return lambda x: layer(x, training=True)


NOISES = {
    "dropout": lambda: lambda x: tf.nn.dropout(x, 0.5, seed=1),
    "keras": with_keras,
    "generator": with_generator,
    "function": lambda: tf.function(lambda x: tf.nn.dropout(x, 0.5, seed=1)),
    "loop": lambda: in_a_loop,
    "branch": lambda: in_a_branch,
}


def masks(noise, count=2, **options):
    """The rows of two calls. They are gradients, which shows that the backward pass has the same masks."""
    w = tf.Variable(1.0)

    @towers.tower_fn(devices=cpus(count), **{"xla": False, **options})
    def function(x):
        noisy = noise(w * x)
        return {"loss": noisy, "noisy": noisy}

    results = [function.gradients(ONES) for _ in range(2)]
    for result in results:
        np.testing.assert_allclose(result.gradients[0][0], np.mean(result.outputs["noisy"]), atol=1e-6)
    return np.concatenate([result.outputs["noisy"] for result in results])


@pytest.mark.parametrize("options", [{}, {"micro_batches": 2}], ids=str)
@pytest.mark.parametrize("name", NOISES)
def test_masks_differ_and_repeat(name, options):
    first, second = (masks(NOISES[name](), **options) for _ in range(2))
    assert len(np.unique(first, axis=0)) == 8
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("name", ["dropout", "keras"])
def test_xla_draws_the_same_masks(name):
    np.testing.assert_array_equal(masks(NOISES[name](), xla=True), masks(NOISES[name]()))


def test_the_seed_decides_for_ops_that_have_none():
    tf.random.set_seed(None)

    def draw(**seed):
        return masks(lambda x: tf.nn.dropout(x, 0.5), **seed).tobytes()

    assert draw(seed=1) == draw(seed=1)
    assert len({draw(seed=1), draw(seed=2), draw(), draw()}) == 4


def test_a_stateless_op_keeps_its_own_seed():
    rows = masks(lambda x: x * tf.random.stateless_normal([64], [1, 2]))
    assert len(np.unique(rows, axis=0)) == 1


def test_restoring_calls_repeats_the_draws():
    function = towers.tower_fn(lambda x: {"x": tf.nn.dropout(x, 0.5)}, devices=cpus(2))
    function(ONES)
    expected = function(ONES).outputs["x"]
    function.calls.assign(1)
    np.testing.assert_array_equal(function(ONES).outputs["x"], expected)


def test_draws_move_on_in_a_session_without_an_initializer():
    with tf.Graph().as_default(), tf.compat.v1.Session(config=towers.session_config()) as session:
        x = towers.tower_fn(lambda x: {"x": tf.nn.dropout(x, 0.5)}, devices=cpus(2))(ONES).outputs["x"]
        assert not tf.compat.v1.global_variables()
        assert len(np.unique(np.concatenate([session.run(x), session.run(x)]), axis=0)) == 8


def test_every_distribution_keeps_its_law():
    draws = {
        "uniform": (lambda: tf.random.uniform([4000], 1, 3), 2),
        "integer": (lambda: tf.random.uniform([4000], 2, 5, tf.int32), 3),
        "normal": (lambda: tf.random.normal([4000], 1), 1),
        "truncated": (lambda: tf.random.truncated_normal([4000], -1), -1),
        "categorical": (lambda: tf.random.categorical(tf.math.log([[0.25, 0.75]]), 4000)[0], 0.75),
        "shuffle": (lambda: tf.random.shuffle(tf.range(4000.0) / 4000), 0.5),
        "gamma": (lambda: tf.random.gamma([4000], [1.0, 2.0])[:, 1], 2),
        "poisson": (lambda: tf.random.poisson([4000], [1.0, 2.0])[:, 1], 2),
    }
    function = towers.tower_fn(
        lambda x: {name: draw()[None] for name, (draw, _) in draws.items()}, devices=cpus(2), seed=0
    )

    for name, (one, other) in function(ONES).outputs.items():
        assert not np.array_equal(one, other), name
        assert np.mean([one, other]) == pytest.approx(draws[name][1], abs=0.06), name


def flip(images):
    return tf.image.random_flip_left_right(images, seed=1)


TWINS = {
    "side by side": flip,
    "in inner functions": lambda images: tf.function(flip)(images),
    "in two branches": lambda images: tf.cond(tf.reduce_sum(images) > 0, lambda: flip(images), lambda: images),
    "in two loops": lambda images: tf.map_fn(flip, images, parallel_iterations=1),
}


@pytest.mark.parametrize("global_seed", [None, 5])
@pytest.mark.parametrize("name", TWINS)
def test_ops_with_one_seed_draw_alike_as_in_a_tf_function(name, global_seed):
    tf.random.set_seed(global_seed)
    images = np.tile(np.arange(2, dtype="f").reshape(1, 1, 2, 1), (32, 1, 1, 1))

    def both(x):
        return {"image": TWINS[name](x), "mask": TWINS[name](x), "other": tf.image.random_flip_left_right(x, seed=2)}

    function = towers.tower_fn(both, devices=cpus(2))
    for drawn in (tf.function(both)(images), function(images).outputs, function(images).outputs):
        np.testing.assert_array_equal(drawn["image"], drawn["mask"])
        assert 4 < np.sum(drawn["image"][:, 0, 0]) < 28 and not np.array_equal(drawn["image"], drawn["other"])


@pytest.mark.parametrize("options", [{}, {"micro_batches": 2}], ids=str)
def test_a_recomputed_dropout_has_the_forward_passs_mask(options):
    assert len(np.unique(masks(tf.recompute_grad(NOISES["dropout"]()), **options), axis=0)) == 8


def test_each_tower_crops_its_own_box():
    function = towers.tower_fn(
        lambda x: {"box": tf.image.sample_distorted_bounding_box([999, 999, 3], [[[0.0, 0, 1, 1]]], seed=1)[2]},
        devices=cpus(4),
    )
    assert len(np.unique(function(ONES).outputs["box"], axis=0)) == 4
