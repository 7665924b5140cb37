"""Decides whether an earlier trace of a manual region can serve a call. Python values compare as in `tf.function`."""

import collections.abc
import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from towers.compat.keras.variables import backend_variable
from towers.compat.tensorflow.functions import trace_type_of
from towers.compat.tensorflow.variables import is_result_of_a_write
from towers.compiler.manual.composites import Composite, CompositeSpec, put_together, spec_of, take_apart
from towers.core.splitting import as_input, has_batch_dimension, is_scipy_sparse, length_of, static_batch_size
from towers.errors import TowersError

_BATCH_SIZES_BEFORE_RELAXING = 3
"""Enough for full batches, and the last of training and of evaluation."""


class _Slot(NamedTuple):
    """A tensor argument, which the step takes as so many dense `tensors`: several for a ragged or sparse one."""

    tensors: int
    is_split: bool
    composite: CompositeSpec | None = None


@dataclasses.dataclass(frozen=True)
class Signature:
    """A call's arguments without their tensors' values. `is_split` and `specs` have an item for each dense tensor.

    It `is_relaxed` if it serves calls of several shapes, as it always does with a ragged or sparse tensor.
    """

    key: Hashable
    specs: tuple[tf.TensorSpec, ...]
    is_split: tuple[bool, ...]
    is_relaxed: bool = dataclasses.field(compare=False)
    structure: Any = dataclasses.field(compare=False)
    leaves: Sequence[Any] = dataclasses.field(compare=False)

    @property
    def batch_size(self) -> int | None:
        lengths = set(map(length_of, itertools.compress(self.specs, self.is_split)))
        return None if None in lengths else lengths.pop()

    @property
    def is_open(self) -> bool:
        return self.is_relaxed or not all(spec.shape.is_fully_defined() for spec in self.specs)

    def shard_specs(self, size: int | None) -> list[tf.TensorSpec]:
        pairs = zip(self.specs, self.is_split, strict=True)
        return [tf.TensorSpec([size, *spec.shape[1:]], spec.dtype) if is_split else spec for spec, is_split in pairs]

    def arguments(self, tensors: Sequence[tf.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The call's positional and keyword arguments, with these tensors in them."""
        remaining = iter(tensors)

        def filled(slot: _Slot) -> Any:
            own = list(itertools.islice(remaining, slot.tensors))
            return put_together(slot.composite, own, slot.is_split) if slot.composite else own[0]

        return tf.nest.pack_sequence_as(self.structure, [filled(x) if isinstance(x, _Slot) else x for x in self.leaves])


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
        """The call's signature, and the dense tensors that its step takes."""
        _refuse_scipy_dicts((args, kwargs))
        given, positional = list(map(as_input, tf.nest.flatten((args, kwargs)))), len(tf.nest.flatten(args))
        read = [_read_leaf(leaf, at < positional) for at, leaf in enumerate(given)]
        leaves, tensors = [leaf for leaf, _ in read], [tensor for _, own in read for tensor in own]
        slots = [leaf for leaf in leaves if isinstance(leaf, _Slot)]
        is_split = tuple(slot.is_split and not at for slot in slots for at in range(slot.tensors))
        # How many elements a ragged or sparse tensor has is no part of a signature.
        is_entries = [bool(slot.composite) and at >= slot.is_split for slot in slots for at in range(slot.tensors)]
        shapes = tuple(map(_shape, tensors, is_entries))

        skeleton = trace_type_of(tf.nest.pack_sequence_as((args, kwargs), list(map(_for_comparing, leaves))))
        kinds: tuple[object, ...] = tuple(leaf if isinstance(leaf, _Slot) else type(leaf) for leaf in leaves)
        key: Hashable = skeleton, kinds, tuple((tensor.dtype, tensor.shape.rank) for tensor in tensors)
        if (key, shapes) in self._known:
            return self._known[key, shapes], tensors

        static_batch_size(
            [x for x, leaf in zip(given, leaves, strict=True) if isinstance(leaf, _Slot) and leaf.is_split]
        )
        relaxed = tuple(shape and self._relax((key, at), shape, is_split[at]) for at, shape in enumerate(shapes))
        specs = tuple(tf.TensorSpec(shape, tensor.dtype) for shape, tensor in zip(relaxed, tensors, strict=True))
        structure = tf.nest.map_structure(lambda _: None, (args, kwargs))
        signature = Signature(key, specs, is_split, any(is_entries) or relaxed != shapes, structure, leaves)
        if relaxed == shapes:
            self._known[key, shapes] = signature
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


def _read_leaf(leaf: Any, is_positional: bool) -> tuple[Any, list[tf.Tensor]]:
    """A `_Slot` and its tensors, or else the Python value and none."""
    if is_result_of_a_write(leaf):  # It does not tell which variable it is of.
        return _Slot(1, False), [tf.convert_to_tensor(leaf)]
    if isinstance(leaf, tf.Tensor):
        return _Slot(1, is_positional and has_batch_dimension(leaf)), [leaf]
    if not isinstance(leaf, Composite):
        return leaf, []
    tensors = take_apart(composite := spec_of(leaf, "An input"), leaf, is_positional)
    return _Slot(len(tensors), is_positional, composite), tensors


def _shape(tensor: tf.Tensor, is_first_axis_open: bool) -> tuple[int | None, ...] | None:
    if tensor.shape.rank is None:
        return None
    return (None, *tensor.shape.as_list()[1:]) if is_first_axis_open else tuple(tensor.shape.as_list())


def _for_comparing(leaf: Any) -> Any:
    """A trace serves only its own variables."""
    if isinstance(leaf, tf.Variable | keras.Variable):
        return "variable", id(getattr(backend_variable(leaf), "handle", leaf))
    return None if isinstance(leaf, _Slot) else leaf


def _refuse_scipy_dicts(nest: Any) -> None:
    if isinstance(nest, collections.abc.Mapping):
        if is_scipy_sparse(nest):
            raise TowersError(f"TensorFlow takes a {type(nest).__name__} for a dict. Convert it with .tocsr().")
        nest = list(nest.values())
    for item in nest if isinstance(nest, tuple | list) else ():
        _refuse_scipy_dicts(item)
