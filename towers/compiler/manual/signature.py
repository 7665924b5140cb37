"""What about the arguments of a call of `tower_fn` decides whether an earlier trace can serve it."""

import collections.abc
import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from towers.compat.keras.variables import backend_variable
from towers.compat.tensorflow.functions import trace_type_of
from towers.compat.tensorflow.variables import is_result_of_a_write
from towers.compiler.manual.composites import Composite, CompositeSpec, put_together, spec_of, take_apart
from towers.core.splitting import as_input, has_batch_dimension, is_scipy_sparse, length_of, static_batch_size
from towers.errors import TowersError

_BATCH_SIZES_BEFORE_RELAXING = 3
"""Enough for full batches, and the last of training and of evaluation."""


@dataclasses.dataclass(frozen=True)
class _TensorLeaf:
    dtype: tf.DType
    rank: int | None
    is_split: bool


@dataclasses.dataclass(frozen=True)
class _CompositeLeaf:
    """A ragged or sparse tensor, which a step takes as several dense ones."""

    composite: CompositeSpec
    parts: tuple[_TensorLeaf, ...]


@dataclasses.dataclass(frozen=True)
class _PythonLeaf:
    """A value that is fixed in the trace. The signature's `skeleton` tells it from others."""

    kind: type
    value: Any = dataclasses.field(compare=False)


_Leaf = _TensorLeaf | _CompositeLeaf | _PythonLeaf
_Shape = tuple[int | None, ...] | None


@dataclasses.dataclass(frozen=True)
class Signature:
    """The nest of a call's arguments, with the shapes of its tensors.

    `is_relaxed` says that it serves calls of several shapes, as it always does with a ragged or sparse tensor.
    """

    skeleton: Hashable
    leaves: tuple[_Leaf, ...]
    shapes: tuple[_Shape, ...]
    structure: Any = dataclasses.field(compare=False)
    is_relaxed: bool = dataclasses.field(compare=False)

    @property
    def is_split(self) -> list[bool]:
        """For each tensor, whether it is split or goes whole to every tower."""
        return [leaf.is_split for leaf in _tensor_leaves(self.leaves)]

    @property
    def specs(self) -> list[tf.TensorSpec]:
        dtypes = [leaf.dtype for leaf in _tensor_leaves(self.leaves)]
        return [tf.TensorSpec(shape, dtype) for shape, dtype in zip(self.shapes, dtypes, strict=True)]

    @property
    def batch_size(self) -> int | None:
        lengths = {length_of(spec) for spec, is_split in zip(self.specs, self.is_split, strict=True) if is_split}
        return None if None in lengths else lengths.pop()

    @property
    def is_open(self) -> bool:
        """Whether one step serves inputs of several shapes."""
        return self.is_relaxed or not all(spec.shape.is_fully_defined() for spec in self.specs)

    def shard_specs(self, size: int | None) -> list[tf.TensorSpec]:
        return [
            tf.TensorSpec([size, *spec.shape[1:]], spec.dtype) if is_split else spec
            for spec, is_split in zip(self.specs, self.is_split, strict=True)
        ]

    def arguments(self, tensors: Sequence[tf.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The call's positional and keyword arguments, with these tensors in them."""
        remaining = iter(tensors)

        def argument(leaf: _Leaf) -> Any:
            if isinstance(leaf, _CompositeLeaf):
                return put_together(leaf.composite, [next(remaining) for _ in leaf.parts], leaf.parts[0].is_split)
            return next(remaining) if isinstance(leaf, _TensorLeaf) else leaf.value

        return tf.nest.pack_sequence_as(self.structure, list(map(argument, self.leaves)))


class Signatures:
    """Reads calls, and leaves the batch's size open once it keeps changing.

    Code may take another path where a length is open, so any other axis is opened only with `reduce_retracing`.
    """

    def __init__(self, reduce_retracing: bool = False) -> None:
        self.reduce_retracing = reduce_retracing
        self._sizes: dict[Hashable, frozenset[int | None]] = {}
        self._known: dict[Hashable, Signature] = {}

    def copy(self) -> "Signatures":
        """One that reads the next call as this one would, and leaves this one as it is."""
        twin = Signatures(self.reduce_retracing)
        twin._sizes, twin._known = dict(self._sizes), dict(self._known)
        return twin

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Signature, list[tf.Tensor]]:
        skeleton = _skeleton_of((args, kwargs))
        positional = [as_input(leaf) for leaf in tf.nest.flatten(args)]
        read = [_read_leaf(value, True) for value in positional]
        read += [_read_leaf(as_input(leaf), False) for leaf in tf.nest.flatten(kwargs)]
        leaves = tuple(leaf for leaf, _, _ in read)
        tensors = [tensor for _, own, _ in read for tensor in own]
        shapes = tuple(shape for _, _, own in read for shape in own)
        if (skeleton, leaves, shapes) in self._known:
            return self._known[skeleton, leaves, shapes], tensors

        static_batch_size([value for value in positional if isinstance(value, Composite) or has_batch_dimension(value)])
        parts = zip(_tensor_leaves(leaves), shapes, strict=True)
        relaxed = tuple(
            shape and self._relax((skeleton, leaves, number), shape, leaf.is_split)
            for number, (leaf, shape) in enumerate(parts)
        )
        structure = tf.nest.map_structure(lambda _: None, (args, kwargs))
        has_composites = any(isinstance(leaf, _CompositeLeaf) for leaf in leaves)
        signature = Signature(skeleton, leaves, relaxed, structure, has_composites or relaxed != shapes)
        if relaxed == shapes:
            self._known[skeleton, leaves, shapes] = signature
        return signature, tensors

    def _relax(self, tensor: Hashable, shape: tuple[int | None, ...], is_split: bool) -> tuple[int | None, ...]:
        def length(axis: int) -> int | None:
            if not (self.reduce_retracing or (is_split and axis == 0)):
                return shape[axis]
            limit = 1 if self.reduce_retracing else _BATCH_SIZES_BEFORE_RELAXING
            if len(sizes := self._sizes.get((tensor, axis), frozenset())) <= limit:
                sizes = self._sizes[tensor, axis] = sizes | {shape[axis]}
            return None if len(sizes) > limit else shape[axis]

        return tuple(map(length, range(len(shape))))


def _tensor_leaves(leaves: Sequence[_Leaf]) -> Iterator[_TensorLeaf]:
    for leaf in leaves:
        if not isinstance(leaf, _PythonLeaf):
            yield from leaf.parts if isinstance(leaf, _CompositeLeaf) else (leaf,)


def _read_leaf(value: Any, is_positional: bool) -> tuple[_Leaf, list[Any], list[_Shape]]:
    """An argument's leaf, the tensors that a step takes for it, and their shapes."""
    if is_result_of_a_write(value):  # It does not tell which variable it is of.
        return _read_leaf(tf.convert_to_tensor(value), is_positional=False)
    if isinstance(value, tf.Tensor):
        is_split = is_positional and has_batch_dimension(value)
        return _TensorLeaf(value.dtype, value.shape.rank, is_split), [value], [_shape(value)]
    if not isinstance(value, Composite):
        return _PythonLeaf(type(value), value), [], []
    composite = spec_of(value, "An input")
    tensors = take_apart(composite, value, is_positional)
    parts = tuple(
        _TensorLeaf(tensor.dtype, tensor.shape.rank, is_positional and number == 0)
        for number, tensor in enumerate(tensors)
    )
    shapes = [
        _shape(tensor) if part.is_split else (None, *tensor.shape.as_list()[1:])
        for tensor, part in zip(tensors, parts, strict=True)
    ]
    return _CompositeLeaf(composite, parts), tensors, shapes


def _shape(tensor: Any) -> _Shape:
    return None if tensor.shape.rank is None else tuple(tensor.shape.as_list())


def _skeleton_of(nest: Any) -> Hashable:
    """The nest and its Python values, compared as `tf.function` does. A trace serves only its own variables."""

    def without_tensors(leaf: Any) -> Any:
        if isinstance(leaf, tf.Variable | keras.Variable):
            return "variable", id(getattr(backend_variable(leaf), "handle", leaf))
        return (
            None if isinstance(leaf, tf.Tensor | Composite | np.ndarray | np.generic) or is_scipy_sparse(leaf) else leaf
        )

    _refuse_scipy_dicts(nest)
    return trace_type_of(tf.nest.map_structure(without_tensors, nest))


def _refuse_scipy_dicts(nest: Any) -> None:
    if isinstance(nest, collections.abc.Mapping):
        if is_scipy_sparse(nest):
            raise TowersError(f"TensorFlow takes a {type(nest).__name__} for a dict. Convert it with .tocsr().")
        nest = list(nest.values())
    for item in nest if isinstance(nest, tuple | list) else ():
        _refuse_scipy_dicts(item)
