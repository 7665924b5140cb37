"""Turns a trace into the program that every tower runs, and the layout of what it takes and gives."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.tensorflow.variables import backend_variable
from towers.devices.names import canonical
from towers.step.passes.localize import localize, state_dtype
from towers.step.passes.packing import Bucket, Item, make_buckets
from towers.step.passes.stages import into_stages
from towers.step.tracing.nodes import TOWER, Node, prune
from towers.step.tracing.trace import Trace


@dataclasses.dataclass(frozen=True)
class Layout:
    """What crosses between a tower and the variables' devices.

    `parameters` go in. Out come the buckets `gradients` and `totals` (losses, outputs and state), which are
    summed over the towers, and `rows`, which are joined; it maps each to the device that joins it.
    `penalties` names the gradient buckets that have a twin, NAME/penalty.
    """

    variables: tuple[Any, ...] = dataclasses.field(compare=False)
    parameters: tuple[Bucket, ...]
    gradients: tuple[Bucket, ...]
    penalties: tuple[str, ...]
    totals: tuple[Bucket, ...]
    rows: dict[str, str]
    written: tuple[int, ...]

    @property
    def sums(self) -> dict[str, tf.TensorSpec]:
        specs = {bucket.name: bucket.spec for bucket in self.gradients + self.totals}
        return specs | {f"{name}/penalty": specs[name] for name in self.penalties}

    @property
    def dense(self) -> list[int]:
        """The numbers of the variables that have a dense gradient."""
        return sorted(number_in(name) for bucket in self.gradients for name in bucket.names)

    @property
    def sparse(self) -> list[int]:
        return sorted({number_in(name) for name in self.rows if name.startswith("gradient/")})


@dataclasses.dataclass(frozen=True, eq=False)
class TowerProgram:
    nodes: list[Node]
    layout: Layout
    trace: Trace


def number_in(name: str) -> int:
    """The variable that a name such as `gradient/3` speaks of."""
    return int(name.split("/")[1])


def home_of(variable: Any) -> str:
    return canonical(backend_variable(variable).device)


def make_program(
    trace: Trace, nodes: Sequence[Node], host: str, *, xla: bool, packed: bool, mirrored: bool
) -> TowerProgram:
    """`nodes` are the trace's, after the passes over random ops. `mirrored` towers hold their own weights."""
    local = localize(prune(nodes, trace.sums | trace.rows), trace.variables)

    def item(name: str, dtype: tf.DType | None = None) -> Item:
        variable = trace.variables[number_in(name)]
        return Item(name, tf.TensorShape(variable.shape), dtype or tf.as_dtype(variable.dtype), home_of(variable))

    gradients = make_buckets("gradients", [item(name) for name in trace.sums if name.startswith("gradient/")], packed)
    sent = [number for number in local.copied if not (mirrored and f"gradient/{number}" in trace.sums)]
    parameters = make_buckets("parameters", [item(f"value/{number}") for number in sent], packed)
    scalars = [Item(name, trace.sums[name].shape, trace.sums[name].dtype, host) for name in trace.returned.sums]
    states = [item(f"state/{number}", state_dtype(trace.variables[number])) for number in local.written]
    totals = make_buckets("totals", scalars + states, packed)
    penalized = [bucket for bucket in gradients if any(_penalty(name) in trace.sums for name in bucket.names)]
    rows = {name: host if name in trace.returned.rows else item(name).home for name in trace.rows}
    layout = Layout(
        tuple(trace.variables),
        parameters,
        gradients,
        tuple(bucket.name for bucket in penalized),
        totals,
        rows,
        tuple(local.written),
    )
    results = [*layout.sums, *rows]
    packing = [bucket.packing_node() for bucket in gradients + totals]
    packing += [_penalty_node(bucket, trace.sums) for bucket in penalized]
    if xla:  # Inside XLA, packing takes long to compile and gains nothing.
        packing = [dataclasses.replace(node, place=TOWER) for node in packing]
    nodes = [*local.nodes, *packing]
    return TowerProgram(into_stages(prune(nodes, results), results, xla), layout, trace)


def _penalty(gradient: str) -> str:
    return gradient.replace("gradient/", "penalty/")


def _penalty_node(bucket: Bucket, traced: Collection[str]) -> Node:
    """Packs the regularization's gradients as the loss's are, with zeros for the variables that have none."""
    names = tuple(_penalty(name) for name in bucket.names if _penalty(name) in traced)

    def pack(*penalties: tf.Tensor) -> list[tf.Tensor]:
        given = dict(zip(names, penalties, strict=True))
        parts = [
            given[_penalty(item.name)] if _penalty(item.name) in given else tf.zeros(item.shape, item.dtype)
            for item in bucket.items
        ]
        return [bucket.pack(*parts)]

    return Node(pack, names, (f"{bucket.name}/penalty",))
