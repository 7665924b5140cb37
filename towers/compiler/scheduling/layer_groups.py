"""The pass for towers that cannot hold all weights. It cuts a program into stretches, with a `Relay` before each.

A stretch gets the large weights that it reads, and lets them go. So the backward pass fetches them a second time, and
makes again what the forward pass had made of them alone, such as a cast to half precision.
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

import tensorflow as tf

from towers.compiler.ir.nodes import TOWER, Node, constant

RELAY = "relay"
LARGE_BYTES = 32 << 10
"""A smaller tensor takes as long to send as an empty one."""
_STRETCHES = 64
_MIN_STRETCH_BYTES, _MAX_STRETCH_BYTES = 1 << 20, 128 << 20
_MAX_REMADE = 16
"""How many ops may lie between the weights and a value that is made again."""
_SPREADING = frozenset({"BroadcastTo", "Fill", "Tile"})


@dataclasses.dataclass(frozen=True, eq=False)
class Relay(Node):
    """Its inputs leave the towers, as the sums named in `leaving`. Its outputs are the values named in `fetched`."""

    leaving: tuple[str, ...] = ()
    fetched: tuple[str, ...] = ()


def with_relays(
    nodes: Sequence[Node], weights: Mapping[str, int], leaving: Mapping[str, int], results: Collection[str]
) -> list[Node]:
    """`weights` and `leaving` give the bytes of the values that are fetched, and of the sums that leave early."""
    nodes = [_without_measure(node) for node in nodes]
    remade = {name: node for name, node in made_of_weights(nodes, weights).items() if name not in results}
    remade = {name: node for name, node in remade.items() if remade.keys() >= set(node.outputs)}
    stretches = _Stretches(weights, leaving, remade)
    waiting = {node.outputs[0]: node for node in nodes if _is_temporary(node)}
    for node in nodes:
        if not (_is_temporary(node) or any(name in remade for name in node.outputs)):
            for each in (*(waiting.pop(name) for name in node.inputs if name in waiting), node):
                stretches.add(each)
    return stretches.nodes()


def made_of_weights(nodes: Iterable[Node], weights: Collection[str], small: Collection[str] = ()) -> dict[str, Node]:
    """The large values that follow from large `weights`, `small` ones and scalars, by name.

    A scalar that is spread to a weight's shape counts too: a penalty's gradient starts so, for all weights at once.
    """
    costs, known, found = dict.fromkeys(weights, 0), set(small), dict[str, Node]()
    for node in nodes:
        sources = [costs[name] for name in node.inputs if name in costs]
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


def _reads_only(node: Node, large: Collection[str], known: Collection[str]) -> bool:
    assert node.op is not None
    tensors = node.op.source.inputs
    return len(tensors) == len(node.inputs) and all(
        name in large or _is_known(name, known) or tensor.shape.num_elements() == 1
        for name, tensor in zip(node.inputs, tensors, strict=True)
    )


def _is_known(name: str, known: Collection[str]) -> bool:
    return name in known or name.startswith("value/")


def is_large(tensor: tf.Tensor | tf.TensorSpec) -> bool:
    """True also of a narrower cast of a large weight."""
    return tensor.dtype.is_numeric and (tensor.shape.num_elements() or 0) * tensor.dtype.size >= LARGE_BYTES // 4


def _is_temporary(node: Node) -> bool:
    """A tower's own variable, for a loop or a branch. It is made where it is first used, and then kept."""
    return (
        node.op is None and len(node.inputs) == 1 and node.outputs == (node.inputs[0].replace("value/", "variable/"),)
    )


def _without_measure(node: Node) -> Node:
    """Nothing is fetched only for its shape."""
    if node.op and node.type == "Shape" and (shape := node.op.source.inputs[0].shape).is_fully_defined():
        return constant(node.outputs[0], shape.as_list(), node.op.source.outputs[0].dtype)
    return node


@dataclasses.dataclass(eq=False)
class _Stretch:
    """`names` are those under which it has weights, and what is made of them."""

    nodes: list[Node] = dataclasses.field(default_factory=list)
    fetched: dict[str, str] = dataclasses.field(default_factory=dict)
    leaving: list[str] = dataclasses.field(default_factory=list)
    names: dict[str, str] = dataclasses.field(default_factory=dict)
    bytes: int = 0


class _Stretches:
    def __init__(self, weights: Mapping[str, int], leaving: Mapping[str, int], remade: Mapping[str, Node]) -> None:
        self._weights, self._leaving, self._remade = weights, leaving, remade
        self._full = min(max(sum(weights.values()) // _STRETCHES, _MIN_STRETCH_BYTES), _MAX_STRETCH_BYTES)
        self._all = [_Stretch(), _Stretch()]

    def add(self, node: Node) -> None:
        if self._all[-1].bytes >= self._full and any(map(self._needs_a_fetch, node.inputs)):
            self._all.append(_Stretch())
        stretch, inputs = self._all[-1], tuple(map(self._here, node.inputs))
        stretch.nodes.append(node if inputs == node.inputs else dataclasses.replace(node, inputs=inputs))
        for name in (name for name in node.outputs if name in self._leaving):
            stretch.leaving.append(name)
            stretch.bytes += self._leaving[name]

    def nodes(self) -> list[Node]:
        nodes: list[Node] = []
        for before, stretch in itertools.pairwise([*self._all, _Stretch()]):
            leaving, fetched = tuple(before.leaving), tuple(stretch.fetched)
            relay = Relay(list, leaving, tuple(stretch.fetched.values()), None, TOWER, False, RELAY, leaving, fetched)
            nodes += [relay, *stretch.nodes]
        return nodes

    def _held(self, name: str) -> str | None:
        """What the stretch before has read is still there."""
        return self._all[-1].names.get(name) or self._all[-2].names.get(name)

    def _needs_a_fetch(self, name: str) -> bool:
        if self._held(name):
            return False
        return name in self._weights or (
            name in self._remade and any(map(self._needs_a_fetch, self._remade[name].inputs))
        )

    def _here(self, name: str) -> str:
        """The name under which this stretch has the value, with what it takes to get it."""
        stretch, suffix = self._all[-1], f"#{len(self._all)}"
        if held := self._held(name):
            stretch.names[name] = held
        elif name in self._weights:
            stretch.names[name] = stretch.fetched[name] = name + suffix
            stretch.bytes += self._weights[name]
        elif node := self._remade.get(name):
            inputs, outputs = tuple(map(self._here, node.inputs)), tuple(each + suffix for each in node.outputs)
            stretch.nodes.append(dataclasses.replace(node, inputs=inputs, outputs=outputs))
            stretch.names |= zip(node.outputs, outputs, strict=True)
        return stretch.names.get(name, name)
