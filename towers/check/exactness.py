"""Trains small models on the towers and in plain TensorFlow on one device, and compares the two as `verify` does."""

import functools
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from towers.api.function import function
from towers.api.reference import Named, Reference
from towers.api.tower_fn import tower_fn
from towers.api.verify import compare
from towers.check.models import CLASSES
from towers.check.steps import Step, losses, on_device, training_step
from towers.check.variables import variable_device
from towers.core.pinning import pin_variables
from towers.devices.configure import configure_devices

_BATCHES, _TOKENS = 3, 50


def _dense() -> list[Any]:
    return [keras.Input((24,)), layers.Dense(128, "tanh"), layers.Dense(128, "tanh")]


def _convolutional() -> list[Any]:
    kinds = (lambda: layers.Conv2D(8, 3, use_bias=False), layers.BatchNormalization, lambda: layers.Activation("tanh"))
    return [keras.Input((8, 8, 3)), *(make() for _ in range(2) for make in kinds), layers.Flatten()]


def _recurrent() -> list[Any]:
    return [keras.Input((6,), dtype="int32"), layers.Embedding(_TOKENS, 8), layers.LSTM(16, use_cudnn=False)]


def _cudnn() -> list[Any]:
    """Where there is a GPU, Keras takes cuDNN's LSTM, which XLA cannot compile."""
    return [keras.Input((6,), dtype="int32"), layers.Embedding(_TOKENS, 8), layers.LSTM(16)]


def _strings() -> list[Any]:
    lookup = layers.StringLookup(vocabulary=[str(token) for token in range(1, _TOKENS)])
    return [keras.Input((6,), dtype="string"), lookup, layers.Embedding(_TOKENS, 8), layers.Flatten()]


def _masked() -> list[Any]:
    return [keras.Input((6, 8)), _OnChosenTokens()]


def _mixed_precision() -> list[Any]:
    return [keras.Input((24,)), *(layers.Dense(128, "tanh", dtype="mixed_float16") for _ in range(2))]


class _OnChosenTokens(keras.Layer):
    """Like a masked language model's head, it runs on a different number of tokens in each batch."""

    def build(self, shape: tuple[int, ...]) -> None:
        self.body, self.head = layers.Dense(16, "tanh"), layers.Dense(16, "tanh")
        self.body.build(shape)
        self.head.build((None, 16))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        is_chosen = x[..., 0] > 0
        outputs = self.head(tf.boolean_mask(self.body(x), is_chosen))
        return tf.math.unsorted_segment_sum(outputs, tf.where(is_chosen)[:, 0], tf.shape(x)[0])


# They all use tanh: at a ReLU's kink, rounding alone can switch a unit off.
MODELS = {
    "dense": _dense,
    "convolutional": _convolutional,
    "recurrent": _recurrent,
    "cudnn": _cudnn,
    "strings": _strings,
    "masked": _masked,
    "mixed_precision": _mixed_precision,
}


def check_exactness(count: int, model: str, api: str, variable_mode: str, xla: str) -> dict[str, Any]:
    """Compares each step's loss, and then the weights, the moving statistics and the optimizer's state."""
    devices = configure_devices(count, virtual=True)
    options: dict[str, Any] = {"variable_mode": variable_mode, "xla": xla == "xla", "batch_norm": "sync"}
    uses_float16 = model == "mixed_precision"
    keras.utils.set_random_seed(0)
    with pin_variables(variable_device(devices, options)):
        network = keras.Sequential([*MODELS[model](), layers.Dense(CLASSES)])
        optimizer = keras.optimizers.Adam(0.01, epsilon=1e-3)  # With less, Adam turns rounding into full steps.
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer) if uses_float16 else optimizer
        optimizer.build(network.trainable_weights)
    step = training_step(network, optimizer, densify=api == "tower_fn")
    batches = _batches(network, size=4 * count + 1)  # Uneven shards.
    on_one_device = on_device(step, devices[0])

    def train(step: Step) -> Named:
        return {f"the loss of batch {number}": step(*batch) for number, batch in enumerate(batches, 1)}

    if api == "function":
        on_towers = function(step, devices=devices, **options)
    else:
        per_shard = tower_fn(functools.partial(losses, network), devices=devices, **options)
        on_towers = lambda x, y: per_shard.step(optimizer, x, y).loss  # noqa: E731
    plain = Reference(lambda *_: train(on_one_device), [*network.variables, *optimizer.variables], uses_float16)
    found = compare(plain, lambda: train(on_towers), [], "/cpu:0")
    return {
        "status": "ok" if found.ok else "wrong",
        "figures": {"max_error": found.max_error if math.isfinite(found.max_error) else None},
        "detail": None if found.ok else f"The largest error is in {found.worst}.",
    }


def _batches(network: Any, size: int) -> list[tuple[np.ndarray, np.ndarray]]:
    random, shape = np.random.default_rng(0), (_BATCHES, size, *network.input_shape[1:])
    dtype = network.inputs[0].dtype
    x = (
        random.standard_normal(shape, np.float32)
        if dtype == "float32"
        else random.integers(0, _TOKENS, shape, np.int32)
    )
    x = x.astype(bytes).astype(object) if dtype == "string" else x
    return list(zip(x, random.integers(0, CLASSES, shape[:2], np.int32), strict=True))
