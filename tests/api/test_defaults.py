"""What `auto` chooses for GPUs, through each entry point, when the user sets nothing."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.entry_points import ENTRY_POINTS, built, dense_stack, plain_step, state_of, step_through
from tests.support.gpu_compiler import compiles_something, recorded_programs
from tests.support.reference import assert_close, assert_replicas_equal, cpus
from tests.support.running_gpus import GPUS, on_gpus
from tests.support.twins import normal

X, Y = normal(8, 4), normal(8, 4, seed=1)


def small(home):
    return built(lambda: dense_stack(2, 4), lambda: keras.optimizers.SGD(0.1, momentum=0.5), home)


@pytest.mark.quick(4)
@pytest.mark.parametrize("home", ["/gpu:0", "/cpu:0", "/gpu:3"])
@pytest.mark.parametrize("entry", ENTRY_POINTS)
@on_gpus
def test_only_variables_on_the_towers_are_replicated_and_every_assignment_is_seen(entry, home):
    plain, ours = small("/cpu:0"), small(home)
    for (model, optimizer), step in [(plain, plain_step(*plain)), (ours, step_through(entry, *ours, GPUS[:2]))]:
        step(X, Y)
        model.set_weights([weight / 2 for weight in model.get_weights()])
        step(X, Y)
        optimizer.momentums[0].assign(tf.ones([4, 4]))
        step(X, Y), step(X, Y)
    assert_close(state_of(*ours), state_of(*plain))
    assert assert_replicas_equal(ours[0].weights) == ({"GPU:1"} if home == "/gpu:0" else set())


@pytest.mark.parametrize("entry", ENTRY_POINTS)
@on_gpus
def test_nccl_is_refused_where_auto_shards(entry):
    with pytest.raises(towers.TowersError, match=r"variable_mode: sharded.*nccl"):
        step_through(entry, *small(GPUS), GPUS, all_reduce="nccl")(X, Y)


def test_a_session_sees_an_assignment_without_sync(as_gpu):
    v1 = tf.compat.v1
    with tf.Graph().as_default():
        with tf.device("/cpu:0"):
            w = v1.Variable(1.0, use_resource=True)
        function = towers.tower_fn(lambda x: w * x, devices=cpus(2))
        result = function.step(v1.train.GradientDescentOptimizer(1.0), tf.ones(4))
        with v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
            for value in (5.0, 9.0):
                session.run(w.assign(value))
                assert session.run([result.loss, result.train_op])[0] == value


def test_tower_fn_updates_in_place_what_it_cannot_replicate(as_gpu):
    """`replicated` refuses a table together with an optimizer's own global norm."""
    outcomes = []
    for mode in ("central", "auto"):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(9, 2), keras.layers.Dense(1)])
        function = towers.tower_fn(lambda x, model=model: model(x) ** 2, devices=cpus(2), variable_mode=mode, xla=False)
        function.step(keras.optimizers.SGD(1.0, global_clipnorm=0.01), np.arange(4))
        outcomes.append(model.get_weights())
    assert_close(*outcomes)


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("entry", "keywords"), [(towers.function, {}), (towers.function, {"reduce_retracing": True}), (towers.tower_fn, {})]
)
def test_only_the_first_four_shapes_are_compiled(as_gpu, entry, keywords):
    step = entry(lambda x: tf.reduce_mean(tf.tanh(x)), devices=cpus(2), **keywords)
    compiles = [compiles_something(lambda n=length: step(normal(4, n))) for length in [1, 2, 3, 4, 5, 6, 1]]
    assert compiles == [True] * 4 + [False] * 3


@pytest.mark.parametrize(
    ("jit_compile", "supports_jit", "options", "is_compiled"),
    [
        ("auto", True, {}, True),
        (False, True, {}, False),
        ("auto", False, {}, False),
        (False, True, {"xla": True}, True),
    ],
)
def test_parallelize_compiles_what_keras_would(as_gpu, jit_compile, supports_jit, options, is_compiled):
    model = dense_stack(1, 4)
    model.layers[0].supports_jit = supports_jit
    towers.parallelize(model, cpus(2), **options).compile("sgd", "mse", jit_compile=jit_compile)
    with recorded_programs() as programs:
        model.train_on_batch(X, Y), model.predict_on_batch(X)
    assert bool(programs) is is_compiled
