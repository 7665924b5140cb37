"""A tower that has work in one batch."""

import dataclasses

import tensorflow as tf

from towers.compiler.ir.values import Values
from towers.core.averaging import zero_unless
from towers.core.splitting import Span
from towers.devices.names import host_of


@dataclasses.dataclass(frozen=True, eq=False)
class ActiveTower:
    """`has_examples` says at run time whether the `shard` has any. It is `None` where that is known to be so.

    A tower without examples runs on a padding example, since many ops cannot take none, and its results are dropped.
    """

    index: int
    device: str
    shard: Span
    has_examples: tf.Tensor | None
    values: Values

    @property
    def host(self) -> str:
        return host_of(self.device)

    def for_sum(self, tensor: tf.Tensor) -> tf.Tensor:
        with tf.device(self.device):
            return tensor if self.has_examples is None else zero_unless(self.has_examples, tensor)

    def for_gather(self, tensor: tf.Tensor) -> tf.Tensor:
        return tensor if self.has_examples is None else tensor[: tf.where(self.has_examples, tf.shape(tensor)[0], 0)]

    def micro_batch(self, number: tf.Tensor, count: int, size: int | None) -> tuple["ActiveTower", Span]:
        """The tower for one micro-batch, and that one's span of the shard. Without a static `size` it may be empty."""
        shard = Span(0, self.shard.size)
        own = shard.shard(number, count)
        if size:
            return self, Span(own.offset, size)
        has_examples = tf.logical_and(self.has_examples, own.size > 0)
        return dataclasses.replace(self, has_examples=has_examples), own.or_last_example_of(shard)
