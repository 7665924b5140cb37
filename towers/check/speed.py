"""Times one contender's step on a bundled model. Each reads its batches from a `tf.data` pipeline on the host."""

import contextlib
import gc
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from towers.api.function import function
from towers.check.catalog import CONTENDERS
from towers.check.steps import CLASSES, training_step, variables_for
from towers.devices.configure import configure_devices
from towers.devices.local import logical_devices
from towers.models.bundled import BUNDLED
from towers.training.bench import milliseconds

SHAPES = {"mlp": (784,), "resnet": (64, 64, 3)}


def time_step(count: int, model: str, contender: str, towers: int, batch_size: int, seconds: float) -> dict[str, Any]:
    """Uses the first `towers` of `count` devices, and gives each `batch_size` examples."""
    devices, size = configure_devices(count, virtual=True)[:towers], batch_size * towers
    gc.collect()  # The last contender's variables may still be on the cards.
    random = np.random.default_rng(0)
    batch = random.standard_normal((size, *SHAPES[model]), np.float32), random.integers(0, CLASSES, size, np.int32)
    with tf.device("/cpu:0"):
        data = tf.data.Dataset.from_tensors(batch).repeat()
    step = _mirrored(model, devices, data) if contender == "mirrored" else _decorated(model, devices, data, contender)
    started = time.perf_counter()
    step().numpy()
    first_step_s = time.perf_counter() - started
    step_ms = milliseconds({"step": step}, seconds)["step"]
    figures = {"step_ms": step_ms, "examples_per_second": 1000 * size / step_ms, "first_step_s": first_step_s}
    return {"status": "ok", "figures": figures}


def _built(model: str, scope: contextlib.AbstractContextManager[Any]) -> tuple[Any, Any]:
    with scope:
        network, optimizer = BUNDLED[model](SHAPES[model], CLASSES), keras.optimizers.Adam()
        optimizer.build(network.trainable_weights)
    return network, optimizer


def _decorated(model: str, devices: list[str], data: tf.data.Dataset, contender: str) -> Callable[[], tf.Tensor]:
    """Under `towers.function`, or `tf.function`, whose ops go to the first device by themselves."""
    if contender == "one_device":
        step = tf.function(training_step(*_built(model, tf.device(devices[0]))))
    else:
        options = CONTENDERS[contender]
        step = function(training_step(*_built(model, variables_for(devices, options))), devices=devices, **options)
    batches = iter(data)
    return lambda: step(*next(batches))


def _mirrored(model: str, devices: list[str], data: tf.data.Dataset) -> Callable[[], tf.Tensor]:
    """NCCL needs a card for each replica."""
    cards = logical_devices("GPU")
    has_nccl = len({cards[device] for device in devices if device in cards}) == len(devices) > 1
    reduction = tf.distribute.NcclAllReduce() if has_nccl else tf.distribute.ReductionToOneDevice()
    strategy = tf.distribute.MirroredStrategy(devices, reduction)
    network, optimizer = _built(model, strategy.scope())
    replica, batches = (
        training_step(network, optimizer, len(devices)),
        iter(strategy.experimental_distribute_dataset(data)),
    )
    step = tf.function(lambda shards: strategy.reduce("SUM", strategy.run(replica, shards), None))
    return lambda: step(next(batches))
