"""Ragged and sparse tensors, as the dense tensors that a step can split and join.

An input's parts go whole to the towers' host, and only its row numbers are split. Each tower cuts out the rows whose
numbers it gets. An output leaves a tower as parts that mean the same once they are joined on axis 0.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from towers.core.splitting import length_of
from towers.errors import TowersError

_HOST = "/device:CPU:0"


@dataclasses.dataclass(frozen=True)
class Ragged:
    """What a trace fixes of a ragged tensor: for each of its row partitions, the length if all rows have one."""

    uniform_lengths: tuple[int | None, ...]

    def input_parts(self, value: tf.RaggedTensor) -> list[tf.Tensor]:
        return [value.flat_values, *value.nested_row_splits]

    def whole(self, parts: Sequence[tf.Tensor]) -> tf.RaggedTensor:
        values, *nested_splits = parts
        for splits, uniform in zip(nested_splits[::-1], self.uniform_lengths[::-1], strict=True):
            if uniform is None:
                values = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
            else:
                rows = tf.size(splits, splits.dtype) - 1 if length_of(splits) is None else length_of(splits) - 1
                length, rows = tf.constant(uniform, splits.dtype), tf.cast(rows, splits.dtype)
                values = tf.RaggedTensor.from_uniform_row_length(values, length, rows, validate=False)
        return values

    def rows(self, parts: Sequence[tf.Tensor], start: tf.Tensor, size: Any) -> tf.RaggedTensor:
        """A row beyond the last, which a worker without rows runs on, is empty."""
        values, *nested_splits = parts
        dtype, own_splits = nested_splits[0].dtype, []
        start = tf.cast(start, dtype)
        for splits, uniform in zip(nested_splits, self.uniform_lengths, strict=True):
            numbers = start + tf.range(tf.cast(size, dtype) + 1)
            last = tf.size(splits, dtype) - 1
            bounds = tf.gather(splits, tf.minimum(numbers, last)) if uniform is None else numbers * uniform
            own_splits.append(tf.ensure_shape(bounds - bounds[0], [size + 1 if isinstance(size, int) else None]))
            start, size = bounds[0], own_splits[-1][-1] if uniform is None else size * uniform
        size = tf.cast(size, dtype)
        values = values[start : start + size]
        if None not in self.uniform_lengths:  # Then no row can be empty, and one beyond the last is made of zeros.
            shape = tf.shape(values, dtype)
            values = tf.concat([values, tf.zeros(tf.concat([size - shape[:1], shape[1:]], 0), values.dtype)], 0)
        return self.whole([tf.ensure_shape(values, [None, *parts[0].shape[1:]]), *own_splits])

    def output_parts(self, value: tf.RaggedTensor) -> list[tf.Tensor]:
        return [value.flat_values, *(splits[1:] - splits[:-1] for splits in value.nested_row_splits)]

    def joined(self, parts: Sequence[tf.Tensor], shape: tf.TensorShape) -> tf.RaggedTensor:
        values, *nested_lengths = parts
        return self.whole([values, *(tf.pad(tf.cumsum(lengths), [[1, 0]]) for lengths in nested_lengths)])


@dataclasses.dataclass(frozen=True)
class Sparse:
    """A sparse tensor, of which a trace fixes nothing but the shapes of its parts."""

    def input_parts(self, value: tf.SparseTensor) -> list[tf.Tensor]:
        """The last is an empty tensor that has the dense shape behind a 0, so a signature relaxes it like any other."""
        outline = tf.zeros(tf.concat([tf.zeros([1], tf.int64), value.dense_shape], 0), tf.bool)
        return [
            tf.ensure_shape(value.indices, [None, value.shape.rank]),
            tf.ensure_shape(value.values, [None]),
            tf.ensure_shape(outline, [0, *value.shape]),
        ]

    def whole(self, parts: Sequence[tf.Tensor]) -> tf.SparseTensor:
        indices, values, outline = parts
        return _sparse(indices, values, _sizes(outline)[1:])

    def rows(self, parts: Sequence[tf.Tensor], start: tf.Tensor, size: Any) -> tf.SparseTensor:
        """The entries keep their order, which `tf.sparse.slice` does only for ordered indices."""
        indices, values, outline = parts
        rows, inner = indices[:, 0] - start, _sizes(outline)[2:]
        own = tf.where((rows >= 0) & (rows < size))[:, 0]
        shift = tf.pad(start[None], [[0, len(inner)]])
        return _sparse(tf.gather(indices, own) - shift, tf.gather(values, own), [size, *inner])

    def output_parts(self, value: tf.SparseTensor) -> list[tf.Tensor]:
        """The last is one row that says how many entries there are, and in what shape."""
        rank = value.shape.rank
        header = tf.concat([tf.shape(value.values, tf.int64), value.dense_shape], 0)[None]
        parts = (value.indices, [None, rank]), (value.values, [None]), (header, [1, rank + 1])
        return [tf.ensure_shape(part, shape) for part, shape in parts]

    def joined(self, parts: Sequence[tf.Tensor], shape: tf.TensorShape) -> tf.SparseTensor:
        """As wide as the widest shard."""
        indices, values, headers = parts
        counts, heights, *widths = tf.unstack(headers, shape.rank + 1, 1)
        offsets = tf.repeat(tf.cumsum(heights, exclusive=True), counts)
        inner = [
            tf.maximum(tf.reduce_max(width), 0) if known is None else known
            for width, known in zip(widths, shape.as_list()[1:], strict=True)
        ]
        indices += tf.pad(offsets[:, None], [[0, 0], [0, len(inner)]])
        return _sparse(indices, values, [tf.reduce_sum(heights), *inner])


CompositeSpec: TypeAlias = Ragged | Sparse
Composite: TypeAlias = tf.RaggedTensor | tf.SparseTensor


def spec_of(value: Composite, name: str) -> CompositeSpec:
    """`name` says in an error which tensor is meant."""
    if not value.shape.rank:
        raise TowersError(
            f"{name} is a {type(value).__name__} of shape {value.shape}, but towers needs a known rank of 1 or more. "
            "Give it a shape, such as [None, None]."
        )
    if isinstance(value, tf.SparseTensor):
        return Sparse()
    return Ragged(tuple(value.shape.as_list()[1 : value.ragged_rank + 1]))


def take_apart(spec: CompositeSpec, value: Composite, is_split: bool) -> list[tf.Tensor]:
    """An input's parts, whose lengths are no part of a signature. Before them come its row numbers, if it is split."""
    with tf.device(_HOST):
        parts = spec.input_parts(value)
        if not is_split:
            return parts
        known = length_of(value)
        if known is not None:
            return [tf.range(known, dtype=tf.int64), *parts]
        return [tf.range(value.dense_shape[0] if isinstance(spec, Sparse) else value.nrows(tf.int64)), *parts]


def put_together(spec: CompositeSpec, tensors: Sequence[tf.Tensor], is_split: bool) -> Composite:
    """The input as a tower sees it. It is cut on the host, so that only the shard travels to a GPU."""
    with tf.device(_HOST):
        if not is_split:
            return spec.whole(tensors)
        numbers, *parts = tensors
        return spec.rows(parts, tf.reduce_sum(numbers[:1]), _sizes(numbers)[0])


def _sizes(tensor: tf.Tensor) -> list[Any]:
    """Each axis as an int where it is known, and else as an int64 scalar."""
    known = tensor.shape.as_list()
    return [tf.shape(tensor, tf.int64)[axis] if size is None else size for axis, size in enumerate(known)]


def _sparse(indices: tf.Tensor, values: tf.Tensor, sizes: Sequence[Any]) -> tf.SparseTensor:
    sparse = tf.SparseTensor(indices, values, tf.stack([tf.convert_to_tensor(size, tf.int64) for size in sizes]))
    sparse.set_shape([size if isinstance(size, int) else None for size in sizes])
    return sparse
