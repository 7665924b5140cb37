"""Times one contender's step for `towers check`. Each reads its batches from a `tf.data` pipeline on the host."""

import gc
import statistics
from typing import Any

import tensorflow as tf

from towers.check import contenders
from towers.check.catalog import FUNCTION_OPTIONS
from towers.check.models import CHECK_MODELS
from towers.check.timing import seconds_per_step
from towers.check.variables import variable_device
from towers.devices.configure import configure_devices

_ROUNDS = 5
_PEERS = {"one_device": contenders.one_device, "mirrored": contenders.mirrored}


def time_step(count: int, model: str, contender: str, towers: int, batch_size: int, seconds: float) -> dict[str, Any]:
    """Uses the first `towers` of `count` devices, and gives each `batch_size` examples."""
    devices, size = configure_devices(count, virtual=True)[:towers], batch_size * towers
    gc.collect()  # The last contender's variables may still be on the GPUs.
    built = _build(contender, contenders.Workload(CHECK_MODELS[model], size, devices))
    with tf.device("/cpu:0"):
        data = tf.data.Dataset.from_tensors(built.batch).repeat()
    batches = iter(built.distribute(data) if built.distribute else data)

    def step() -> tf.Tensor:
        return built.step(*next(batches))

    first_step_s = seconds_per_step(step)
    _warm_up, *rounds = (seconds_per_step(step, seconds=seconds / _ROUNDS) for _ in range(1 + _ROUNDS))
    step_ms = 1000 * statistics.mean(rounds)
    figures = {"step_ms": step_ms, "examples_per_second": 1000 * size / step_ms, "first_step_s": first_step_s}
    return {"status": "ok", "figures": figures}


def _build(contender: str, workload: contenders.Workload) -> contenders.Contender:
    if contender in _PEERS:
        return _PEERS[contender](workload)
    options = FUNCTION_OPTIONS[contender]
    return contenders.with_function(workload, variable_device(workload.devices, options), **options)
