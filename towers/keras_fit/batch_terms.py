"""Reads from a graph whether a loss term is a mean or a sum over the batch. Towers must merge the two differently."""

import functools
from typing import Any, NamedTuple

import tensorflow as tf

WHOLE = "of_whole_batch"
"""Names an op whose value is the whole batch's already, and so is the same on every tower."""

_SUMS = frozenset({"Sum", "L2Loss"})
_ADDITIONS = frozenset({"Add", "AddN", "AddV2", "Pack", "Sub"})
_DIVISIONS = frozenset({"Div", "DivNoNan", "RealDiv"})
_LINEAR = frozenset({"Cast", "ExpandDims", "Identity", "Mean", "Neg", "Reshape", "Squeeze", "StopGradient", "Sum"})


class _Growth(NamedTuple):
    """A value grows as the number of rows to this `power`. It is `pooled` if it adds up the rows' data."""

    power: int = 0
    pooled: bool = False


class _NotAdditiveError(Exception):
    """The batch's value cannot be had from the shards' values."""


def batch_power(term: tf.Tensor) -> int | None:
    """0 for a mean over the batch or a term without it, 1 for a sum, and None for anything else.

    The term must have been traced with an unknown batch size, which is how its rows are told from other axes.
    """
    local = _local_ops(term.graph)

    @functools.cache
    def growth(reference: Any) -> _Growth:
        tensor = reference.deref()
        if tensor.op not in local:
            return _Growth()
        if tensor.op.type == "StridedSlice" and tensor.op.inputs[0].op.type == "Shape":
            return _Growth(_is_unknown_length(tensor))
        if _has_rows(tensor) and tensor.op.type not in {"Mul", *_DIVISIONS}:
            return _Growth()
        parts = [growth(item.ref()) for item in tensor.op.inputs]
        if _has_rows(tensor):
            return _combine(tensor.op, [_Growth(part.power) for part in parts])
        return _pool(tensor.op, parts) if any(map(_has_rows, tensor.op.inputs)) else _combine(tensor.op, parts)

    try:
        power = growth(term.ref()).power
    except _NotAdditiveError:
        return None
    return power if power in (0, 1) else None


def _local_ops(graph: tf.Graph) -> set[tf.Operation]:
    """The ops whose values can differ between towers."""
    local = set()
    for op in graph.get_operations():
        is_input = op.type == "Placeholder" and op.outputs[0].dtype != tf.resource
        is_whole = op.name.rpartition("/")[2].startswith(WHOLE)
        if is_input or (not is_whole and any(item.op in local for item in op.inputs)):
            local.add(op)
    return local


def _has_rows(tensor: tf.Tensor) -> bool:
    return not tensor.shape.is_fully_defined()


def _is_unknown_length(lengths: tf.Tensor) -> bool:
    """Whether a slice of a tensor's shape holds the number of rows."""
    shape, start = lengths.op.inputs[0].op.inputs[0].shape, tf.get_static_value(lengths.op.inputs[1])
    return start is None or shape.rank is None or shape[int(start[0])] is None


def _pool(op: tf.Operation, parts: list[_Growth]) -> _Growth:
    """An op that takes rows and gives none."""
    if op.type in ("Shape", "Size"):
        return _Growth(1)
    if op.type in _SUMS or op.type == "Mean":
        return _Growth(parts[0].power + (op.type in _SUMS), pooled=True)
    raise _NotAdditiveError


def _combine(op: tf.Operation, parts: list[_Growth]) -> _Growth:
    if not any(part.power or part.pooled for part in parts):
        return _Growth()
    if op.type in _LINEAR:
        return parts[0]
    if op.type == "Mul" and not (parts[0].pooled and parts[1].pooled):
        return _Growth(parts[0].power + parts[1].power, parts[0].pooled or parts[1].pooled)
    if op.type in _DIVISIONS and not parts[1].pooled:
        return _Growth(parts[0].power - parts[1].power, parts[0].pooled)
    powers = {part.power for part, item in zip(parts, op.inputs, strict=True) if not _is_zero(item)}
    if op.type in _ADDITIONS and len(powers) == 1:
        return _Growth(powers.pop(), any(part.pooled for part in parts))
    if op.type in ("Pack", "Prod") and not any(part.pooled for part in parts):  # A shape, and its number of elements.
        return _Growth(max(powers))
    raise _NotAdditiveError


def _is_zero(tensor: tf.Tensor) -> bool:
    value = tf.get_static_value(tensor)
    return value is not None and not value.any()
