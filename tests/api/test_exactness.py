"""N towers make one device's update: every reference model, tower count and mode."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.reference import MODELS, assert_close, cpus, cross_entropy, initial_weights, one_device

COUNTS, BATCH, RATE = (1, 2, 3, 4, 8), 8, 0.5


def with_tower_fn(model, variables, count, optimizer, **options):
    function = towers.tower_fn(lambda x, y: cross_entropy(model, x, y), devices=cpus(count), **options)

    def step(x, y):
        result = function.step(optimizer, x, y)
        return result.loss, result.train_op

    return step


def with_primitives(model, variables, count, optimizer):
    def tower(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(cross_entropy(model, x, y))
        return loss, list(zip(tape.gradient(loss, variables), variables, strict=True))

    def step(x, y):
        built = towers.build_towers(tower, (x, y), cpus(count))
        pairs = towers.average_gradients([each.outputs[1] for each in built], [each.size for each in built])
        loss = sum(each.outputs[0] * each.size for each in built) / BATCH
        return loss, optimizer.apply_gradients([(gradient, getattr(v, "_value", v)) for gradient, v in pairs])

    return step


def run_eagerly(name, make_step, wrap=lambda step: step):
    model, variables = MODELS[name].build()
    for count in COUNTS:
        for variable, value in zip(variables, initial_weights(variables), strict=True):
            variable.assign(value)
        step = make_step(model, variables, count, keras.optimizers.SGD(RATE))
        loss = wrap(lambda x, y, step=step: step(x, y)[0])(*MODELS[name].batch(BATCH))
        yield loss, variables


def run_in_function(name, make_step):
    return run_eagerly(name, make_step, lambda step: tf.function(step, autograph=False))


def run_in_session(name, make_step):
    outcomes = []
    with tf.Graph().as_default(), tf.compat.v1.Session(config=towers.session_config()) as session:
        model, variables = MODELS[name].build()
        own = [getattr(variable, "_value", variable) for variable in variables]
        batch = [tf.constant(array) for array in MODELS[name].batch(BATCH)]
        steps = [
            make_step(model, variables, n, tf.compat.v1.train.GradientDescentOptimizer(RATE))(*batch) for n in COUNTS
        ]
        reset = [variable.assign(value) for variable, value in zip(own, initial_weights(own), strict=True)]
        for step in steps:
            session.run(reset)
            outcomes.append((session.run(step)[0], session.run(own)))
    return outcomes


RUNNERS = {"eager": run_eagerly, "function": run_in_function, "session": run_in_session}


def check(name, mode, make_step):
    expected = one_device(name, BATCH, RATE)
    checked = 0
    for outcome in RUNNERS[mode](name, make_step):
        assert_close(outcome, expected)
        checked += 1
    assert checked == len(COUNTS)


def table():
    """By default each model runs with XLA in one mode, and without it in the next."""
    for (row, name), (column, mode) in itertools.product(enumerate(MODELS), enumerate(RUNNERS)):
        for xla in (False, True):
            is_quick = (row + row // 3 + (not xla)) % 3 == column
            yield pytest.param(name, mode, xla, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.quick(1)
@pytest.mark.parametrize(("name", "mode", "xla"), list(table()))
def test_tower_fn(name, mode, xla):
    check(name, mode, lambda *args: with_tower_fn(*args, xla=xla))


@pytest.mark.quick(5)
@pytest.mark.parametrize("mode", RUNNERS)
@pytest.mark.parametrize("name", MODELS)
def test_primitives(name, mode):
    check(name, mode, with_primitives)


@pytest.mark.quick(1)
@pytest.mark.parametrize("mode", RUNNERS)
@pytest.mark.parametrize("name", ["keras-dense", "module-embedding", "slim-convolutional"])
@pytest.mark.parametrize("options", [{"variable_mode": "replicated"}, {"micro_batches": 3}], ids=str)
def test_other_settings(name, mode, options):
    check(name, mode, lambda *args: with_tower_fn(*args, xla=False, **options))


@pytest.mark.quick(4)
@pytest.mark.parametrize("seed", range(24))
def test_any_batch_towers_weights_and_settings(seed):
    """Three steps of Adam, so that a copy or a slot that drifts would show."""
    random = np.random.default_rng(seed)
    name = random.choice(list(MODELS))
    size, count = int(random.integers(1, 20)), int(random.integers(1, 9))
    is_weighted, is_regularized, is_dynamic, packed = (bool(bit) for bit in random.integers(0, 2, 4))
    options = {
        "micro_batches": int(random.choice([1, 1, 2, 5])),
        "variable_mode": str(random.choice(["central", "replicated"])),
        "global_clip_norm": [None, 0.3][random.integers(2)],
    }
    (model, variables), (plain, plain_variables) = MODELS[name].build(), MODELS[name].build()
    for one, other, value in zip(variables, plain_variables, initial_weights(variables), strict=True):
        one.assign(value), other.assign(value)

    def penalty(variables):
        return 0.1 * tf.nn.l2_loss(variables[-1]) if is_regularized else None

    @towers.tower_fn(devices=cpus(count), **options)
    def function(x, y, weight):
        loss = cross_entropy(model, x, y)
        return {
            "loss": loss,
            "weight": weight if is_weighted else None,
            "regularization": penalty(variables),
            "each": loss,
        }

    function.tuning = {"packed": packed}
    optimizer, plain_optimizer = (keras.optimizers.Adam(0.05, epsilon=1e-2) for _ in range(2))
    step = lambda *batch: function.step(optimizer, *batch)  # noqa: E731
    if is_dynamic:
        specs = [tf.TensorSpec([None, *a.shape[1:]], a.dtype) for a in (*MODELS[name].batch(1), np.ones(1, "f"))]
        step = tf.function(step, input_signature=specs, autograph=False)
    for number in range(3):
        x, y = map(tf.constant, MODELS[name].batch(size, number))
        weight = (random.random(size) * (random.random(size) < 0.6) + np.eye(size)[-1]).astype("f") ** is_weighted
        with tf.GradientTape() as tape:
            each = cross_entropy(plain, x, y)
            loss = tf.reduce_sum(weight * each) / weight.sum() + (penalty(plain_variables) if is_regularized else 0)
        gradients = [tf.convert_to_tensor(gradient) for gradient in tape.gradient(loss, plain_variables)]
        clipped, norm = tf.clip_by_global_norm(gradients, options["global_clip_norm"] or 1e9)
        plain_optimizer.apply(clipped, plain_variables)

        result = step(x, y, weight)

        assert_close((result.loss, result.weight, result.grad_norm), (loss, weight.sum(), norm))
        assert_close((result.outputs["each"], variables), (each, plain_variables))
