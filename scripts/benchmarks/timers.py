"""What contenders.py, keras_jax.py and pytorch.py each return from their `make`."""

import dataclasses
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True)
class Timers:
    """`eager` and `loop` run a number of training steps, and return the seconds per step.

    `loop` runs them inside a `tf.function`, for a contender that can. `tuning` returns what towers chose for the step.
    """

    eager: Callable[[int], float]
    loop: Callable[[int], float] | None = None
    tuning: Callable[[], Any] = dict
