"""XLA turns no working step into an error, nor into a compilation for every call. It compiles the rest."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorflow.python.framework import config

import towers
from tests.support.gpu_compiler import compiles_something, recorded_programs
from tests.support.reference import assert_close, cpus
from tests.support.twins import normal, training
from towers.compat.tensorflow import xla
from towers.compat.tensorflow.graphs import op_types
from towers.compiler.xla import kernels

pytestmark = pytest.mark.usefixtures("as_gpu")
WORDS = np.array(["a", "b", "c", "d", "e"], object)
PADDING = [[0, 0], [1, 1], [1, 0], [0, 0]]


def batch(seed):
    """Each has another `n`, and another number of positive values in each shard."""
    x = normal(6, 8, 4, seed=seed)
    x[..., 0] = np.where(np.arange(8) <= seed, 1, -1) * np.abs(x[..., 0])
    return x, np.full(6, 1 + seed, np.int32), np.roll(WORDS, seed)[np.arange(6) % 5]


def per_example(hidden):
    return tf.reduce_sum(tf.reshape(hidden, [tf.shape(hidden)[0], -1]), 1)


def masked(hidden, x, n, words):
    """The head sees only the chosen tokens."""
    chosen = tf.tanh(tf.boolean_mask(hidden, x[..., 0] > 0) @ tf.ones([4, 2]))
    examples = tf.where(x[..., 0] > 0)[:, 0]
    return tf.math.unsorted_segment_sum(tf.reduce_sum(chosen, 1), examples, tf.shape(x)[0])


def pooled(hidden, x, n, words):
    return per_example(tf.nn.max_pool2d(hidden[..., None], 2, 2, PADDING))


def pooled_in_a_loop(hidden, x, n, words):
    steps = tf.transpose(hidden, [1, 0, 2])[..., None, None]
    return tf.reduce_sum(tf.map_fn(lambda step: tf.nn.max_pool2d(step, 2, 2, PADDING), steps), [0, 2, 3, 4])


def strings(hidden, x, n, words):
    ids = tf.strings.to_hash_bucket_fast(tf.reshape(words, tf.shape(n)), 4)
    return per_example(hidden * tf.one_hot(ids, 4)[:, None]) * tf.cast(tf.size(words) / tf.size(n), tf.float32)


CASES = {
    "masked": masked,
    "strings": strings,
    "explicit_padding": pooled,
    "index": lambda hidden, x, n, words: per_example(hidden[:, tf.reduce_max(n)]),
    "padding_from_data": lambda hidden, x, n, words: per_example(
        tf.pad(hidden, [[0, 0], [tf.reduce_max(n), 0], [0, 0]])[:, :8]
    ),
    "slice_from_data": lambda hidden, x, n, words: per_example(hidden[:, : tf.reduce_max(n)]),
    "index_from_floats": lambda hidden, x, n, words: per_example(
        hidden[:, tf.cast(tf.reduce_max(tf.reduce_sum(tf.nn.relu(tf.sign(x[..., 0])), 1)), tf.int32)]
    ),
    "sequence_mask": lambda hidden, x, n, words: per_example(
        tf.reduce_sum(tf.sequence_mask(n, dtype=tf.float32), 1)[:, None, None] * hidden
    ),
    "no_kernel": lambda hidden, x, n, words: per_example(tf.image.resize(hidden[..., None], (3, 3), "bicubic")),
    "index_in_a_loop": lambda hidden, x, n, words: tf.map_fn(lambda row: row[tf.reduce_max(n), 0], hidden),
    "explicit_padding_in_a_loop": pooled_in_a_loop,
}
QUICK = {
    ("masked", "function"),
    ("masked", "open"),
    ("strings", "function"),
    ("explicit_padding", "tower_fn"),
    ("index", "function"),
    ("padding_from_data", "tower_fn"),
}


def stepping(variant, case):
    """A training step, and its model. `variant` is `None` for plain TensorFlow."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((8, 4)), layers.Dense(4, "tanh")])
    optimizer = keras.optimizers.SGD(0.01)

    def losses(x, n, words):
        return tf.square(CASES[case](model(x), x, n, words) / 8)

    if variant == "tower_fn":
        function = towers.tower_fn(losses, devices=cpus(2))
        return lambda *batch: function.step(optimizer, *batch).loss, model
    step, _ = training(model, lambda _, *batch: tf.reduce_mean(losses(*batch)), optimizer)
    if variant is None:
        return tf.function(step), model
    if variant == "open":
        specs = [tf.TensorSpec([None, 8, 4]), tf.TensorSpec([None], tf.int32), tf.TensorSpec([None], tf.string)]
        step = towers.function(step, devices=cpus(2), xla=True)
        return tf.function(lambda *batch: step(*batch), specs, autograph=False), model
    return towers.function(step, devices=cpus(2), micro_batches=3 if variant == "micro_batches" else 1), model


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("case", "variant"),
    [
        pytest.param(case, variant, marks=[pytest.mark.slow] * ((case, variant) not in QUICK))
        for case in CASES
        for variant in ("function", "tower_fn", "open", "micro_batches")
    ],
)
def test_a_step_runs_and_is_compiled_once(case, variant):
    (plain, reference), (step, model) = stepping(None, case), stepping(variant, case)
    batches = [tuple(map(tf.constant, batch(seed))) for seed in range(4)]
    losses = []
    with recorded_programs() as programs:
        assert compiles_something(lambda: losses.append(step(*batches[0])))
    assert not compiles_something(lambda: losses.extend(step(*each) for each in batches[1:]))
    assert_close(losses, [plain(*each) for each in batches])
    assert_close(model.weights, reference.weights)
    assert any("Tanh" in op_types(program.function.graph) for program in programs)


def test_what_is_left_out_is_named_with_its_line_and_the_reason(caplog):
    kernels._log.cache_clear()
    stepping("function", "explicit_padding")[0](*batch(0))
    assert (
        f"the MaxPool at {__file__}:{pooled.__code__.co_firstlineno + 1}: XLA does not support pooling" in caplog.text
    )


def test_a_step_that_xla_can_take_is_lowered_once_and_draws_nothing(monkeypatch):
    step, _ = training(keras.Sequential([keras.Input((4,)), layers.Dense(2)]), lambda m, x: tf.reduce_mean(m(x) ** 2))
    asked, obstacle = [], xla.obstacle
    monkeypatch.setattr(xla, "obstacle", lambda *given: asked.append(given[-1]) or obstacle(*given))
    draws = []
    for run in (towers.function(step, devices=cpus(4)), step):
        tf.random.set_seed(0)
        run(normal(8, 4))
        draws.append(tf.random.uniform([]))
    assert asked == ["GPU"]
    assert draws[0] == draws[1]


@pytest.fixture
def deterministic():
    tf.config.experimental.enable_op_determinism()
    yield
    config.disable_op_determinism()


@pytest.mark.parametrize("option", ["auto", True, "measure"])
def test_max_pooling_trains_with_op_determinism(option, deterministic):
    outcomes = []
    with recorded_programs() as programs:
        for decorate in (tf.function, towers.function(devices=cpus(2), xla=option)):
            keras.utils.set_random_seed(0)
            model = keras.Sequential([keras.Input((4, 4, 1)), layers.Dense(2), layers.MaxPooling2D()])
            step = decorate(training(model, lambda model, x: tf.reduce_mean(model(x) ** 2))[0])
            outcomes.append(([step(normal(4, 4, 4, 1)) for _ in range(2)], model.get_weights()))
    assert_close(*outcomes)
    assert bool(programs) == (option is True)
