"""One interface for Keras 3 and `tf.compat.v1.train` optimizers."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from towers.compat.hooks import Probe, hooked
from towers.compat.keras.fused_updates import fused_updates
from towers.compat.keras.overrides import overridden_methods
from towers.compat.keras.variables import backend_variable, is_overwritten, name_of
from towers.compat.tensorflow.variables import slots_keep_their_device
from towers.compat.versions import KERAS
from towers.errors import TowersError


def _has_the_private_attributes() -> bool:
    with tf.Graph().as_default():
        inner, weight = keras.optimizers.SGD(), keras.Variable(0.0)
        (scaler := keras.optimizers.LossScaleOptimizer(inner)).build([weight])
        needed = (scaler.dynamic_scale, scaler.step_counter, inner._distribution_strategy.extended.update)
        return _knows(inner, weight) and all(item is not None for item in needed)


def _knows(optimizer: Any, variable: Any) -> bool:
    return optimizer._var_key(variable) in optimizer._trainable_variables_indices


_PROBE = Probe("Training with a Keras optimizer", KERAS, _has_the_private_attributes)


@contextlib.contextmanager
def changing_gradients(change: Callable[[Any, Sequence[Any], Any], Sequence[Any]]) -> Iterator[None]:
    """Inside the block, an optimizer applies `change(optimizer, gradients, variables)`, after any unscaling."""

    def apply(original: Any, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
        variables = None if trainable_variables is None else list(trainable_variables)
        return original(optimizer, change(optimizer, list(grads), variables), variables)

    def apply_gradients(original: Any, optimizer: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        pairs = list(grads_and_vars)
        gradients, variables = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        return original(
            optimizer, list(zip(change(optimizer, gradients, variables), variables, strict=True)), *args, **kwargs
        )

    with (
        hooked(keras.optimizers.Optimizer, "apply", apply),
        hooked(tf.compat.v1.train.Optimizer, "apply_gradients", apply_gradients),
    ):
        yield


def fusing_updates() -> contextlib.AbstractContextManager[None]:
    """For the Keras optimizers that code calls by itself."""

    def apply(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        with fused_updates(optimizer):
            return original(optimizer, *args, **kwargs)

    return hooked(keras.optimizers.Optimizer, "apply", apply)


def clipped(optimizer: Any, gradients: Sequence[Any], variables: Sequence[Any] | None, limit: float | None) -> Any:
    """The gradients with their global norm held to `limit`. Rows with one index are added before they count."""
    if not limit:
        return gradients
    limit *= getattr(optimizer, "loss_scale_factor", None) or 1
    pairs = zip(gradients, variables or [None] * len(gradients), strict=True)
    counted = {
        at: item for at, (item, variable) in enumerate(pairs) if item is not None and not is_overwritten(variable)
    }
    merged = (_distinct_rows(item) if isinstance(item, tf.IndexedSlices) else item for item in counted.values())
    factor = clip_factor(tf.sqrt(squared_norm(list(merged))), limit)
    return [
        tf.math.scalar_mul(tf.cast(factor, item.dtype), item) if at in counted else item
        for at, item in enumerate(gradients)
    ]


def clip_factor(norm: tf.Tensor, limit: float) -> tf.Tensor:
    return limit / tf.maximum(norm, limit)


def _distinct_rows(gradient: tf.IndexedSlices) -> tf.Tensor:
    unique, positions = tf.unique(gradient.indices)
    return tf.math.unsorted_segment_sum(gradient.values, positions, tf.size(unique))


def squared_norm(gradients: Sequence[Any]) -> tf.Tensor:
    tensors = [item.values if isinstance(item, tf.IndexedSlices) else item for item in gradients]
    dtype = tf.float64 if any(tensor.dtype == tf.float64 for tensor in tensors) else tf.float32
    return 2 * tf.add_n([tf.nn.l2_loss(tf.cast(tensor, dtype)) for tensor in tensors] or [tf.zeros([], dtype)])


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizer:
    """`inner` makes the update. `scaler` is the `LossScaleOptimizer` around it, if there is one."""

    inner: Any
    scaler: Any = None

    @classmethod
    def of(cls, optimizer: Any) -> "Optimizer":
        if isinstance(optimizer, keras.optimizers.Optimizer):
            KERAS.require()
            _PROBE.require()
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            if methods := overridden_methods(optimizer):
                raise TowersError(
                    f"tower_fn scales the loss itself, and would skip this LossScaleOptimizer's own {methods[0]}. "
                    "Use Keras's class as it is, or call the optimizer in a step under towers.function."
                )
            return cls(optimizer.inner_optimizer, optimizer)
        if isinstance(optimizer, tf.compat.v1.mixed_precision.MixedPrecisionLossScaleOptimizer):
            raise TowersError("tower_fn cannot scale the loss for this optimizer. Use keras's LossScaleOptimizer.")
        if isinstance(optimizer, keras.optimizers.Optimizer | tf.compat.v1.train.Optimizer):
            return cls(optimizer)
        if isinstance(optimizer, type):
            raise TowersError(f"The optimizer must be an object, not its class. Write {optimizer.__name__}(...).")
        raise TowersError(
            f"The optimizer must be a Keras 3 or a tf.compat.v1.train one, not a {type(optimizer).__module__}."
            f"{type(optimizer).__name__}. It comes first: f.step(optimizer, *batch)."
        )

    @property
    def is_keras(self) -> bool:
        return isinstance(self.inner, keras.optimizers.Optimizer)

    @property
    def scales_loss(self) -> bool:
        return self.scaler is not None or getattr(self.inner, "loss_scale_factor", None) is not None

    def build(self, variables: Sequence[Any]) -> None:
        """Makes a Keras optimizer's slots. The others make theirs when their update is traced."""
        if not self.is_keras:
            return
        outer = self.scaler or self.inner
        if not outer.built:
            home = backend_variable(variables[0]).device
            with tf.init_scope(), tf.device(home), slots_keep_their_device(), keras.name_scope(outer.name):
                outer.build(list(variables))

    def loss_scale(self) -> tf.Tensor | np.float64:
        if not self.scales_loss:
            return np.float64(1)
        scale = self.scaler.dynamic_scale if self.scaler else self.inner.loss_scale_factor
        return tf.cast(tf.convert_to_tensor(scale), tf.float64)

    def apply(self, gradients: Sequence[Any], variables: Sequence[Any], on_their_devices: bool) -> None:
        """One update, from gradients that are not scaled."""
        if not self.is_keras:
            self.inner.apply_gradients(zip(gradients, map(backend_variable, variables), strict=True))
            return
        if unknown := [variable for variable in variables if not _knows(self.inner, variable)]:
            raise TowersError(
                f"The optimizer was built without variable '{name_of(unknown[0])}', and Keras cannot add one later. "
                "Use a new optimizer, or call optimizer.build with all variables before the first step."
            )
        if factor := self.inner.loss_scale_factor:  # The optimizer divides by it.
            gradients = [
                gradient
                if is_overwritten(variable)
                else tf.math.scalar_mul(tf.constant(factor, gradient.dtype), gradient)
                for gradient, variable in zip(gradients, variables, strict=True)
            ]

        def update_at_home(update: Any, strategy: Any, variable: tf.Variable, *args: Any, **kwargs: Any) -> Any:
            with tf.device(variable.device if on_their_devices else ""):
                return update(strategy, variable, *args, **kwargs)

        with (
            hooked(type(self.inner._distribution_strategy.extended), "update", update_at_home),
            fused_updates(self.inner),
        ):
            self.inner.apply_gradients(list(zip(gradients, variables, strict=True)))

    def adjust_loss_scale(self, is_finite: tf.Tensor) -> None:
        """Halves a dynamic scale after an overflow, and doubles it after enough steps without one."""
        if self.scaler:
            scale, good_steps = self.scaler.dynamic_scale, self.scaler.step_counter
            is_due = good_steps + 1 >= self.scaler.dynamic_growth_steps
            scale.assign(scale * tf.where(is_finite, tf.where(is_due, 2.0, 1.0), 0.5))
            good_steps.assign(tf.where(is_finite & ~is_due, good_steps + 1, 0))
