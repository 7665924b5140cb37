"""Ops that move elements about. They can be cut along an axis that they leave as it is."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.tensorflow.graphs import OpRecord
from towers.compiler.ir.abstract import product
from towers.compiler.rules.lookups import gathering_own_rows
from towers.compiler.rules.op_sharding import Rows, Rule, Use, Way, entries


def _reshape(use: Use) -> Iterator[Way]:
    """Two axes correspond if as many elements come before both, and each row has whole slices of both."""
    before, after = use.shape(), use.result
    for axis in (axis for axis, length in enumerate(before) if use.holds_rows(length)):
        for other in (other for other, length in enumerate(after) if use.holds_rows(length)):
            same_end = product(before[axis:]) == product(after[other:])
            if same_end or product(before[:axis]) == product(after[:other]):
                yield Way({0: axis}, [other], {1: other})


def _transpose(use: Use) -> Iterator[Way]:
    return (Way({0: axis}, [to]) for to, axis in enumerate(use.axes(1, use.rank()) or ()))


def _with_new_axis(use: Use, new: int, positions: Sequence[int]) -> Iterator[Way]:
    new %= use.rank() + 1
    return (Way(dict.fromkeys(positions, axis), [axis + (axis >= new)]) for axis in range(use.rank()))


def _expand_dims(use: Use) -> Iterator[Way]:
    for new in use.inputs[1].integers or ():
        yield from _with_new_axis(use, new, [0])


def _without_axes(use: Use, lost: Sequence[int]) -> Iterator[Way]:
    lost = [axis % use.rank() for axis in lost]
    kept = (axis for axis in range(use.rank()) if axis not in lost)
    return (Way({0: axis}, [to] * len(use.outputs)) for to, axis in enumerate(kept))


def _squeeze(use: Use) -> Iterator[Way]:
    """Left to find its axes by itself, it would take that of a shard with one row too."""
    if listed := use.attr("squeeze_dims"):
        yield from _without_axes(use, listed)
    elif all(isinstance(length, int) for length in use.shape()):
        ones = [axis for axis, length in enumerate(use.shape()) if length == 1]

        def build(op: OpRecord, rows: Rows, value: tf.Tensor) -> list[tf.Tensor]:
            return [tf.squeeze(value, ones) if ones else value]

        yield from (dataclasses.replace(way, build=build) for way in _without_axes(use, ones))


def _apart_from(axis_at: int, data: slice) -> Rule:
    """An op that joins or splits its `data` along the axes in the input `axis_at`."""

    def rule(use: Use) -> Iterator[Way]:
        positions = range(len(use.inputs))[data]
        if (busy := use.axes(axis_at, rank := use.rank(positions[0]))) is not None:
            yield from (use.along(axis, *positions) for axis in range(rank) if axis not in busy)

    return rule


def _pad(use: Use) -> Iterator[Way]:
    if (margins := use.inputs[1].value) is not None:
        yield from (use.along(axis) for axis in range(use.rank()) if list(margins[axis]) == [0, 0])


def _slice(use: Use) -> Iterator[Way]:
    starts, sizes = (use.inputs[position].numbers or [None] * use.rank() for position in (1, 2))
    for axis, length in enumerate(use.shape()):
        if starts[axis] == 0 and sizes[axis] in (-1, length):
            yield Way({0: axis}, [axis], {2: axis})


def _whole_axes(use: Use, shape: Sequence[Any]) -> Iterator[tuple[int, int, dict[int, int]]]:
    """The axes that a strided slice takes all of, each with its place in the result and its `lengths`."""
    if not isinstance(count := use.shape(1)[0], int):
        return
    begin, end, strides = (use.inputs[position].numbers or [None] * count for position in (1, 2, 3))

    def has(mask: str, entry: int) -> bool:
        return bool(use.attr(f"{mask}_mask") >> entry & 1)

    unnamed = len(shape) - sum(not has("ellipsis", entry) and not has("new_axis", entry) for entry in range(count))
    axis = to = 0
    for entry in range(count + 1):
        if entry == count or has("ellipsis", entry):
            yield from ((axis + step, to + step, {}) for step in range(unnamed))
            axis, to, unnamed = axis + unnamed, to + unnamed, 0
        elif has("new_axis", entry):
            to += 1
        elif has("shrink_axis", entry):
            axis += 1
        else:
            from_start = strides[entry] == 1 and (has("begin", entry) or begin[entry] == 0)
            if from_start and (has("end", entry) or end[entry] == shape[axis]):
                yield axis, to, {} if has("end", entry) else {2: entry}
            axis, to = axis + 1, to + 1


def _strided_slice(use: Use) -> Iterator[Way]:
    return (Way({0: axis}, [to], lengths) for axis, to, lengths in _whole_axes(use, use.shape()))


def _strided_slice_gradient(use: Use) -> Iterator[Way]:
    return (Way({4: to}, [axis], {0: axis} | lengths) for axis, to, lengths in _whole_axes(use, use.result))


def _tile(use: Use) -> Iterator[Way]:
    for axis, count in enumerate(use.inputs[1].numbers or ()):
        if count == 1:
            yield use.along(axis)
        elif use.shape()[axis] == 1:
            yield Way({}, [axis], {1: axis})


def _broadcast_to(use: Use) -> Iterator[Way]:
    for axis in range(len(use.result)):
        own = axis - len(use.result) + use.rank()
        yield Way({0: own} if own >= 0 and use.shape()[own] != 1 else {}, [axis], {1: axis})


def _gather(use: Use) -> Iterator[Way]:
    indexed, shared = use.rank(1), use.attr("batch_dims")
    shared += indexed * (shared < 0)
    along = [shared] if use.op.type == "ResourceGather" else use.axes(2, use.rank())
    if along is None:
        return
    yield from (Way({1: axis}, [along[0] + axis - shared]) for axis in range(shared, indexed))
    if use.op.type != "ResourceGather":
        yield from (use.along(axis, 0, 1) for axis in range(shared))
        yield from (use.along(axis) for axis in range(shared, along[0]))
        yield from (Way({0: axis}, [axis + indexed - shared - 1]) for axis in range(along[0] + 1, use.rank()))


def _gather_nd(use: Use) -> Iterator[Way]:
    yield from (use.along(axis, 1) for axis in range(use.rank(1) - 1))
    if isinstance(depth := use.shape(1)[-1], int):
        yield from (Way({0: axis}, [axis - depth + use.rank(1) - 1]) for axis in range(depth, use.rank()))
    yield from gathering_own_rows(use)


def _diagonal(use: Use) -> Iterator[Way]:
    """A diagonal has one axis, or with a band two, where its matrix has two."""
    positions = (0, 1) if use.op.type == "MatrixSetDiagV3" else (0,)
    return (use.along(axis, *positions) for axis in range(max(use.rank(), len(use.result)) - 2))


RULES = {
    "Reshape": _reshape,
    **entries(_transpose, "Transpose ConjugateTranspose"),
    "ExpandDims": _expand_dims,
    "Pack": lambda use: _with_new_axis(use, use.attr("axis"), range(len(use.inputs))),
    "OneHot": lambda use: _with_new_axis(use, use.attr("axis"), [0]),
    "Squeeze": _squeeze,
    "Unpack": lambda use: _without_axes(use, [use.attr("axis")]),
    "ConcatV2": _apart_from(-1, slice(-1)),
    "Split": _apart_from(0, slice(1, 2)),
    **entries(_apart_from(2, slice(1)), "SplitV Roll"),
    **entries(_pad, "Pad PadV2 MirrorPad MirrorPadGrad"),
    "Slice": _slice,
    "StridedSlice": _strided_slice,
    "StridedSliceGrad": _strided_slice_gradient,
    "Tile": _tile,
    "BroadcastTo": _broadcast_to,
    "Fill": lambda use: (Way({}, [axis], {0: axis}) for axis in range(len(use.result))),
    **entries(_gather, "GatherV2 ResourceGather"),
    "GatherNd": _gather_nd,
    "ReverseSequence": lambda use: [Way({0: use.attr("batch_dim"), 1: 0}, [use.attr("batch_dim")])],
    **entries(_diagonal, "MatrixDiagV3 MatrixDiagPartV3 MatrixSetDiagV3"),
}
