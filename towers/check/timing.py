"""The timer of `towers check` and scripts/benchmark.py."""

import time
from collections.abc import Callable

import tensorflow as tf


def seconds_per_step(step: Callable[[], tf.Tensor], steps: int = 1, seconds: float = 0) -> float:
    """The mean over at least `steps` calls, and at least `seconds`.

    It waits for the devices only after the last call, so that the host runs ahead of them as in real training.
    """
    started, done = time.perf_counter(), 0
    while done < steps or time.perf_counter() - started < seconds:
        loss = step()
        done += 1
    float(loss)
    tf.test.experimental.sync_devices()  # The loss can be ready before the update is.
    return (time.perf_counter() - started) / done
