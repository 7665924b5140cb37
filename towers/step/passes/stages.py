"""The last pass: each run of pure nodes becomes one function, which every tower calls."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from towers.compat.tensorflow.graphs import call
from towers.step.tracing.nodes import TOWER, Node, alias, compute, emit


def into_stages(nodes: Sequence[Node], results: Sequence[str], xla: bool) -> list[Node]:
    """Replaces the runs of pure nodes by calls. Most towers are a single run.

    Constants are made again wherever they are used, since XLA needs to see them.
    """
    nodes = _without_aliases(nodes, results)
    constants = {node.outputs[0]: node for node in nodes if node.is_constant}
    others = (node for node in nodes if not node.is_constant)
    runs = [list(run) for _, run in itertools.groupby(others, key=lambda node: node.place is None)]
    needed, staged = set(results), list[Node]()
    for run in reversed(runs):
        if run[0].place is None:
            run = [_stage(run, constants, needed, xla)]
        else:
            run = [step for node in run for step in (*_constants_of([node], constants, node.place), node)]
        needed.update(name for node in run for name in node.inputs)
        staged[:0] = run
    fixed = [Node(constants[name].build, (), (name,), place=TOWER) for name in results if name in constants]
    return _arrivals(staged) + staged + fixed


def _arrivals(staged: Sequence[Node]) -> list[Node]:
    """Brings what several stages take from outside to the tower once. Each call would fetch it for itself."""
    made = {name for node in staged for name in node.outputs}
    uses = collections.Counter(name for node in staged if node.place == TOWER for name in node.inputs)
    return [arrival(name) for name, count in uses.items() if count > 1 and name not in made]


def arrival(name: str) -> Node:
    def arrive(value: tf.Tensor) -> tf.Tensor:
        return value if value.dtype in (tf.resource, tf.string) else tf.identity(value)

    return compute(name, arrive, name, place=TOWER)


def _without_aliases(nodes: Sequence[Node], results: Sequence[str]) -> list[Node]:
    """Has every node read the value itself, so that nothing passes through a stage only to be renamed."""
    sources: dict[str, str] = {}
    kept = []
    for node in nodes:
        inputs = tuple(sources.get(name, name) for name in node.inputs)
        if node.is_alias:
            sources[node.outputs[0]] = inputs[0]
        else:
            kept.append(node if inputs == node.inputs else dataclasses.replace(node, inputs=inputs))
    return kept + [dataclasses.replace(alias(name, sources[name]), place=TOWER) for name in results if name in sources]


def _constants_of(nodes: Sequence[Node], constants: dict[str, Node], place: str | None) -> list[Node]:
    used = dict.fromkeys(name for node in nodes for name in node.inputs if name in constants)
    return [Node(constants[name].build, (), (name,), place=place) for name in used]


def _stage(run: list[Node], constants: dict[str, Node], needed: set[str], xla: bool) -> Node:
    body = _constants_of(run, constants, None) + run
    made = dict.fromkeys(name for node in body for name in node.outputs)
    inputs = tuple(dict.fromkeys(name for node in body for name in node.inputs if name not in made))
    outputs = tuple(name for name in made if name in needed and name not in constants)
    traced: dict[tuple[tf.TensorSpec, ...], Any] = {}

    def stage(*arguments: tf.Tensor) -> list[tf.Tensor]:
        values = dict(zip(inputs, arguments, strict=True))
        emit(body, values)
        return [values[name] for name in outputs]

    def build(*arguments: tf.Tensor) -> list[tf.Tensor]:
        specs = tuple(tf.TensorSpec(argument.shape, argument.dtype) for argument in arguments)
        if specs not in traced:
            with tf.device(None):
                traced[specs] = tf.function(stage, autograph=False, jit_compile=xla).get_concrete_function(*specs)
        return call(traced[specs], arguments)

    return Node(build, inputs, outputs, place=TOWER)
