"""Every tower, micro-batch and call draws its own numbers, and a seed repeats them."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.reference import cpus
from tests.support.twins import normal, same_as_tf_function

ONES = np.ones((4, 64), "f")


def in_a_loop(x):
    return tf.map_fn(lambda example: tf.nn.dropout(example, 0.5, seed=1), x)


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
    """Each example's mask, in two calls. They are gradients, which shows that the backward pass has the same masks."""
    w = tf.Variable(1.0)

    @towers.tower_fn(devices=cpus(count), **{"xla": False, **options})
    def function(x):
        noisy = noise(w * x)
        return {"loss": noisy, "noisy": noisy}

    results = [function.gradients(ONES) for _ in range(2)]
    for result in results:
        np.testing.assert_allclose(result.gradients[0][0], np.mean(result.outputs["noisy"]), atol=1e-6)
    return np.concatenate([result.outputs["noisy"] for result in results])


@pytest.mark.quick(7)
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
    drawn = masks(lambda x: x * tf.random.stateless_normal([64], [1, 2]))
    assert len(np.unique(drawn, axis=0)) == 1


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


def seeded_draws(x):
    shape = tf.shape(x)
    return {
        "normal": x + tf.random.normal(shape),
        "double": tf.cast(x, tf.float64) * tf.random.normal(shape, dtype=tf.float64),
        "half": tf.cast(x, tf.float16) * tf.random.uniform(shape, dtype=tf.float16),
        "dropout": tf.nn.dropout(x, 0.5, seed=7),
        "integers": tf.random.uniform(shape[:1], 0, 1000, tf.int64),
        "truncated": x + tf.random.truncated_normal(shape),
        "shuffled": tf.random.shuffle(x),
        "scalar": x * tf.random.uniform([]),
        "inner": tf.function(lambda x: x * tf.random.uniform(tf.shape(x), seed=3))(x),
    }


@pytest.mark.parametrize(
    "options", [{}, *(pytest.param(each, marks=pytest.mark.slow) for each in ({"xla": True}, {"micro_batches": 2}))]
)
def test_seeded_ops_draw_one_devices_numbers_under_function(options):
    same_as_tf_function(lambda: (seeded_draws, list), [(normal(7, 3),)] * 4, **options)


def test_seeded_ops_resume_from_the_count_of_calls():
    tf.random.set_seed(1)
    unbroken, resumed = (towers.function(lambda x: tf.nn.dropout(x, 0.5), devices=cpus(count)) for count in (2, 3))
    expected = [unbroken(x) for x in (ONES, ONES[:3], ONES)][-1]
    resumed.calls.assign(2)
    np.testing.assert_array_equal(resumed(ONES), expected)


@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_generators_counter_carries_into_its_high_word(xla):
    def make():
        states = [[-1, -1, -1], [-3, 5, 1], [2**63 - 2, 5, 1]]
        generators = [tf.random.Generator.from_seed(-1), *(tf.random.Generator.from_state(s, "philox") for s in states)]
        return lambda x: [x + each.normal(tf.shape(x)) for each in generators], list

    same_as_tf_function(make, [(normal(7, 5),)] * 2, xla=xla)


@pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in ({"xla": True}, {"micro_batches": 2}, {"variable_mode": "replicated"}, {"is_open": True})
        ),
    ],
    ids=str,
)
def test_a_loop_that_draws_and_uses_variables(options):
    def make():
        scale, count = tf.Variable(0.5), tf.Variable(0)

        def step(x):
            with tf.GradientTape() as tape:
                for _ in tf.range(3):
                    x = x * scale + 0 * tf.random.normal(tf.shape(x))
                loss = tf.reduce_sum(x**2)
            scale.assign_sub(0.01 * tape.gradient(loss, scale))
            for _ in tf.range(2):
                count.assign_add(1 + tf.random.uniform([], 0, 1, tf.int32))
            return x * scale

        return step, lambda: [scale, count]

    same_as_tf_function(make, [(normal(size, 3),) for size in (5, 5, 4)], **options)


@pytest.mark.slow
def test_tf_keras_layers_with_dropout():
    tf_keras = pytest.importorskip("tf_keras")

    def make():
        tf_keras.utils.set_random_seed(0)
        # The masks of a recurrent layer are drawn in its loop, so only a rate that keeps everything can be compared.
        layers = [tf_keras.layers.LSTM(3, recurrent_dropout=1e-9), tf_keras.layers.Dropout(0.5)]
        model, optimizer = tf_keras.Sequential([tf_keras.Input((4, 2)), *layers]), tf_keras.optimizers.SGD(0.1)

        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(x, training=True) ** 2)
            optimizer.minimize(loss, model.trainable_weights, tape)
            return loss

        return step, lambda: model.weights

    same_as_tf_function(make, [(normal(5, 4, 2),)] * 3)


def test_a_placed_inner_function_that_draws_and_is_differentiated():
    def make():
        scale = tf.Variable(0.5)

        def step(x):
            with tf.GradientTape() as tape, tf.device("/cpu:0"):
                y = tf.function(lambda x: x * scale + tf.random.normal([3]))(x)
            return y, tape.gradient(y, scale)

        return step, list

    same_as_tf_function(make, [(normal(5, 3),)] * 2)
