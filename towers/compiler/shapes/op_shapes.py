"""The output shapes of single ops, for the lengths that TensorFlow leaves unknown but that follow from the inputs."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from towers.compiler.ir import abstract
from towers.compiler.ir.abstract import EMPTY_LIST, AbstractValue, Dim, Number, broadcast, common, product, unknown
from towers.compiler.ir.shardings import REDUCTIONS, Sharded
from towers.compiler.ir.values import Value
from towers.compiler.rules.elementwise import ELEMENTWISE
from towers.compiler.rules.op_sharding import OpInfo
from towers.compiler.rules.reductions import reduced_shape
from towers.compiler.rules.registry import op_shardings_of

_SHAPE_ARGUMENTS = {
    **dict.fromkeys(["Fill", "StridedSliceGrad", "AvgPoolGrad", "AvgPool3DGrad", "Conv3DBackpropInputV2"], 0),
    **dict.fromkeys(["StatelessRandomUniformV2", "StatelessRandomNormalV2", "StatelessRandomUniformIntV2"], 0),
    **dict.fromkeys(["StatelessTruncatedNormalV2", "Conv2DBackpropInput", "DepthwiseConv2dNativeBackpropInput"], 0),
    **dict.fromkeys(["Reshape", "BroadcastTo"], 1),
    **dict.fromkeys(["Slice", "ScatterNd"], 2),
}
_KEEPING_SHAPE = frozenset(
    "BiasAdd Cumprod Cumsum LogSoftmax MatrixBandPart MatrixSetDiagV3 ReverseSequence ReverseV2 Roll Softmax "  # noqa: SIM905
    "StatelessShuffle TensorScatterAdd TensorScatterUpdate".split()
)
_STORES = {"TensorListSetItem": 2, "TensorListPushBack": 1}
_STACKS = ("TensorListStack", "TensorListGather")
LIST_READS = (*_STACKS, "TensorListGetItem", "TensorListPopBack")


def refined(
    value: Value, static: tf.TensorShape, found: Sequence[Number] | None = None, aval: AbstractValue | None = None
) -> AbstractValue:
    """An abstract value with the `static` lengths where TensorFlow has them, else those `found`, else new symbols."""
    if found is None or static.rank not in (None, len(found)):
        if static.rank is None:
            return AbstractValue(None)
        found, aval = [None] * static.rank, None
    known = [None] * len(found) if static.rank is None else static.as_list()
    lengths = (second if first is None else first for first, second in zip(known, found, strict=True))
    shape = tuple(unknown(value, axis) if length in (None, -1) else length for axis, length in enumerate(lengths))
    return AbstractValue(shape, aval and aval.value)  # type: ignore[arg-type]


def result_dims(info: OpInfo, batch: Dim) -> Sequence[Number] | None:
    """The shape of an op's only result, for ops whose sharding rule does not give all of it."""
    kind = info.op.type
    if kind in _SHAPE_ARGUMENTS and (lengths := info.inputs[_SHAPE_ARGUMENTS[kind]].numbers) is not None:
        if kind == "Slice":
            kept = shapes_by_rule(info, batch)[0].shape
            return [full if size == -1 else size for size, full in zip(lengths, kept or lengths, strict=True)]
        if kind == "Reshape" and -1 in lengths and info.inputs[0].shape is not None:
            given = product(length for length in lengths if length != -1)
            lengths[lengths.index(-1)] = abstract.quotient(product(info.shape()), given)
        return lengths
    if kind == "BroadcastTo" and info.outputs[0].shape is not None:  # A symbolic length may be 1, and be broadcast.
        return info.result
    if kind == "Range" and (info.inputs[0].numbers, info.inputs[2].numbers) == ([0], [1]):
        return [max(limit, 0) if isinstance(limit, int) else limit for limit in info.inputs[1].numbers or [None]]
    if not info.inputs or any(aval.shape is None for aval in info.inputs):
        return None
    if kind == "LookupTableFindV2" and not info.rank(2):
        return info.shape(1)
    if kind in ELEMENTWISE or kind == "AddN":
        return broadcast_shape(info, batch, range(len(info.inputs)))
    if kind in _KEEPING_SHAPE:
        return info.shape()
    if kind in REDUCTIONS or kind == "Mean":
        return reduced_shape(info)
    if kind.startswith("UnsortedSegment") and info.rank(2) == 0:
        return [*(info.inputs[2].numbers or [None]), *info.shape()[info.rank(1) :]]
    if kind == "Tile" and (counts := info.inputs[1].numbers) is not None:
        return list(map(abstract.times, info.shape(), counts))
    if kind == "ConcatV2" and (along := info.axes(-1, info.rank())) and (kept := shapes_by_rule(info, batch)[0].shape):
        total = functools.reduce(abstract.plus, (info.shape(at)[along[0]] for at in range(len(info.inputs) - 1)), 0)
        return [total if axis == along[0] else length for axis, length in enumerate(kept)]
    return None


def broadcast_shape(info: OpInfo, batch: Dim, positions: Sequence[int]) -> tuple[Dim, ...] | None:
    """The shape that these inputs broadcast to."""
    if any(info.inputs[at].shape is None for at in positions):
        return None
    rank = max(map(info.rank, positions))
    columns = zip(*((1,) * (rank - info.rank(at)) + info.shape(at) for at in positions), strict=True)
    return tuple(functools.reduce(functools.partial(broadcast, batch=batch), column) for column in columns)


def shapes_by_rule(info: OpInfo, batch: Dim) -> list[AbstractValue]:
    """The outputs' shapes by the op's sharding rule: dimensions that correspond have one length."""
    shapes = [None if aval.shape is None else list(aval.shape) for aval in info.outputs]
    for op_sharding in op_shardings_of(info, batch):
        lengths = [info.shape(at)[dim] for at, dim in op_sharding.input_dims.items() if dim < info.rank(at)]
        for port, (shape, sharding) in enumerate(zip(shapes, op_sharding.outputs, strict=True)):
            if lengths and shape and isinstance(sharding, Sharded) and port not in op_sharding.private:
                shape[sharding.dim] = functools.reduce(functools.partial(broadcast, batch=batch), lengths)
    return [AbstractValue(None if shape is None else tuple(shape)) for shape in shapes]


def list_contents(info: OpInfo, output: Value) -> Sequence[AbstractValue]:
    """The abstract values of the outputs of an op on lists or optionals."""
    kind, first = info.op.type, info.inputs[0] if info.inputs else EMPTY_LIST
    if kind in ("EmptyTensorList", "TensorListReserve", "OptionalNone"):
        return [EMPTY_LIST]
    if kind in _STORES:
        return [common(first, info.inputs[_STORES[kind]], output)]
    if kind == "TensorListFromTensor":
        return [AbstractValue(first.shape and first.shape[1:])]
    if kind == "TensorListScatterIntoExistingList":
        return [common(first, AbstractValue(info.inputs[1].shape and info.shape(1)[1:]), output)]
    if kind in _STACKS:
        return [AbstractValue(None if first.shape is None else (unknown(output, 0), *first.shape))]
    if kind == "AddN":
        return [AbstractValue(functools.reduce(functools.partial(common, value=output), info.inputs).shape)]
    if kind == "ZerosLike":
        return [first if first is EMPTY_LIST else AbstractValue(first.shape)]
    if kind == "TensorListGetItem":  # An item that was never set is zeros.
        return [AbstractValue(first.shape)]
    is_optional = kind in ("OptionalFromValue", "OptionalGetValue") and len(info.inputs) == len(info.outputs) == 1
    if is_optional or kind in ("TensorListPopBack", "TensorListResize"):
        return [first] * len(info.outputs)
    return info.outputs
