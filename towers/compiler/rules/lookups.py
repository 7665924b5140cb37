"""Ops that reach any row of a large tensor by index, such as the one that picks each example's logit, and its gradient.

The few indices go whole to all towers, and each tower deals with those that point into its own rows.
"""

from collections.abc import Iterator

import tensorflow as tf

from towers.compat.tensorflow.graphs import OpRecord
from towers.compiler.ir.abstract import Fact
from towers.compiler.rules.op_sharding import ADDED, Rows, Use, Way

_LARGER = 8
"""Every tower handles all of the small tensor, which pays only if the large one is this many times its size."""


def gathering_own_rows(use: Use) -> Iterator[Way]:
    if _pays(use, use.inputs[0], use.outputs[0]) and _has_depth(use, 1):
        yield Way({0: 0}, [ADDED], build=_gather)


def scattering_own_rows(use: Use) -> Iterator[Way]:
    if _pays(use, use.outputs[0], use.inputs[1]) and _has_depth(use, 0):
        yield Way({}, [0], {2: 0}, build=_scatter)


def own_segments(use: Use) -> Iterator[Way]:
    if _pays(use, use.outputs[0], use.inputs[0]):
        yield Way({}, [0], {2: 0}, build=_segments)


def _pays(use: Use, large: Fact, small: Fact) -> bool:
    is_floating = use.op.source.outputs[0].dtype.is_floating
    return is_floating and large.has_rows(0, use.batch) and large.elements >= _LARGER * small.elements


def _has_depth(use: Use, position: int) -> bool:
    """Whether the last axis of these indices lists coordinates, the row's first."""
    return use.rank(position) > 1 and isinstance(depth := use.shape(position)[-1], int) and depth > 0


def _gather(op: OpRecord, rows: Rows, part: tf.Tensor, indices: tf.Tensor) -> list[tf.Tensor]:
    own, is_foreign = _own_coordinates(indices, rows, tf.shape(part)[0])
    return [_zeroed(op.copy(part, own)[0], is_foreign)]


def _scatter(op: OpRecord, rows: Rows, indices: tf.Tensor, updates: tf.Tensor, shape: tf.Tensor) -> list[tf.Tensor]:
    own, is_foreign = _own_coordinates(indices, rows, shape[0])
    return op.copy(own, _zeroed(updates, is_foreign), shape)


def _segments(op: OpRecord, rows: Rows, data: tf.Tensor, indices: tf.Tensor, count: tf.Tensor) -> list[tf.Tensor]:
    """A negative segment is dropped."""
    own, is_foreign = _own_indices(indices, rows, count)
    return op.copy(data, tf.where(is_foreign, -tf.ones_like(own), own), count)


def _own_indices(indices: tf.Tensor, rows: Rows, length: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Indices into a part of this length, and which of them are another tower's. One that is out of range stays so."""
    offset, size, batch_size, length = (tf.cast(number, indices.dtype) for number in (*rows, length))
    own = indices - length // size * offset
    return own, (indices >= 0) & (indices < length // size * batch_size) & ((own < 0) | (own >= length))


def _own_coordinates(indices: tf.Tensor, rows: Rows, length: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    own, is_foreign = _own_indices(indices[..., 0], rows, length)
    return tf.concat([tf.where(is_foreign, tf.zeros_like(own), own)[..., None], indices[..., 1:]], -1), is_foreign


def _zeroed(values: tf.Tensor, is_foreign: tf.Tensor) -> tf.Tensor:
    lined_up = is_foreign[(..., *[None] * (values.shape.rank - is_foreign.shape.rank))]
    return tf.where(lined_up, tf.zeros([], values.dtype), values)
