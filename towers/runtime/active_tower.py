"""A tower that has work in one batch."""

import dataclasses

import tensorflow as tf

from towers.compiler.ir.nodes import Values
from towers.compiler.manual.collectives import contribution
from towers.core.splitting import Span
from towers.devices.names import parse_device


@dataclasses.dataclass(frozen=True, eq=False)
class WorkingTower:
    """Where its shard may turn out empty, `is_real` says whether its results count."""

    index: int
    device: str
    rows: Span
    is_real: tf.Tensor | None
    values: Values

    @property
    def host(self) -> str:
        return str(parse_device(self.device).host)

    def gives(self, kind: str, value: tf.Tensor) -> tf.Tensor:
        with tf.device(self.device):
            return contribution(kind, value, self.is_real)

    def part(self, number: tf.Tensor, count: int, size: int | None) -> tuple["WorkingTower", Span]:
        """The tower for one of its micro-batches, and the rows of that. One of open `size` may turn out empty."""
        shard = Span(0, self.rows.size)
        part = shard.part(number, count)
        if size:
            return self, Span(part.offset, size)
        is_real = tf.logical_and(self.is_real, part.size > 0)
        return dataclasses.replace(self, is_real=is_real), part.or_last_row_of(shard)
