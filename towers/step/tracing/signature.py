"""What about a call's arguments decides whether an earlier trace can serve it."""

import collections
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import tensorflow as tf

from towers.core.splitting import Shards, as_leaf, has_rows, length_of, static_batch_size

SIZES_BEFORE_RELAXING = 3
"""An axis stays static for this many sizes: enough for full batches, and the last of training and of evaluation."""


@dataclasses.dataclass(frozen=True)
class _TensorLeaf:
    dtype: tf.DType
    rank: int | None
    is_split: bool


@dataclasses.dataclass(frozen=True)
class _PythonLeaf:
    """A value that is fixed in the trace. Equal values share one; other objects are told apart by identity."""

    key: object
    value: Any = dataclasses.field(compare=False)

    @classmethod
    def of(cls, value: Any) -> "_PythonLeaf":
        is_plain = value is None or isinstance(value, bool | int | float | str | bytes)
        return cls((type(value), value if is_plain else id(value)), value)


@dataclasses.dataclass(frozen=True)
class Signature:
    """The nest of a call's arguments, with the shapes of its tensors."""

    skeleton: Hashable
    leaves: tuple[_TensorLeaf | _PythonLeaf, ...]
    shapes: tuple[tuple[int | None, ...] | None, ...]
    structure: Any = dataclasses.field(compare=False)
    is_relaxed: bool = dataclasses.field(compare=False)

    @property
    def is_split(self) -> list[bool]:
        """For each tensor, whether it is split or goes whole to every tower."""
        return [leaf.is_split for leaf in self.leaves if isinstance(leaf, _TensorLeaf)]

    @property
    def specs(self) -> list[tf.TensorSpec]:
        dtypes = [leaf.dtype for leaf in self.leaves if isinstance(leaf, _TensorLeaf)]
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
        leaves = [next(remaining) if isinstance(leaf, _TensorLeaf) else leaf.value for leaf in self.leaves]
        return tf.nest.pack_sequence_as(self.structure, leaves)


class Signatures:
    """Reads calls, and relaxes an axis to `None` once it keeps changing."""

    def __init__(self) -> None:
        self._sizes: dict[Hashable, set[int | None]] = collections.defaultdict(set)
        self._known: dict[Hashable, Signature] = {}

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Signature, list[tf.Tensor]]:
        positional = [as_leaf(leaf) for leaf in tf.nest.flatten(args)]
        values = positional + [as_leaf(leaf) for leaf in tf.nest.flatten(kwargs)]
        leaves = tuple(
            _TensorLeaf(value.dtype, value.shape.rank, position < len(positional) and has_rows(value))
            if isinstance(value, tf.Tensor | Shards)
            else _PythonLeaf.of(value)
            for position, value in enumerate(values)
        )
        tensors = [value for value in values if isinstance(value, tf.Tensor | Shards)]
        shapes = tuple(None if tensor.shape.rank is None else tuple(tensor.shape.as_list()) for tensor in tensors)
        skeleton = _skeleton((args, kwargs))
        if (skeleton, leaves, shapes) in self._known:
            return self._known[skeleton, leaves, shapes], tensors

        static_batch_size([value for value in positional if has_rows(value)])
        relaxed = tuple(shape and self._relax((skeleton, leaves, number), shape) for number, shape in enumerate(shapes))
        structure = tf.nest.map_structure(lambda _: None, (args, kwargs))
        signature = Signature(skeleton, leaves, relaxed, structure, relaxed != shapes)
        if not signature.is_relaxed:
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


def _skeleton(nest: Any) -> Any:
    if isinstance(nest, collections.abc.Mapping):
        return type(nest), tuple((key, _skeleton(value)) for key, value in nest.items())
    if isinstance(nest, tuple | list):
        return type(nest), tuple(map(_skeleton, nest))
    return type(nest) if tf.nest.is_nested(nest) else None
