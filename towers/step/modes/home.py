"""Runs a round's whole work on the variables themselves."""

import dataclasses

import tensorflow as tf

from towers.compat.tensorflow import small_updates
from towers.compat.tensorflow.handles import is_for_eager_calls_only
from towers.devices.names import parse_device, same_device
from towers.step.passes.work import Work
from towers.step.rows.sharding import Once
from towers.step.tracing.effects import only_uses_variables
from towers.step.tracing.nodes import Values, emit


def run_at_home(work: Work, values: Values) -> None:
    if not (is_for_eager_calls_only() and _is_small_work_for_a_cpu(work) and small_updates.PROBE.allows()):
        emit(work.nodes, values)
        return

    def run(token: tf.Tensor) -> list[tf.Tensor]:
        own = dict(values)
        emit([dataclasses.replace(node, place=None) for node in work.nodes], own)
        return [token, *(own[name] for name in work.results)]

    with tf.device(None):
        function = tf.function(run, autograph=False).get_concrete_function(tf.TensorSpec([]))
    with tf.device(work.nodes[0].place):
        values.update(zip(work.results, small_updates.call_once(function), strict=True))


def _is_small_work_for_a_cpu(work: Work) -> bool:
    places = {node.place or "" for node in work.nodes}
    return (
        any(variable.trainable for variable in work.written)
        and small_updates.are_small(work.written)
        and all(parse_device(place).kind == "CPU" and same_device(place, min(places)) for place in places)
        and all(only_uses_variables(node) and not isinstance(node, Once) for node in work.nodes)
        and all(spec and spec.shape.is_fully_defined() and spec.dtype.is_numeric for spec in work.results.values())
    )
