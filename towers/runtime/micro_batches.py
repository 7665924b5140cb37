"""Gradient accumulation: a loop over micro-batches that adds up the partial sums and collects per-example results."""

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
    """One loop for these towers, of which the first has the largest shard. `run_once` runs one micro-batch on each.

    A tower accumulates on its own device, so that its sums still travel only once. A bucket that a prefetcher reduces
    inside the loop accumulates on its home device.
    """

    towers: Sequence[ActiveTower]
    count: int
    program: TowerProgram
    run_once: Callable[[Sequence[ActiveTower], Sequence[Span]], list[Values]]

    def run(self) -> list[Values]:
        scope = f"tower_{self.towers[0].index}" if len(self.towers) == 1 else "micro_batches"
        with tf.name_scope(scope), tf.device(self.towers[0].host):
            sums = [self._sums(tower, lambda b: tf.zeros(b.spec.shape, b.spec.dtype)) for tower in self.towers]
            iterations = tf.minimum(self.towers[0].shard.size, self.count)
            arrays = [self._arrays(tower, iterations) for tower in self.towers]
            for start, stop, sizes in self._loops(iterations):
                goes_on, body = functools.partial(self._goes_on, stop), functools.partial(self._body, sizes)
                first = tf.constant(start), sums, arrays
                with tf.device(None):
                    _, sums, arrays = tf.while_loop(goes_on, body, first, parallel_iterations=1)
            return list(map(self._results, self.towers, sums, arrays))

    def _goes_on(self, stop: Count, number: tf.Tensor, *_: Any) -> tf.Tensor:
        with tf.device(self.towers[0].host):
            has_more = number < stop
        leave_results_in_place()
        return has_more

    def _body(self, sizes: Sequence[int | None], number: tf.Tensor, sums: list[Values], arrays: list[Values]) -> Any:
        sums, arrays = list(sums), list(arrays)
        with tf.device(self.towers[0].host):
            working = [self.towers[at].micro_batch(number, self.count, n) for at, n in enumerate(sizes) if n != 0]
            for at, own in enumerate(self.run_once(*zip(*working, strict=True))):
                sums[at] = self._sums(self.towers[at], functools.partial(_added, sums[at], own))
                arrays[at] = {value: array.write(number, own[value]) for value, array in arrays[at].items()}
            following = number + 1
        leave_results_in_place()
        return following, sums, arrays

    def _results(self, tower: ActiveTower, sums: Values, arrays: Values) -> Values:
        shapes = {value: [None, *gather.spec.shape[1:]] for value, gather in self.program.io.gathers.items()}
        collected = {value: tf.ensure_shape(array.concat(), shapes[value]) for value, array in arrays.items()}
        return self._sums(tower, lambda bucket: tf.identity(sums[bucket.value])) | collected

    def _sums(self, tower: ActiveTower, make: Callable[[Bucket], tf.Tensor]) -> Values:
        """Calls `make` for each bucket that the tower accumulates, on the device where it does."""
        sums = {}
        for bucket in self.program.io.buckets:
            is_reduced = bucket.value in self.program.reduced_early
            if tower is self.towers[0] or not is_reduced:
                with tf.device(bucket.home if is_reduced else tower.device):
                    sums[bucket.value] = make(bucket)
        return sums

    def _arrays(self, tower: ActiveTower, iterations: tf.Tensor) -> Values:
        count, arrays = iterations if tf.is_tensor(tower.shard.size) else min(tower.shard.size, self.count), {}
        for value, gather in self.program.io.gathers.items():
            lengths = None if gather.spec.shape.rank is None else [None] * gather.spec.shape.rank
            arrays[value] = tf.TensorArray(gather.spec.dtype, count, infer_shape=False, element_shape=lengths)
        return arrays

    def _loops(self, iterations: tf.Tensor) -> list[tuple[int, Count, list[int | None]]]:
        """The ranges of micro-batches in which no tower's size changes, with those sizes."""
        shards = [Span(0, tower.shard.size) for tower in self.towers]
        if tf.is_tensor(shards[0].size):
            return [(0, iterations, [None] * len(shards))]
        # A tower's size drops after the micro-batches that get an extra example, and to 0 after its last.
        ends = {end for shard in shards for end in (0, shard.size % self.count, min(shard.size, self.count))}
        ranges = itertools.pairwise(sorted(ends))
        return [(start, stop, [each.shard(start, self.count).size for each in shards]) for start, stop in ranges]


def _added(totals: Values, values: Values, bucket: Bucket) -> tf.Tensor:
    return totals[bucket.value] + values[bucket.value]
