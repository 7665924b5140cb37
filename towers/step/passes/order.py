"""The passes, in the order in which they turn a trace into what the towers run.

`run_passes` is for a shard's trace. A whole batch's goes through `find_rows`, and then through `rounds.schedule`,
which makes each round's program by the same last passes.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from towers.step.passes.localize import localize
from towers.step.passes.packing import Bucket, Item, packing_nodes
from towers.step.passes.program import Layout, Program
from towers.step.passes.randomness import keyed_as_ops
from towers.step.passes.stages import into_stages
from towers.step.passes.weighing import with_total_weight
from towers.step.rows.analysis import Division, divide
from towers.step.rows.lengths import BATCH
from towers.step.rows.meetings import Tally
from towers.step.rows.sharding import Part, Sharded, named, shard
from towers.step.rows.survey import Region, Survey
from towers.step.tracing.nodes import Node, prune
from towers.step.tracing.trace import Trace
from towers.step.tracing.whole import WholeTrace

Randomness = Callable[[Sequence[Node]], list[Node]]
"""One of the passes in `randomness.py`."""


@dataclasses.dataclass(frozen=True)
class Target:
    """What the passes must know of the step that the program is for."""

    host: str
    randomness: Randomness
    weight_per_row: int | None
    has_micro_batches: bool
    xla: bool
    packed: bool


def run_passes(trace: Trace, target: Target, tallies: Mapping[int, Tally]) -> Program:
    # 1. Each shard and call draws its own random numbers.
    nodes = prune(target.randomness(trace.nodes), trace.sums | trace.rows)
    # 2. Reads of variables become inputs, and writes become results.
    nodes, reads, states = localize(nodes, trace.variables, tallies=tallies)
    # 3. The backward pass learns the whole batch's weight.
    nodes, weighing = with_total_weight(nodes, target.weight_per_row, target.has_micro_batches)
    # 4. Many small results leave the tower as a few buckets.
    layout = Layout.of(trace, reads, states, target.host, target.packed)
    nodes = prune([*nodes, *packing_nodes(layout.gradients + layout.totals, target.xla)], layout.results)
    # 5. Each run of pure arithmetic becomes one function, which every tower calls.
    program = Program(into_stages(nodes, layout.results, target.xla), layout, trace.captures)
    if not weighing:
        return program
    return dataclasses.replace(program, weighing=_weighing(program, weighing, trace.sums["weight"], target.host))


@dataclasses.dataclass(frozen=True, eq=False)
class FoundRows:
    survey: Survey
    division: Division
    sharded: Sharded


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


def _weighing(program: Program, nodes: list[Node], spec: tf.TensorSpec, host: str) -> Program:
    weight = Bucket("weight", (Item("weight", spec.shape, spec.dtype, host),))
    layout = dataclasses.replace(program.layout, gradients=(), totals=(weight,), rows={})
    return Program(into_stages(nodes, layout.results, xla=False), layout, program.captures)
