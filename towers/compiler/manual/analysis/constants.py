"""Tells which constants of a static trace stand for the shard's size, by comparison with a trace at another size."""

import bisect
import dataclasses
import itertools
import math

import tensorflow as tf

from towers.compiler.ir.abstract import is_multiple_of
from towers.compiler.ir.nodes import Node
from towers.compiler.manual.analysis.scaling import CONSTANT, COUNT, PER_EXAMPLE, UNKNOWN, Scaling
from towers.compiler.shapes.folding import MAX_NUMBERS
from towers.compiler.shapes.inference import ShapeAnalysis

_TOLERANCE = 1e-5


@dataclasses.dataclass(frozen=True)
class SmallerTrace:
    """The `magnitudes` of a trace's constants, in order, and a `factor` for its size by which none becomes another."""

    magnitudes: list[float]
    factor: int

    @classmethod
    def of(cls, analysis: ShapeAnalysis) -> "SmallerTrace":
        assert isinstance(analysis.batch, int)
        numbers = [number for node in analysis.op_shardings for number in numbers_in(node) or ()]
        numbers += [number for aval in analysis.avals.values() for number in aval.numbers or ()]
        lengths = {length for aval in analysis.avals.values() for length in aval.shape or ()}
        numbers += lengths
        magnitudes = sorted({abs(n) for n in numbers if isinstance(n, int | float) and n and math.isfinite(n)})
        return next(
            smaller
            for smaller in (cls(magnitudes, factor) for factor in itertools.count(3, 2))
            if not any(is_multiple_of(length, analysis.batch * smaller.factor) for length in lengths)
            and not any(smaller._has(magnitude * smaller.factor) for magnitude in magnitudes)
        )

    def scaling_of(self, number: float) -> Scaling:
        """That of a constant in the trace for a shard that is `factor` times as large."""
        size = abs(number)
        if self._has(size) or not math.isfinite(size):
            return CONSTANT
        return COUNT if self._has(size / self.factor) else PER_EXAMPLE if self._has(size * self.factor) else UNKNOWN

    def _has(self, magnitude: float) -> bool:
        at = bisect.bisect_left(self.magnitudes, magnitude * (1 - _TOLERANCE))
        return at < len(self.magnitudes) and self.magnitudes[at] <= magnitude * (1 + _TOLERANCE)


def numbers_in(node: Node) -> list[object] | None:
    """Those of a small constant."""
    if node.op is None or node.type != "Const":
        return None
    tensor = node.op.source.outputs[0]
    if not (tensor.dtype.is_floating or tensor.dtype.is_integer) or tensor.shape.num_elements() > MAX_NUMBERS:
        return None
    return tf.make_ndarray(node.op.attrs["value"].tensor).astype(float).reshape(-1).tolist()
