"""The latest loss and the count of failed steps, kept on the device that computes them until they are asked for."""

from collections.abc import Sequence

import tensorflow as tf

from towers.compat.tensorflow.variables import hidden_variable
from towers.core.options import StepOptions
from towers.devices.hardware import are_gpus
from towers.runtime.modes.interface import mode_of
from towers.training.stepping import Stepped

# Dynamic loss scaling may rightly skip some twenty steps in a row while it finds its scale.
MAX_FAILURES = 50


def results_gpu(options: StepOptions, devices: Sequence[str]) -> str | None:
    """The GPU on which a step leaves its loss, or `None` where the host has it."""
    mode = mode_of(options, devices)
    return devices[0] if (mode.has_copies or mode.streams_weights) and are_gpus(devices[:1]) else None


class Streak:
    """Counts the steps in a row whose loss or gradient was not finite.

    From `MAX_FAILURES` on it counts every step, so that a late reader still finds the streak, and where it began.
    """

    def __init__(self, device: str) -> None:
        self._device = device
        self._loss = hidden_variable(lambda: tf.constant(0.0), "last_loss", device)
        self._failures = hidden_variable(lambda: tf.constant(0, tf.int64), "failures", device)

    def start_at(self, failures: int) -> None:
        with tf.device(self._device):
            self._failures.assign(failures, read_value=False)

    def note(self, result: Stepped) -> None:
        with tf.device(self._device):
            before = self._failures.read_value()
            failed = tf.not_equal(result.weight, 0) & (result.skipped | ~tf.math.is_finite(result.loss))
            self._failures.assign((before + 1) * tf.cast(failed | (before >= MAX_FAILURES), tf.int64), read_value=False)
            self._loss.assign(tf.cast(result.loss, tf.float32), read_value=False)

    def read(self) -> tuple[float, int]:
        """The loss and the count."""
        with tf.device(self._device):
            return float(self._loss.numpy()), int(self._failures.numpy())
