"""Weight prefetch, as in FSDP, for towers that cannot hold all weights. It divides a program into layer groups.

A `Prefetch` before each group fetches the large weights that it reads, which are freed after it. So the backward pass
fetches them a second time, and recomputes what the forward pass had made of them alone, such as a cast to float16.
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.keras.variables import backend_variable
from towers.compiler.ir.nodes import TOWER, Node, constant
from towers.compiler.ir.values import Value, VariableHandle, VariableValue
from towers.compiler.xla.stages import Barrier

LARGE_BYTES = 32 << 10
"""A smaller tensor takes as long to send as an empty one."""
_GROUPS = 64
_MIN_GROUP_BYTES, _MAX_GROUP_BYTES = 1 << 20, 128 << 20
_MAX_REMADE = 16
"""How many ops may lie between the weights and a value that is made again."""
_SPREADING = frozenset({"BroadcastTo", "Fill", "Tile"})


@dataclasses.dataclass(frozen=True, eq=False)
class Prefetch(Barrier):
    """Its inputs are reduced to their homes, as the buckets that are `leaving`. Its outputs are the weights `fetched`."""

    leaving: tuple[Value, ...] = ()
    fetched: tuple[VariableValue, ...] = ()


def with_prefetches(
    nodes: Sequence[Node], weights: Mapping[Value, int], leaving: Mapping[Value, int], results: Collection[Value]
) -> list[Node]:
    """`weights` and `leaving` give the bytes of the values that are fetched, and of the sums that leave early."""
    nodes = [_with_static_shape(node) for node in nodes]
    remade = {value: node for value, node in made_of_weights(nodes, weights).items() if value not in results}
    remade = {value: node for value, node in remade.items() if remade.keys() >= set(node.outputs)}
    groups = _Grouper(weights, leaving, remade)
    waiting = {node.outputs[0]: node for node in nodes if _is_temporary(node)}
    for node in nodes:
        if not (_is_temporary(node) or any(value in remade for value in node.outputs)):
            for each in (*(waiting.pop(value) for value in node.inputs if value in waiting), node):
                groups.add(each)
    return groups.nodes()


def made_of_weights(
    nodes: Iterable[Node], weights: Collection[Value], small: Collection[Value] = ()
) -> dict[Value, Node]:
    """The large values that follow from large `weights`, `small` ones and scalars, by name.

    A scalar that is spread to a weight's shape counts too: a penalty's gradient starts so, for all weights at once.
    """
    costs, known, found = dict.fromkeys(weights, 0), set(small), dict[Value, Node]()
    for node in nodes:
        sources = [costs[value] for value in node.inputs if value in costs]
        if node.is_alias and sources:
            cost = sources[0]
        elif node.is_constant or (node.is_alias and _is_known(node.inputs[0], known)):
            known.update(node.outputs)
            continue
        elif node.op and node.place is None and not node.has_effect and _reads_only(node, costs, known):
            cost = 1 + sum(sources)
            if not any(map(is_large, node.op.source.outputs)):
                known.update(node.outputs)
                continue
            if cost > _MAX_REMADE or not (sources or node.type in _SPREADING):
                continue
        else:
            continue
        costs |= dict.fromkeys(node.outputs, cost)
        found |= dict.fromkeys(node.outputs, node)
    return found


def _reads_only(node: Node, large: Collection[Value], known: Collection[Value]) -> bool:
    assert node.op is not None
    tensors = node.op.source.inputs
    return len(tensors) == len(node.inputs) and all(
        value in large or _is_known(value, known) or tensor.shape.num_elements() == 1
        for value, tensor in zip(node.inputs, tensors, strict=True)
    )


def _is_known(value: Value, known: Collection[Value]) -> bool:
    return value in known or isinstance(value, VariableValue)


def large_bytes(variable: Any) -> int:
    """The bytes of a variable that is worth prefetching, or else 0."""
    own = backend_variable(variable)
    size = (own.shape.num_elements() or 0) * own.dtype.size if own.dtype.is_numeric else 0
    return size if size >= LARGE_BYTES else 0


def is_large(tensor: tf.Tensor | tf.TensorSpec) -> bool:
    """True also of a narrower cast of a large weight."""
    return tensor.dtype.is_numeric and (tensor.shape.num_elements() or 0) * tensor.dtype.size >= LARGE_BYTES // 4


def _is_temporary(node: Node) -> bool:
    """A tower's own variable, for a loop or a branch. It is made where it is first used, and then kept."""
    return bool(node.outputs) and isinstance(node.outputs[0], VariableHandle)


def _with_static_shape(node: Node) -> Node:
    """Nothing is fetched only for its shape."""
    if node.op and node.type == "Shape" and (shape := node.op.source.inputs[0].shape).is_fully_defined():
        return constant(node.outputs[0], shape.as_list(), node.op.source.outputs[0].dtype)
    return node


@dataclasses.dataclass(eq=False)
class _LayerGroup:
    """`values` has the group's own ids for the weights that it holds, and for what is computed from them."""

    nodes: list[Node] = dataclasses.field(default_factory=list)
    fetched: dict[VariableValue, Value] = dataclasses.field(default_factory=dict)
    leaving: list[Value] = dataclasses.field(default_factory=list)
    values: dict[Value, Value] = dataclasses.field(default_factory=dict)
    bytes: int = 0


class _Grouper:
    def __init__(
        self, weights: Mapping[Value, int], leaving: Mapping[Value, int], remade: Mapping[Value, Node]
    ) -> None:
        self._weights, self._leaving, self._remade = weights, leaving, remade
        self._full = min(max(sum(weights.values()) // _GROUPS, _MIN_GROUP_BYTES), _MAX_GROUP_BYTES)
        self._all = [_LayerGroup(), _LayerGroup()]

    def add(self, node: Node) -> None:
        if self._all[-1].bytes >= self._full and any(map(self._needs_a_fetch, node.inputs)):
            self._all.append(_LayerGroup())
        group, inputs = self._all[-1], tuple(map(self._here, node.inputs))
        group.nodes.append(node if inputs == node.inputs else dataclasses.replace(node, inputs=inputs))
        for value in (value for value in node.outputs if value in self._leaving):
            group.leaving.append(value)
            group.bytes += self._leaving[value]

    def nodes(self) -> list[Node]:
        nodes: list[Node] = []
        for before, group in itertools.pairwise([*self._all, _LayerGroup()]):
            leaving, fetched = tuple(before.leaving), tuple(group.fetched)
            outputs = tuple(group.fetched.values())
            nodes += [Prefetch(list, leaving, outputs, place=TOWER, leaving=leaving, fetched=fetched), *group.nodes]
        return nodes

    def _held(self, value: Value) -> Value | None:
        """What the group before has read is still there."""
        return self._all[-1].values.get(value) or self._all[-2].values.get(value)

    def _needs_a_fetch(self, value: Value) -> bool:
        if self._held(value):
            return False
        return value in self._weights or (
            value in self._remade and any(map(self._needs_a_fetch, self._remade[value].inputs))
        )

    def _here(self, value: Value) -> Value:
        """The id under which the current group has the value. Adds what it takes to get it."""
        group = self._all[-1]
        if held := self._held(value):
            group.values[value] = held
        elif isinstance(value, VariableValue) and value in self._weights:
            group.values[value] = group.fetched[value] = Value(is_local=True)
            group.bytes += self._weights[value]
        elif node := self._remade.get(value):
            inputs, outputs = tuple(map(self._here, node.inputs)), tuple(Value(is_local=True) for _ in node.outputs)
            group.nodes.append(dataclasses.replace(node, inputs=inputs, outputs=outputs))
            group.values |= zip(node.outputs, outputs, strict=True)
        return group.values.get(value, value)
