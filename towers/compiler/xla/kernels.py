"""The pass that keeps from XLA what it has no kernel for, and what it would compile to another result.

What else XLA refuses shows only once a stage has been traced, and is found in `lowering.py`.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import tensorflow as tf
from absl import logging

from towers.compat.tensorflow import philox, xla
from towers.compiler.ir.effects import is_check, only_uses_variables
from towers.compiler.ir.lines import is_towers_file, line_of
from towers.compiler.ir.nodes import CALLS, TOWER, Node, ancestors
from towers.compiler.ir.values import InputShard, Value
from towers.devices.kernels import accepts

_DRAWS = ("StatelessMultinomial", "StatelessParameterized", "StatelessRandom", "StatelessShuffle", "StatelessTrunc")
_OPAQUE = (tf.resource, tf.variant)
_PHILOX_OR_AUTO = (1, 3)
_FEW = 32
_TENSORFLOW = Path(tf.__file__).parent


@dataclasses.dataclass(frozen=True, eq=False)
class MaybeCompilable(Node):
    """A loop, or an op on a list or on a tower's own variable. Only trying tells whether XLA can compile it."""


def for_xla(nodes: Sequence[Node], device_type: str) -> list[Node]:
    """What is left out gets a place. If it needs little, that goes with it, so that it can run before the rest."""
    left_out = set(_left_out(nodes, device_type))
    for node in (node for node in nodes if node in left_out or node.type.startswith("Rng")):
        before = ancestors(nodes, node.inputs) if _draws(node) or node not in left_out else []
        if len(before) <= _FEW and not any(isinstance(value, InputShard) for each in before for value in each.inputs):
            left_out.update(each for each in before if each.place is None and not each.is_constant)
    nodes = [dataclasses.replace(node, place=TOWER) if node in left_out else node for node in nodes]
    own = {value for node in nodes for value in node.outputs if value not in node.inputs}
    opaque = {node for node in nodes if node.place == TOWER and _is_opaque(node)}
    if not all(_may_compile(node, own, device_type) for node in opaque):
        return nodes
    return [n.converted(MaybeCompilable, place=None) if n in opaque else n for n in nodes]


def draws_in_its_own_way(kind: str) -> bool:
    """Whether XLA makes other numbers of this op's seed than TensorFlow does."""
    return kind.startswith(_DRAWS) and kind not in philox.ALIKE_UNDER_XLA


def _left_out(nodes: Sequence[Node], device_type: str) -> Iterator[Node]:
    for node in nodes:
        if node.op is None or node.is_constant or node.place is not None:
            continue
        if not _has_kernels(node, device_type):
            log_left_out(node, xla.NO_KERNEL)
            yield node
        elif _draws(node) and not _has_stand_in(node):
            yield node


def log_left_out(node: Node, reason: str) -> None:
    """Not for an op that towers itself has added to the step, about which the user can do nothing."""
    if node.op is None:
        return
    files = (Path(frame.filename) for frame in reversed(node.op.source.traceback or ()))
    maker = next((file for file in files if not file.is_relative_to(_TENSORFLOW)), None)
    if maker and not is_towers_file(maker):
        _log(node.type, *line_of(node), reason)


@functools.cache
def _log(kind: str, file: str, line: int, reason: str) -> None:
    logging.warning("XLA cannot compile the %s at %s:%d: %s. The rest is compiled.", kind, file, line, reason)


def _has_kernels(node: Node, device_type: str) -> bool:
    assert node.op is not None
    kernels = xla.kernels(device_type)
    definitions = itertools.chain([node.op.source.node_def], node.op.inner_nodes())
    return all(
        each.op in CALLS or each.op in node.op.replaced or any(accepts(k, each) for k in kernels.get(each.op, ()))
        for each in definitions
    )


def _draws(node: Node) -> bool:
    return node.op is not None and any(map(draws_in_its_own_way, (node.type, *node.op.inner_types())))


def _has_stand_in(node: Node) -> bool:
    assert node.op is not None
    if node.type not in philox.UNDER_XLA or not philox.XLA_PROBE.allows():
        return False
    return node.type in philox.ON_THE_DEVICE or tf.get_static_value(node.op.source.inputs[3]) in _PHILOX_OR_AUTO


def _is_opaque(node: Node) -> bool:
    if node.op is None:
        return False
    tensors = itertools.chain(node.op.source.inputs, node.op.source.outputs)
    return any(tensor.dtype in _OPAQUE for tensor in tensors) or bool(node.op.inner_types())


def _may_compile(node: Node, own: set[Value], device_type: str) -> bool:
    """XLA would drop an assertion."""
    assert node.op is not None
    inputs = node.inputs[-len(node.op.source.inputs) :] if node.op.replaced else node.inputs
    handles = (value for value, item in zip(inputs, node.op.source.inputs, strict=False) if item.dtype == tf.resource)
    is_plain = only_uses_variables(node) and not is_check(node) and not node.op.device
    return is_plain and own.issuperset(handles) and _has_kernels(node, device_type)
