"""What a call of a function under `tower_fn` returns."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from towers.compat.keras.variables import backend_variable
from towers.compiler.ir.values import Value
from towers.compiler.scheduling.buckets import Bucket, unpack_all
from towers.core.averaging import Gradient
from towers.core.pinning import home_of
from towers.core.update import as_applied


class PackedGradients(NamedTuple):
    """Dense gradients in `buckets`, yet to be multiplied by `factor`; and the others, by their variable's number."""

    buckets: list[tf.Tensor]
    factor: tf.Tensor | None
    gathered: dict[int, Gradient]


@dataclasses.dataclass(frozen=True, eq=False)
class GradientLayout:
    """`items` has the place of each of the `variables`' gradients in the `buckets`. Those `asked` are returned."""

    buckets: Sequence[Bucket]
    items: Mapping[int, Value]
    variables: Sequence[Any]
    asked: Sequence[Any]

    def pairs(self, packed: PackedGradients) -> list[tuple[Gradient | None, Any]]:
        items = unpack_all(
            self.buckets, dict(zip((bucket.value for bucket in self.buckets), packed.buckets, strict=True))
        )
        gradients = dict(packed.gathered)
        for number, value in self.items.items():
            with tf.device(home_of(variable := self.variables[number])):
                gradients[number] = as_applied(items[value], variable, packed.factor)
        found = {id(backend_variable(self.variables[number])): gradient for number, gradient in gradients.items()}
        return [(found.get(id(backend_variable(variable))), variable) for variable in self.asked]


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    """The global batch's result. A `tf.function` can return it.

    `loss` is the weighted mean plus the regularization, and `weight` the total weight. `grad_norm` is taken
    before clipping. `skipped` says that the total weight was 0 or a gradient not finite. In a `tf.Graph`,
    `train_op` makes the update. What a call did not compute is `None`.
    """

    loss: tf.Tensor | None
    weight: tf.Tensor | None
    outputs: dict[str, Any]
    grad_norm: tf.Tensor | None
    skipped: tf.Tensor
    _packed: PackedGradients | None = dataclasses.field(default=None, repr=False)
    _layout: GradientLayout | None = dataclasses.field(default=None, repr=False)
    train_op: tf.Operation | None = None

    @functools.cached_property
    def gradients(self) -> list[tuple[Any, Any]] | None:
        """The averaged and clipped `(gradient, variable)` pairs. They are unpacked on first use."""
        return None if self._packed is None or self._layout is None else self._layout.pairs(self._packed)

    def __tf_flatten__(self) -> tuple[Any, tuple[Any, ...]]:
        return (self._layout,), (self.loss, self.weight, self.outputs, self.grad_norm, self.skipped, self._packed)

    @classmethod
    def __tf_unflatten__(cls, metadata: Any, components: tuple[Any, ...]) -> "Result":
        return cls(*components, *metadata)
