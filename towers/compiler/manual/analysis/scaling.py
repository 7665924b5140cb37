"""How a shard's value relates to the global batch's, and what sums and products make of that.

It is dimensional analysis, with the number of examples n as the unit. A sum over the examples grows as n, so the
shards' values add up to the global one. A mean does not grow, so their average is the global one. No other merges.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

from towers.compiler.ir.nodes import Node
from towers.compiler.ir.values import Value

Summand: TypeAlias = tuple[str, int]
"""Where a sum over examples is added to something else: the name of the op, and the position of that input."""
INSEPARABLE: Summand = ("", 0)
"""Stands for any that could not be taken out again, such as one inside a loop."""


@dataclasses.dataclass(frozen=True)
class Scaling:
    """A value as a sum of terms. By default it does not depend on the shard.

    Attributes:
        powers: Each term grows as n to one of these.
        bases: The variables, by handle, whose values before the call are terms too.
        summands: Where its terms of power 1 came in, if it also has others.
        reduction: The op that added up examples for it.
        is_count: It is a number of examples, or of their elements, and so may serve as a length.
        divisor: The op that added up examples for its divisor, as in a masked mean. Times that sum, it is a sum again.
        conflict: The op that combined the shard's examples in a way that no merge can make up for.
        is_unknown: It depends on the shard in a way that cannot be told.
        is_unsure: It rests on a constant that may or may not stand for n.
    """

    powers: frozenset[int] = frozenset({0})
    bases: frozenset[Value] = frozenset()
    summands: frozenset[Summand] = frozenset()
    reduction: Node | None = None
    is_count: bool = False
    divisor: Node | None = None
    conflict: Node | None = None
    is_unknown: bool = False
    is_unsure: bool = False

    @property
    def is_partial(self) -> bool:
        """Whether it is a partial result: the data of the shard's examples has been added up in it."""
        return self.reduction is not None and not self.is_count

    @property
    def is_sum(self) -> bool:
        return self.powers == {1} and not self.bases

    def replace(self, **changes: Any) -> "Scaling":
        return dataclasses.replace(self, **changes)

    def transformed(self) -> "Scaling":
        """After any linear op but an addition, a variable's old value is a term like any other."""
        return self.replace(powers=self.powers | {0}, bases=frozenset()) if self.bases else self

    def inseparable(self) -> "Scaling":
        return self.replace(summands=frozenset({INSEPARABLE})) if self.summands else self


CONSTANT, COUNT = Scaling(), Scaling(frozenset({1}), is_count=True)
PER_EXAMPLE, UNKNOWN, UNSURE = (
    Scaling(frozenset({-1}), is_count=True),
    Scaling(is_unknown=True),
    Scaling(is_unsure=True),
)


def added(node: Node, terms: Sequence[tuple[int, Scaling]]) -> Scaling:
    """The sum of the node's inputs at these positions."""
    scalings = [scaling for _, scaling in terms]
    bases = [base for scaling in scalings for base in scaling.bases]
    total = _together(scalings if len(bases) == len(set(bases)) else [each.transformed() for each in scalings])
    if total.is_sum or node.op is None:
        return total
    return total.replace(summands=total.summands | {(node.op.source.name, at) for at, term in terms if term.is_sum})


def multiplied(one: Scaling, other: Scaling) -> Scaling:
    """The product of two values, of which at most one is a partial result."""
    one, other = one.transformed(), other.transformed()
    product = _together([one, other]).replace(powers=frozenset(a + b for a in one.powers for b in other.powers))
    shifts_terms = any(len(a.powers) > 1 and b.powers != {0} for a, b in ((one, other), (other, one)))
    return product.replace(summands=product.summands | {INSEPARABLE}) if shifts_terms else product


def either(scalings: Sequence[Scaling]) -> Scaling:
    """What holds for a value that a branch or a loop gives."""
    first = scalings[0]
    if all(scaling == first for scaling in scalings):
        return first
    if any(scaling.bases != first.bases for scaling in scalings):
        scalings = [scaling.transformed() for scaling in scalings]
    return _together(scalings).replace(summands=frozenset({INSEPARABLE}))


def _together(scalings: Sequence[Scaling]) -> Scaling:
    partial = sorted((each for each in scalings if each.is_partial), key=lambda each: -max(each.powers, default=0))
    return Scaling(
        frozenset().union(*(each.powers for each in scalings)),
        frozenset().union(*(each.bases for each in scalings)),
        frozenset().union(*(each.summands for each in scalings)),
        reduction=next(filter(None, (each.reduction for each in (*partial, *scalings))), None),
        is_count=not partial and any(each.is_count for each in scalings),
        divisor=next(filter(None, (each.divisor for each in scalings)), None),
        conflict=next(filter(None, (each.conflict for each in scalings)), None),
        is_unknown=any(each.is_unknown for each in scalings),
        is_unsure=any(each.is_unsure for each in scalings),
    )
