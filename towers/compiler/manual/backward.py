"""Adds the backward pass to a tower's trace.

It starts from the gradient that the whole batch's loss sends to this shard. So every tensor in it has the value that
it has on one device, which float16 and any `custom_gradient` that is not linear depend on, and the towers' results
need only be added up.
"""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from towers.compat.keras.variables import backend_variable, is_float8_range, is_overwritten, name_of
from towers.compiler.manual.returns import Key, Kind, Returned
from towers.core.averaging import no_gradient_error, widened
from towers.errors import TowersError


def backward_pass(
    returned: Returned, given: Mapping[str, tf.Tensor], handles: dict[Any, Any], trained: list[Any]
) -> tuple[dict[Key, tf.Tensor], dict[Key, tf.Tensor]]:
    """The gradients, in the order in which they become ready: those to all-reduce, and those to all-gather.

    `given` has `loss_scale`, `total_weight` and `batch_size`. `handles` maps references of handles to their variables.
    """
    sums, gathers, variables = {}, {}, list(handles.values())
    gradients = _gradients(returned, given, _differentiable(handles, trained))
    if not gradients:
        raise no_gradient_error(trained)
    for number, gradient in reversed(gradients.items()):
        if is_float8_range(variables[number]):
            gathers[Key(Kind.FLOAT8_RANGE, number)] = gradient[None]
        elif isinstance(gradient, tf.IndexedSlices):
            gathers[Key(Kind.SPARSE_VALUES, number)] = gradient.values
            gathers[Key(Kind.SPARSE_INDICES, number)] = tf.cast(gradient.indices, tf.int64)
        elif is_overwritten(variables[number]) and not _follows_from(gradient, given["loss_scale"]):
            raise TowersError(
                f"'{name_of(variables[number])}' is overwritten with a value that is not a gradient, and towers cannot "
                "tell how to merge the shards' values of it. Return the value as an output, and assign it outside."
            )
        else:
            sums[Key(Kind.GRADIENT, number)] = widened(gradient)
    return sums, gathers


def _differentiable(handles: dict[Any, Any], trained: list[Any]) -> dict[int, tf.Tensor]:
    """The handles of the trained variables that the function uses, by their number in the trace."""
    wanted = {id(backend_variable(variable)) for variable in trained}
    for variable in trained:
        if tf.as_dtype(variable.dtype).is_complex:
            raise TowersError(f"Cannot train complex variable '{name_of(variable)}'. Keep its two parts as floats.")
    return {
        number: handle.deref()
        for number, (handle, variable) in enumerate(handles.items())
        if id(backend_variable(variable)) in wanted and tf.as_dtype(variable.dtype).is_floating
    }


def _gradients(returned: Returned, given: Mapping[str, tf.Tensor], handles: dict[int, tf.Tensor]) -> dict[int, Any]:
    """The gradient of `loss / total_weight + regularization / batch_size`, for each variable that has one."""
    if "loss" not in returned.sums:
        raise TowersError("There is nothing to differentiate: the function's dict has no 'loss'.")
    sums, divisors = returned.sums, {"loss": given["total_weight"], "regularization": given["batch_size"]}
    seeds = {
        name: tf.cast(tf.math.divide_no_nan(given["loss_scale"], tf.cast(divisor, tf.float64)), sums[name].dtype)
        for name, divisor in divisors.items()
        if name in sums
    }

    def of(*names: str) -> list[Any]:
        # `tf.gradients` would colocate a loop's gradient with the loop by name, and so tie all towers to one device.
        ends, starts = [sums[name] for name in names], [seeds[name] for name in names]
        return tf.compat.v1.gradients(ends, list(handles.values()), starts)

    if not returned.may_be_a_mean_of_nothing:
        found = of(*seeds)
    else:
        found = [_finite_if(tf.equal(sums["weight"], 0), gradient) for gradient in of("loss")]
        found = list(map(_added, found, of("regularization"))) if "regularization" in seeds else found
    return {number: gradient for number, gradient in zip(handles, found, strict=True) if gradient is not None}


def _finite_if(weightless: tf.Tensor, gradient: Any) -> Any:
    """Drops the NaN that a mean over no tokens leaves. The rest may have come from other towers' losses."""
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(_finite_if(weightless, gradient.values), gradient.indices, gradient.dense_shape)
    if gradient is None:
        return None
    return tf.where(tf.logical_and(weightless, tf.math.is_nan(gradient)), tf.zeros([], gradient.dtype), gradient)


def _added(one: Any, other: Any) -> Any:
    if one is None or other is None:
        return other if one is None else one
    if isinstance(one, tf.IndexedSlices) and isinstance(other, tf.IndexedSlices):
        indices = [tf.cast(rows.indices, tf.int64) for rows in (one, other)]
        return tf.IndexedSlices(tf.concat([one.values, other.values], 0), tf.concat(indices, 0), one.dense_shape)
    return tf.convert_to_tensor(one) + tf.convert_to_tensor(other)


def _follows_from(result: tf.Tensor, source: tf.Tensor) -> bool:
    reached = {source.op}
    for op in result.graph.get_operations():
        if any(tensor.op in reached for tensor in op.inputs):
            reached.add(op)
    return result.op in reached
