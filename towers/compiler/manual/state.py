"""Turns a manual region's writes to variables into results, which are all-reduced and then written once."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.keras.variables import is_random_state, name_of
from towers.compat.tensorflow.graphs import temporary_variable
from towers.compiler.functionalize import can_functionalize, functionalize, users_of
from towers.compiler.ir.effects import written_handles
from towers.compiler.ir.inlining import node_of
from towers.compiler.ir.nodes import TOWER, Node, compute
from towers.compiler.ir.spmd import Collective
from towers.compiler.ir.values import SHARD_OFFSET, SHARD_SIZE, Value
from towers.compiler.manual.analysis.merging import SummedState
from towers.compiler.manual.returns import Key, Kind, ResultKey
from towers.compiler.manual.trace import ShardTrace
from towers.core.averaging import zero_unless
from towers.errors import TowersError

_SIGNS = {"AssignAddVariableOp": 1, "AssignSubVariableOp": -1}
_STREAM_STRIDE = 0x9E3779B97F4A7C15 >> 1


def with_state_as_results(trace: ShardTrace, summed: Mapping[int, SummedState]) -> ShardTrace:
    """Each tower reads a written variable once, and works on its own copy. Its `sums` gain what is to be written.

    A variable that is only added to gives its change, and not its new value, so that steps in several threads lose
    no count.
    """
    users, before, after = users_of(trace.nodes), list[Node](), list[Node]()
    replaced: dict[Node, Node] = {}
    temporaries: dict[Value, Value] = {}
    results: dict[ResultKey, Value] = {}

    def result(key: Key, function: Callable[..., tf.Tensor], *inputs: Value) -> None:
        after.append(compute(results.setdefault(key, Value()), function, *inputs, label=key.kind.name.lower()))

    for number, (handle, variable) in enumerate(trace.variables.items()):
        if handle not in trace.read_ops or not users[handle]:
            continue
        before.append(node_of(trace.read_ops[handle], [handle]))
        if is_random_state(variable):
            before.append(compute(Value(), _own_stream, before[-1].outputs[0], SHARD_OFFSET, label="own_stream"))
        old = before[-1].outputs[0]
        if can_functionalize(users[handle]):
            replacements, new = functionalize(users[handle], old)
            replaced |= replacements
        else:
            before.append(compute(temporaries.setdefault(handle, Value()), temporary_variable, old, place=TOWER))
            after.append(node_of(trace.read_ops[handle], [temporaries[handle]]))
            new = after[-1].outputs[0]
        if not (writes := [node for node in users[handle] if handle in written_handles(node)]):
            continue

        dtype, state = _state_dtype(variable), summed.get(number)
        if (
            all(node.type in _SIGNS for node in writes)
            and not is_random_state(variable)
            and (not state or state.keeps_old)
        ):
            after.append(compute(change := Value(), _change(dtype, writes), *(node.inputs[1] for node in writes)))
            if state:
                results[Key(Kind.SUMMED_CHANGE, number)] = change
            else:
                result(Key(Kind.AVERAGED_CHANGE, number), _for_averaging(dtype), change, SHARD_SIZE, SHARD_OFFSET)
            continue
        rest = old if state else new
        if state and not state.keeps_old:
            copies, rest = _without_sums(trace.nodes, replaced, state, new)
            after += copies
        if not (state and state.keeps_old):
            result(Key(Kind.AVERAGED_VALUE, number), _for_averaging(dtype), rest, SHARD_SIZE, SHARD_OFFSET)
        if state:
            result(Key(Kind.SUMMED_CHANGE, number), _difference(dtype), new, rest)

    variables = list(trace.variables.values())
    shapes = {key: variables[key.number] for key in results if isinstance(key, Key)}
    specs: dict[ResultKey, tf.TensorSpec] = {
        key: tf.TensorSpec(variable.shape, _state_dtype(variable)) for key, variable in shapes.items()
    }
    body = [replaced.get(node, node).renamed(temporaries) for node in trace.nodes]
    return dataclasses.replace(
        trace, nodes=[*before, *body, *after], sums=trace.sums | results, result_specs={**trace.result_specs, **specs}
    )


def _state_dtype(variable: Any) -> tf.DType:
    dtype = tf.as_dtype(variable.dtype)
    if not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
        raise TowersError(
            f"The function writes '{name_of(variable)}', but the towers' {dtype.name} values cannot be merged. "
            "Return the value as an output, and assign it outside."
        )
    return tf.int64 if not dtype.is_floating else tf.float64 if dtype == tf.float64 else tf.float32


def _without_sums(
    nodes: Sequence[Node], replaced: Mapping[Node, Node], state: SummedState, new: Value
) -> tuple[list[Node], Value]:
    """Nodes that compute the value `new` again with zeros for its sums over examples, and their result."""
    if not state.summands:
        return [compute(zero := Value(), tf.zeros_like, new)], zero
    copies, changed = list[Node](), dict[Value, Value]()
    for traced in nodes:
        node, name = replaced.get(traced, traced), traced.op.source.name if traced.op else ""
        if node.has_effect or isinstance(node, Collective):
            continue
        zeros = {
            at: compute(Value(), tf.zeros_like, v) for at, v in enumerate(node.inputs) if (name, at) in state.summands
        }
        inputs = tuple(zeros[at].outputs[0] if at in zeros else changed.get(v, v) for at, v in enumerate(node.inputs))
        if inputs != node.inputs:
            changed |= {value: Value() for value in node.outputs}
            copies += [
                *zeros.values(),
                dataclasses.replace(node, inputs=inputs, outputs=tuple(changed[v] for v in node.outputs)),
            ]
    return copies, changed.get(new, new)


def _own_stream(state: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
    """Moves a random generator far along for every shard but the first, whose state is the one that is kept."""
    stride = [0] * state.shape.num_elements()
    stride[max(-2, -len(stride))] = _STREAM_STRIDE  # Keras's seed; the high word of TensorFlow's counter.
    return tf.cast(tf.cast(state, tf.int64) + tf.constant(stride, tf.int64) * tf.cast(offset, tf.int64), state.dtype)


def _change(dtype: tf.DType, writes: Sequence[Node]) -> Callable[..., tf.Tensor]:
    signs = [_SIGNS[node.type] for node in writes]
    return lambda *terms: tf.add_n([sign * tf.cast(term, dtype) for sign, term in zip(signs, terms, strict=True)])


def _difference(dtype: tf.DType) -> Callable[..., tf.Tensor]:
    return lambda new, old: tf.cast(new, dtype) - tf.cast(old, dtype)


def _for_averaging(dtype: tf.DType) -> Callable[..., tf.Tensor]:
    """A float is weighted by the shard's size. Of an integer, the sum is to be the first shard's value."""

    def weighted(value: tf.Tensor, size: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        value = tf.cast(value, dtype)
        return value * tf.cast(size, dtype) if dtype.is_floating else zero_unless(tf.equal(offset, 0), value)

    return weighted
