"""Runs a round's whole work on the variables themselves."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.keras.variables import is_split
from towers.compat.tensorflow import small_updates
from towers.compat.tensorflow.handles import is_for_eager_calls_only
from towers.compiler.ir.effects import only_uses_variables, written_handles
from towers.compiler.ir.nodes import Node, Values, emit, prune, read_function
from towers.compiler.scheduling.global_ops import Work
from towers.compiler.scheduling.split_tables import by_rows
from towers.compiler.scheduling.tower_program import home_of
from towers.compiler.sharding.partitioning import Once
from towers.devices.hardware import are_cpus
from towers.devices.names import same_device


def run_at_home(work: Work, values: Values) -> None:
    if any(map(is_split, work.variables.values())):
        emit(by_rows(work.nodes, work.variables, work.results), values)
    elif not (is_for_eager_calls_only() and _is_small_work_for_a_cpu(work) and small_updates.PROBE.allows()):
        emit(work.nodes, values)
    elif guard := _guarded_update(work):
        _run_around(guard, work, values)
    else:
        function = _function(work.nodes, values, work.results)
        with tf.device(work.nodes[0].place):
            values.update(zip(work.results, small_updates.call_once(function), strict=True))


def _is_small_work_for_a_cpu(work: Work) -> bool:
    places = {node.place or "" for node in work.nodes} | set(map(home_of, work.variables.values()))
    return (
        any(variable.trainable for variable in work.written)
        and small_updates.are_small(work.written)
        and are_cpus(places)
        and all(same_device(place, min(places)) for place in places)
        and all(only_uses_variables(node) and not isinstance(node, Once) for node in work.nodes)
        and all(spec and _can_be_stacked(spec) for spec in work.results.values())
    )


def _can_be_stacked(spec: tf.TensorSpec) -> bool:
    return spec.shape.is_fully_defined() and (spec.dtype.is_numeric or spec.dtype.is_bool)


def _guarded_update(work: Work) -> Node | None:
    """The branch that makes most of the writes, if its other side does nothing and nothing reads its results."""
    node = max(work.nodes, key=lambda node: len(written_handles(node)))
    used = {*work.results, *(name for each in work.nodes for name in each.inputs)}
    if node.type != "If" or 2 * len(written_handles(node)) < len(work.written) or used.intersection(node.outputs):
        return None
    return None if _branch(node, "else_branch") else node


def _run_around(guard: Node, work: Work, values: Values) -> None:
    """The call itself is the branch, which saves passing every variable on to another function."""
    position, others = work.nodes.index(guard), [node for node in work.nodes if node is not guard]
    outside = set(prune(others, [*work.results, guard.inputs[0]]))
    # Only what has no variable among its inputs can wait until the call.
    outside |= set(prune(others, [name for node in others if _reads_a_handle(node) for name in node.outputs]))
    emit([node for node in others[:position] if node in outside], values)
    function = _function(
        [*(n for n in others[:position] if n not in outside), *_branch(guard, "then_branch")], values, ()
    )
    with tf.device(guard.place):
        small_updates.call_unless(tf.logical_not(values[guard.inputs[0]]), function, [tf.constant(0.0)])
    emit([node for node in others[position:] if node in outside], values)


def _reads_a_handle(node: Node) -> bool:
    return node.op is not None and any(tensor.dtype == tf.resource for tensor in node.op.source.inputs)


def _branch(node: Node, attribute: str) -> list[Node]:
    """The nodes that lead to its effects."""
    assert node.op is not None
    return prune(read_function(node.op.function_graphs(attribute)[0], node.inputs[1:], "branch/")[0], ())


def _function(nodes: Sequence[Node], values: Values, results: Iterable[str]) -> Any:
    def run(token: tf.Tensor) -> list[tf.Tensor]:
        own = dict(values)
        emit([dataclasses.replace(node, place=None) for node in nodes], own)
        return [token, *(own[name] for name in results)]

    with tf.device(None):
        return tf.function(run, autograph=False).get_concrete_function(tf.TensorSpec([]))
