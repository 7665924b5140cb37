"""Times two ops on each device, in the way that a comparison of a CPU with a GPU needs."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from towers.devices.tracing import strict_device
from towers.errors import TowersError

MIN_SIZE, MAX_SIZE = 32, 32768
_OPS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {"matmul": lambda x: tf.matmul(x, x), "inverse": tf.linalg.inv}
_RUNS = 5
_SLOW_MS = 250  # The next size would take eight times as long.


@dataclasses.dataclass(frozen=True)
class Timing:
    """The median time of `op` on a `size` by `size` float32 matrix."""

    op: str
    device: str
    size: int
    ms: float


def time_devices(devices: Sequence[str], max_size: int) -> list[Timing]:
    """Doubles the size up to `max_size`, or until a device is slow or out of memory."""
    if not MIN_SIZE <= max_size <= MAX_SIZE:
        raise TowersError(f"The largest matrix must have a side from {MIN_SIZE} to {MAX_SIZE}, not {max_size}.")
    return [timing for op in _OPS for device in devices for timing in _growing(op, device, max_size)]


def _growing(op: str, device: str, max_size: int) -> Iterator[Timing]:
    size, ms = MIN_SIZE, 0.0
    while size <= max_size and ms < _SLOW_MS:
        try:
            ms = _median_ms(_OPS[op], device, size)
        except tf.errors.ResourceExhaustedError:
            return
        yield Timing(op, device, size, ms)
        size *= 2


def _median_ms(op: Callable[[tf.Tensor], tf.Tensor], device: str, size: int) -> float:
    values = np.random.default_rng(size).random((size, size), np.float32)
    np.fill_diagonal(values, size)  # A dominant diagonal makes it invertible.
    with strict_device(device):  # The warm-up run, which also proves where the op runs.
        matrix = tf.identity(values)
        op(matrix)
    times = []
    with tf.device(device):
        for _ in range(_RUNS):
            tf.raw_ops.SyncDevice()
            start = time.perf_counter()
            op(matrix)
            tf.raw_ops.SyncDevice()  # A GPU op returns as soon as it is queued.
            times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)
