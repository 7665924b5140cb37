"""What a graph keeps on each device, and what it sends between them."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping

import tensorflow as tf

from towers.compat.tensorflow.registry import NodeDef
from towers.devices.kernels import attribute
from towers.placement.read.graph import Graph, GraphNode, Tensor, dtype_of
from towers.placement.read.stored import CONTROL, REF

VARIABLE_OPS = frozenset({"VarHandleOp", "VariableV2", "Variable", "AutoReloadVariable"})
_SAME_SHAPE = frozenset({"Identity", "ReadVariableOp", "Cast", "Enter", "Exit", "Switch", "_SwitchN", "Merge"})


@dataclasses.dataclass(frozen=True)
class Variable:
    """`dtype`, `shape` and `bytes` are None where the file does not say."""

    name: str
    device: str
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    bytes: int | None = None


@dataclasses.dataclass(frozen=True)
class Transfer:
    """The tensors that one device sends to another. `unsized` of them have no stored shape, and add no `bytes`."""

    source: str
    destination: str
    tensors: int
    bytes: int
    unsized: int


def variable(name: str, proto: NodeDef, device: str) -> Variable:
    """Describes a node of one of `VARIABLE_OPS`."""
    dtype, shape = attribute(proto, "dtype").type, _dimensions(attribute(proto, "shape").shape)
    return Variable(name, device, dtype_name(dtype), shape, _bytes(dtype, shape))


def bytes_by_device(variables: Iterable[Variable]) -> dict[str, int]:
    totals: dict[str, int] = {}
    for each in variables:
        totals[each.device] = totals.get(each.device, 0) + (each.bytes or 0)
    return totals


def transfers(graph: Graph, devices: Mapping[GraphNode, str]) -> list[Transfer]:
    """A tensor is sent once to each other device that reads it, however many nodes read it there."""
    sent: dict[tuple[str, str], set[Tensor]] = {}
    for edge in graph.edges:
        source, destination = devices.get(edge.source), devices.get(edge.target)
        # An inlined call leaves an IdentityN under its name, which runs only if it is fetched.
        runs = edge.port != CONTROL and not (edge.target.is_glue and edge.target.op == "IdentityN")
        if runs and source != destination and source is not None and destination is not None:
            sent.setdefault((source, destination), set()).add((edge.source, edge.port))
    shapes: dict[Tensor, tuple[int, ...] | None] = {}
    found = []
    for route, tensors in sorted(sent.items()):
        sizes = [_bytes(dtype_of(tensor), _shape(tensor, shapes)) for tensor in tensors]
        found.append(Transfer(*route, len(sizes), sum(filter(None, sizes)), sizes.count(None)))
    return found


def dtype_name(dtype: int) -> str:
    known = _dtype(dtype)
    return known.name if known else f"dtype {dtype}"


def _shape(tensor: Tensor, known: dict[Tensor, tuple[int, ...] | None]) -> tuple[int, ...] | None:
    """Its stored shape or, failing that, the shape of the tensor that it is a copy of."""
    copies = []
    while tensor not in known:
        copies.append(tensor)
        node = tensor[0]
        known[tensor] = _stored_shape(*tensor)
        if known[tensor] is None and node.op in _SAME_SHAPE and node.inputs:
            tensor = node.tensors[0]
    known.update(dict.fromkeys(copies, known[tensor]))
    return known[tensor]


def _stored_shape(node: GraphNode, port: int) -> tuple[int, ...] | None:
    if node.op in VARIABLE_OPS or node.op == "Placeholder":
        return _dimensions(attribute(node.proto, "shape").shape)
    if node.op == "Const":
        return _dimensions(attribute(node.proto, "value").tensor.tensor_shape)
    shapes = attribute(node.proto, "_output_shapes").list.shape
    return _dimensions(shapes[port]) if port < len(shapes) and dtype_of((node, port)) != tf.resource else None


def _dimensions(shape: "tf.TensorShapeProto") -> tuple[int, ...] | None:
    sizes = tuple(dimension.size for dimension in shape.dim)
    return None if shape.unknown_rank or min(sizes, default=0) < 0 else sizes


def _bytes(dtype: int, shape: tuple[int, ...] | None) -> int | None:
    known = _dtype(dtype)
    if known == tf.resource:
        return 0
    return None if shape is None or known in (None, tf.string, tf.variant) else math.prod(shape) * known.size


@functools.cache
def _dtype(dtype: int) -> tf.DType | None:
    try:
        return tf.as_dtype(dtype % REF)
    except TypeError:
        return None
