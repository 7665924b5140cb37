"""The passes, in the order in which they turn a trace into the program that every tower runs."""

import dataclasses
from collections.abc import Callable, Sequence

from towers.step.passes.localize import localize
from towers.step.passes.packing import Bucket, Item, packing_nodes
from towers.step.passes.program import Layout, Program
from towers.step.passes.stages import into_stages
from towers.step.passes.weighing import with_total_weight
from towers.step.tracing.nodes import Node, prune
from towers.step.tracing.trace import Trace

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


def run_passes(trace: Trace, target: Target) -> Program:
    # 1. Each shard and call draws its own random numbers.
    nodes = prune(target.randomness(trace.nodes), trace.sums | trace.rows)
    # 2. Reads of variables become inputs, and writes become results.
    nodes, reads, states = localize(nodes, trace.variables)
    # 3. The backward pass learns the whole batch's weight.
    nodes, weighing = with_total_weight(nodes, target.weight_per_row, target.has_micro_batches)
    # 4. Many small results leave the tower as a few buckets.
    layout = Layout.of(trace, reads, states, target.host, target.packed)
    nodes = prune([*nodes, *packing_nodes(layout.gradients + layout.totals, target.xla)], layout.results)
    # 5. Each run of pure arithmetic becomes one function, which every tower calls.
    program = Program(into_stages(nodes, layout.results, target.xla), layout, trace)
    return dataclasses.replace(program, weighing=_weighing(program, weighing, target.host)) if weighing else program


def _weighing(program: Program, nodes: list[Node], host: str) -> Program:
    spec = program.trace.sums["weight"]
    weight = Bucket("weight", (Item("weight", spec.shape, spec.dtype, host),))
    layout = dataclasses.replace(program.layout, gradients=(), totals=(weight,), rows={})
    return Program(into_stages(nodes, layout.results, xla=False), layout, program.trace)
