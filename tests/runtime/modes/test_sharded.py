"""The sharded mode: one device's result, with no GPU holding the model."""

import functools
import gc
import subprocess

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

import towers
from tests.support.entry_points import (
    ENTRY_POINTS,
    built,
    dense_stack,
    plain_step,
    squared_error,
    state_of,
    step_through,
)
from tests.support.reference import assert_close, cpus
from tests.support.running_gpus import GPUS, command, on_gpus, take_peaks, take_traffic
from tests.support.twins import integers, normal
from towers.compiler.scheduling import layer_groups

WIDTH = 96
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def small_layer_groups(monkeypatch):
    """So that each layer of a small model is fetched by itself."""
    monkeypatch.setattr(layer_groups, "_MIN_GROUP_BYTES", 1)


def stack():
    return dense_stack(4, WIDTH)


def batches(*sizes, width=WIDTH):
    return [(normal(size, width, seed=seed), normal(size, width, seed=seed + 99)) for seed, size in enumerate(sizes)]


def assert_as_on_one_device(entry_point, make, make_optimizer, given=None, devices=None, tolerance=5e-5, **options):
    given, devices = given or batches(7, 7, 7), devices or cpus(3)
    plain, sharded = built(make, make_optimizer, "/cpu:0"), built(make, make_optimizer, devices)
    expected = plain_step(*plain, options.get("loss", squared_error))
    actual = step_through(entry_point, *sharded, devices, variable_mode="sharded", **options)
    assert_close([actual(*batch) for batch in given], [expected(*batch) for batch in given], tolerance)
    assert_close(state_of(*sharded), state_of(*plain), tolerance)
    return sharded


def adam(**arguments):
    return optimizers.Adam(1e-3, epsilon=1e-4, **arguments)


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("entry_point", "micro_batches"),
    [*((entry_point, 1) for entry_point in ENTRY_POINTS), ("function", 2), slow("tower_fn", 2), slow("parallelize", 2)],
)
def test_uneven_and_empty_shards_give_one_devices_weights_and_slots(entry_point, micro_batches):
    model, optimizer = assert_as_on_one_device(entry_point, stack, adam, batches(7, 7, 2), micro_batches=micro_batches)
    homes = [weight.value.device for weight in model.weights]
    assert len(set(homes[::2])) == 3
    assert [slot.value.device for slot in optimizer._momentums] == homes


OPTIMIZERS = {
    "global norm": lambda: adam(global_clipnorm=0.01),
    "lamb": lambda: optimizers.Lamb(1e-2, epsilon=1e-4),
    "adafactor": lambda: optimizers.Adafactor(1e-2),
    "accumulating": lambda: adam(gradient_accumulation_steps=2, use_ema=True),
    "loss scale": lambda: optimizers.LossScaleOptimizer(adam(), dynamic_growth_steps=2),
    "own norm": lambda: optimizers.SGD(0.1, 0.9, nesterov=True, clipnorm=0.01, weight_decay=0.1),
    **{name: getattr(optimizers, name) for name in ("Adadelta", "Adagrad", "Adamax", "Ftrl", "Nadam", "RMSprop")},
}


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", [name if index < 3 else slow(name) for index, name in enumerate(OPTIMIZERS)])
@pytest.mark.parametrize("entry_point", ["function", slow("tower_fn")])
def test_every_optimizer(entry_point, name):
    assert_as_on_one_device(entry_point, stack, OPTIMIZERS[name], tolerance=2e-4)


def partly_frozen():
    model = stack()
    model.layers[0].trainable = model.layers[2].trainable = False
    return model


def tied():
    shared, x = layers.Dense(WIDTH, "tanh", kernel_regularizer="l2"), keras.Input((WIDTH,))
    return keras.Model(x, shared(dense_stack(3, WIDTH)(shared(x))))


def recurrent():
    body = [layers.Reshape((2, WIDTH // 2)), layers.LSTM(WIDTH, use_cudnn=False), layers.Dense(WIDTH)]
    return keras.Sequential([keras.Input((WIDTH,)), layers.Dense(WIDTH), *body])


@pytest.mark.parametrize("make", [partly_frozen, tied, slow(recurrent)])
@pytest.mark.parametrize("entry_point", ["function", slow("tower_fn")])
def test_weights_that_are_frozen_shared_or_read_in_a_loop(entry_point, make):
    assert_as_on_one_device(entry_point, make, adam)


def recomputing(model, x, y):
    for layer in model.layers:
        x = tf.recompute_grad(layer)(x)
    return tf.reduce_mean(tf.square(x - y))


@pytest.mark.slow
@pytest.mark.parametrize("entry_point", ["function", "tower_fn"])
def test_recomputed_layers(entry_point):
    assert_as_on_one_device(entry_point, stack, adam, loss=recomputing)


def test_a_step_that_combines_examples():
    def contrastive(model, x, y):
        logits = tf.matmul(model(x), model(y), transpose_b=True)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(len(x)), logits))

    assert_as_on_one_device("function", stack, adam, loss=contrastive)


@pytest.mark.quick(1)
@pytest.mark.parametrize("entry_point", ["function", "tower_fn"])
def test_a_table_and_the_layers_after_it(entry_point):
    def make():
        return keras.Sequential([keras.Input((), dtype="int32"), layers.Embedding(200, WIDTH), stack()])

    assert_as_on_one_device(entry_point, make, adam, [(integers(200, 7, seed=n), normal(7, WIDTH)) for n in range(3)])


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_a_model_on_one_device_is_shown_how_to_be_built(entry_point):
    with pytest.raises(towers.TowersError, match=r"with towers.pin_variables\(devices\):"):
        step_through(entry_point, stack(), adam(), cpus(2), variable_mode="sharded")(*batches(4)[0])


@pytest.mark.parametrize("setting", [{"variable_device": "/cpu:1"}, {"all_reduce": "nccl"}])
def test_options_that_cannot_hold_are_refused(setting):
    with pytest.raises(towers.TowersError, match=next(iter(setting))):
        towers.function(devices=cpus(2), variable_mode="sharded", **setting)


def held_and_moved(step, batch):
    """The fullest GPU's peak, and the bytes between GPUs, in a step after the first."""
    step(*batch)
    take_peaks(), take_traffic()
    step(*batch)
    return max(take_peaks()), sum(gpu.bytes for gpu in take_traffic()["between_gpus"])


def check_a_deep_model(entry_point, devices, steps):
    make, weights = functools.partial(dense_stack, 48, 512), 48 * 513 * 512 * 4
    given = batches(*[32] * steps, width=512)
    gc.collect()
    take_peaks()
    before = max(take_peaks())
    assert_as_on_one_device(entry_point, make, adam, given, devices)
    assert max(take_peaks()) - before <= (4 / len(devices) + 0.5) * weights
    replicated = 2 * (len(devices) - 1) * weights
    take_traffic()
    step = step_through(entry_point, *built(make, adam, devices), devices, variable_mode="sharded")
    assert replicated < held_and_moved(step, given[0])[1] <= 1.6 * replicated


@pytest.mark.slow
@pytest.mark.parametrize(
    ("entry_point", "steps"), [("function", 2), *((entry_point, 20) for entry_point in ENTRY_POINTS)]
)
@on_gpus
def test_no_gpu_holds_much_more_than_its_share(entry_point, steps):
    check_a_deep_model(entry_point, GPUS, steps)


TWO_SLOTS = {
    **{name: getattr(optimizers, name) for name in ("Adadelta", "Adamax", "AdamW", "Ftrl", "Lamb", "Nadam")},
    "RMSprop": lambda: optimizers.RMSprop(momentum=0.9),
    "clipped Lamb": lambda: optimizers.LossScaleOptimizer(optimizers.Lamb(global_clipnorm=1.0)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TWO_SLOTS)
@on_gpus
def test_an_update_holds_few_temporaries(name):
    gc.collect()
    take_peaks()
    before, weights = max(take_peaks()), 48 * 513 * 512 * 4
    model, optimizer = built(functools.partial(dense_stack, 48, 512), TWO_SLOTS[name], GPUS)
    peak, _ = held_and_moved(step_through("function", model, optimizer, GPUS), batches(32, width=512)[0])
    assert peak - before <= 1.5 * weights


@pytest.mark.slow
@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_on_eight_gpus(entry_point):
    subprocess.run(**command(8, "tests.runtime.modes.test_sharded", entry_point), check=True)


@pytest.mark.parametrize("entry_point", ["function", slow("tower_fn"), slow("parallelize")])
@on_gpus
def test_mixed_precision(entry_point):
    def make():
        return keras.Sequential([keras.Input((WIDTH,)), *(layers.Dense(WIDTH, dtype="mixed_float16") for _ in "abc")])

    scaled = lambda: optimizers.LossScaleOptimizer(optimizers.SGD(0.1, global_clipnorm=1.0), 2.0**8)  # noqa: E731
    assert_as_on_one_device(entry_point, make, scaled, devices=GPUS, tolerance=2e-3)


@pytest.mark.slow
@on_gpus
def test_auto_shards_a_model_that_is_spread_and_its_frozen_weights():
    gc.collect()
    take_peaks()
    before = max(take_peaks())
    model, optimizer = built(lambda: dense_stack(48, 512), adam, GPUS)
    for layer in model.layers[1:]:
        layer.trainable = False
    peak, _ = held_and_moved(step_through("function", model, optimizer, GPUS), batches(8, width=512)[0])
    assert peak - before < 0.5 * sum(4 * np.prod(weight.shape) for weight in model.weights)


if __name__ == "__main__":
    import sys

    check_a_deep_model(sys.argv[1], [f"/gpu:{index}" for index in range(8)], 20)
