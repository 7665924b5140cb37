"""A step that fails, or is skipped, on one of four simulated GPUs changes nothing, and the next one works."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import towers
from tests.support.graphs import ops_of, types_in
from tests.support.reference import assert_close, assert_replicas_equal, cpus
from tests.support.running_gpus import GPUS, on_gpus
from tests.support.twins import normal, training

X = normal(8, 4)
BAD = np.where(np.arange(8)[:, None] == 5, np.nan, X).astype("f")


def model_and_state(optimizer, *hidden):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), layers.Dense(300), *hidden, layers.Dense(300)])
    optimizer.build(model.trainable_weights)
    return model, [*model.variables, *optimizer.variables]


def loss_of(model, x):
    return tf.reduce_mean(model(x, training=True) ** 2)


FAULTS = {
    "check_numerics": lambda x: tf.debugging.check_numerics(x, "bad example"),
    "assertion": lambda x: (tf.Assert(tf.reduce_all(x == x), ["bad example"]), tf.where(x == x, x, 0.0))[1],
    "unread check": lambda x: (tf.debugging.check_numerics(x, "bad example"), tf.where(x == x, x, 0.0))[1],
    "lookup": lambda x: x + tf.gather([0.0], tf.cast(x != x, tf.int64)),
    "memory": lambda x: x + tf.reduce_sum(tf.ones([1 + 2**20 * tf.reduce_sum(tf.cast(x != x, tf.int32)), 2**10])) * 0,
}


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("entry_point", "fault"),
    [
        *((entry_point, fault) for entry_point in ("tower_fn", "function") for fault in list(FAULTS)[:4]),
        pytest.param("tower_fn", "memory", marks=pytest.mark.slow),  # The allocator waits 10 s before it gives up.
    ],
)
@on_gpus
def test_one_tower_fails(entry_point, fault):
    optimizer, plain_optimizer = (keras.optimizers.Adam(0.01, epsilon=1e-3) for _ in range(2))
    (model, state), (twin, expected) = model_and_state(optimizer), model_and_state(plain_optimizer)
    plain = training(twin, loss_of, plain_optimizer)[0]
    if entry_point == "function":
        step = training(model, lambda model, x: loss_of(model, FAULTS[fault](x)), optimizer)[0]
        step = towers.function(step, devices=GPUS)
    else:
        function = towers.tower_fn(lambda x: loss_of(model, FAULTS[fault](x)), devices=GPUS, variable_mode="replicated")
        step = lambda x: function.step(optimizer, x).loss  # noqa: E731

    for _ in range(1 if fault == "memory" else 3):
        assert_close(step(X), plain(X))
        with pytest.raises(
            (tf.errors.InvalidArgumentError, towers.TowersError), match=r"bad example|is not in|of memory"
        ):
            step(BAD)
        if (entry_point, fault) == (
            "function",
            "lookup",
        ):  # As in a tf.function, the count does not wait for the gradient.
            plain_optimizer.iterations.assign(optimizer.iterations)
        assert_close(state, expected, 1e-4)
    assert_close(step(X), plain(X))
    assert assert_replicas_equal(state) == {"GPU:1", "GPU:2", "GPU:3"}


@pytest.mark.parametrize("all_reduce", ["auto", "nccl"])
@on_gpus
def test_a_session_fetches_the_gradients_alone(all_reduce):
    with tf.Graph().as_default():
        with tf.device(GPUS[0]):
            w = tf.compat.v1.Variable(tf.ones([4, 1]), use_resource=True)
        function = towers.tower_fn(lambda x: x @ w, devices=GPUS, variable_mode="replicated", all_reduce=all_reduce)
        result = function.step(tf.compat.v1.train.GradientDescentOptimizer(1.0), tf.constant(X))
        with tf.compat.v1.Session(config=tf.compat.v1.ConfigProto(allow_soft_placement=True)) as session:
            session.run(w.initializer)
            assert_close(session.run(result.gradients[0][0]), X.mean(0)[:, None])
            session.run(result.train_op)
            assert_close(session.run(w), 1 - X.mean(0)[:, None])


OPTIMIZERS = {
    "adam": lambda: keras.optimizers.AdamW(0.01, epsilon=1e-3, global_clipnorm=1.0),
    "sgd": lambda: keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 5)),
    "nesterov": lambda: keras.optimizers.SGD(0.1, momentum=0.5, nesterov=True),
    "momentum": lambda: keras.optimizers.SGD(0.1, momentum=0.5, use_ema=True),
    "unfused": lambda: keras.optimizers.RMSprop(0.01, momentum=0.5, epsilon=1e-3, gradient_accumulation_steps=2),
}


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", OPTIMIZERS)
@on_gpus
def test_a_gradient_that_is_not_finite_is_skipped_without_a_branch(name):
    optimizer, plain_optimizer = OPTIMIZERS[name](), OPTIMIZERS[name]()
    model, state = model_and_state(optimizer, layers.BatchNormalization())
    twin, expected = model_and_state(plain_optimizer, layers.BatchNormalization())
    plain, options = training(twin, loss_of, plain_optimizer)[0], {"variable_mode": "replicated", "batch_norm": "sync"}
    function = towers.tower_fn(lambda x: loss_of(model, x), devices=GPUS, **options)
    step = lambda x: function.step(optimizer, x)  # noqa: E731
    branches = [op for op in ops_of(lambda: step(X).loss) if "If" in types_in([op])]
    refreshes_copies = {"ReadVariableOp", "AssignVariableOp", "Identity", "NoOp", "Const", "If"}
    assert name == "sgd" or (len(branches) == 1 and types_in(branches) <= refreshes_copies)

    for _ in range(4):
        step(X), plain(X)
        before = [variable.numpy() for variable in state]
        step(BAD)
        assert_close(state, before, 0)
    assert_close(state, expected, 1e-3)
    assert assert_replicas_equal(state) == {"GPU:1", "GPU:2", "GPU:3"}


@pytest.mark.parametrize("name", ["adam", "momentum"])
@on_gpus
def test_fit_applies_it_on_every_replica_as_plain_keras_does(name):
    states = []
    for wrap in (lambda model: model, lambda model: towers.parallelize(model, GPUS)):
        model, state = model_and_state(optimizer := OPTIMIZERS[name](), layers.BatchNormalization())
        wrap(model).compile(optimizer, "mse", jit_compile=False)
        for x in (X, BAD):
            model.train_on_batch(x, np.zeros((8, 300), "f"))
        states.append([np.isnan(variable.numpy()).all() for variable in state])
    assert states[1] == states[0] and states[0][0]
    assert assert_replicas_equal(state) == {"GPU:1", "GPU:2", "GPU:3"}


def test_nccl_is_refused_where_it_cannot_work():
    w = tf.Variable(1.0)
    with pytest.raises(towers.TowersError, match="Use variable_mode: replicated"):
        towers.tower_fn(variable_mode="central", all_reduce="nccl")
    for mode in ("replicated", "auto"):
        with pytest.raises(towers.TowersError, match="a physical NVIDIA GPU of its own"):
            towers.tower_fn(lambda x: w * x, devices=cpus(2), variable_mode=mode, all_reduce="nccl")(X)
