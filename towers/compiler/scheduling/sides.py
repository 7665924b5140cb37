"""Puts each node of an SPMD program on the towers, among the global ops, or on both sides."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from towers.compat.keras.variables import backend_variable
from towers.compiler.ir import spmd
from towers.compiler.ir.effects import written_handles
from towers.compiler.ir.nodes import HOST, TOWER, Node, compute
from towers.compiler.ir.values import Value, VariableHandle, VariableValue

PLAIN_READS = ("ReadVariableOp", "VariableShape")


class Placed(NamedTuple):
    node: Node
    is_on_towers: bool


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Snapshot(Node):
    """Reads a variable for the towers, whose ops know it by this `handle` until it is next written."""

    handle: VariableHandle


def by_side(
    program: spmd.SpmdProgram, variables: Mapping[Value, Any], specs: dict[Value, tf.TensorSpec]
) -> list[Placed]:
    """`variables` are those that the variable mode manages, by handle. New values are added to `specs`."""
    return list(_with_snapshots(_near_their_readers(program, variables, specs), variables))


def _near_their_readers(
    program: spmd.SpmdProgram, variables: Mapping[Value, Any], specs: dict[Value, tf.TensorSpec]
) -> list[Placed]:
    """A cheap node goes to each side that reads its results."""
    needed = {True: {value for value in program.outputs if value.is_local}, False: set(program.outputs)}
    placed: list[Placed] = []
    for node in reversed(program.nodes):
        if isinstance(node, spmd.ShardedNode):
            for value in (value for value in node.outputs if not value.is_local and value in needed[False]):
                placed += reversed(_from_first_tower(value, specs))
            sides = [True]
        elif _runs_anywhere(node, variables):
            sides = [side for side in (True, False) if not needed[side].isdisjoint(node.outputs)]
        else:
            sides = [False]
        for is_on_towers in sides:
            placed.append(Placed(node if is_on_towers or len(sides) == 1 else dataclasses.replace(node), is_on_towers))
            for value in node.inputs:
                needed[is_on_towers or value.is_local].add(value)
    return placed[::-1]


def _runs_anywhere(node: Node, variables: Mapping[Value, Any]) -> bool:
    if node.type in PLAIN_READS:
        return node.inputs[0] in variables
    if isinstance(node, spmd.Collective | spmd.SingleDeviceNode) or node.has_effect or node.place not in (None, TOWER):
        return False
    return not node.handles


def _from_first_tower(value: Value, specs: dict[Value, tf.TensorSpec]) -> list[Placed]:
    """Fetches a global value that only the towers can work out, such as the shape of a tensor of theirs."""
    sent, gathered, spec = Value(is_local=True), Value(), specs[value]
    send, receive = tf.identity, tf.identity
    if spec.dtype == tf.variant:  # TensorFlow cannot concatenate lists.
        send, receive = tf.io.serialize_tensor, lambda text: tf.io.parse_tensor(text, tf.variant)
        spec = tf.TensorSpec([], tf.string)
    specs[sent] = tf.TensorSpec(tf.TensorShape([None]).concatenate(spec.shape), spec.dtype)
    first = compute(value, lambda stacked: receive(tf.gather(stacked, 0)), gathered, place=HOST)
    return [
        Placed(compute(sent, lambda tensor: tf.expand_dims(send(tensor), 0), value, place=HOST), True),
        Placed(spmd.all_gather(gathered, sent), False),
        Placed(first.converted(spmd.SingleDeviceNode), False),
    ]


def _with_snapshots(placed: Sequence[Placed], variables: Mapping[Value, Any]) -> Iterator[Placed]:
    """Adds the snapshots. No node on a tower writes a variable, so one snapshot serves all until the next write."""
    current: dict[Value, Value] = {}
    for node, is_on_towers in placed:
        if not is_on_towers:
            for handle in written_handles(node):
                current.pop(handle, None)
            yield Placed(node, False)
            continue
        for handle in dict.fromkeys(value for value in node.inputs if value in variables and value not in current):
            own = current[handle] = VariableHandle(VariableValue(variables[handle]))
            read = functools.partial(_read, backend_variable(variables[handle]))
            yield Placed(Snapshot(read, (handle,), (own.value,), label="snapshot", handle=own), False)
        yield Placed(node.renamed(current), True)


def _read(variable: tf.Variable, handle: tf.Tensor) -> list[tf.Tensor]:
    return [tf.ensure_shape(tf.raw_ops.ReadVariableOp(resource=handle, dtype=variable.dtype), variable.shape)]
