"""What is known of a value before the step runs: the lengths of its axes and, if it is a shape itself, its numbers."""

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
"""Stands in for an open length wherever sizes are only compared."""


@dataclasses.dataclass(frozen=True)
class SymbolicDim:
    """A length that only the running step knows: `factor` times some named unknowns. Equal ones are equal there too."""

    symbols: tuple[str, ...]
    factor: int = 1


Dim: TypeAlias = int | SymbolicDim
Number: TypeAlias = int | SymbolicDim | None
"""An element of a shape's value. `None` is any number, negative ones too."""

BATCH = SymbolicDim(("batch",))


@dataclasses.dataclass(frozen=True, eq=False)
class AbstractValue:
    """`shape` is `None` where the rank is unknown. `value` is an array of `Number`s.

    A list or an optional has the fact of what it holds.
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
        """The value, if all of it is fixed."""
        numbers = self.numbers
        return numbers if numbers is not None and all(isinstance(item, int) for item in numbers) else None

    @property
    def static_shape(self) -> tf.TensorShape:
        return tf.TensorShape(self.shape and [item if isinstance(item, int) else None for item in self.shape])

    @property
    def elements(self) -> int:
        """A guess, where a length is open."""
        return math.prod(map(guess, self.shape or ()))


EMPTY_LIST = AbstractValue(None)
"""The fact of an empty list."""


def guess(length: Dim) -> int:
    return length if isinstance(length, int) else length.factor * _GUESS ** len(length.symbols)


def times(one: Number, other: Number) -> Any:
    if one is None or other is None:
        return None
    factor, symbols = _factor(one) * _factor(other), tuple(sorted(_symbols(one) + _symbols(other)))
    return factor if not symbols or not factor else SymbolicDim(symbols, factor) if factor > 0 else None


def product(lengths: Iterable[Number]) -> Number:
    start: Number = 1
    return functools.reduce(times, lengths, start)


def quotient(one: Number, other: Number) -> Number:
    """`None` unless the division is sure to leave nothing over."""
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


def is_multiple_of(length: Dim, batch: Dim) -> bool:
    """Whether an axis of this length can be shared out as the batch's rows are: each row has as many of its slices."""
    return bool(quotient(length, batch))


def broadcast(one: Dim, other: Dim, batch: Dim) -> Dim:
    """The length that two axes give together, given that they do fit."""
    if one == other or other == 1:
        return one
    if one == 1:
        return other
    # Only a batch of one row could be stretched to the other length, and then every tower has all of it.
    for fits in (lambda length: is_multiple_of(length, batch), lambda length: isinstance(length, int)):
        if found := [length for length in (one, other) if fits(length)]:
            return found[0]
    names = {name for item in (one, other) for name in _text(item).split("|")}
    return SymbolicDim(("|".join(sorted(names)),))


def common(one: AbstractValue, other: AbstractValue, value: Value) -> AbstractValue:
    """What is true of a value that may be either."""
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
    """A symbol of its own for this dimension of this value."""
    return SymbolicDim((f"%{value.id}[{dim}]",))


def _factor(length: Dim) -> int:
    return length if isinstance(length, int) else length.factor


def _symbols(length: Dim) -> tuple[str, ...]:
    return () if isinstance(length, int) else length.symbols


def _text(length: Dim) -> str:
    return "*".join([*_symbols(length), *([] if _factor(length) == 1 else [str(_factor(length))])])
