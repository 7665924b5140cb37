"""Constant folding, with symbolic dimensions, of the small integer tensors in which a graph computes its shapes."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from towers.compiler.ir import abstract
from towers.compiler.ir.abstract import BATCH, Dim, Number, SymbolicDim, plus, product, quotient, times
from towers.compiler.rules.op_sharding import OpInfo
from towers.compiler.rules.reductions import MaybeReduced

MAX_NUMBERS = 32
"""A longer tensor is data, not a shape."""


def numbers_of(info: OpInfo, batch: Dim) -> list[np.ndarray] | None:
    """The op's outputs as arrays of `Number`s, or `None` if it cannot be folded."""
    kind, first, found = info.op.type, next(iter(info.op.source.outputs), None), None
    if first is None or first.dtype not in (tf.int32, tf.int64) or (first.shape.num_elements() or 0) > MAX_NUMBERS:
        return None
    if kind in _FROM_SHAPES and all(aval.shape is not None for aval in info.inputs):
        found = _FROM_SHAPES[kind](info)
    elif kind in _FROM_VALUES or kind in _BROADCASTS:
        fold = _FROM_VALUES.get(kind) or functools.partial(_BROADCASTS[kind], batch)
        values = [_array(aval.value, aval.static_shape) for aval in info.inputs]
        try:
            found = None if any(value is None for value in values) else fold(info, *values)
        except (TypeError, ValueError, IndexError):  # An index is not static, or the op will fail when it runs.
            return None
    arrays = None if found is None else [np.array(item, dtype=object) for item in found]
    return arrays if arrays and all(_fits(array, first.dtype) for array in arrays) else None


def _fits(array: np.ndarray, dtype: tf.DType) -> bool:
    """TensorFlow's integers wrap around, and Python's do not."""
    factors = (item.factor if isinstance(item, SymbolicDim) else item for item in array.flat)
    return array.size <= MAX_NUMBERS and all(dtype.min <= n <= dtype.max for n in factors if isinstance(n, int))


def _array(value: np.ndarray | None, shape: tf.TensorShape) -> np.ndarray | None:
    """A small tensor of unknown numbers becomes an array of `None`, which can still be packed beside known ones."""
    if value is not None and not any(isinstance(item, MaybeReduced) for item in value.flat):
        return value
    is_small = shape.is_fully_defined() and shape.num_elements() <= MAX_NUMBERS
    return np.full(shape.as_list(), None) if is_small else None


def _each(static: Callable[[int, int], int | None], symbolic: Callable[[Number, Number], Number] | None = None) -> Any:
    """Folds a binary element-wise op: with `static` for two integers, and with `symbolic` for any other pair."""

    def apply(one: Number, other: Number) -> Number:
        if isinstance(one, int) and isinstance(other, int):
            return static(one, other)
        return symbolic(one, other) if symbolic else None

    return lambda info, *values: [np.frompyfunc(apply, 2, 1)(*values)]


def _at_least_one(one: Number, other: Number) -> Number:
    """Gradients divide by `maximum(length, 1)`. Of all symbols, only the batch size is sure to be positive."""
    is_positive = isinstance(one, SymbolicDim) and set(one.symbols) == set(BATCH.symbols)
    return one if one == other or (is_positive and other == 1) else None


def _fixed(value: np.ndarray) -> Any:
    """Raises a `TypeError` unless all numbers are static."""
    return value.astype(int).tolist()


def _strided_slice(info: OpInfo, value: np.ndarray, *bounds: np.ndarray) -> list[Any] | None:
    if value.ndim != 1 or info.attr("ellipsis_mask") or info.attr("new_axis_mask"):
        return None
    (begin,), (end,), (stride,) = map(_fixed, bounds)
    if info.attr("shrink_axis_mask") & 1:
        return [value[begin]]
    return [value[None if info.attr("begin_mask") & 1 else begin : None if info.attr("end_mask") & 1 else end : stride]]


def _slice(info: OpInfo, value: np.ndarray, begin: np.ndarray, size: np.ndarray) -> list[Any]:
    bounds = zip(_fixed(begin), _fixed(size), strict=True)
    return [value[tuple(slice(start, None if count < 0 else start + count) for start, count in bounds)]]


def _range(info: OpInfo, *bounds: np.ndarray) -> list[Any] | None:
    numbers = range(*map(_fixed, bounds))
    return [list(numbers)] if len(numbers) <= MAX_NUMBERS else None


def _fill(info: OpInfo, shape: np.ndarray, value: np.ndarray) -> list[Any] | None:
    return [np.full(_fixed(shape), value.item(), object)] if np.prod(_fixed(shape)) <= MAX_NUMBERS else None


def _stitch(info: OpInfo, *values: np.ndarray) -> list[Any] | None:
    placed: dict[int, Number] = {}
    for indices, data in zip(values[: len(values) // 2], values[len(values) // 2 :], strict=True):
        placed |= dict(zip(_fixed(indices.reshape(-1)), data.reshape(-1), strict=True))
    return [[placed.get(index) for index in range(max(placed, default=-1) + 1)]]


def _difference(info: OpInfo, one: np.ndarray, other: np.ndarray) -> list[Any]:
    kept = [at for at, number in enumerate(_fixed(one)) if number not in _fixed(other)]
    return [one[kept], kept]


def _concat_offsets(info: OpInfo, axis: np.ndarray, *shapes: np.ndarray) -> list[Any]:
    along = _fixed(axis) % len(shapes[0])
    starts = itertools.accumulate((shape[along] for shape in shapes[:-1]), plus, initial=0)
    return [[start if at == along else 0 for at in range(len(shapes[0]))] for start in starts]


def _aligned(*shapes: np.ndarray) -> list[list[Any]]:
    rank = max(map(len, shapes))
    return [[1] * (rank - len(shape)) + list(shape) for shape in shapes]


def _summed_axes(batch: Dim, info: OpInfo, *shapes: np.ndarray) -> list[Any]:
    """The axes along which each of two inputs was broadcast. Summing an axis of length 1 does no harm."""

    def may_be_broadcast(length: Number, other: Number) -> bool:
        if isinstance(length, int) or other == 1:
            return length == 1
        return length is None or not (length == other or abstract.is_multiple_of(length, batch))

    def axes(own: list[Number], others: list[Number]) -> list[int | MaybeReduced]:
        summed = (axis for axis, pair in enumerate(zip(own, others, strict=True)) if may_be_broadcast(*pair))
        return [axis if own[axis] == 1 else MaybeReduced(axis) for axis in summed]

    one, other = _aligned(*shapes)
    return [axes(one, other), axes(other, one)]


def _broadcast_shape(batch: Dim, info: OpInfo, *shapes: np.ndarray) -> list[Any]:
    pairs = zip(*_aligned(*shapes), strict=True)
    return [[None if None in pair else abstract.broadcast(pair[0], pair[1], batch) for pair in pairs]]


def _reduced(combine: Callable[[Any], Number]) -> Any:
    def apply(info: OpInfo, value: np.ndarray, axes: np.ndarray) -> list[Any] | None:
        if value.ndim != 1 or np.size(_fixed(axes)) != 1:
            return None
        return [[combine(value)] if info.attr("keep_dims") else combine(value)]

    return apply


_FROM_SHAPES: dict[str, Callable[[OpInfo], list[Any]]] = {
    "Const": lambda info: [tf.make_ndarray(info.op.attrs["value"].tensor).astype(object)],
    "Shape": lambda info: [list(info.shape())],
    "ShapeN": lambda info: [list(info.shape(position)) for position in range(len(info.inputs))],
    "Size": lambda info: [product(info.shape())],
    "Rank": lambda info: [info.rank()],
}
_FROM_VALUES: dict[str, Callable[..., list[Any] | None]] = {
    **dict.fromkeys(["Add", "AddV2"], _each(plus, plus)),
    "Sub": _each(lambda one, other: one - other, lambda one, other: 0 if one and one == other else None),
    "Mul": _each(times, times),
    "FloorDiv": _each(lambda one, other: one // other if other else None, quotient),
    "FloorMod": _each(lambda one, other: one % other if other else None),
    "Maximum": _each(max, _at_least_one),
    "Minimum": _each(min),
    "Cast": lambda info, value: [value],
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "Pack": lambda info, *values: [np.stack(values, info.attr("axis"))],
    "Unpack": lambda info, value: list(np.moveaxis(value, info.attr("axis"), 0)),
    "ConcatV2": lambda info, *values: [np.concatenate(values[:-1], _fixed(values[-1]))],
    "Reshape": lambda info, value, shape: [value.reshape(_fixed(shape))],
    "Transpose": lambda info, value, order: [value.transpose(_fixed(order))],
    "ExpandDims": lambda info, value, axis: [np.expand_dims(value, _fixed(axis))],
    "Squeeze": lambda info, value: [value.squeeze(tuple(info.attr("squeeze_dims")) or None)],
    "GatherV2": lambda info, value, at, axis: [value[_fixed(at)]] if value.ndim == 1 and min(at.flat) >= 0 else None,
    "Prod": _reduced(product),
    "Sum": _reduced(lambda value: functools.reduce(plus, value, 0)),
    "Range": _range,
    "Fill": _fill,
    "DynamicStitch": _stitch,
    "ListDiff": _difference,
    "InvertPermutation": lambda info, order: [np.argsort(_fixed(order)).tolist()],
    "ConcatOffset": _concat_offsets,
}
_BROADCASTS = {"BroadcastGradientArgs": _summed_axes, "BroadcastArgs": _broadcast_shape}
