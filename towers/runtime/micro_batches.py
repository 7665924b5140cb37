"""Runs towers on their shards part by part, in a loop that adds up the sums and collects the rows."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.tensorflow.graphs import leave_results_in_place
from towers.compiler.ir.values import Values
from towers.compiler.scheduling.buckets import Bucket
from towers.compiler.scheduling.tower_program import TowerProgram
from towers.core.splitting import Count, Span
from towers.runtime.active_tower import ActiveTower


@dataclasses.dataclass(frozen=True, eq=False)
class MicroBatches:
    """One loop for these towers, of which the first has the most rows. `run_once` gives their results for some rows.

    A tower keeps its sums on its own device, so that they still travel once. Those that leave are kept at their homes.
    """

    towers: Sequence[ActiveTower]
    count: int
    program: TowerProgram
    run_once: Callable[[Sequence[ActiveTower], Sequence[Span]], list[Values]]

    def run(self) -> list[Values]:
        scope = f"tower_{self.towers[0].index}" if len(self.towers) == 1 else "micro_batches"
        with tf.name_scope(scope), tf.device(self._host):
            sums = [self._on_their_devices(tower, _zeros) for tower in self.towers]
            most = tf.minimum(self.towers[0].shard.size, self.count)
            rows = [
                {name: self._array(tower, gather.spec, most) for name, gather in self.program.io.gathers.items()}
                for tower in self.towers
            ]
            for start, stop, sizes in self._joint_runs(most):
                goes_on, body = functools.partial(self._goes_on, stop), functools.partial(self._body, sizes)
                first = tf.constant(start), sums, rows
                with tf.device(None):
                    _, sums, rows = tf.while_loop(goes_on, body, first, parallel_iterations=1)
            return list(map(self._results, self.towers, sums, rows))

    @property
    def _host(self) -> str:
        return self.towers[0].host

    def _goes_on(self, stop: Count, number: tf.Tensor, *_: Any) -> tf.Tensor:
        with tf.device(self._host):
            has_more = number < stop
        leave_results_in_place()
        return has_more

    def _body(self, sizes: Sequence[int | None], number: tf.Tensor, sums: list[Values], rows: list[Values]) -> Any:
        sums, rows = list(sums), list(rows)
        with tf.device(self._host):
            each = zip(self.towers, sizes, strict=True)
            working, spans = zip(
                *(tower.micro_batch(number, self.count, n) for tower, n in each if n != 0), strict=True
            )
            for at, own in enumerate(self.run_once(working, spans)):
                sums[at] = self._on_their_devices(self.towers[at], functools.partial(_added, sums[at], own))
                rows[at] = {name: array.write(number, own[name]) for name, array in rows[at].items()}
            following = number + 1
        leave_results_in_place()
        return following, sums, rows

    def _results(self, tower: ActiveTower, sums: Values, rows: Values) -> Values:
        specs = {value: gather.spec for value, gather in self.program.io.gathers.items()}
        joined = {name: tf.ensure_shape(each.concat(), [None, *specs[name].shape[1:]]) for name, each in rows.items()}
        return self._on_their_devices(tower, lambda bucket: tf.identity(sums[bucket.value])) | joined

    def _on_their_devices(self, tower: ActiveTower, make: Callable[[Bucket], tf.Tensor]) -> Values:
        sums = {}
        for bucket in self.program.io.buckets:
            leaves = bucket.value in self.program.reduced_early
            if tower is self.towers[0] or not leaves:
                with tf.device(bucket.home if leaves else tower.device):
                    sums[bucket.value] = make(bucket)
        return sums

    def _array(self, tower: ActiveTower, spec: tf.TensorSpec, most: tf.Tensor) -> tf.TensorArray:
        count = most if tf.is_tensor(tower.shard.size) else min(tower.shard.size, self.count)
        lengths = None if spec.shape.rank is None else [None] * spec.shape.rank
        return tf.TensorArray(spec.dtype, count, infer_shape=False, element_shape=lengths)

    def _joint_runs(self, most: tf.Tensor) -> list[tuple[int, Count, list[int | None]]]:
        """The ranges of micro-batches in which no tower's size changes, with those sizes."""
        shards = [Span(0, tower.shard.size) for tower in self.towers]
        if tf.is_tensor(shards[0].size):
            return [(0, most, [None] * len(shards))]
        ends = sorted({0, *(numbers.stop for shard in shards for numbers, _ in _runs(shard.size, self.count))})
        return [
            (at, stop, [each.shard(at, self.count).size for each in shards]) for at, stop in itertools.pairwise(ends)
        ]


def _zeros(bucket: Bucket) -> tf.Tensor:
    return tf.zeros(bucket.spec.shape, bucket.spec.dtype)


def _added(totals: Values, values: Values, bucket: Bucket) -> tf.Tensor:
    return totals[bucket.value] + values[bucket.value]


def _runs(size: int, micro_batches: int) -> list[tuple[range, int]]:
    """The micro-batches of a shard that have rows, grouped by size."""
    count = min(size, micro_batches)
    runs = [range(size % count), range(size % count, count)]
    return [(numbers, Span(0, size).shard(numbers[0], count).size) for numbers in runs if numbers]
