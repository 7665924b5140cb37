"""Finds the nodes of a stage that XLA would refuse, or would compile again and again, by asking XLA.

A stage is first lowered in one piece. Only if that fails, or its shapes are dynamic, is each kind of op lowered alone.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging

from towers.compat.tensorflow import xla
from towers.compat.tensorflow.graphs import OpRecord, call, op_types
from towers.compiler.ir.nodes import HOST, TOWER, Node
from towers.compiler.ir.values import Values
from towers.compiler.xla import origins
from towers.compiler.xla.kernels import MaybeCompilable, draws_differently, log_left_out
from towers.compiler.xla.origins import OPAQUE, has_static_shape, origin_of

_compilable: set[Hashable] = set()
"""The kinds of op that XLA has accepted."""


@dataclasses.dataclass(frozen=True, eq=False)
class StageTrial:
    """A stage's concrete `function`, the `values` that its `nodes` made in it, and the arguments of its first call."""

    function: Any
    nodes: Sequence[Node]
    values: Values
    arguments: Sequence[tf.Tensor]
    device_type: str

    def __post_init__(self) -> None:
        for inner, outer in zip(self.function.inputs, self.arguments, strict=False):
            origins.note(inner, origins.at_boundary(outer))

    def left_out(self) -> dict[Node, str]:
        """The nodes that must run as TensorFlow ops, each with its place. Once they do, the rest is tried again."""
        if self._is_accepted:
            return {}
        if faulty := dict(self._faulty()):
            return faulty
        if tentative := [node for node in self.nodes if isinstance(node, MaybeCompilable)]:
            logging.info("XLA cannot compile a tower's loops, which are left out. The rest is compiled.")
            return dict.fromkeys(tentative, TOWER)
        if not self._is_refused:
            return {}
        logging.warning("XLA cannot compile a part of the step, which runs as TensorFlow ops: %s.", self._obstacle)
        return {node: TOWER for node in self.nodes if not node.is_constant}

    def caller(self) -> Callable[[Sequence[tf.Tensor]], list[tf.Tensor]]:
        """A function that calls the stage. It returns a shape that is already known as a constant, as XLA needs it."""
        function, found = self.function, list(map(origins.at_boundary, self.function.outputs))
        if self._is_accepted:  # XLA has worked out the lengths that TensorFlow could not.
            found = [origin._replace(length_varies=False) for origin in found]
        samples = list(map(origins.sample_of, function.outputs, found))

        def build(arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            results = call(function, arguments)
            for result, origin in zip(results, found, strict=True):
                origins.note(result, origin)
            return [tf.constant(x) if isinstance(x, np.ndarray) else r for r, x in zip(results, samples, strict=True)]

        return build

    @functools.cached_property
    def _samples(self) -> list[Any]:
        return [x if x.dtype == tf.resource else origins.sample_of(x, origins.at_boundary(x)) for x in self.arguments]

    @property
    def _is_refused(self) -> bool:
        """A shape that is known only at run time makes this trial fail, though the real compilation will succeed."""
        if not all(map(has_static_shape, self.arguments)):
            return False
        lacks_a_shape = any(sample is None for sample in self._samples)
        return not (lacks_a_shape and self._obstacle in (xla.NEEDS_A_CONSTANT, xla.LENGTH_FROM_DATA))

    @functools.cached_property
    def _obstacle(self) -> str | None:
        pairs = zip(self.arguments, self._samples, strict=True)
        arguments = [tf.TensorSpec(x.shape, x.dtype) if sample is None else sample for x, sample in pairs]
        return xla.obstacle(lambda *given: call(self.function, given), arguments, self.device_type)

    @functools.cached_property
    def _is_accepted(self) -> bool:
        if any(isinstance(node, MaybeCompilable) for node in self.nodes) and not self._may_hold_loops():
            return False
        return all(map(has_static_shape, self.arguments)) and self._obstacle is None

    def _may_hold_loops(self) -> bool:
        """No list can enter or leave XLA, and a Session turns a function's loops into ops that XLA does not know."""
        return (
            tf.compat.v1.executing_eagerly_outside_functions()
            and all(tensor.dtype != tf.variant for tensor in self.arguments)
            and all(tensor.dtype not in OPAQUE for tensor in self.function.outputs)
            and not any(map(draws_differently, op_types(self.function.graph)))
        )

    def _faulty(self) -> Iterator[tuple[Node, str]]:
        """An op on a tensor whose length depends on the data is left out too: XLA's support for those has gaps."""
        # A graph lists its ops in the order in which they were made, so each node's ops follow the previous node's.
        ops = self.function.graph.get_operations()
        positions, end = {op: at for at, op in enumerate(ops)}, len(self.arguments)
        for node in self.nodes:
            start, end = end, max([end, *(positions[self.values[value].op] + 1 for value in node.outputs)])
            if node.is_constant:
                continue
            tensors = [self.values[value] for value in (*node.inputs, *node.outputs)]
            if any(tensor.dtype == tf.string for tensor in tensors):
                yield node, HOST
            elif any(origin_of(tensor).length_varies for tensor in tensors[: len(node.inputs)]):
                yield node, TOWER
            elif reason := next(filter(None, (_obstacle_of(op, self.device_type) for op in ops[start:end])), None):
                log_left_out(node, reason)
                yield node, TOWER


def _obstacle_of(op: tf.Operation, device_type: str) -> str | None:
    """Why XLA refuses the op, if it does. One on a list or a variable can be judged only with the other users."""
    if op.type == "Const" or any(tensor.dtype in OPAQUE for tensor in (*op.inputs, *op.outputs)):
        return None
    if any(origin_of(tensor).length_varies for tensor in op.outputs):
        return xla.LENGTH_FROM_DATA
    attributes = sorted((key, value.SerializeToString()) for key, value in OpRecord.of(op).attrs.items())
    inputs = ((tensor.shape.rank, origin_of(tensor)) for tensor in op.inputs)
    kind = device_type, xla.is_determinism_required(), op.type, *attributes, *inputs
    if kind in _compilable:
        return None
    if origins.sampled_outputs(op) is None:
        return xla.NEEDS_A_CONSTANT if origins.takes_a_varying_shape(op) else None
    samples = [origins.sample_of(tensor, origin_of(tensor)) for tensor in op.inputs]
    reason = xla.obstacle(lambda *given: origins.rebuilt(op, given), samples, device_type)
    if reason is None:
        _compilable.add(kind)
    return reason
