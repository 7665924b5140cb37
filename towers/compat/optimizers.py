"""One face for Keras 3 and `tf.compat.v1.train` optimizers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from towers.compat.hooks import wrapped
from towers.compat.keras.fused_updates import fused_update_step
from towers.compat.tensorflow.variables import backend_variable, name_of
from towers.errors import TowersError


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizer:
    """`inner` makes the update. `scaler` is the `LossScaleOptimizer` around it, if there is one."""

    inner: Any
    scaler: Any = None

    @classmethod
    def of(cls, optimizer: Any) -> "Optimizer":
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            return cls(optimizer.inner_optimizer, optimizer)
        if isinstance(optimizer, tf.compat.v1.mixed_precision.MixedPrecisionLossScaleOptimizer):
            raise TowersError("tower_fn cannot scale the loss for this optimizer. Use keras's LossScaleOptimizer.")
        if isinstance(optimizer, keras.optimizers.Optimizer | tf.compat.v1.train.Optimizer):
            return cls(optimizer)
        raise TowersError(
            f"The optimizer must be a Keras 3 or a tf.compat.v1.train one, not a {type(optimizer).__module__}."
            f"{type(optimizer).__name__}. It comes first: f.step(optimizer, *batch)."
        )

    @property
    def is_keras(self) -> bool:
        return isinstance(self.inner, keras.optimizers.Optimizer)

    @property
    def clips_globally(self) -> bool:
        return bool(getattr(self.inner, "global_clipnorm", None))

    @property
    def scales_loss(self) -> bool:
        return self.scaler is not None or getattr(self.inner, "loss_scale_factor", None) is not None

    def build(self, variables: Sequence[Any]) -> None:
        """Makes a Keras optimizer's slots. The others make theirs when their update is traced."""
        if not self.is_keras:
            return
        outer = self.scaler or self.inner
        if not outer.built:
            with tf.init_scope(), tf.device(backend_variable(variables[0]).device), keras.name_scope(outer.name):
                outer.build(list(variables))
        for variable in variables:
            if self.inner._var_key(variable) not in self.inner._trainable_variables_indices:
                raise TowersError(
                    f"The optimizer was built without variable '{name_of(variable)}', and Keras cannot add one later. "
                    "Use a new optimizer, or call optimizer.build with all variables before the first step."
                )

    def loss_scale(self) -> tf.Tensor | float:
        if not self.scales_loss:
            return 1.0
        scale = self.scaler.dynamic_scale if self.scaler else self.inner.loss_scale_factor
        return tf.cast(tf.convert_to_tensor(scale), tf.float64)

    def apply(self, gradients: Sequence[Any], variables: Sequence[Any], on_their_devices: bool) -> None:
        """One update, from gradients that are not scaled."""
        if not self.is_keras:
            self.inner.apply_gradients(zip(gradients, map(backend_variable, variables), strict=True))
            return
        if factor := self.inner.loss_scale_factor:  # The optimizer divides by it.
            gradients = [tf.math.scalar_mul(tf.constant(factor, item.dtype), item) for item in gradients]

        def update_at_home(update: Any, variable: tf.Variable, *args: Any, **kwargs: Any) -> Any:
            with tf.device(variable.device if on_their_devices else ""):
                return update(variable, *args, **kwargs)

        with (
            wrapped(self.inner._distribution_strategy.extended, "update", update_at_home),
            wrapped(self.inner, "update_step", fused_update_step(self.inner)),
        ):
            self.inner.apply(list(gradients), list(variables))

    def adjust_loss_scale(self, is_finite: tf.Tensor) -> None:
        """Halves a dynamic scale after an overflow, and doubles it after enough steps without one."""
        if self.scaler:
            scale, good_steps = self.scaler.dynamic_scale, self.scaler.step_counter
            is_due = good_steps + 1 >= self.scaler.dynamic_growth_steps
            scale.assign(scale * tf.where(is_finite, tf.where(is_due, 2.0, 1.0), 0.5))
            good_steps.assign(tf.where(is_finite & ~is_due, good_steps + 1, 0))
