"""Tells which numbers in a shard's trace stand for its number of rows.

With an open size, the survey knows. With a static one, a constant 4 may be the shard's 4 rows or anything else, and
only a trace at another size can tell.
"""

import bisect
import dataclasses
import itertools
import math

import tensorflow as tf

from towers.compiler.ir.abstract import Length, Open, holds_rows
from towers.compiler.ir.nodes import Node
from towers.compiler.manual.growth import FIXED, ZERO, Growth, count
from towers.compiler.shapes.inference import Survey

_MAX_ELEMENTS = 32
_TOLERANCE = 1e-5


@dataclasses.dataclass(frozen=True)
class Baseline:
    """The `magnitudes` of a trace's constants, in order, and a `factor` for its size by which none becomes another."""

    magnitudes: list[float]
    factor: int

    @classmethod
    def of(cls, survey: Survey) -> "Baseline":
        assert isinstance(survey.batch, int)
        numbers = [number for node in survey.ways for number in constants_of(node) or ()]
        numbers += [number for fact in survey.facts.values() for number in fact.numbers or ()]
        magnitudes = sorted({abs(n) for n in numbers if isinstance(n, int | float) and n and math.isfinite(n)})
        lengths = {length for fact in survey.facts.values() for length in fact.shape or ()}
        return next(
            baseline
            for baseline in (cls(magnitudes, factor) for factor in itertools.count(3, 2))
            if not any(holds_rows(length, survey.batch * baseline.factor) for length in lengths)
            and not any(baseline.has(magnitude * baseline.factor) for magnitude in magnitudes)
        )

    def has(self, magnitude: float) -> bool:
        at = bisect.bisect_left(self.magnitudes, magnitude * (1 - _TOLERANCE))
        return at < len(self.magnitudes) and self.magnitudes[at] <= magnitude * (1 + _TOLERANCE)

    def power(self, number: float) -> int:
        """How a constant of the larger trace grows. One such as `rows - 1` is taken for a count too."""
        size = abs(number)
        if self.has(size) or not math.isfinite(size):
            return 0
        return 1 if self.has(size / self.factor) or (size > 1 and not self.has(size * self.factor)) else -1


@dataclasses.dataclass(frozen=True, eq=False)
class Counts:
    """`symbols` are the open lengths that have turned out to be numbers of rows, each with the op that picked them."""

    batch: Length
    baseline: Baseline | None
    symbols: dict[str, Node | None] = dataclasses.field(default_factory=dict)

    @property
    def is_sure(self) -> bool:
        """Whether nothing looks like the number of rows by chance."""
        return isinstance(self.batch, Open) or self.baseline is not None

    def picker(self, length: object) -> Node | None:
        """The op that picked the rows of this length, if their number depends on the data."""
        return next(filter(None, map(self.symbols.get, length.symbols)), None) if isinstance(length, Open) else None

    def growth(self, numbers: list[object]) -> Growth:
        """That of a constant, or of a part of a shape."""
        growths = {self._of(number) for number in numbers if number != 0}
        return FIXED if len(growths) > 1 else growths.pop() if growths else ZERO

    def _of(self, number: object) -> Growth:
        if isinstance(number, Open):
            if not self.symbols.keys().isdisjoint(number.symbols):
                return count(pool=self.picker(number))
            is_multiple = holds_rows(number, self.batch)
            return FIXED if not is_multiple else count() if self.is_sure else Growth(is_doubtful=True)
        if not isinstance(number, int | float) or isinstance(self.batch, Open):
            return FIXED
        if self.baseline:
            return count(power) if (power := self.baseline.power(number)) else FIXED
        return Growth(is_doubtful=number % self.batch == 0)


def constants_of(node: Node) -> list[object] | None:
    """The numbers in a small constant."""
    if node.op is None or node.type != "Const":
        return None
    tensor = node.op.source.outputs[0]
    if not (tensor.dtype.is_floating or tensor.dtype.is_integer) or tensor.shape.num_elements() > _MAX_ELEMENTS:
        return None
    return tf.make_ndarray(node.op.attrs["value"].tensor).astype(float).reshape(-1).tolist()
