"""Finds the values and lengths in a graph that depend on the data, and not only on constants and the arguments' shapes.

XLA compiles a function again for each new length of an argument, and for each new value that it needs as a constant.
"""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from towers.compat.tensorflow.graphs import OpRecord, standing_in
from towers.compat.tensorflow.xla import constant_value
from towers.compiler.ir.nodes import SHAPE_OPS

OPAQUE = (tf.resource, tf.variant)
_LOOKUPS = ("LookupTableFindV2", "ResourceGather")
_SAMPLE_LENGTH = 16
_MAX_SHAPE_ELEMENTS = 64
"""No shape, list of axes or padding has more elements than this."""


class Origin(NamedTuple):
    """Whether a tensor's value, and whether one of its lengths, depends on the data."""

    value_varies: bool
    length_varies: bool = False


_found = weakref.WeakKeyDictionary[tf.Graph, dict[str, Origin]]()


def note(tensor: tf.Tensor, origin: Origin) -> None:
    """Records the origin of a function's argument or a call's result, which cannot be inferred from its op."""
    _found.setdefault(tensor.graph, {})[tensor.name] = origin


def as_data(number: int | tf.Tensor) -> tf.Tensor:
    """The number as a tensor that counts as depending on the data."""
    note(tensor := tf.identity(number), Origin(value_varies=True))
    return tensor


def origin_of(tensor: tf.Tensor) -> Origin:
    if not tf.is_symbolic_tensor(tensor):
        return Origin(value_varies=True)
    found, pending = _found.setdefault(tensor.graph, {}), [tensor]
    while pending:
        op = pending[-1].op
        if pending[-1].name in found:
            pending.pop()
        elif missing := [each for each in op.inputs if each.name not in found]:
            pending += missing
        else:
            for output, origin in zip(op.outputs, _of_outputs(op, [found[x.name] for x in op.inputs]), strict=True):
                found.setdefault(output.name, origin)
    return found[tensor.name]


def at_boundary(tensor: tf.Tensor) -> Origin:
    """As `origin_of`, for what enters or leaves a stage. Most of that is plainly data, and needs no search."""
    return origin_of(tensor) if _may_be_a_shape(tensor) or not has_static_shape(tensor) else Origin(value_varies=True)


def has_static_shape(tensor: tf.Tensor) -> bool:
    return tensor.dtype in OPAQUE or tensor.shape.is_fully_defined()


def sample_of(tensor: tf.Tensor, origin: Origin) -> tf.TensorSpec | np.ndarray | None:
    """The tensor's value, if it is a few constants, or else its spec, with a made-up length for each dynamic one.

    It is `None` for a shape that is known only at run time, since made-up numbers would not fit the other tensors.
    """
    count = tensor.shape.num_elements()
    if not origin.value_varies and tensor.dtype not in OPAQUE:
        if count is not None and count <= _MAX_SHAPE_ELEMENTS and (value := constant_value(tensor)) is not None:
            return value
        if _may_be_a_shape(tensor):
            return None
    if tensor.shape.rank is None:
        return None
    return tf.TensorSpec([_SAMPLE_LENGTH if length is None else length for length in tensor.shape], tensor.dtype)


def rebuilt(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The same op on other inputs, in the current graph."""
    with standing_in({}):
        return OpRecord.of(op).copy(*inputs)


def sampled_outputs(op: tf.Operation) -> list[tf.Tensor] | None:
    """The op's results on samples of its inputs, in a graph of their own. `None` if there are no samples that fit."""
    samples = [sample_of(tensor, origin_of(tensor)) for tensor in op.inputs]
    if any(sample is None for sample in samples):
        return None
    with tf.Graph().as_default():
        placeholder = tf.compat.v1.placeholder
        inputs = [placeholder(x.dtype, x.shape) if isinstance(x, tf.TensorSpec) else tf.constant(x) for x in samples]
        try:
            return rebuilt(op, inputs)
        except ValueError:  # A made-up length differs from a fixed one that it must match.
            return None


def takes_a_varying_shape(op: tf.Operation) -> bool:
    """Whether the op may get a length, an axis or an offset from the data. The first input is what it works on."""
    return any(has_static_shape(x) and _may_be_a_shape(x) and origin_of(x).value_varies for x in op.inputs[1:])


def _may_be_a_shape(tensor: tf.Tensor) -> bool:
    return tensor.dtype in (tf.int32, tf.int64) and (tensor.shape.num_elements() or 0) <= _MAX_SHAPE_ELEMENTS


def _of_outputs(op: tf.Operation, inputs: Sequence[Origin]) -> list[Origin]:
    if op.type == "Placeholder":
        return [_of_placeholder(op.outputs[0])]
    has_varying_length = any(origin.length_varies for origin in inputs)
    if op.type in SHAPE_OPS:
        return [Origin(has_varying_length)] * len(op.outputs)
    varies = has_varying_length or op.op_def.is_stateful or any(origin.value_varies for origin in inputs)
    is_dynamic = varies and not all(map(has_static_shape, op.outputs))
    length_varies = is_dynamic and (has_varying_length or _makes_a_length(op))
    return [Origin(varies, length_varies and not has_static_shape(output)) for output in op.outputs]


def _of_placeholder(tensor: tf.Tensor) -> Origin:
    """A dynamic length is set by the caller in an argument, but may change in every iteration in a loop variable."""
    if not getattr(tensor.graph, "is_control_flow_graph", False):
        return Origin(value_varies=True)
    outer = next((outer for outer, inner in tensor.graph.captures if inner is tensor), None)
    return Origin(True, not has_static_shape(tensor)) if outer is None else origin_of(outer)


def _makes_a_length(op: tf.Operation) -> bool:
    """Whether a result's length is still unknown when the shapes of all inputs are given."""
    if any(tensor.dtype in OPAQUE for tensor in op.inputs):  # A sample of a table or a list has no shape inside.
        return op.type not in _LOOKUPS
    if (outputs := sampled_outputs(op)) is None:
        return op.op_def.is_stateful or takes_a_varying_shape(op)
    return not all(map(has_static_shape, outputs))
