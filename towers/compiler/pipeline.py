"""The passes, in the order in which they turn a trace into what the towers run.

`run_passes` is for a shard's trace. A whole batch's goes through `find_rows`, and then through `rounds.schedule`,
which makes each round's program by the same last passes.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from towers.compiler.ir.abstract import BATCH
from towers.compiler.ir.nodes import TOWER, Node, prune
from towers.compiler.manual.meetings import Tally
from towers.compiler.manual.trace import Trace
from towers.compiler.manual.weighing import with_total_weight
from towers.compiler.randomness import keyed_as_ops
from towers.compiler.scheduling.assertions import gate, with_tokens
from towers.compiler.scheduling.buckets import Bucket, Item, with_packing
from towers.compiler.scheduling.localize import localize
from towers.compiler.scheduling.tower_program import Layout, Program, Target
from towers.compiler.shapes.inference import Region, Survey
from towers.compiler.sharding.partitioning import Part, ShardedScope, named, shard
from towers.compiler.sharding.propagation import Division, divide
from towers.compiler.tracing.global_trace import WholeTrace

Randomness = Callable[[Sequence[Node]], list[Node]]
"""One of the passes in `randomness.py`."""


def run_passes(
    trace: Trace, target: Target, randomness: Randomness, weight_per_row: int | None, tallies: Mapping[int, Tally]
) -> Program:
    # 1. Each shard and call draws its own random numbers.
    nodes = prune(randomness(trace.nodes), trace.sums | trace.rows)
    # 2. Reads of variables become inputs, and writes become results.
    nodes, reads, states = localize(nodes, trace.variables, tallies=tallies)
    # 3. The backward pass learns the whole batch's weight.
    nodes, weighing = with_total_weight(nodes, weight_per_row, target.has_micro_batches)
    # 4. Assertions step aside. Only the totals, and so the update, wait for them.
    nodes, tokens = with_tokens(nodes)
    layout = Layout.of(trace, reads, states, target)
    unchecked = {b.name: dataclasses.replace(b, name=f"{b.name}/unchecked") for b in layout.totals if tokens}
    gates = [gate(name, bucket.name, tokens, TOWER) for name, bucket in unchecked.items()]
    # 5. Many small results leave the tower as a few buckets.
    buckets = [unchecked.get(bucket.name, bucket) for bucket in layout.sums]
    nodes = prune(nodes, [*layout.rows, *(name for bucket in buckets for name in bucket.names)])
    nodes = [*with_packing(nodes, buckets, target.xla is not None, target.overlaps), *gates]
    # 6. Each run of pure arithmetic becomes one function, which every tower calls. Streamed weights come in between.
    program = Program.of(nodes, layout, trace.captures, target)
    if not weighing:
        return program
    return dataclasses.replace(program, weighing=_weighing(program, weighing, trace.sums["weight"], target))


@dataclasses.dataclass(frozen=True, eq=False)
class FoundRows:
    survey: Survey
    division: Division
    sharded: ShardedScope


def find_rows(trace: WholeTrace, randomness: Randomness, may_span: bool) -> FoundRows:
    # 1. Each draw becomes a function of the call, so that it can be made in parts, or twice.
    specs = trace.specs | {"calls": tf.TensorSpec([], tf.int64)}
    nodes = prune(keyed_as_ops(trace.nodes, randomness, specs), trace.results)
    # 2. The lengths of every value are worked out, and the ways in which every op can be cut.
    rows = [name for name, is_split in zip(trace.arguments, trace.is_split, strict=True) if is_split]
    survey = Survey(Region(nodes, list(specs), trace.results), specs, rows, trace.batch_size or BATCH)
    # 3. Each op gets one of its ways, or runs whole.
    division = divide(survey, rows, [name for name in trace.arguments if name not in rows], may_span)
    # 4. Row work is rewritten for a shard, with cuts, joins and sums between it and the rest.
    sharded = shard(division, survey)
    shards = [Part(lambda size, rows: [rows], (f"input/{trace.arguments.index(n)}",), (named(n, 0),)) for n in rows]
    return FoundRows(
        survey, division, dataclasses.replace(sharded, nodes=prune([*shards, *sharded.nodes], sharded.outputs))
    )


def _weighing(program: Program, nodes: list[Node], spec: tf.TensorSpec, target: Target) -> Program:
    weight = Bucket("weight", (Item("weight", spec.shape, spec.dtype, target.hub),))
    layout = dataclasses.replace(program.layout, gradients=(), totals=(weight,), rows={})
    return Program.of(nodes, layout, program.captures, dataclasses.replace(target, xla=None))
