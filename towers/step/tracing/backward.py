"""Adds the backward pass to a tower's trace."""

from typing import Any

import tensorflow as tf

from towers.compat.tensorflow.variables import backend_variable, name_of
from towers.core.averaging import no_gradient_error
from towers.errors import TowersError
from towers.step.tracing.returns import Returned


def backward_pass(
    returned: Returned, scale: tf.Tensor, handles: dict[Any, Any], trained: list[Any]
) -> tuple[dict[str, tf.Tensor], dict[str, tf.Tensor]]:
    """The dense and the sparse gradients by name, in the order in which they become ready.

    `handles` maps the references of the trace's handles to their variables.
    """
    dense, sparse = {}, {}
    gradients = _gradients(returned, scale, _differentiable(handles, trained), trained)
    for number, (data, penalty) in reversed(gradients.items()):
        if data is None:
            data = tf.zeros_like(tf.convert_to_tensor(penalty))
        parts = {f"gradient/{number}": data} | ({} if penalty is None else {f"penalty/{number}": penalty})
        is_sparse = all(isinstance(part, tf.IndexedSlices) for part in parts.values())
        for name, part in parts.items():
            if is_sparse:
                sparse.update({f"{name}/values": part.values, f"{name}/indices": tf.cast(part.indices, tf.int64)})
            else:
                dense[name] = tf.convert_to_tensor(part)
    return dense, sparse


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


def _gradients(
    returned: Returned, scale: tf.Tensor, handles: dict[int, tf.Tensor], trained: list[Any]
) -> dict[int, Any]:
    """For each variable that has any, the gradients of the loss's sum and of a separate regularization."""
    if "loss" not in returned.sums:
        raise TowersError("There is nothing to differentiate: the function's dict has no 'loss'.")
    objectives = [returned.sums["loss"]]
    if returned.regularization is not None and returned.weight_follows_size:
        objectives[0] += returned.sums["weight"] * returned.regularization
    elif returned.regularization is not None:
        objectives.append(returned.sums["regularization"])
    scale = tf.cast(scale, objectives[0].dtype)
    data, *penalty = (tf.gradients(objective, list(handles.values()), scale) for objective in objectives)
    if not returned.weight_follows_size:
        data = [_finite_if(tf.equal(returned.sums["weight"], 0), gradient) for gradient in data]
    pairs = zip(handles, data, penalty[0] if penalty else [None] * len(data), strict=True)
    found = {number: (one, other) for number, one, other in pairs if one is not None or other is not None}
    if not found:
        raise no_gradient_error(trained)
    return found


def _finite_if(weightless: tf.Tensor, gradient: Any) -> Any:
    """Drops the NaN that a mean over no tokens leaves. The rest may have come from other towers' losses."""
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(_finite_if(weightless, gradient.values), gradient.indices, gradient.dense_shape)
    if gradient is None:
        return None
    return tf.where(tf.logical_and(weightless, tf.math.is_nan(gradient)), tf.zeros([], gradient.dtype), gradient)
