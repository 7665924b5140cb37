"""A manual region: the user's function of one shard, traced for each size that the shards have."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from towers.compat.keras.variables import is_random_state
from towers.compiler.ir.spmd import Collective
from towers.compiler.manual.analysis.merging import Verdict, judge
from towers.compiler.manual.signature import Signature
from towers.compiler.manual.trace import ShardTrace, StaticShard, UserFunction, trace_shard
from towers.core.splitting import shard_sizes


@dataclasses.dataclass(frozen=True, eq=False)
class ManualRegion:
    """The `traces` are by size, the largest first, and `shard` describes that one. `asked` limits what is trained."""

    traces: dict[int | None, ShardTrace]
    function: UserFunction
    signature: Signature
    shard: StaticShard
    asked: Sequence[Any] | None
    micro_batches: int
    workers: int

    @classmethod
    def trace(
        cls,
        function: UserFunction,
        signature: Signature,
        gradients: bool,
        asked: Sequence[Any] | None,
        towers: int,
        micro_batches: int,
        workers: int,
    ) -> "ManualRegion":
        """Each of the `workers` has so many `towers`. With `gradients`, the traces include the backward pass."""
        batch_size = signature.batch_size
        sizes = shard_sizes(batch_size, towers, micro_batches)
        equal_shards = batch_size // sizes[0] if batch_size and sizes[0] and len(sizes) == 1 else None
        if workers > 1:  # The other workers' examples are counted only as the step runs.
            batch_size = equal_shards = None
        shards = [StaticShard(workers * towers, size, batch_size, equal_shards) for size in sizes]
        with tf.device(None):
            traces = {shard.size: trace_shard(function, signature, shard, gradients, asked) for shard in shards}
        return cls(traces, function, signature, shards[0], asked, micro_batches, workers)

    @property
    def first(self) -> ShardTrace:
        return next(iter(self.traces.values()))

    @property
    def trainable(self) -> list[bool]:
        """The flags that the traces depend on, as they are now."""
        return [switch.trainable for switch in self.first.switches]

    @property
    def captures_callers_tensors(self) -> bool:
        """Whether the traces use tensors of an enclosing `tf.function`, and so end with it."""
        return any(
            tf.is_symbolic_tensor(item) and item.graph.building_function for item in self.first.captures.values()
        )

    @property
    def has_collectives(self) -> bool:
        return any(isinstance(node, Collective) for node in self.first.nodes)

    @property
    def has_several_shards(self) -> bool:
        return self.shard.batch_size != 1 and self.shard.towers * self.micro_batches > 1

    @property
    def merges_state(self) -> bool:
        written = (self.first.variables[handle] for handle in self.first.written)
        return self.has_several_shards and not all(map(is_random_state, written))

    @property
    def weight_per_example(self) -> int | None:
        """What every example weighs, if the shapes say so. Another worker's shapes may say less."""
        if self.workers > 1:
            return 1 if self.first.returned.is_shards_mean else None
        weights = {trace.returned.weight_per_example for trace in self.traces.values()}
        return weights.pop() if len(weights) == 1 else None

    @functools.cached_property
    def verdict(self) -> Verdict:
        return judge(self.traces, self._forward_pass_at)

    def _forward_pass_at(self, size: int) -> ShardTrace:
        """What `all_gather` gives is left open, or its length would seem to grow with the shard."""
        shard = dataclasses.replace(self.shard, size=size, equal_shards=None)
        with tf.device(None):
            return trace_shard(self.function, self.signature, shard, False, self.asked)
