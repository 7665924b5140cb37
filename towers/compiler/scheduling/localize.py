"""The pass that gives a tower its own copy of each variable, so that it reads each once and writes none."""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.keras.variables import backend_variable, is_random_state, name_of
from towers.compat.tensorflow.graphs import temporary_variable, written_inputs
from towers.compat.tensorflow.split_variables import SplitVariable
from towers.compiler.ir.nodes import TOWER, Node, alias, compute, constant, gathers_rows
from towers.compiler.manual.growth import key_of
from towers.compiler.manual.meetings import Tally
from towers.core.averaging import zero_unless
from towers.errors import TowersError

_WRITES = {
    "AssignVariableOp": lambda old, value: value,
    "AssignAddVariableOp": tf.add,
    "AssignSubVariableOp": tf.subtract,
}
_SIGNS = {"AssignAddVariableOp": 1, "AssignSubVariableOp": -1}
_PLAIN_USES = frozenset({"ReadVariableOp", "ResourceGather", "VariableShape", *_WRITES})
_SHAPE_OPS = frozenset({"Shape", "VariableShape"})
_STREAM_STRIDE = 0x9E3779B97F4A7C15 >> 1


def localize(
    nodes: Sequence[Node],
    variables: Sequence[Any],
    *,
    own_streams: bool = True,
    by_value: Collection[int] = (),
    tallies: Mapping[int, Tally] | None = None,
) -> tuple[list[Node], list[int], list[str]]:
    """Returns nodes that take `value/N`, those numbers N, and the names of the states that the nodes give.

    `state/N` is a variable's new value. `added/N` is its change, where it is only added to: that is made in one op,
    so that steps in several threads lose no count. Either is given in the form that the towers add up: a float times
    the shard's size, or else the first shard's value. For the `tallies`, `summed/N` is what the shard's rows add, and
    `state/N`, if there is one, is the rest.
    A variable that is only gathered from has no value, unless it is `by_value`: its rows are taken from `variable/N`,
    where it lives. With `own_streams`, each shard draws other numbers from a generator.
    """
    users: dict[str, list[Node]] = collections.defaultdict(list)
    for node in nodes:
        for name in dict.fromkeys(node.inputs):
            users[name].append(node)
    streams, temporaries, finals, states, reads = [], [], [], [], []
    replaced: dict[Node, Node | None] = {}
    for number, variable in enumerate(variables):
        handle = f"variable/{number}"
        if not users[handle]:
            continue
        if number not in by_value and (lookups := _lookups(handle, backend_variable(variable), users)):
            replaced |= lookups
            continue
        reads.append(number)
        value = f"value/{number}"
        if own_streams and is_random_state(variable):
            streams.append(compute(f"{value}/own", _own_stream, value, "offset"))
            value = f"{value}/own"
        if all(node.type in _PLAIN_USES for node in users[handle]):
            final = _as_values(users[handle], value, replaced)
        else:
            # Branches, loops and rarer ops keep their handle, which is now that of a variable of the tower's own.
            temporaries.append(compute(handle, temporary_variable, value, place=TOWER))
            final = f"{handle}/final"
            finals.append(compute(final, _reader(variable), handle, place=TOWER))
        writes = [node for node in users[handle] if _writes(node, handle)]
        tally = (tallies or {}).get(number)
        only_adds = bool(writes) and all(node.type in _SIGNS for node in writes) and not is_random_state(variable)
        if tally and tally.keeps_old and only_adds:
            states.append(compute(f"summed/{number}", _change(variable, writes), *(node.inputs[1] for node in writes)))
        elif tally:
            rest = value
            if not tally.keeps_old:
                more, rest = _without_sums(nodes, replaced, tally, final)
                finals += more
                states.append(compute(f"state/{number}", _share_of_state(variable), rest, "size", "offset"))
            states.append(compute(f"summed/{number}", _difference(variable), final, rest))
        elif only_adds:
            finals.append(compute(f"{handle}/change", _change(variable, writes), *(node.inputs[1] for node in writes)))
            states.append(compute(f"added/{number}", _share_of_state(variable), f"{handle}/change", "size", "offset"))
        elif writes:
            states.append(compute(f"state/{number}", _share_of_state(variable), final, "size", "offset"))
    body = [new for node in nodes if (new := replaced.get(node, node))]
    return [*streams, *temporaries, *body, *finals, *states], reads, [node.outputs[0] for node in states]


def state_dtype(variable: Any) -> tf.DType:
    dtype = tf.as_dtype(variable.dtype)
    if not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
        raise TowersError(
            f"The function writes '{name_of(variable)}', but the towers' {dtype.name} values cannot be merged. "
            "Return the value as an output, and assign it outside."
        )
    return tf.int64 if not dtype.is_floating else tf.float64 if dtype == tf.float64 else tf.float32


def _writes(node: Node, handle: str) -> bool:
    return node.op is not None and any(node.inputs[position] == handle for position in written_inputs(node.op.source))


def _as_values(uses: Iterable[Node], value: str, replaced: dict[Node, Node | None]) -> str:
    """Turns reads and writes, in program order, into arithmetic on a value. Returns the name of the last value."""
    for node in uses:
        assert node.op is not None
        if node.type in _WRITES:
            replaced[node] = compute(f"{value}'", _WRITES[node.type], value, node.inputs[1])
            value += "'"
        elif node.type == "ResourceGather":
            depth = node.op.attrs["batch_dims"].i
            gather = lambda table, rows, depth=depth: tf.gather(table, rows, batch_dims=depth)  # noqa: E731
            replaced[node] = compute(node.outputs[0], gather, value, node.inputs[1])
        elif node.type == "VariableShape":
            dtype = node.op.source.outputs[0].dtype
            replaced[node] = compute(node.outputs[0], lambda tensor, dtype=dtype: tf.shape(tensor, dtype), value)
        else:
            replaced[node] = alias(node.outputs[0], value)
    return value


def _without_sums(
    nodes: Sequence[Node], replaced: Mapping[Node, Node | None], tally: Tally, final: str
) -> tuple[list[Node], str]:
    """Nodes that compute the value `final` again with zeros for the tally's sums, and the name of their result."""
    prefix, copies = f"{final}/rest/", list[Node]()
    if not tally.summands:
        return [compute(prefix, tf.zeros_like, final)], prefix
    renamed: dict[str, str] = {}
    for node in nodes:
        new = replaced.get(node, node)
        if new is None or new.has_effect or new.exchange:
            continue
        zeros = {
            name: f"{prefix}{key_of(node)}/{name}" for name in new.inputs if (key_of(node), name) in tally.summands
        }
        inputs = tuple(zeros.get(name) or renamed.get(name, name) for name in new.inputs)
        if inputs != new.inputs:
            renamed |= {name: prefix + name for name in new.outputs}
            copies += [compute(zero, tf.zeros_like, name) for name, zero in zeros.items()]
            copies.append(dataclasses.replace(new, inputs=inputs, outputs=tuple(map(renamed.__getitem__, new.outputs))))
    return copies, renamed.get(final, final)


def _lookups(handle: str, table: tf.Variable, users: dict[str, list[Node]]) -> dict[Node, Node | None]:
    """Replacements for the uses of a variable that is only gathered from; nothing for any other variable."""

    def uses() -> Iterator[tuple[Node, str]]:
        for node in users[handle]:
            if node.type == "ReadVariableOp":  # Keras reads the whole table, and gathers from that.
                yield from ((user, node.outputs[0]) for user in users[node.outputs[0]])
            else:
                yield node, handle

    def gather(handle: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        found = tf.raw_ops.ResourceGather(resource=handle, indices=rows, dtype=table.dtype)
        return tf.ensure_shape(found, rows.shape.concatenate(table.shape[1:]))

    replaced: dict[Node, Node | None] = dict.fromkeys(users[handle])
    for node, source in uses():
        if node.op is None or node.inputs.count(source) > 1 or not table.shape.is_fully_defined():
            return {}
        if node.type in _SHAPE_OPS:
            dtype = node.op.source.outputs[0].dtype
            replaced[node] = constant(node.outputs[0], table.shape.as_list(), dtype)
        elif node.inputs[0] == source and gathers_rows(node):
            if isinstance(table, SplitVariable):
                replaced[node] = compute(node.outputs[0], table.look_up, node.inputs[1], place=TOWER)
            else:
                replaced[node] = compute(node.outputs[0], gather, handle, node.inputs[1], place=table.device or TOWER)
        else:
            return {}
    return replaced


def _own_stream(state: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
    """Moves a generator far along for every shard but the first, whose state is the one that is kept."""
    stride = [0] * state.shape.num_elements()
    stride[max(-2, -len(stride))] = _STREAM_STRIDE  # Keras's seed; the high word of TensorFlow's counter.
    return tf.cast(tf.cast(state, tf.int64) + tf.constant(stride, tf.int64) * tf.cast(offset, tf.int64), state.dtype)


def _reader(variable: Any) -> Any:
    dtype, shape = tf.as_dtype(variable.dtype), variable.shape
    return lambda handle: tf.ensure_shape(tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype), shape)


def _change(variable: Any, writes: Sequence[Node]) -> Any:
    dtype, signs = state_dtype(variable), [_SIGNS[node.type] for node in writes]
    return lambda *terms: tf.add_n([sign * tf.cast(term, dtype) for sign, term in zip(signs, terms, strict=True)])


def _difference(variable: Any) -> Any:
    dtype = state_dtype(variable)
    return lambda new, old: tf.cast(new, dtype) - tf.cast(old, dtype)


def _share_of_state(variable: Any) -> Any:
    dtype = state_dtype(variable)

    def share(value: tf.Tensor, size: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        value = tf.cast(value, dtype)
        return value * tf.cast(size, dtype) if dtype.is_floating else zero_unless(tf.equal(offset, 0), value)

    return share
