"""How a value in a shard's trace depends on the shard's rows, and what sums and products make of that."""

import dataclasses
from collections.abc import Iterable, Sequence

from towers.compiler.ir.nodes import Node

Summand = tuple[str, str]
"""Where a sum over rows is added to something else: the `key_of` the node, and the name of the sum."""
UNREACHABLE: Summand = ("", "")
"""Stands for those that no pass could take out again, such as the ones inside a loop."""


@dataclasses.dataclass(frozen=True)
class Growth:
    """A value as a sum of terms. By default it is the same on every tower.

    Attributes:
        powers: Each term grows as the number of rows to one of these: 0 for a mean or a constant, 1 for a sum.
        bases: The handles of the variables whose values before the call are terms too, as they are.
        summands: The places at which its terms of power 1 came in.
        pool: The op that added rows up for it.
        is_count: It comes from shapes alone. It then has a `pool` only if it counts rows that were picked by a mask.
        has_rows: It keeps the rows apart: along `axis`, or without one in a way that is not known.
        is_sure: The axis that has the rows, or that was added up, is no guess.
        over: The op that added up rows for its divisor. Multiplying by a sum, its weight, undoes that.
        met: The op at which rows met on the way to it. Nothing else is then known.
        is_doubtful: It rests on a constant that may or may not stand for the number of rows.
    """

    powers: frozenset[int] = frozenset({0})
    bases: frozenset[str] = frozenset()
    summands: frozenset[Summand] = frozenset()
    pool: Node | None = None
    is_count: bool = False
    has_rows: bool = False
    axis: int | None = None
    is_sure: bool = True
    over: Node | None = None
    met: Node | None = None
    is_doubtful: bool = False

    @property
    def is_pooled(self) -> bool:
        """Whether the rows' data has been added up in it."""
        return self.pool is not None and not self.is_count

    @property
    def is_local(self) -> bool:
        """Whether it depends on the rows' data."""
        return self.has_rows or self.is_pooled or self.over is not None or self.met is not None

    @property
    def is_sum(self) -> bool:
        return self.powers == {1} and not self.bases

    @property
    def is_zero(self) -> bool:
        return not (self.powers or self.bases)

    def but(self, **changes: object) -> "Growth":
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def changed(self) -> "Growth":
        """After any linear op, a variable's old value is a term like any other."""
        return self.but(powers=self.powers | {0}, bases=frozenset()) if self.bases else self

    def grown(self, power: int) -> "Growth":
        plain = self.changed()
        summands = plain.summands | {UNREACHABLE} if power and len(plain.powers) > 1 else plain.summands
        return plain.but(powers=frozenset(own + power for own in plain.powers), summands=summands)

    def buried(self) -> "Growth":
        return self.but(summands=frozenset({UNREACHABLE})) if self.summands else self


FIXED, ZERO, SOMEHOW = Growth(), Growth(frozenset()), Growth(has_rows=True, is_sure=False)


def count(power: int = 1, pool: Node | None = None) -> Growth:
    return Growth(frozenset({power}), pool=pool, is_count=True)


def key_of(node: Node) -> str:
    """Names a node alike in the traces for all sizes."""
    return node.outputs[0] if node.outputs or node.op is None else node.op.source.name


def added(node: Node, terms: Sequence[tuple[str, Growth]]) -> Growth:
    """The sum of these named values."""
    growths = [growth for _, growth in terms]
    bases = [base for growth in growths for base in growth.bases]
    if len(bases) > len(set(bases)):
        growths = [growth.changed() for growth in growths]
    total = _together(growths)
    if total.is_sum:
        return total
    return total.but(summands=total.summands | {(key_of(node), name) for name, growth in terms if growth.is_sum})


def either(growths: Sequence[Growth]) -> Growth:
    """What is true of a value that a branch or a loop gives."""
    first = growths[0]
    if all(growth == first for growth in growths):
        return first
    if met := _first(growth.met for growth in growths):
        return Growth(met=met)
    if any(growth.bases != first.bases for growth in growths):
        growths = [growth.changed() for growth in growths]
    common = _together(growths).but(summands=frozenset({UNREACHABLE}))
    if not (rows := [growth for growth in growths if growth.has_rows]):
        return common
    rows = [growth for growth in rows if growth.is_sure] or rows
    if len({growth.axis for growth in rows}) > 1:
        return SOMEHOW
    is_count = all(growth.is_count for growth in rows)
    return rows[0].but(powers=common.powers, is_count=is_count, over=common.over, is_doubtful=common.is_doubtful)


def multiplied(one: Growth, other: Growth) -> Growth:
    """The product of two values, of which at most one is pooled."""
    one, other = one.changed(), other.changed()
    product = _together([one, other])
    shifts_terms = any(len(a.powers) > 1 and b.powers != {0} for a, b in ((one, other), (other, one)))
    return product.but(
        powers=frozenset(a + b for a in one.powers for b in other.powers),
        summands=product.summands | {UNREACHABLE} if shifts_terms else product.summands,
    )


def _together(growths: Sequence[Growth]) -> Growth:
    """All that the values have in them, apart from the place of their rows."""
    pooled = sorted((growth for growth in growths if growth.is_pooled), key=lambda g: -max(g.powers, default=0))
    return Growth(
        frozenset().union(*(growth.powers for growth in growths)),
        frozenset().union(*(growth.bases for growth in growths)),
        frozenset().union(*(growth.summands for growth in growths)),
        pool=_first(growth.pool for growth in (*pooled, *growths)),
        is_count=not pooled and any(growth.is_count for growth in growths),
        is_sure=all(growth.is_sure for growth in pooled),
        over=_first(growth.over for growth in growths),
        is_doubtful=any(growth.is_doubtful for growth in growths),
    )


def _first(nodes: Iterable[Node | None]) -> Node | None:
    return next(filter(None, nodes), None)
