"""What about a call's arguments decides whether an earlier trace can serve it."""

import collections
import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from towers.core.splitting import Shards, as_input, has_rows, is_scipy_sparse, length_of, static_batch_size
from towers.errors import TowersError
from towers.step.tracing.composites import Composite, Form, form_of, put_together, take_apart

SIZES_BEFORE_RELAXING = 3
"""An axis stays static for this many sizes: enough for full batches, and the last of training and of evaluation."""


@dataclasses.dataclass(frozen=True)
class _TensorLeaf:
    dtype: tf.DType
    rank: int | None
    is_split: bool


@dataclasses.dataclass(frozen=True)
class _CompositeLeaf:
    """A ragged or sparse tensor, which a step takes as several dense ones."""

    form: Form
    parts: tuple[_TensorLeaf, ...]


@dataclasses.dataclass(frozen=True)
class PythonLeaf:
    """A value that is fixed in the trace. Equal values share one; other objects are told apart by identity."""

    key: object
    value: Any = dataclasses.field(compare=False)

    @classmethod
    def of(cls, value: Any) -> "PythonLeaf":
        is_plain = value is None or isinstance(value, bool | int | float | str | bytes)
        return cls((type(value), value if is_plain else id(value)), value)


_Leaf = _TensorLeaf | _CompositeLeaf | PythonLeaf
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
        return [leaf.is_split for leaf in self._tensor_leaves()]

    @property
    def specs(self) -> list[tf.TensorSpec]:
        dtypes = [leaf.dtype for leaf in self._tensor_leaves()]
        return [tf.TensorSpec(shape, dtype) for shape, dtype in zip(self.shapes, dtypes, strict=True)]

    @property
    def batch_size(self) -> int | None:
        lengths = {length_of(spec) for spec, is_split in zip(self.specs, self.is_split, strict=True) if is_split}
        return None if None in lengths else lengths.pop()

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
                return put_together(leaf.form, [next(remaining) for _ in leaf.parts], leaf.parts[0].is_split)
            return next(remaining) if isinstance(leaf, _TensorLeaf) else leaf.value

        return tf.nest.pack_sequence_as(self.structure, list(map(argument, self.leaves)))

    def _tensor_leaves(self) -> Iterator[_TensorLeaf]:
        for leaf in self.leaves:
            if not isinstance(leaf, PythonLeaf):
                yield from leaf.parts if isinstance(leaf, _CompositeLeaf) else (leaf,)


class Signatures:
    """Reads calls, and relaxes an axis to `None` once it keeps changing."""

    def __init__(self) -> None:
        self._sizes: dict[Hashable, set[int | None]] = collections.defaultdict(set)
        self._known: dict[Hashable, Signature] = {}

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Signature, list[tf.Tensor]]:
        skeleton = skeleton_of((args, kwargs))
        positional = [as_input(leaf) for leaf in tf.nest.flatten(args)]
        read = [_read_leaf(value, True) for value in positional]
        read += [_read_leaf(as_input(leaf), False) for leaf in tf.nest.flatten(kwargs)]
        leaves = tuple(leaf for leaf, _, _ in read)
        tensors = [tensor for _, own, _ in read for tensor in own]
        shapes = tuple(shape for _, _, own in read for shape in own)
        if (skeleton, leaves, shapes) in self._known:
            return self._known[skeleton, leaves, shapes], tensors

        static_batch_size([value for value in positional if isinstance(value, Composite) or has_rows(value)])
        relaxed = tuple(shape and self._relax((skeleton, leaves, number), shape) for number, shape in enumerate(shapes))
        structure = tf.nest.map_structure(lambda _: None, (args, kwargs))
        has_composites = any(isinstance(leaf, _CompositeLeaf) for leaf in leaves)
        signature = Signature(skeleton, leaves, relaxed, structure, has_composites or relaxed != shapes)
        if relaxed == shapes:
            self._known[skeleton, leaves, shapes] = signature
        return signature, tensors

    def _relax(self, tensor: Hashable, shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        seen = [self._sizes[tensor, axis] for axis in range(len(shape))]
        for sizes, size in zip(seen, shape, strict=True):
            if len(sizes) <= SIZES_BEFORE_RELAXING:
                sizes.add(size)
        return tuple(
            None if len(sizes) > SIZES_BEFORE_RELAXING else size for sizes, size in zip(seen, shape, strict=True)
        )


def _read_leaf(value: Any, is_positional: bool) -> tuple[_Leaf, list[Any], list[_Shape]]:
    """An argument's leaf, the tensors that a step takes for it, and their shapes."""
    if isinstance(value, tf.Tensor | Shards):
        return _TensorLeaf(value.dtype, value.shape.rank, is_positional and has_rows(value)), [value], [_shape(value)]
    if not isinstance(value, Composite):
        return PythonLeaf.of(value), [], []
    form = form_of(value, "An input")
    tensors = take_apart(form, value, is_positional)
    parts = tuple(
        _TensorLeaf(tensor.dtype, tensor.shape.rank, is_positional and number == 0)
        for number, tensor in enumerate(tensors)
    )
    shapes = [
        _shape(tensor) if part.is_split else (None, *tensor.shape.as_list()[1:])
        for tensor, part in zip(tensors, parts, strict=True)
    ]
    return _CompositeLeaf(form, parts), tensors, shapes


def _shape(tensor: Any) -> _Shape:
    return None if tensor.shape.rank is None else tuple(tensor.shape.as_list())


def skeleton_of(nest: Any) -> Any:
    if isinstance(nest, collections.abc.Mapping):
        if is_scipy_sparse(nest):
            raise TowersError(f"TensorFlow takes a {type(nest).__name__} for a dict. Convert it with .tocsr().")
        return type(nest), tuple((key, skeleton_of(value)) for key, value in nest.items())
    if isinstance(nest, tuple | list):
        return type(nest), tuple(map(skeleton_of, nest))
    return type(nest) if tf.nest.is_nested(nest) else None
