"""A worker's share of each batch: the examples that its towers would get if all towers were in one process."""

import dataclasses
from typing import Any

import tensorflow as tf

from towers.core.splitting import Count, Span


@dataclasses.dataclass(frozen=True)
class Share:
    """Worker `index` of `count`, each with as many `towers`."""

    index: int = 0
    count: int = 1
    towers: int = 1

    @property
    def is_everything(self) -> bool:
        return self.count == 1

    def of(self, size: Count) -> Span:
        """The share of a batch of `size` examples."""
        return Span(0, size).share(self.index, self.count, self.towers)

    def before(self, offset: int, batch_size: int) -> int:
        """How many of the examples before `offset`, where a batch starts, are this worker's."""
        return offset if self.is_everything else offset // batch_size * self.of(batch_size).size

    def take(self, block: Any, batch_size: Count) -> Any:
        """This worker's examples from a nest that holds consecutive batches, of which the last may be short."""
        if self.is_everything:
            return block
        length = tf.shape(tf.nest.flatten(block)[0])[0]
        places = tf.range(length)
        within = places % batch_size
        own = self.of(tf.minimum(length - (places - within), batch_size))
        mine = tf.where((within >= own.offset) & (within < own.offset + own.size))[:, 0]
        return tf.nest.map_structure(lambda leaf: tf.gather(leaf, mine), block)


FULL_BATCH = Share()
