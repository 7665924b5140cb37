"""The part of a step that spans workers: one more reduction behind the towers'."""

import dataclasses
import itertools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from towers.cluster.collectives import HOST
from towers.cluster.joining import alone, current_workers
from towers.cluster.workers import Workers
from towers.core.splitting import Count
from towers.step.exchange import GATHER, SUM, combine, contribution
from towers.step.packing import Bucket, make_buckets, unpack_all
from towers.step.tuning import Tuning

Built = TypeVar("Built")
_UNLIKE = (
    "The workers are not making the same call: their models, outputs, step options or numbers of towers differ. "
    "Run the same program on every worker. Each worker's checksum:"
)


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a worker's rows and towers lie among the whole cluster's."""

    first_tower: int
    offset: Count
    batch_size: Count


@dataclasses.dataclass(eq=False)
class Across:
    """The collectives of one call, which are paired across workers by their order."""

    workers: Workers
    _numbers: Any = dataclasses.field(default_factory=itertools.count)

    def place(self, rows: Count, towers: int, outline: object) -> Place:
        """The first collective of every call. It fails if another worker's call has another `outline`."""
        checksum = zlib.crc32(repr((towers, outline)).encode()) >> 1
        with tf.name_scope("workers"), tf.device(HOST):
            sizes, checksums = tf.unstack(self.workers.ring.stack("place", tf.stack([rows, checksum])), 2, 1)
            check = tf.raw_ops.Assert(condition=tf.reduce_all(tf.equal(checksums, checksum)), data=[_UNLIKE, checksums])
            with tf.control_dependencies([check]):
                sizes = tf.identity(sizes)
                self.workers.ring.token.assign(0.0, read_value=False)  # Holds back the later collectives.
            return Place(self.workers.index * towers, tf.reduce_sum(sizes[: self.workers.index]), tf.reduce_sum(sizes))

    def sum(self, buckets: Sequence[Bucket], own: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Tensors cross the network in buckets, even where they travel one by one inside a worker."""
        if any(len(bucket.items) > 1 for bucket in buckets):
            return {bucket.name: self._sum(own[bucket.name]) for bucket in buckets}
        tensors = {bucket.names[0]: own[bucket.name] for bucket in buckets}
        packed = make_buckets("across", [bucket.items[0] for bucket in buckets])
        sums = {bucket.name: self._sum(bucket.pack(*(tensors[name] for name in bucket.names))) for bucket in packed}
        items = unpack_all(packed, sums)
        return {bucket.name: items[bucket.names[0]] for bucket in buckets}

    def join(self, own: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        return dict(zip(own, self.workers.ring.concat(self._next(), list(own.values())), strict=True))

    def exchange(self, kind: str, parts: Sequence[tf.Tensor], are_real: Sequence[tf.Tensor | None]) -> list[tf.Tensor]:
        """As `exchange.exchange`, over all workers' towers."""
        own = combine(kind, parts)
        if kind == SUM:
            return [self._sum(own)] * len(parts)
        if kind == GATHER:
            return self.workers.ring.concat(self._next(), [own]) * len(parts)
        before = tf.reduce_sum(self.workers.ring.stack(self._next(), own[None])[: self.workers.index])
        starts = itertools.accumulate(parts[:-1], initial=before)
        return [contribution(SUM, start, is_real) for start, is_real in zip(starts, are_real, strict=True)]

    def _sum(self, value: tf.Tensor) -> tf.Tensor:
        return self.workers.ring.sum(self._next(), value)

    def _next(self) -> str:
        return f"step/{next(self._numbers)}"


def agreed_tuning(trial: Callable[[], tuple[Tuning, Built]], build: Callable[[Tuning], Built]) -> tuple[Tuning, Built]:
    """Workers run the trial without each other, and all take the chief's choice: another would round otherwise."""
    workers = current_workers()
    if workers is None:
        return trial()
    with alone():
        own, _ = trial()
    tuning = Tuning.parse(workers.gather(dataclasses.asdict(own))[0])
    return tuning, build(tuning)


def with_a_row(tensor: tf.Tensor) -> tf.Tensor:
    """A worker without rows still joins every collective, so its towers run on a row of zeros that does not count."""
    missing = tf.maximum(1 - tf.shape(tensor)[0], 0)
    paddings = [[0, missing], *[[0, 0]] * (tensor.shape.rank - 1)]
    padded = tf.raw_ops.PadV2(input=tensor, paddings=paddings, constant_values=tf.zeros([], tensor.dtype))
    return tf.ensure_shape(padded, [None, *tensor.shape[1:]])
