"""The arguments of a call of `function`, and which of them are the batch."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import tensorflow as tf

from towers.compat.tensorflow.functions import bind
from towers.core.splitting import Shards, as_input, length_of

Given = Literal["alone", "global", "share", "trusted share"]
"""What a process gets of the batch: all as the only worker, all as one of several, or only its share.

The trainer has already compared its workers' batches, and so passes a "trusted share", which is not checked again.
"""

_DENSE = tf.Tensor | Shards


@dataclasses.dataclass(frozen=True, eq=False)
class Arguments:
    """A call's arguments, as `tf.function` binds them. The caller passed the first `by_position` of `args` by position.

    The batch is the dense positional tensors that are as long as the first. Of its `batch_size` examples, this process
    computes `local_batch_size`. `shares` are all workers' numbers of examples, where they have been compared.
    `traced_as` has shapes for `tf.function` to see in place of some tensors' own, by the tensors' `id`.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    by_position: int
    batch_size: int | None
    local_batch_size: int | None
    given: Given = "alone"
    shares: tuple[int, ...] = ()
    traced_as: Mapping[int, tf.TensorShape] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Arguments":
        with tf.device("/cpu:0" if tf.executing_eagerly() else ""):  # Or a cast would move arrays to the first GPU.
            bound = bind(function, args, kwargs)
        leaves = tf.nest.flatten(bound)
        all_args, keywords = _with_leaves(bound, leaves, list(map(as_input, leaves)))
        size = batch_size_of(all_args[: len(args)])
        return cls(all_args, keywords, len(args), size, size)

    @functools.cached_property
    def leaves(self) -> list[Any]:
        return tf.nest.flatten((self.args, self.kwargs))

    @functools.cached_property
    def batch(self) -> list[Any]:
        arrays = _arrays(self.args[: self.by_position])
        return [leaf for leaf in arrays if isinstance(leaf, _DENSE) and length_of(leaf) == length_of(arrays[0])]

    @property
    def left_out_of_batch(self) -> list[Any]:
        """The positional arguments that have a first axis, and yet are not split."""
        batch = set(map(id, self.batch))
        return [leaf for leaf in _arrays(self.args[: self.by_position]) if id(leaf) not in batch]

    @functools.cached_property
    def shapes(self) -> dict[int, tf.TensorShape]:
        """The shapes of all dense arguments, by their `id`. A worker's share has the shape of the global batch."""
        shapes = {id(leaf): leaf.shape for leaf in self.leaves if isinstance(leaf, _DENSE)}
        if self.given in ("alone", "global"):
            return shapes
        return shapes | {id(leaf): tf.TensorShape([self.batch_size, *leaf.shape[1:]]) for leaf in self.batch}

    def as_share_of(self, batch_size: int | None, shares: tuple[int, ...] = (), given: Given = "share") -> "Arguments":
        local = batch_size and self.local_batch_size
        return dataclasses.replace(self, batch_size=batch_size, local_batch_size=local, given=given, shares=shares)

    def traced_for(self, specs: Any) -> "Arguments":
        """Has `tf.function` see the shapes of these specs, a nest with one for each leaf."""
        pairs = zip(self.leaves, tf.nest.flatten(specs), strict=True)
        shapes = {id(leaf): spec.shape for leaf, spec in pairs if isinstance(spec, tf.TensorSpec)}
        return dataclasses.replace(self, traced_as=shapes)

    def replacing(self, replacements: Mapping[int, Any]) -> "Arguments":
        """The arguments with some leaves replaced. `replacements` are keyed by the old leaves' `id`."""
        leaves = [replacements.get(id(leaf), leaf) for leaf in self.leaves]
        args, kwargs = _with_leaves((self.args, self.kwargs), self.leaves, leaves)
        return dataclasses.replace(self, args=args, kwargs=kwargs)

    def for_tracing(self) -> tuple["Arguments", dict[int, Any]]:
        """Replaces the leaves that `tf.function` must not see with placeholders, and maps their `id`s to the leaves."""
        placeholders, leaves = {}, {}
        for at, leaf in enumerate(self.leaves):
            shape = self.traced_as.get(id(leaf), self.shapes.get(id(leaf)))
            if shape is not None and (isinstance(leaf, Shards) or shape != leaf.shape):
                placeholders[id(leaf)] = _placeholder(at, tf.TensorSpec(shape, leaf.dtype))
                leaves[id(placeholders[id(leaf)])] = leaf
        return self.replacing(placeholders) if placeholders else self, leaves


def batch_size_of(nest: Any) -> int | None:
    """The static length of the first tensor that has an axis, or 0 without one."""
    return next(map(length_of, _arrays(nest)), 0)


def count_examples(nest: Any) -> int | tf.Tensor:
    """As `batch_size_of`, but a length that is not static is measured."""
    size = batch_size_of(nest)
    return tf.cast(tf.shape(_arrays(nest)[0])[0], tf.int32) if size is None else size


def _arrays(nest: Any) -> list[Any]:
    """The tensors that have at least one dimension."""
    kinds = _DENSE | tf.RaggedTensor | tf.SparseTensor | tf.TensorSpec
    return [leaf for leaf in tf.nest.flatten(nest) if isinstance(leaf, kinds) and leaf.shape.rank]


def _with_leaves(nest: Any, old: Sequence[Any], new: Sequence[Any]) -> Any:
    is_same = all(one is other for one, other in zip(old, new, strict=True))
    return nest if is_same else tf.nest.pack_sequence_as(nest, new)


@functools.lru_cache(maxsize=1024)
def _placeholder(position: int, spec: tf.TensorSpec) -> tf.Tensor:
    """Two arguments of one call must not share one, hence the `position`."""
    with tf.Graph().as_default():
        return tf.compat.v1.placeholder(spec.dtype, spec.shape)
