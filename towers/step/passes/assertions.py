"""The pass that makes a write to a variable wait for the assertions before it, so that a failed one stops it."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from towers.step.rows.sharding import Part, is_part
from towers.step.tracing.effects import written_handles
from towers.step.tracing.nodes import HOST, Node, compute


def with_writes_after_assertions(nodes: Sequence[Node]) -> Iterator[Node]:
    """Nodes have no control inputs, so the write gets one of its values through a node that does wait."""
    passed: list[str] = []
    for number, node in enumerate(nodes):
        if node.op is None or isinstance(node, Part):
            yield node
        elif node.type == "Assert":
            passed.append(f"passed/{number}")
            yield dataclasses.replace(node, build=_passing(node), outputs=(passed[-1],))
        elif written_handles(node) and passed and (position := _first_value(node)) is not None:
            gated = f"checked/{number}"
            yield compute(gated, _once_passed, node.inputs[position], *passed)
            yield dataclasses.replace(node, inputs=(*node.inputs[:position], gated, *node.inputs[position + 1 :]))
        else:
            if node.place == HOST and node.outputs and "Assert" in node.op.inner_types():
                passed.append(node.outputs[0])
            yield node


def _first_value(node: Node) -> int | None:
    assert node.op is not None
    pairs = enumerate(zip(node.inputs, node.op.source.inputs, strict=True))
    return next((at for at, (name, tensor) in pairs if tensor.dtype != tf.resource and not is_part(name)), None)


def _passing(node: Node) -> Callable[..., list[tf.Tensor]]:
    assert node.op is not None
    summarize = node.op.attrs["summarize"].i

    def build(condition: tf.Tensor, *data: tf.Tensor) -> list[tf.Tensor]:
        with tf.control_dependencies([tf.raw_ops.Assert(condition=condition, data=list(data), summarize=summarize)]):
            return [tf.identity(condition)]

    return build


def _once_passed(value: tf.Tensor, *passed: tf.Tensor) -> tf.Tensor:
    with tf.control_dependencies(passed):
        return tf.identity(value)
