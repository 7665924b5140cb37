"""The words of the op table."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from towers.compat.tensorflow.graphs import OpRecord
from towers.compiler.ir.abstract import Fact, Length, holds_rows
from towers.core.splitting import Count

Form: TypeAlias = int | str | None
"""How the towers hold a value: cut along an axis; as parts that a reduction, named like its op, merges; or `WHOLE`."""
WHOLE, ADDED = None, "Sum"


class Rows(NamedTuple):
    """A shard's place in the batch."""

    offset: Count
    size: Count
    batch_size: Count


@dataclasses.dataclass(frozen=True, eq=False)
class Way:
    """One way to run an op on shards: given the `inputs` in these forms, and the rest whole, it gives the `outputs`.

    `lengths` names the inputs that are shapes, each with the element that is the cut axis's length.
    `build(op, rows, *inputs)` takes the place of the op, where that alone would not give the tower's part.
    `private` outputs mean nothing outside the tower that made them.
    """

    inputs: Mapping[int, Form]
    outputs: Sequence[Form]
    lengths: Mapping[int, int] = dataclasses.field(default_factory=dict)
    build: Callable[..., Sequence[tf.Tensor]] | None = None
    private: Sequence[int] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Use:
    """An op, with what is known of its inputs and outputs. A rule sees only uses whose dense ranks are all known."""

    op: OpRecord
    inputs: Sequence[Fact]
    outputs: Sequence[Fact]
    batch: Length

    def attr(self, name: str, default: Any = None) -> Any:
        value = self.op.source.get_attr(name) if name in self.op.attrs else default
        return value.decode() if isinstance(value, bytes) else value

    def shape(self, position: int = 0) -> tuple[Length, ...]:
        return self.inputs[position].shape or ()

    def rank(self, position: int = 0) -> int:
        return len(self.shape(position))

    @property
    def result(self) -> tuple[Length, ...]:
        return self.outputs[0].shape or ()

    def axes(self, position: int, rank: int) -> list[int] | None:
        """An input that lists axes, counted from the front, if it is fixed."""
        given = self.inputs[position].integers
        return None if given is None else [axis % max(rank, 1) for axis in given]

    def holds_rows(self, length: Length) -> bool:
        return holds_rows(length, self.batch)

    def along(self, axis: int, *positions: int) -> Way:
        """Cuts these inputs, or else the first, and all outputs, along one axis."""
        return Way(dict.fromkeys(positions or (0,), axis), [axis] * len(self.outputs))


Rule: TypeAlias = Callable[[Use], Iterable[Way]]


def entries(rule: Rule, op_types: str) -> dict[str, Rule]:
    return dict.fromkeys(op_types.split(), rule)
