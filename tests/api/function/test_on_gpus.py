"""`towers.function` on four simulated GPUs."""

import gc

import keras
import pytest
import tensorflow as tf
from keras import layers

import towers
from tests.support.function_models import MODELS, classifying, matching
from tests.support.reference import assert_replicas_equal
from tests.support.running_gpus import GPUS, on_gpus, take_peaks, take_traffic
from tests.support.twins import integers, normal, same_as_tf_function, training


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("convolutional", "auto"),
        ("transformer", "central"),
        pytest.param("recurrent", "auto", marks=pytest.mark.slow),
        ("contrastive", "central"),
    ],
)
@on_gpus
def test_a_model_trains_as_on_one_gpu(name, mode):
    make, loss, batch = MODELS[name]
    batches = [batch(10, seed) for seed in range(3)]
    step = same_as_tf_function(
        lambda: training(make(), loss), batches, devices=GPUS, variable_mode=mode, tolerance=1e-4
    )
    assert assert_replicas_equal(step.variables) == ({"GPU:1", "GPU:2", "GPU:3"} if mode == "auto" else set())


def convolutional():
    """Depthwise, since the CPU's kernels for other convolutions take 30 MB of scratch space for any batch."""
    kinds = (lambda: layers.DepthwiseConv2D(3), lambda: layers.Dense(8), layers.BatchNormalization, layers.ReLU)
    blocks = [make() for _ in range(3) for make in kinds]
    return keras.Sequential([keras.Input((32, 32, 1)), *blocks, layers.GlobalAveragePooling2D(), layers.Dense(3)])


def transformer():
    tokens = keras.Input((128,), dtype="int32")
    x = layers.Embedding(11, 8)(tokens)
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x))
    return keras.Model(tokens, layers.Dense(3)(layers.GlobalAveragePooling1D()(x)))


def recurrent():
    return keras.Sequential([keras.Input((128, 2)), layers.LSTM(32, use_cudnn=False), layers.Dense(3)])


LARGE = {
    "convolutional": (convolutional, classifying, (normal(64, 32, 32, 1), integers(3, 64))),
    "transformer": (transformer, classifying, (integers(11, 64, 128), integers(3, 64))),
    "recurrent": (recurrent, classifying, (normal(256, 128, 2), integers(3, 256))),
    "contrastive": (convolutional, matching, (normal(64, 32, 32, 1), normal(64, 32, 32, 1, seed=1))),
}


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", LARGE)
@on_gpus
def test_each_gpu_holds_its_share_of_the_activations(name):
    make, loss, batch = LARGE[name]
    peaks = []
    for decorate in (tf.function, towers.function(devices=GPUS, xla=False)):
        step = decorate(training(make(), loss)[0])
        step(*batch)
        gc.collect()
        take_peaks()
        held = take_peaks()
        step(*batch)
        peaks.append([peak - before for peak, before in zip(take_peaks(), held, strict=True)])
    assert max(peaks[1]) <= 0.4 * peaks[0][0], peaks
    assert step.report(*batch).share >= 0.95


@on_gpus
def test_a_loop_with_collectives_keeps_the_shards_on_their_gpus():
    def step(x):
        for _ in tf.range(5):
            x = tf.tanh(x - tf.reduce_mean(x))
        return tf.reduce_sum(x**2)

    with tf.device("/cpu:0"):
        x = tf.constant(normal(8, 25_000))
    function = same_as_tf_function(lambda: (step, list), [(x,)], devices=GPUS, tolerance=1e-3)
    take_traffic()
    function(x)
    moved = {direction: sum(gpu.bytes for gpu in gpus) for direction, gpus in take_traffic().items()}
    assert sum(moved.values()) < 1.1 * 4 * 8 * 25_000, moved


@pytest.mark.parametrize("slots", [None, "/gpu:0"])
@on_gpus
def test_weights_on_the_host_with_slots_that_the_step_makes_or_that_are_elsewhere(slots):
    optimizers = []

    def make():
        with towers.pin_variables("/cpu:0"):
            model = keras.Sequential([keras.Input((4,)), layers.Dense(3)])
            optimizers.append(keras.optimizers.Adam(0.01, epsilon=1e-3))
        if slots:  # As a plain tf.function leaves them.
            tf.function(lambda: optimizers[-1].build(model.weights), autograph=False)()
        return training(model, classifying, optimizers[-1])

    same_as_tf_function(make, [(normal(8, 4), integers(3, 8))] * 3, devices=GPUS, variable_mode="central")
    assert optimizers[-1].variables[-1].value.device.endswith("GPU:0" if slots else "CPU:0")
