"""The bytes that a step moves between the host and four simulated GPUs."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import towers
from tests.support.reference import assert_close, assert_replicas_equal
from tests.support.running_gpus import GPUS, on_gpus, take_traffic
from tests.support.twins import integers, normal, training
from towers.runtime.modes.all_reduce import by_copies

X, Y = normal(64, 256), integers(10, 64)
SHARD = (X.nbytes + Y.nbytes) // 4


def moved(call):
    """The bytes of a call that is not the first, by direction and GPU."""
    call()
    take_traffic()
    call()
    return {direction: [gpu.bytes for gpu in gpus] for direction, gpus in take_traffic().items()}


def losses(model, x, y):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True))


def stepping(entry_point, model, optimizer):
    if entry_point == "fit":
        towers.parallelize(model, GPUS, variable_mode="replicated")
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
        return lambda steps=1: model.fit(np.tile(X, (steps, 1)), np.tile(Y, steps), batch_size=len(X), verbose=0)
    if entry_point == "function":
        step = towers.function(training(model, lambda *args: tf.reduce_mean(losses(*args)), optimizer)[0], devices=GPUS)
        return lambda: step(X, Y)
    function = towers.tower_fn(lambda x, y: losses(model, x, y), devices=GPUS, variable_mode="replicated")
    return lambda: function.step(optimizer, X, Y)


OPTIMIZERS = {
    "adam": keras.optimizers.Adam,
    "scaled": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01, momentum=0.9)),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("entry_point", ["tower_fn", "fit"])
@on_gpus
def test_a_step_takes_each_shard_to_its_gpu_once_and_reads_at_most_a_checksum_back(entry_point, optimizer):
    """The logits are 10 MB, of which the metric needs one sum. Within an epoch of `fit`, no weight can be assigned."""
    hidden = [layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.1)]
    step = stepping(
        entry_point, keras.Sequential([keras.Input((256,)), *hidden, layers.Dense(40_000)]), OPTIMIZERS[optimizer]()
    )
    found = moved(step)
    if entry_point == "fit":  # Less what an epoch costs once.
        found = {key: np.subtract(total, found[key]).tolist() for key, total in moved(lambda: step(2)).items()}
    assert found["to_host"] == [0 if entry_point == "fit" else 8] * 4
    assert all(SHARD <= size < 1.02 * SHARD for size in found["from_host"]), found
    assert max(found["between_gpus"]) < 1.55 * 4 * (4 * 257 + 5 * 40_000)


@on_gpus
def test_a_callback_that_asks_gets_each_batchs_logs():
    model, seen = keras.Sequential([keras.Input((256,)), layers.Dense(10)]), []
    stepping("fit", model, "sgd")
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(logs["loss"]))
    history = model.fit(X, Y, batch_size=32, verbose=0, callbacks=[callback]).history
    assert len(seen) == 2 and seen[-1] == history["loss"][0]


def lora():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((256,)), layers.Dense(512), layers.Dense(10)])
    for layer in model.layers:
        layer.enable_lora(2)
    return model


@pytest.mark.quick(1)
@pytest.mark.parametrize("entry_point", ["tower_fn", "function", "fit"])
@on_gpus
def test_frozen_weights_are_sent_once_and_again_when_they_are_assigned(entry_point):
    model, twin = lora(), lora()
    step, (plain, _) = stepping(entry_point, model, keras.optimizers.SGD(0.05, 0.5)), training(twin, losses_mean)
    found = moved(step)
    trained = sum(weight.numpy().nbytes for weight in model.trainable_weights)
    assert sum(found["between_gpus"]) < 6.2 * trained and max(found["to_host"]) < 100, found
    assert max(found["from_host"]) < 1.05 * SHARD, found

    plain(X, Y), plain(X, Y)
    for each in (model, twin):
        each.non_trainable_weights[0].assign(-each.non_trainable_weights[0])
    step(), plain(X, Y)
    assert_close(model.weights, twin.weights, 1e-4)


def losses_mean(*args):
    return tf.reduce_mean(losses(*args))


@pytest.mark.quick(2)
@pytest.mark.parametrize("home", ["/cpu:0", "/gpu:0"])
@pytest.mark.parametrize("entry_point", ["tower_fn", "function", "predict"])
@on_gpus
def test_a_forward_call_moves_its_examples_and_no_weights_but_sees_an_assign(entry_point, home):
    with towers.pin_variables(home):
        model = lora()
    options = {"devices": GPUS, "variable_mode": "replicated"}
    tower_fn, function = towers.tower_fn(lambda x: {"y": model(x)}, **options), towers.function(model.call, **options)
    call = {
        "tower_fn": lambda: tower_fn(X).outputs["y"].numpy(),
        "function": lambda: function(X).numpy(),
        "predict": lambda: model.predict(X, batch_size=len(X), verbose=0),
    }[entry_point]
    towers.parallelize(model, **options)
    found = moved(call)
    assert max(found["between_gpus"]) < 100 and max(found["from_host"]) < 1.01 * X.nbytes / 4, found
    assert max(found["to_host"]) < 16 * 10 * 4 + 100, found

    model.set_weights([weight + 1 for weight in model.get_weights()])
    assert_close(call(), model(X), 1e-3)
    assert len(assert_replicas_equal(model.weights)) == (4 if home == "/cpu:0" else 3)


@pytest.mark.parametrize("working", [4, 3, 1])
@pytest.mark.parametrize("shape", [[], [1000], [301, 1001]])
@on_gpus
def test_the_gpus_share_a_reduction(shape, working):
    operands = {}
    for index in range(working):
        with tf.device(GPUS[index]):
            operands[index] = tf.identity(normal(*shape, seed=index))
    expected = sum(normal(*shape, seed=index) for index in range(working))
    take_traffic()
    sums = by_copies(operands, GPUS)
    copies, size = sum(gpu.bytes for gpu in take_traffic()["between_gpus"]), 4 * np.prod(shape)
    assert copies <= 1.01 * (3 + (working - 1) + (working == 3) * 0.25) * size
    assert [total.device[-5:] for total in sums] == ["GPU:0", "GPU:1", "GPU:2", "GPU:3"]
    assert_close(sums[0], expected)
    assert_close(sums, sums[:1] * 4, 0)


@pytest.mark.parametrize("gpus", [2, 8, 64])
@pytest.mark.parametrize("elements", [100, 3_000_001])
def test_no_gpu_receives_more_than_twice_the_gradients(gpus, elements):
    with tf.Graph().as_default() as graph:
        devices, operands = [f"/device:GPU:{index}" for index in range(gpus)], {}
        for index, device in enumerate(devices):
            with tf.device(device):
                operands[index] = tf.compat.v1.placeholder(tf.float32, [elements])
        by_copies(operands, devices)
    received = {device: {} for device in devices}
    for op in graph.get_operations():
        received[op.device] |= {x.name: x.shape.num_elements() for x in op.inputs if x.device != op.device}
    assert elements <= max(sum(sizes.values()) for sizes in received.values()) <= 2 * elements


@on_gpus
def test_int32_that_a_gpu_computes_stays_there_and_wraps_around_as_ever():
    def per_example(x):
        ints = tf.cast(x * 1e8, tf.int32)
        return tf.reduce_sum(tf.cast((ints * 77 + 5) % 9 > tf.reduce_max(ints // -7, 1)[:, None] % 3, tf.float32))

    function = towers.function(per_example, devices=GPUS)
    assert max(moved(lambda: function(X))["to_host"]) < 100
    with tf.device("/cpu:0"):
        assert function(X) == per_example(X)
