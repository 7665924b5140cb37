"""Times the steps, and keeps the host from running far ahead of the GPUs.

A call returns once a GPU's work is queued. So time is taken over intervals that end when the GPUs have caught up.
"""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence

import tensorflow as tf

from towers.devices.names import parse_device
from towers.training.team import Team

# A signal is seen only between calls, and the checkpoint then waits for all the steps that are queued.
_SECONDS_PER_INTERVAL = 0.5


@dataclasses.dataclass
class Meter:
    """Steps, the time that they took, and the part of it that was spent waiting for their input."""

    steps: int = 0
    examples: int = 0
    seconds: float = 0.0
    waiting: float = 0.0


class Pace:
    """Limits how many steps are queued before the host waits. Workers must call `catch_up` at the same steps."""

    def __init__(self, devices: Sequence[str], team: Team) -> None:
        names = {device: parse_device(device) for device in devices}
        self._gpus = [d for d, name in names.items() if name.kind == "GPU" and name.job in (None, "localhost")]
        self._team, self._length = team, 1
        self._total, self._interval = Meter(), Meter()
        self._started: float | None = None

    @property
    def steps_left(self) -> int:
        """How many more steps may be queued before `catch_up`."""
        return self._length - self._interval.steps

    @contextlib.contextmanager
    def waiting_for_input(self) -> Iterator[None]:
        started = self._start()
        yield
        self._interval.waiting += time.perf_counter() - started

    @contextlib.contextmanager
    def stepping(self, steps: int, batch_size: int) -> Iterator[None]:
        self._start()
        yield
        self._interval.steps += steps
        self._interval.examples += steps * batch_size

    def catch_up(self) -> None:
        """Ends the interval, and gives the next one its length. The clock stands still until that one starts."""
        if self._started is None:
            return
        queued = time.perf_counter()
        wait_for_gpus(self._gpus)
        ended, interval = time.perf_counter(), self._interval
        seconds = ended - self._started
        self._total.steps += interval.steps
        self._total.examples += interval.examples
        self._total.seconds += seconds
        self._total.waiting += max(interval.waiting - (ended - queued), 0)  # It cost nothing while GPUs were busy.
        self._interval, self._started = Meter(), None
        if interval.steps:
            self._length = self._team.least(max(1, int(_SECONDS_PER_INTERVAL * interval.steps / seconds)))

    def take(self) -> Meter:
        """The intervals that have ended since the last call."""
        total, self._total = self._total, Meter()
        return total

    def _start(self) -> float:
        now = time.perf_counter()
        self._started = now if self._started is None else self._started
        return now


def wait_for_gpus(gpus: Sequence[str]) -> None:
    """Blocks until the GPUs have run all that is queued, without copying anything to the host."""
    for gpu in gpus:
        with tf.device(gpu):
            tf.raw_ops.SyncDevice()
