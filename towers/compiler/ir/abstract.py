"""Abstract values: a tensor's shape, with symbolic dimensions, and its elements if it is itself a shape."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from towers.compiler.ir.values import Value

_GUESS = 32
"""Stands in for each symbol in an estimate of size or cost."""


@dataclasses.dataclass(frozen=True)
class SymbolicDim:
    """A length that is known only at run time: `factor` times the `symbols`. Equal ones have equal values there."""

    symbols: tuple[str, ...]
    factor: int = 1


Dim: TypeAlias = int | SymbolicDim
Number: TypeAlias = int | SymbolicDim | None
"""An element of a small integer tensor, such as a shape. `None` is unknown, and may be negative."""

BATCH = SymbolicDim(("batch",))


@dataclasses.dataclass(frozen=True, eq=False)
class AbstractValue:
    """What is known of a tensor before the step runs, or of the tensors in a list or an optional.

    `shape` is `None` where the rank is unknown. `value`, if the tensor could be folded, is an array of `Number`s.
    """

    shape: tuple[Dim, ...] | None
    value: np.ndarray | None = None

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def numbers(self) -> list[Any] | None:
        return None if self.value is None else self.value.reshape(-1).tolist()

    @property
    def integers(self) -> list[int] | None:
        """The elements, if all of them are static."""
        numbers = self.numbers
        return numbers if numbers is not None and all(isinstance(item, int) for item in numbers) else None

    @property
    def static_shape(self) -> tf.TensorShape:
        return tf.TensorShape(self.shape and [item if isinstance(item, int) else None for item in self.shape])

    @property
    def elements(self) -> int:
        """The number of elements, which is an estimate if a dimension is symbolic."""
        return math.prod(map(guess, self.shape or ()))


EMPTY_LIST = AbstractValue(None)
"""The abstract value of a list that has no items yet. It is recognized by identity."""


def guess(length: Dim) -> int:
    return length if isinstance(length, int) else length.factor * _GUESS ** len(length.symbols)


def times(one: Number, other: Number) -> Any:
    if one is None or other is None:
        return None
    factor, symbols = _factor(one) * _factor(other), tuple(sorted(_symbols(one) + _symbols(other)))
    return factor if not symbols or not factor else SymbolicDim(symbols, factor) if factor > 0 else None


def product(lengths: Iterable[Number]) -> Any:
    return functools.reduce(times, lengths, 1)


def quotient(one: Number, other: Number) -> Number:
    """The exact quotient, or `None` if the division may leave a remainder."""
    if one is None or other is None or not _factor(other) or _factor(one) % _factor(other):
        return None
    left = collections.Counter(_symbols(one))
    left.subtract(_symbols(other))
    if min(left.values(), default=0) < 0:
        return None
    return times(_factor(one) // _factor(other), SymbolicDim(tuple(left.elements())))


def plus(one: Number, other: Number) -> Any:
    if one == 0 or other == 0:
        return other if one == 0 else one
    if one is None or other is None or _symbols(one) != _symbols(other):
        return None
    return times(_factor(one) + _factor(other), SymbolicDim(_symbols(one)))


def is_multiple_of(length: Dim, divisor: Dim) -> bool:
    return bool(quotient(length, divisor))


def broadcast(one: Dim, other: Dim, batch: Dim) -> Dim:
    """The length that two dimensions broadcast to, assuming that they are compatible."""
    if one == other or other == 1:
        return one
    if one == 1:
        return other
    # Only a batch of one example could be broadcast to the other length, and then every tower has all of it.
    pair = one, other
    if found := [dim for dim in pair if is_multiple_of(dim, batch)] or [dim for dim in pair if isinstance(dim, int)]:
        return found[0]
    names = {name for dim in pair for name in _text(dim).split("|")}
    return SymbolicDim(("|".join(sorted(names)),))


def common(one: AbstractValue, other: AbstractValue, value: Value) -> AbstractValue:
    """What is known of a `value` that may be either of the two, as after a branch."""
    if one is EMPTY_LIST or other is EMPTY_LIST:
        return other if one is EMPTY_LIST else one
    if one.shape is None or other.shape is None or one.rank != other.rank:
        return AbstractValue(None)
    pairs = enumerate(zip(one.shape, other.shape, strict=True))
    shape = tuple(first if first == second else unknown(value, axis) for axis, (first, second) in pairs)
    if one.value is None or other.value is None or one.shape != other.shape:
        return AbstractValue(shape)
    return AbstractValue(shape, np.where(one.value == other.value, one.value, None))  # type: ignore[call-overload]


def unknown(value: Value, dim: int) -> SymbolicDim:
    """The symbol that stands for this dimension of this value, and for no other."""
    return SymbolicDim((f"%{value.id}[{dim}]",))


def _factor(length: Dim) -> int:
    return length if isinstance(length, int) else length.factor


def _symbols(length: Dim) -> tuple[str, ...]:
    return () if isinstance(length, int) else length.symbols


def _text(length: Dim) -> str:
    return "*".join([*_symbols(length), *([] if _factor(length) == 1 else [str(_factor(length))])])
