"""Keeps int32 arithmetic on the GPU.

TensorFlow takes int32 for the type of shapes, and so runs most ops on it on the host. Keras's `argmax` alone would send
all logits there and back. Where a GPU has computed the numbers, these ops run in int64 instead.
"""

import dataclasses

import tensorflow as tf

from towers.compat.tensorflow.graphs import OpRecord

_MAKERS = ("ArgMax", "ArgMin", "Bitcast", "Cast", "TopKV2")
_BITWISE = ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "Invert", "LeftShift", "RightShift")
_LONGEST_SHAPE = 8
_WIDENED = """Abs AddV2 ConcatV2 Equal ExpandDims FloorDiv FloorMod Greater GreaterEqual Less LessEqual Max Maximum Min
Minimum Mul Neg NotEqual Pack Reshape SelectV2 Squeeze StridedSlice Sub Sum Tile"""


def _widened(op: OpRecord, *inputs: tf.Tensor) -> list[tf.Tensor] | None:
    if op.attrs["T"].type != tf.int32.as_datatype_enum:
        return None
    arguments = op.source.op_def.input_arg
    kinds = [each.type_attr for each in arguments for _ in range(op.attrs["N"].i if each.number_attr else 1)]
    if not any(kind == "T" and _is_on_the_gpu(tensor) for kind, tensor in zip(kinds, inputs, strict=True)):
        return None
    wide = dataclasses.replace(op, attrs={**op.attrs, "T": tf.compat.v1.AttrValue(type=tf.int64.as_datatype_enum)})
    given = (tf.cast(tensor, tf.int64) if kind == "T" else tensor for kind, tensor in zip(kinds, inputs, strict=True))
    return [tf.cast(new, old.dtype) for new, old in zip(wide.copy(*given), op.source.outputs, strict=True)]


def _is_on_the_gpu(tensor: tf.Tensor) -> bool:
    """Whether a GPU has computed this tensor. A short one does not count: it may be a shape, which the host needs."""
    if not tf.is_symbolic_tensor(tensor):
        return False
    if tensor.op.type not in _MAKERS:
        return tensor.op.type in _BITWISE and any(map(_is_on_the_gpu, tensor.op.inputs))
    count = tensor.op.inputs[0].shape.num_elements()
    return count is None or count > _LONGEST_SHAPE


ON_THE_DEVICE = dict.fromkeys(_WIDENED.split(), _widened)
"""Stand-ins for `graphs.standing_in`."""
