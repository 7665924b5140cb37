"""The count of a function's calls, on which its random ops are keyed."""

import dataclasses
from collections.abc import Callable

import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class CallCounter:
    """`variable` makes the counter, and only a step with random ops calls it. Without it, the count stays 0."""

    variable: Callable[[], tf.Variable] | None = None

    def so_far(self) -> tf.Tensor:
        """In a `tf.Graph`, no initializer that the user knows of sets the counter."""
        if self.variable is None:
            return tf.constant(0, tf.int64)
        calls = self.variable()
        if tf.compat.v1.executing_eagerly_outside_functions():
            return calls.read_value()
        return tf.cond(calls.is_initialized(), calls.read_value, lambda: tf.constant(0, tf.int64))

    def count(self) -> None:
        if self.variable is None:
            return
        with tf.device((calls := self.variable()).device):
            if tf.compat.v1.executing_eagerly_outside_functions():
                calls.assign_add(1)
            else:
                calls.assign(self.so_far() + 1)
