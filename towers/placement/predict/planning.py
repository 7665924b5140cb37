"""Predicts what TensorFlow would do with a graph on N GPUs."""

import dataclasses
import os
from collections.abc import Callable
from typing import TypeAlias

import tensorflow as tf

from towers.compat.tensorflow.registry import GraphDef
from towers.placement.predict import sizes
from towers.placement.predict.colocation import request_of
from towers.placement.predict.placer import Placement
from towers.placement.predict.problems import Problem, find_problems
from towers.placement.read.graph import Graph, GraphNode, collector_paused
from towers.placement.read.inlining import inlined
from towers.placement.read.model_file import read_model

ModelSource: TypeAlias = str | os.PathLike[str] | GraphDef | tf.Graph


@dataclasses.dataclass(frozen=True)
class Move:
    """A node that soft placement takes off the device that it asks for, without a word."""

    node: str
    requested: str
    device: str


@dataclasses.dataclass(frozen=True)
class Memory:
    """The bytes of a training step on one GPU. `received` is what others send it, and `total` adds up the first four.

    Not all of these are held at once. The `peak` is the most that is, and `activations` are a part of it.
    """

    device: str
    variables: int
    optimizer_state: int
    gradients: int
    received: int
    total: int
    activations: int = 0
    peak: int = 0


@dataclasses.dataclass(frozen=True)
class ModeFit:
    """Each GPU's peak in one variable mode, what takes the `largest` part, and the fewest micro-batches that fit."""

    variable_mode: str
    peaks: list[int]
    largest: str
    micro_batches: int | None


@dataclasses.dataclass(frozen=True)
class Plan:
    """Where `ok` is false, `placement`, `transfers` and `variable_bytes` cover the nodes that can be placed.

    `ok_if_soft` and `moved` describe soft placement, whether or not this plan is for it. `memory`, `modes` and the
    `choice` among them are filled for a training step, and `fits` when a memory size was given too.
    """

    ok: bool
    gpus: int
    soft: bool
    placement: dict[str, str] = dataclasses.field(repr=False)
    problems: list[Problem]
    ok_if_soft: bool
    moved: list[Move] = dataclasses.field(repr=False)
    transfers: list[sizes.Transfer]
    variable_bytes: dict[str, int]
    memory: list[Memory] = dataclasses.field(default_factory=list)
    fits: bool | None = None
    modes: list[ModeFit] = dataclasses.field(default_factory=list)
    choice: str | None = None


@collector_paused()
def plan_graph(
    graph_def: GraphDef, gpus: int, soft: bool, running: Callable[[Graph], set[GraphNode]] | None = None
) -> Plan:
    """`running` picks the nodes whose transfers are counted; by default all are."""
    graph = inlined(graph_def)
    strict = lenient = Placement(graph, gpus, soft=False)
    strict_problems = lenient_problems = find_problems(graph_def, strict)
    if strict_problems:
        lenient = Placement(graph, gpus, soft=True)
        lenient_problems = find_problems(graph_def, lenient)
    placement, problems = (lenient, lenient_problems) if soft else (strict, strict_problems)
    names = {device: str(device) for device in set(placement.devices.values())}
    devices = {node: names[placement.devices[node]] for node in graph.nodes if node in placement.devices}
    variables = [sizes.variable(n.name, n.proto, device) for n, device in devices.items() if n.op in sizes.VARIABLE_OPS]
    counted = {node: devices[node] for node in running(graph) & devices.keys()} if running else devices
    return Plan(
        ok=not problems,
        gpus=gpus,
        soft=soft,
        placement={node.name: device for node, device in devices.items()},
        problems=problems,
        ok_if_soft=not lenient_problems,
        moved=_moves(strict, lenient),
        transfers=sizes.transfers(graph, counted),
        variable_bytes=sizes.bytes_by_device(variables),
    )


def graph_of(model: ModelSource) -> GraphDef:
    """The graph in a file or, in Python, the graph itself."""
    if isinstance(model, tf.Graph):
        return model.as_graph_def(add_shapes=True)
    return model if isinstance(model, GraphDef) else read_model(model).graphs[0]


def _moves(strict: Placement, lenient: Placement) -> list[Move]:
    """Leaves out a node that follows its variable off its own device, as it does without soft placement too."""
    return [
        Move(node.name, str(request_of(node)), str(device))
        for node, device in lenient.devices.items()
        if strict.devices.get(node) != device and not node.is_glue and not request_of(node).matches(device)
    ]
