"""The pass that takes the branch out of "update, unless the gradient is not finite".

A branch needs its condition on the host, which then waits for all of the backward pass before it can launch
more work. So the branch is predicated: both sides run, and the writes of the side not taken change nothing.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.tensorflow.graphs import OpRecord
from towers.compiler.ir.branches import sides_of
from towers.compiler.ir.effects import written_handles
from towers.compiler.ir.nodes import BRANCHES, HOST, UNPACK, Node, compute, prune
from towers.compiler.ir.values import Value
from towers.compiler.rules.products import HEAVY
from towers.core.pinning import home_of
from towers.devices.hardware import are_gpus

_RESHAPES = ("Reshape", "SplitV", "StridedSlice")

_NEUTRAL_INPUTS: dict[str, dict[int, float]] = {
    "AssignAddVariableOp": {1: 0},
    "AssignSubVariableOp": {1: 0},
    "ResourceScatterAdd": {2: 0},
    "ResourceScatterSub": {2: 0},
    "ResourceApplyGradientDescent": {1: 0, 2: 0},  # rate, gradient
    "ResourceApplyMomentum": {2: 0, 3: 0, 4: 1},  # rate, gradient, momentum
    "ResourceApplyAdam": {5: 0, 6: 1, 7: 1, 8: 1, 9: 0},  # rate, both betas, epsilon, gradient
}
"""For each write, the inputs with which it leaves its variables as they are, by position."""
_WRITES = {*_NEUTRAL_INPUTS, "AssignVariableOp", "ResourceApplyKerasMomentum"}


def finiteness_guards(nodes: Sequence[Node], variables: Mapping[Value, Any]) -> set[OpRecord]:
    """The branches that write variables, depend on a test for NaN, and whose sides can both be run."""
    tests, guards = set[Value](), set[OpRecord]()
    for node in nodes:
        if node.op and node.type in BRANCHES and node.inputs[0] in tests:
            homes = {home_of(variables[value]) for value in written_handles(node) if value in variables}
            # Unless all of the variables are on one GPU, the condition has to go to the host in any case.
            if len(homes) == 1 and are_gpus(homes) and _can_be_predicated(node, variables):
                guards.add(node.op)
        is_logic = node.op is not None and all(tensor.dtype == tf.bool for tensor in node.op.source.outputs)
        if node.type in ("IsFinite", "IsInf", "IsNan") or (is_logic and not tests.isdisjoint(node.inputs)):
            tests.update(node.outputs)
    return guards


def _can_be_predicated(node: Node, variables: Mapping[Value, Any]) -> bool:
    """Whether the node can be run so that it changes nothing, and costs little more than an update."""
    if node.op is None or node.type in HEAVY:
        return False
    if node.type in BRANCHES:
        outputs = node.op.source.outputs
        can_select = all(x.shape.is_fully_defined() and (x.dtype.is_numeric or x.dtype.is_bool) for x in outputs)
        return can_select and all(_can_be_predicated(each, variables) for side in sides_of(node) for each in side.nodes)
    if node.type in _WRITES:
        return node.inputs[0] in variables and tf.TensorShape(variables[node.inputs[0]].shape).is_fully_defined()
    return not (node.has_effect or node.place == HOST or node.op.inner_types())


def without_guards(nodes: Sequence[Node], guards: Collection[OpRecord], results: Collection[Value]) -> list[Node]:
    if not guards:
        return list(nodes)
    predicator = _Predicator()
    for node in nodes:
        if node.op in guards:
            predicator.add_both_sides(node, None)
        else:
            predicator.add(node)
    return prune(predicator.nodes, results)


class _Predicator:
    """Collects the nodes of a program, with both sides of each guard in place of the guard."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._makers: dict[Value, Node] = {}
        self._changes: dict[tuple[Value, Hashable], Value] = {}

    def add(self, node: Node) -> None:
        self.nodes.append(node)
        self._makers |= dict.fromkeys(node.outputs, node)

    def add_both_sides(self, node: Node, outer: Value | None) -> None:
        test, place, sides = node.inputs[0], node.place, sides_of(node)
        for (nodes, _), wanted in zip(sides, (True, False), strict=True):
            condition, is_taken = Value(), functools.partial(_is_taken, wanted)
            self.add(compute(condition, is_taken, test, *filter(None, [outer]), place=place))
            for each in (dataclasses.replace(each, place=place) for each in nodes):
                if each.type in BRANCHES:
                    self.add_both_sides(each, condition)
                else:
                    self.add(self._predicated_write(condition, each) if each.type in _WRITES else each)
        for output, one, other in zip(node.outputs, *(results for _, results in sides), strict=True):
            self.add(compute(output, _select, test, one, other, place=place))

    def _predicated_write(self, condition: Value, node: Node) -> Node:
        assert node.op is not None
        op, inputs = node.op, list(node.inputs)

        def masked(position: int, value: float, *factors: Value) -> Value:
            return self._changed(inputs[position], functools.partial(_masked, value), (condition, *factors), node.place)

        def assign(handle: tf.Tensor, new: tf.Tensor, test: tf.Tensor) -> list[tf.Tensor]:
            return op.copy(handle, tf.where(test, new, tf.raw_ops.ReadVariableOp(resource=handle, dtype=new.dtype)))

        def momentum(*given: tf.Tensor) -> list[tf.Tensor]:
            named = dict(zip(("var", "accum", "lr", "grad", "momentum"), given, strict=True))
            tf.raw_ops.ResourceApplyMomentum(**named, use_nesterov=op.attrs["use_nesterov"].b)
            return []

        if node.type == "AssignVariableOp":
            return dataclasses.replace(node, build=assign, inputs=(*inputs, condition))
        if node.type == "ResourceApplyKerasMomentum":
            # No inputs make this op a no-op. ResourceApplyMomentum equals it for a rate of -1 and gradient * -rate.
            factor, inputs[2] = (self._changed(inputs[2], make, (), node.place) for make in (tf.negative, _minus_one))
            inputs[2:] = masked(2, 0), masked(3, 0, factor), masked(4, 1)
            return dataclasses.replace(node, build=momentum, inputs=tuple(inputs))
        for position, neutral in _NEUTRAL_INPUTS[node.type].items():
            inputs[position] = masked(position, neutral)
        return dataclasses.replace(node, inputs=tuple(inputs))

    def _changed(self, value: Value, change: Callable[..., Any], given: Sequence[Value], place: str | None) -> Value:
        """`change(value, *given)`. For an item of a bucket, the change is applied once to all of the bucket."""
        kind, maker = (getattr(change, "args", change), *given), self._makers.get(value)
        if (value, kind) in self._changes:
            return self._changes[value, kind]
        if maker and (maker.is_alias or maker.type in _RESHAPES or maker.label == UNPACK):
            source = self._changed(maker.inputs[0], change, given, place)
            outputs = tuple(Value() for _ in maker.outputs)
            self._changes |= {(old, kind): new for old, new in zip(maker.outputs, outputs, strict=True)}
            self.add(dataclasses.replace(maker, inputs=(source, *maker.inputs[1:]), outputs=outputs, place=place))
        else:
            self._changes[value, kind] = Value()
            self.add(compute(self._changes[value, kind], change, value, *given, place=place))
        return self._changes[value, kind]


def _is_taken(wanted: bool, test: tf.Tensor, *outer: tf.Tensor) -> tf.Tensor:
    test = tf.cast(test, tf.bool)
    return functools.reduce(tf.logical_and, outer, test if wanted else tf.logical_not(test))


def _select(test: tf.Tensor, one: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.cast(test, tf.bool), one, other)


def _masked(neutral: float, value: tf.Tensor, condition: tf.Tensor, *factors: tf.Tensor) -> tf.Tensor:
    return tf.where(condition, functools.reduce(tf.multiply, factors, value), tf.constant(neutral, value.dtype))


def _minus_one(like: tf.Tensor) -> tf.Tensor:
    return tf.constant(-1, like.dtype)
