"""Keras's Adam and SGD as one kernel for each variable.

Keras spells an update out in up to twenty ops, which for a model of many small variables costs as much as
its backward pass. TensorFlow's own kernels compute the same formulas on the same slots.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf


def fused_update_step(optimizer: Any) -> Callable[..., None]:
    """A wrapper for the optimizer's `update_step`, good for one trace. What has no kernel is left to Keras."""
    method = type(optimizer).update_step if "update_step" not in vars(optimizer) else None
    is_adam = method is keras.optimizers.Adam.update_step and not optimizer.amsgrad
    make = _adam if is_adam else _sgd if method is keras.optimizers.SGD.update_step else None
    kernels: dict[tuple[tf.DType, str], Callable[..., None]] = {}

    def update_step(unfused: Callable[..., None], gradient: Any, variable: tf.Variable, learning_rate: Any) -> None:
        if not make or isinstance(gradient, tf.IndexedSlices) or variable.dtype not in (tf.float32, tf.float64):
            return unfused(gradient, variable, learning_rate)
        key = variable.dtype, variable.device
        if key not in kernels:
            kernels[key] = make(optimizer, functools.partial(_scalar, variable.dtype), learning_rate)
        return kernels[key](gradient, variable.handle, optimizer._get_variable_index(variable))

    return update_step


def _scalar(dtype: tf.DType, value: Any) -> tf.Tensor:
    return tf.reshape(keras.ops.cast(value, dtype), [])


def _adam(optimizer: Any, scalar: Callable[[Any], tf.Tensor], learning_rate: Any) -> Callable[..., None]:
    step, beta_1, beta_2 = map(scalar, (optimizer.iterations + 1, optimizer.beta_1, optimizer.beta_2))
    shared = {"beta1": beta_1, "beta2": beta_2, "beta1_power": beta_1**step, "beta2_power": beta_2**step}
    shared |= {"lr": scalar(learning_rate), "epsilon": scalar(optimizer.epsilon)}

    def update(gradient: tf.Tensor, handle: tf.Tensor, index: int) -> None:
        m, v = optimizer._momentums[index].handle, optimizer._velocities[index].handle
        tf.raw_ops.ResourceApplyAdam(var=handle, m=m, v=v, grad=gradient, **shared)

    return update


def _sgd(optimizer: Any, scalar: Callable[[Any], tf.Tensor], learning_rate: Any) -> Callable[..., None]:
    rate, momentum = scalar(learning_rate), scalar(optimizer.momentum)

    def update(gradient: tf.Tensor, handle: tf.Tensor, index: int) -> None:
        if optimizer.momentum == 0:
            tf.raw_ops.ResourceApplyGradientDescent(var=handle, alpha=rate, delta=gradient)
        else:
            slot = optimizer.momentums[index].handle
            tf.raw_ops.ResourceApplyKerasMomentum(
                var=handle, accum=slot, lr=rate, grad=gradient, momentum=momentum, use_nesterov=optimizer.nesterov
            )

    return update
