"""What a call of a function under `tower_fn` returns."""

import dataclasses
import functools
from typing import Any

import tensorflow as tf

from towers.runtime.modes.gradients import Pairs, Summed


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    """The whole batch's result. A `tf.function` can return it.

    `loss` is the weighted mean plus the regularization, and `weight` the total weight. `grad_norm` is taken
    before clipping. `skipped` says that the total weight was 0 or a gradient not finite. In a `tf.Graph`,
    `train_op` makes the update. What a call did not compute is `None`.
    """

    loss: tf.Tensor | None
    weight: tf.Tensor | None
    outputs: dict[str, Any]
    grad_norm: tf.Tensor | None
    skipped: tf.Tensor
    _summed: Summed | None = dataclasses.field(default=None, repr=False)
    _pairs: Pairs | None = dataclasses.field(default=None, repr=False)
    train_op: tf.Operation | None = None

    @functools.cached_property
    def gradients(self) -> list[tuple[Any, Any]] | None:
        """The averaged and clipped `(gradient, variable)` pairs. They are unpacked on first use."""
        return None if self._summed is None or self._pairs is None else self._pairs.of(self._summed)

    def __tf_flatten__(self) -> tuple[Any, tuple[Any, ...]]:
        return (self._pairs,), (self.loss, self.weight, self.outputs, self.grad_norm, self.skipped, self._summed)

    @classmethod
    def __tf_unflatten__(cls, metadata: Any, components: tuple[Any, ...]) -> "Result":
        return cls(*components, *metadata)
