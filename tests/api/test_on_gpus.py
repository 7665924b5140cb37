"""Steps that run on four simulated GPUs, against plain TensorFlow on the CPU."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.reference import MODELS, assert_close, assert_replicas_equal, cross_entropy, initial_weights
from tests.support.running_gpus import GPUS, on_gpus, take_peaks, take_traffic

HOMES = {"central": "/cpu:0", "replicated": GPUS[0]}


def built(name):
    model, variables = MODELS[name].build()
    for variable, value in zip(variables, initial_weights(variables), strict=True):
        variable.assign(value)
    return model, variables, keras.optimizers.Adam(0.02, epsilon=1e-3)


@pytest.mark.quick(3)
@pytest.mark.parametrize("mode", HOMES)
@pytest.mark.parametrize("name", MODELS)
@on_gpus
def test_twenty_steps_equal_one_devices(name, mode):
    batches = [MODELS[name].batch(10, seed) for seed in range(20)]
    with tf.device("/cpu:0"):
        plain, expected, plain_optimizer = built(name)
        for x, y in batches:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(cross_entropy(plain, tf.constant(x), y))
            plain_optimizer.apply(list(map(tf.convert_to_tensor, tape.gradient(loss, expected))), expected)
    with towers.pin_variables(HOMES[mode]):
        model, variables, optimizer = built(name)
    function = towers.tower_fn(lambda x, y: cross_entropy(model, x, y), devices=GPUS, variable_mode=mode)

    losses = [function.step(optimizer, *batch, variables=variables).loss for batch in batches]

    assert_close((losses[-1], variables, optimizer.variables), (loss, expected, plain_optimizer.variables), 1e-4)
    copied = assert_replicas_equal([*variables, *optimizer.variables])
    assert copied == ({"GPU:1", "GPU:2", "GPU:3"} if mode == "replicated" else set())
    ran = towers.trace_placement(function, *batches[0]).devices
    assert all("SparseSoftmaxCrossEntropyWithLogits" in ran[f"/device:GPU:{index}"] for index in range(4)), ran


@pytest.mark.parametrize("optimizer_device", ["/cpu:0", "/gpu:0", "/gpu:2"])
@on_gpus
def test_replicas_count_each_step_once_wherever_the_optimizer_was_made(optimizer_device):
    with tf.device("/cpu:0"):
        w = tf.Variable(0.0)
    with tf.device(optimizer_device):
        optimizer = keras.optimizers.SGD(1.0)
    function = towers.tower_fn(lambda x: w * x, devices=GPUS, variable_mode="replicated")
    losses = [function.step(optimizer, np.ones(4, "f")).loss for _ in range(3)]
    assert_close((losses, w, optimizer.iterations), ([0, -1, -2], -3, 3))


@pytest.mark.quick(1)
@pytest.mark.parametrize("mode", HOMES)
@on_gpus
def test_fit_with_batch_norm_spectral_norm_and_a_mask_equals_plain_keras(mode):
    tokens = np.random.default_rng(0).integers(0, 5, (22, 3))

    def trained(wrap):
        keras.utils.set_random_seed(0)
        hidden = keras.layers.SpectralNormalization(keras.layers.Dense(3, use_bias=False))
        layers = [keras.layers.Embedding(5, 2, mask_zero=True), keras.layers.GlobalAveragePooling1D(), hidden]
        model = wrap(keras.Sequential([keras.Input((4,), dtype="int64"), *layers, keras.layers.BatchNormalization()]))
        model.compile(keras.optimizers.SGD(0.01), "mse", metrics=["mae"], jit_compile=False)
        x = np.pad(tokens, [[0, 0], [1, 0]], constant_values=1)
        return model.fit(x, tokens / 5, batch_size=10, epochs=3, shuffle=False, verbose=0).history, model.get_weights()

    with tf.device("/cpu:0"):
        expected = trained(lambda model: model)
    with towers.pin_variables(HOMES[mode]):
        actual = trained(lambda model: towers.parallelize(model, GPUS, variable_mode=mode, batch_norm="sync"))
    assert_close(actual, expected, 2e-3)


@pytest.mark.parametrize("mode", HOMES)
@on_gpus
def test_what_a_step_moves_and_holds(mode):
    with towers.pin_variables(HOMES[mode]):
        w, optimizer = tf.Variable(tf.zeros([512, 512])), keras.optimizers.SGD()
    function, size = towers.tower_fn(lambda x: x @ w, devices=GPUS, variable_mode=mode, xla=False), 4 * 512 * 512
    with tf.device("/cpu:0"):
        x = tf.ones([4, 512])
    function.step(optimizer, x)
    take_traffic(), take_peaks()

    function.step(optimizer, x)

    traffic, weights_each_way = take_traffic(), {"central": 1, "replicated": 0}[mode]
    for direction in ("from_host", "to_host"):
        assert_close([gpu.bytes / size for gpu in traffic[direction]], [weights_each_way] * 4, 0.01)
    assert min(take_peaks()) >= size
