"""The one rule by which towers' gradients become one."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from towers.compat.keras.variables import backend_variable, name_of
from towers.errors import TowersError

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices


def average_gradients(
    tower_grads: Iterable[Iterable[tuple[Gradient | None, Any]]], weights: Any = None
) -> list[tuple[Gradient | None, Any]]:
    """Turns each tower's `(gradient, variable)` pairs into their mean, computed on the variable's device.

    `weights` has one number or scalar per tower, such as its shard's size; a tower of weight 0 adds nothing,
    even NaN. A `None` counts as zero, and stays `None` where all towers have it. Sparse gradients stay
    sparse, with each row once.
    """
    towers = [list(pairs) for pairs in tower_grads]
    variables = _shared_variables(towers)
    shares = _shares(weights, len(towers))
    averaged = []
    with tf.name_scope("average_gradients"):
        for position, variable in enumerate(variables):
            with tf.device(None), tf.device(backend_variable(variable).device):
                averaged.append((_mean([pairs[position][0] for pairs in towers], shares), variable))
    if all(gradient is None for gradient, _ in averaged):
        raise no_gradient_error(variables)
    return averaged


def no_gradient_error(variables: Sequence[Any]) -> TowersError:
    if not variables:
        return TowersError("There is no trainable variable to compute gradients for. Check the model's `trainable`.")
    names = ", ".join(map(name_of, variables[:3])) + (", ..." if len(variables) > 3 else "")
    return TowersError(
        f"The loss has no gradient for any variable ({names}). "
        "Compute it from the model's outputs with differentiable ops: argmax, integer casts and NumPy are not."
    )


def accumulator_dtype(dtype: tf.DType) -> tf.DType:
    """The type to add values up in. In half precision a running sum soon stops growing, or overflows on its way."""
    return tf.float32 if dtype in (tf.float16, tf.bfloat16) else dtype


def widened(value: tf.Tensor) -> tf.Tensor:
    return tf.cast(value, accumulator_dtype(value.dtype))


def zero_unless(condition: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    """`value`, or zeros. Multiplying by 0 would let a NaN through."""
    return tf.where(condition, value, tf.zeros([], value.dtype))


def sum_duplicate_rows(values: tf.Tensor, indices: tf.Tensor, dense_shape: Any) -> tf.IndexedSlices:
    """Sparse rows with each index once. Keras's optimizers and `global_norm` are wrong on duplicates."""
    rows, positions = tf.unique(indices)
    sums = tf.math.unsorted_segment_sum(widened(values), positions, tf.size(rows))
    return tf.IndexedSlices(tf.cast(sums, values.dtype), rows, dense_shape)


def _mean(gradients: list[Gradient | None], shares: list[Any]) -> Gradient | None:
    present = [(gradient, share) for gradient, share in zip(gradients, shares, strict=True) if gradient is not None]
    if not present:
        return None
    dtype = tf.as_dtype(present[0][0].dtype)
    if not all(isinstance(gradient, tf.IndexedSlices) for gradient, _ in present):
        return tf.cast(tf.add_n([_scaled(tf.convert_to_tensor(gradient), share) for gradient, share in present]), dtype)
    values = tf.concat([_scaled(gradient.values, share) for gradient, share in present], 0)
    indices = tf.concat([tf.cast(gradient.indices, tf.int64) for gradient, _ in present], 0)
    mean = sum_duplicate_rows(values, indices, present[0][0].dense_shape)
    return tf.IndexedSlices(tf.cast(mean.values, dtype), mean.indices, mean.dense_shape)


def _scaled(value: tf.Tensor, share: Any) -> tf.Tensor:
    value = widened(value)
    if tf.is_tensor(share):
        return zero_unless(share > 0, value * tf.cast(share, value.dtype))
    return value * share if share else tf.zeros_like(value)


def _shares(weights: Any, count: int) -> list[Any]:
    """Each tower's fraction of the total weight; all 0 when that is 0."""
    if weights is None:
        return [1 / count] * count
    weights = tf.unstack(weights, weights.shape[0] or count) if tf.is_tensor(weights) else list(weights)
    if len(weights) != count:
        raise TowersError(f"There are {len(weights)} weights for {count} towers. Give one weight per tower.")
    known = [tf.get_static_value(weight) for weight in weights]
    if any(weight is None for weight in known):
        stacked = tf.stack([tf.cast(weight, tf.float64) for weight in weights])
        return tf.unstack(tf.math.divide_no_nan(stacked, tf.reduce_sum(stacked)))
    if not all(np.ndim(weight) == 0 and 0 <= weight < math.inf for weight in known):
        raise TowersError(f"Each tower's weight must be one finite number, 0 or more, but they are {known}.")
    total = sum(map(float, known))
    return [float(weight) / (total or 1) for weight in known]


def _shared_variables(towers: list[list[tuple[Any, Any]]]) -> list[Any]:
    if not towers:
        raise TowersError("There are no towers to average. Pass one list of (gradient, variable) pairs per tower.")
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pairs in towers for pair in pairs):
        raise TowersError("Each tower must give (gradient, variable) pairs. Pass list(zip(gradients, variables)).")
    variables = [variable for _, variable in towers[0]]
    for index, pairs in enumerate(towers):
        if len(pairs) != len(variables):
            raise TowersError(
                f"Tower {index} has {len(pairs)} gradients, but tower 0 has {len(variables)}. "
                "List the same variables on every tower, with None for a missing gradient."
            )
        for first, (_, variable) in zip(variables, pairs, strict=True):
            if backend_variable(variable) is not backend_variable(first):
                raise TowersError(
                    f"Tower {index} has variable '{name_of(variable)}' where tower 0 has another, '{name_of(first)}'. "
                    "Towers must share their variables, and list them in the same order."
                )
    return variables
