"""A moving average of a model's weights, batch-norm statistics included."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from towers.compat.keras.variables import backend_variable
from towers.compat.tensorflow.split_variables import shards_of, split_like
from towers.core.pinning import pin_variables


@dataclasses.dataclass(frozen=True)
class Averages:
    """Empty when averaging is off."""

    decay: float
    pairs: dict[str, tuple[tf.Variable, tf.Variable]]

    @classmethod
    def of(cls, variables: dict[str, Any], decay: float | None) -> "Averages":
        pairs = {}
        for name, variable in ((name, backend_variable(variable)) for name, variable in variables.items()):
            if decay and variable.dtype.is_floating:
                with pin_variables(variable.device or "/cpu:0"), tf.device(variable.device), split_like(variable):
                    average = tf.Variable(tf.zeros(variable.shape, variable.dtype), trainable=False, name="average")
                pairs[f"{name}/ExponentialMovingAverage"] = variable, average
        return cls(decay or 0.0, pairs)

    @property
    def variables(self) -> dict[str, tf.Variable]:
        return {name: average for name, (_, average) in self.pairs.items()}

    def start(self) -> None:
        for variable, average in self._shard_pairs:
            with tf.device(average.device):
                average.assign(variable)

    def update(self, updates: Any, skipped: tf.Tensor) -> None:
        """For a step under `function`, which compiles it with the update, and shards it for a split table.

        The decay starts low, as in `tf.train.ExponentialMovingAverage`, so that the first weights soon fade.
        """
        with tf.device(backend_variable(updates).device):
            count = tf.cast(updates, tf.float32)
            rate = tf.where(skipped, 0.0, 1 - tf.minimum(self.decay, (1 + count) / (10 + count)))
        for variable, average in self.pairs.values():
            with tf.device(average.device):
                average.assign_sub((average - variable) * tf.cast(rate, average.dtype))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Inside the block, the model has the averages as its weights. Towers see either change only after a `sync`."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @property
    def _shard_pairs(self) -> list[tuple[tf.Variable, tf.Variable]]:
        return [each for pair in self.pairs.values() for each in zip(*map(shards_of, pair), strict=True)]

    def _swap(self) -> None:
        for variable, average in self._shard_pairs:
            with tf.device(average.device):
                held = variable.read_value()
                variable.assign(average)
                average.assign(held)
