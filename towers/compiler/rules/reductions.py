"""Ops that lose an axis. Cut along it, each tower gives a part, and the parts are merged."""

import dataclasses
from collections.abc import Iterator

import tensorflow as tf

from towers.compat.tensorflow.graphs import OpRecord
from towers.compiler.ir.abstract import Length
from towers.compiler.rules.elementwise import channel_axis
from towers.compiler.rules.lookups import own_segments, scattering_own_rows
from towers.compiler.rules.op_sharding import ADDED, Rows, Use, Way, entries

MERGES = {
    ADDED: tf.reduce_sum,
    "Max": tf.reduce_max,
    "Min": tf.reduce_min,
    "Prod": tf.reduce_prod,
    "All": tf.reduce_all,
    "Any": tf.reduce_any,
}


@dataclasses.dataclass(frozen=True)
class Perhaps:
    """An axis that the gradient of a broadcast sums if an open length turns out to be 1."""

    axis: int


def reduced_axes(use: Use) -> tuple[set[int], set[int]] | None:
    """Those that are reduced for sure, and those that may be."""
    listed = use.inputs[1].numbers
    if listed is None or not all(isinstance(axis, int | Perhaps) for axis in listed):
        return None
    unsure = {axis.axis for axis in listed if isinstance(axis, Perhaps)}
    if unsure and not use.attr("keep_dims"):
        return None
    return {axis % max(use.rank(), 1) for axis in listed if isinstance(axis, int)}, unsure


def reduced_shape(use: Use) -> list[Length | None] | None:
    if not (axes := reduced_axes(use)):
        return None
    kept = [1 if axis in axes[0] else None if axis in axes[1] else length for axis, length in enumerate(use.shape())]
    return kept if use.attr("keep_dims") else [length for axis, length in enumerate(kept) if axis not in axes[0]]


def _reduction(use: Use) -> Iterator[Way]:
    if not (axes := reduced_axes(use)):
        return
    reduced, unsure = axes
    for axis in sorted(set(range(use.rank())) - unsure):
        if axis not in reduced:
            yield Way({0: axis}, [axis if use.attr("keep_dims") else axis - sum(other < axis for other in reduced)])
        elif use.op.type in MERGES:
            yield Way({0: axis}, [use.op.type])
        elif use.op.type == "Mean" and not use.op.source.outputs[0].dtype.is_integer:
            yield Way({0: axis}, [ADDED], build=_share_of_mean)


def _share_of_mean(op: OpRecord, rows: Rows, *inputs: tf.Tensor) -> list[tf.Tensor]:
    (mean,) = op.copy(*inputs)
    return [mean * tf.cast(tf.cast(rows.size, tf.float64) / tf.cast(rows.batch_size, tf.float64), mean.dtype)]


def _running(use: Use) -> Iterator[Way]:
    if (along := use.axes(1, use.rank())) is not None:
        yield from (use.along(axis) for axis in range(use.rank()) if axis not in along)


def _bias_gradient(use: Use) -> Iterator[Way]:
    return (Way({0: axis}, [ADDED]) for axis in range(use.rank()) if axis != channel_axis(use))


def _segments(use: Use) -> Iterator[Way]:
    """Where the result is larger than the rows, as an embedding's gradient is, it is the rows that should travel."""
    indexed = use.rank(1)
    if use.outputs[0].elements <= use.inputs[0].elements:
        yield from (Way({0: axis, 1: axis}, [use.op.type.removeprefix("UnsortedSegment")]) for axis in range(indexed))
    yield from (Way({0: axis}, [axis - indexed + 1]) for axis in range(indexed, use.rank()))
    yield from own_segments(use)


def _scatter(use: Use) -> Iterator[Way]:
    if use.outputs[0].elements <= use.inputs[1].elements and use.op.source.outputs[0].dtype.is_numeric:
        yield from (Way({0: axis, 1: axis}, [ADDED]) for axis in range(use.rank(0) - 1))
    yield from scattering_own_rows(use)


RULES = {
    **entries(_reduction, "Sum Mean Max Min Prod All Any ArgMax ArgMin EuclideanNorm"),
    **entries(_running, "Cumsum Cumprod CumulativeLogsumexp ReverseV2"),
    **entries(_segments, "UnsortedSegmentSum UnsortedSegmentMax UnsortedSegmentMin"),
    "L2Loss": lambda use: (Way({0: axis}, [ADDED]) for axis in range(use.rank())),
    "BiasAddGrad": _bias_gradient,
    "ScatterNd": _scatter,
}

ACCUMULATING = frozenset({"BiasAddGrad", "L2Loss", "Mean", "Prod", "ScatterNd", "Sum", "UnsortedSegmentSum"})
"""Reductions whose partial results are made in float32 where the op is in half precision."""

LINEAR = {
    **dict.fromkeys(["AddN", "Add", "AddV2", "Sub", "Pack"], slice(None)),
    "ConcatV2": slice(-1),
    "StridedSliceGrad": slice(4, 5),
    "Split": slice(1, 2),
    **dict.fromkeys(
        "Cast ExpandDims Mean Neg Pad RealDiv Reshape Slice SplitV Squeeze StridedSlice Sum Transpose Unpack".split(),  # noqa: SIM905
        slice(1),
    ),
}
"""Ops that are linear in these inputs, and so can work on parts that are yet to be added. `Mul` is, in either one."""
