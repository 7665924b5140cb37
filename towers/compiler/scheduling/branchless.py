"""The pass that takes the branch out of "update, unless the gradient is not finite".

A branch needs its condition on the host, which then waits for the whole backward pass before it can launch anything
more. Here both sides run instead, and the writes of the side that is not taken leave their variables as they are.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.tensorflow.graphs import OpRecord
from towers.compiler.ir.branches import sides_of
from towers.compiler.ir.effects import written_handles
from towers.compiler.ir.nodes import BRANCHES, HOST, Node, compute, prune
from towers.compiler.ir.values import Value
from towers.compiler.rules.products import HEAVY
from towers.compiler.scheduling.buckets import Unpacking
from towers.core.pinning import home_of
from towers.devices.hardware import are_gpus

_MOVES = ("Reshape", "SplitV", "StridedSlice")

_IDLE: dict[str, dict[int, float]] = {
    "AssignAddVariableOp": {1: 0},
    "AssignSubVariableOp": {1: 0},
    "ResourceScatterAdd": {2: 0},
    "ResourceScatterSub": {2: 0},
    "ResourceApplyGradientDescent": {1: 0, 2: 0},  # rate, gradient
    "ResourceApplyMomentum": {2: 0, 3: 0, 4: 1},  # rate, gradient, momentum
    "ResourceApplyAdam": {5: 0, 6: 1, 7: 1, 8: 1, 9: 0},  # rate, both betas, epsilon, gradient
}
"""The values, by the position of their input, with which an op changes nothing."""
_WRITES = {*_IDLE, "AssignVariableOp", "ResourceApplyKerasMomentum"}


def finiteness_guards(nodes: Sequence[Node], variables: Mapping[Value, Any]) -> set[OpRecord]:
    """The branches that write variables, depend on a test for NaN, and can do without being branches."""
    tests: set[Value] = set()
    guards = set()
    for node in nodes:
        if node.op and node.type in BRANCHES and node.inputs[0] in tests:
            written = [variables[value] for value in written_handles(node) if value in variables]
            if _are_on_one_gpu(written) and _can_idle([node], variables):
                guards.add(node.op)
        is_logic = node.op is not None and all(tensor.dtype == tf.bool for tensor in node.op.source.outputs)
        if node.type in ("IsFinite", "IsInf", "IsNan") or (is_logic and not tests.isdisjoint(node.inputs)):
            tests.update(node.outputs)
    return guards


def _are_on_one_gpu(variables: Iterable[Any]) -> bool:
    """Anywhere else, the condition has to go to the host in any case."""
    homes = set(map(home_of, variables))
    return len(homes) == 1 and are_gpus(homes)


def _can_idle(nodes: Sequence[Node], variables: Mapping[Value, Any]) -> bool:
    """Whether these nodes can run without changing anything, and cost little more than an update."""

    def can(node: Node) -> bool:
        if node.op is None or node.type in HEAVY:
            return False
        if node.type in BRANCHES:
            are_plain = (
                x.shape.is_fully_defined() and (x.dtype.is_numeric or x.dtype.is_bool) for x in node.op.source.outputs
            )
            return all(are_plain) and all(_can_idle(side, variables) for side, _ in sides_of(node))
        if node.type in _WRITES:
            return node.inputs[0] in variables and tf.TensorShape(variables[node.inputs[0]].shape).is_fully_defined()
        return not (node.has_effect or node.place == HOST or node.op.inner_types())

    return all(map(can, nodes))


def without_guards(nodes: Sequence[Node], guards: Collection[OpRecord], results: Collection[Value]) -> list[Node]:
    if not guards:
        return list(nodes)
    idling = _Idling()
    for node in nodes:
        if node.op in guards:
            idling.add_both_sides(node, None)
        else:
            idling.add(node)
    return prune(idling.nodes, results)


class _Idling:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._makers: dict[Value, Node] = {}
        self._changes: dict[tuple[Value, Hashable], Value] = {}

    def add(self, node: Node) -> None:
        self.nodes.append(node)
        self._makers |= dict.fromkeys(node.outputs, node)

    def add_both_sides(self, node: Node, outer: Value | None) -> None:
        test, place = node.inputs[0], node.place
        sides = sides_of(node)
        for (nodes, _), wanted in zip(sides, (True, False), strict=True):
            condition = Value()
            self.add(compute(condition, functools.partial(_holds, wanted), test, *filter(None, [outer]), place=place))
            self.add_under(condition, [dataclasses.replace(each, place=place) for each in nodes])
        for output, one, other in zip(node.outputs, *(results for _, results in sides), strict=True):
            self.add(compute(output, _chosen, test, one, other, place=place))

    def add_under(self, condition: Value, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.type in BRANCHES:
                self.add_both_sides(node, condition)
            elif node.type in _WRITES:
                self.add(self._idle_write(condition, node))
            else:
                self.add(node)

    def _idle_write(self, condition: Value, node: Node) -> Node:
        assert node.op is not None
        op, inputs = node.op, list(node.inputs)

        def idle(position: int, value: float, *factors: Value) -> Value:
            return self._changed(inputs[position], functools.partial(_or, value), (condition, *factors), node.place)

        def assign(test: tf.Tensor, handle: tf.Tensor, new: tf.Tensor) -> list[tf.Tensor]:
            return op.copy(handle, tf.where(test, new, tf.raw_ops.ReadVariableOp(resource=handle, dtype=new.dtype)))

        def momentum(*given: tf.Tensor) -> list[tf.Tensor]:
            named = dict(zip(("var", "accum", "lr", "grad", "momentum"), given, strict=True))
            tf.raw_ops.ResourceApplyMomentum(**named, use_nesterov=op.attrs["use_nesterov"].b)
            return []

        if node.type == "AssignVariableOp":
            return dataclasses.replace(node, build=assign, inputs=(condition, *inputs))
        if node.type == "ResourceApplyKerasMomentum":  # It cannot idle. The other can, and is equal at a rate of -1.
            back, unit = (self._changed(inputs[2], make, (), node.place) for make in (tf.negative, _minus_one))
            inputs[2] = unit
            return dataclasses.replace(
                node, build=momentum, inputs=(*inputs[:2], idle(2, 0), idle(3, 0, back), idle(4, 1))
            )
        own = _IDLE[node.type]
        return dataclasses.replace(
            node, inputs=tuple(idle(at, own[at]) if at in own else n for at, n in enumerate(inputs))
        )

    def _changed(
        self, value: Value, change: Callable[..., tf.Tensor], given: Sequence[Value], place: str | None
    ) -> Value:
        """`change(value, *given)`. For an item of a bucket, the whole bucket is changed, once."""
        kind, maker = (getattr(change, "args", change), *given), self._makers.get(value)
        if (value, kind) in self._changes:
            return self._changes[value, kind]
        if maker and (maker.is_alias or maker.type in _MOVES or isinstance(maker, Unpacking)):
            source, outputs = (
                self._changed(maker.inputs[0], change, given, place),
                tuple(Value() for _ in maker.outputs),
            )
            self._changes |= {(old, kind): new for old, new in zip(maker.outputs, outputs, strict=True)}
            self.add(dataclasses.replace(maker, inputs=(source, *maker.inputs[1:]), outputs=outputs, place=place))
        else:
            self._changes[value, kind] = Value()
            self.add(compute(self._changes[value, kind], change, value, *given, place=place))
        return self._changes[value, kind]


def _holds(wanted: bool, test: tf.Tensor, *outer: tf.Tensor) -> tf.Tensor:
    test = tf.cast(test, tf.bool)
    return functools.reduce(tf.logical_and, outer, test if wanted else tf.logical_not(test))


def _chosen(test: tf.Tensor, one: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.cast(test, tf.bool), one, other)


def _or(idle: float, value: tf.Tensor, condition: tf.Tensor, *factors: tf.Tensor) -> tf.Tensor:
    return tf.where(condition, functools.reduce(tf.multiply, factors, value), tf.constant(idle, value.dtype))


def _minus_one(like: tf.Tensor) -> tf.Tensor:
    return tf.constant(-1, like.dtype)
