"""Orders a step's assertions: no arithmetic waits for one, and no variable is written before all have passed.

Nodes have no control inputs. So each check gives a token, and what must wait gets an input through a `gate`, which
reads the tokens.
"""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from towers.compiler.ir.effects import is_check, written_handles
from towers.compiler.ir.nodes import TOWER, Node, alias, compute
from towers.compiler.ir.spmd import AllReduce, ManualNode, ShardedNode, SpmdProgram, all_reduce
from towers.compiler.ir.values import Value


def with_tokens(nodes: Sequence[Node]) -> tuple[list[Node], list[Value]]:
    """A manual region's nodes with a token for each check, and those tokens. One exists once its check has passed."""
    checks = {node: _with_token(node) for node in nodes if is_check(node)}
    tokens = [token for check, *_ in checks.values() for token in check.outputs[:1]]
    return [new for node in nodes for new in checks.get(node, [node])], tokens


def gate(output: Value, source: Value, tokens: Sequence[Value], place: str | None = None) -> Node:
    return compute(output, _once_passed, source, *tokens, place=place, label="after_checks")


def with_writes_after_assertions(program: SpmdProgram) -> SpmdProgram:
    """Gates each write on the checks before it. A tower's token is a zero, all-reduced with its other results."""
    nodes, specs, tokens = list[Node](), dict(program.specs), list[Value]()
    for node in program.nodes:
        if isinstance(node, ManualNode) or not is_check(node):
            nodes += _gated(node, tokens) if tokens and written_handles(node) else [node]
            tokens += node.outputs if isinstance(node, AllReduce) and node.is_checked else ()
            continue
        check, *others = _with_token(node)
        nodes += [check, *others]
        if isinstance(node, ShardedNode):
            zero, total = Value(is_local=True), Value()
            passed = compute(zero, lambda token: _once_passed(tf.zeros([]), token), check.outputs[0], place=TOWER)
            nodes += [passed.converted(ShardedNode), all_reduce(total, zero)]
            specs |= dict.fromkeys((zero, total), tf.TensorSpec([]))
            tokens.append(total)
        else:
            tokens += [value for value in check.outputs if not value.is_local][:1]
    return dataclasses.replace(program, nodes=nodes, specs=specs)


def _with_token(node: Node) -> list[Node]:
    """The check with a token as its output. If it passed its input on, an alias now does that without waiting."""
    token = Value(is_local=isinstance(node, ShardedNode))
    if node.type == "CheckNumerics":
        passed_on = alias(node.outputs[0], node.inputs[0]).converted(ShardedNode if token.is_local else Node)
        return [dataclasses.replace(node, outputs=(token,)), passed_on]
    if node.op is None or node.type != "Assert":
        return [node]
    summarize = node.op.attrs["summarize"].i

    def build(condition: tf.Tensor, *data: tf.Tensor) -> list[tf.Tensor]:
        return [_once_passed(condition, tf.raw_ops.Assert(condition=condition, data=list(data), summarize=summarize))]

    return [dataclasses.replace(node, build=build, outputs=(token,))]


def _gated(write: Node, tokens: Sequence[Value]) -> list[Node]:
    """The write, with a gate before its first global input that is not a handle."""
    assert write.op is not None
    if not isinstance(write, ManualNode):  # A manual node writes only a tower's temporary copy of a variable.
        for at, (value, tensor) in enumerate(zip(write.inputs, write.op.source.inputs, strict=True)):
            if tensor.dtype != tf.resource and not value.is_local:
                inputs = (*write.inputs[:at], Value(), *write.inputs[at + 1 :])
                return [gate(inputs[at], value, tokens), dataclasses.replace(write, inputs=inputs)]
    return [write]


def _once_passed(tensor: tf.Tensor, *tokens: tf.Tensor | tf.Operation) -> tf.Tensor:
    with tf.control_dependencies(tokens):
        return tf.identity(tensor)
