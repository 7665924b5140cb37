"""The passes over assertions. No arithmetic waits for one, and no variable is written before all have passed.

Nodes have no control inputs. So a check gives a token, and what must wait gets a value through a node that does.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from towers.compiler.ir.effects import is_check, written_handles
from towers.compiler.ir.nodes import TOWER, Node, alias, compute
from towers.compiler.manual.collectives import SUM
from towers.compiler.sharding.partitioning import Part, ShardedScope, is_part


def with_tokens(nodes: Sequence[Node]) -> tuple[list[Node], list[str]]:
    """A tower's nodes, and the names of the values that are there only once its checks have passed."""
    rewritten, tokens = list[Node](), list[str]()
    for number, node in enumerate(nodes):
        if is_check(node):
            check, *others = _aside(node, f"passed/{number}")
            rewritten += [check, *others]
            tokens += check.outputs[:1]
        else:
            rewritten.append(node)
    return rewritten, tokens


def gate(output: str, source: str, tokens: Sequence[str], place: str | None = None) -> Node:
    return compute(output, _once_passed, source, *tokens, place=place)


def with_writes_after_assertions(scope: ShardedScope) -> ShardedScope:
    """For a whole batch's nodes. The token of a check on the towers is summed with their other results."""
    nodes, specs, passed = list[Node](), dict(scope.specs), list[str]()
    for number, node in enumerate(scope.nodes):
        token = f"passed/{number}"
        if is_check(node) and isinstance(node, Part):
            check, *others = _aside(node, f"{token}@own")
            zero = Part(_zero_once_passed, check.outputs[:1], (f"{token}@added",), place=TOWER)
            nodes += [check, *others, zero, dataclasses.replace(alias(token, zero.outputs[0]), exchange=SUM)]
            specs |= dict.fromkeys((token, *zero.outputs), tf.TensorSpec([]))
            passed.append(token)
        elif is_check(node):
            check, *others = _aside(node, token)
            nodes += [check, *others]
            passed += [name for name in check.outputs if not is_part(name)][:1]
        elif passed and written_handles(node) and (position := _first_value(node)) is not None:
            inputs = (*node.inputs[:position], f"checked/{number}", *node.inputs[position + 1 :])
            nodes += [gate(inputs[position], node.inputs[position], passed), dataclasses.replace(node, inputs=inputs)]
        else:
            nodes.append(node)
    return dataclasses.replace(scope, nodes=nodes, specs=specs)


def _aside(node: Node, token: str) -> Iterator[Node]:
    """The check, with an output; and where it would hand its input on, a node that does so without waiting."""
    if node.type == "Assert":
        yield dataclasses.replace(node, build=_passing(node), outputs=(token,))
    elif node.type == "CheckNumerics":
        yield dataclasses.replace(node, outputs=(token,))
        same = alias(node.outputs[0], node.inputs[0])
        yield Part(lambda size, value: [value], same.inputs, same.outputs) if isinstance(node, Part) else same
    else:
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


def _zero_once_passed(size: int | None, token: tf.Tensor) -> list[tf.Tensor]:
    return [_once_passed(tf.zeros([]), token)]


def _once_passed(value: tf.Tensor, *passed: tf.Tensor) -> tf.Tensor:
    with tf.control_dependencies(passed):
        return tf.identity(value)
