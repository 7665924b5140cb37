"""A tower as a list of nodes in program order, which the passes rewrite and `emit` turns back into ops."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.tensorflow.graphs import OpRecord
from towers.compiler.ir.shard_sums import SHARD_SUM
from towers.devices.names import parse_device

MARKER_ATTRIBUTE = "_towers_exchange"
TOWER, HOST = "tower", "host"
Values = dict[str, Any]
"""Tensors, or plain numbers, under the names that nodes read and write."""

_ALIASES = frozenset({"Identity", "IdentityN", "StopGradient"})
CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
LOOPS = frozenset({"While", "StatelessWhile"})
READS = frozenset({"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"})
PYTHON_OPS = frozenset({"EagerPyFunc", "PyFunc", "PyFuncStateless"})


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One step of a tower: `outputs = build(*inputs)`, over named values.

    A node with no `place` is pure arithmetic, which may be compiled. Any other runs by itself: on the
    `TOWER`, on its `HOST`, or on a named device. An `exchange` involves all towers, and has no `build` of its own.
    """

    build: Callable[..., Sequence[tf.Tensor]]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    op: OpRecord | None = None
    place: str | None = None
    has_effect: bool = False
    exchange: str | None = None

    @property
    def type(self) -> str:
        return self.op.type if self.op else ""

    @property
    def is_alias(self) -> bool:
        return self.build is _same

    @property
    def is_constant(self) -> bool:
        return self.type == "Const" or not (self.op or self.inputs or self.exchange)


def compute(output: str, function: Callable[..., tf.Tensor], *inputs: str, place: str | None = None) -> Node:
    """A node with one output."""
    return Node(lambda *values: [function(*values)], inputs, (output,), place=place)


def constant(output: str, value: Any, dtype: tf.DType | None = None) -> Node:
    return compute(output, lambda: tf.constant(value, dtype))


def alias(output: str, source: str) -> Node:
    return Node(_same, (source,), (output,))


def _same(value: tf.Tensor) -> list[tf.Tensor]:
    return [value]


def argument_names(graph: tf.Graph) -> list[str]:
    """Names for the inputs of a function that is read by itself."""
    return [f"argument/{position}" for position in range(len(graph.inputs))]


def read_function(
    graph: tf.Graph, inputs: Sequence[str], prefix: str = "", opens_xla: bool = False
) -> tuple[list[Node], list[str]]:
    """The nodes of a function's graph whose arguments have these names, and the names of its results."""
    arguments = dict(zip((tensor.name for tensor in graph.inputs), inputs, strict=True))
    nodes, name_of = read_graph(graph, arguments, prefix, opens_xla)
    return nodes, [name_of(tensor) for tensor in graph.outputs]


def read_graph(
    graph: tf.Graph, inputs: Mapping[str, str], prefix: str = "", opens_xla: bool = False
) -> tuple[list[Node], Callable[..., str]]:
    """The nodes of a traced graph, and a function that gives a tensor's name among them.

    `inputs` names the graph's placeholders. Identities are dropped, and calls of plain functions are opened
    up, so that the passes see what is inside. With `opens_xla`, so are those of compiled ones.

    The passes give meaning to names such as `value/0`, so none of the graph's own is kept. An op is known by its
    type and its number among the ops of that type, which is the same in a trace for another size of batch.
    """
    names, nodes, operations = dict(inputs), [], graph.get_operations()
    numbers: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
    ids = {op: f"{prefix}op/{op.type}.{next(numbers[op.type])}" for op in operations}

    def name_of(tensor: tf.Tensor) -> str:
        return names.get(tensor.name) or f"{ids[tensor.op]}:{tensor.value_index}"

    for op in _in_order(operations):
        if op.type == "NoOp" or (op.type == "Placeholder" and op.outputs[0].name in names):
            continue
        record, sources = OpRecord.of(op), tuple(map(name_of, op.inputs))
        if op.type in _ALIASES and not record.device:
            names.update(zip((tensor.name for tensor in op.outputs), sources, strict=True))
        elif op.type in CALLS and not _stays_closed(record, opens_xla):
            inner, results = read_function(record.function_graphs("f")[0], sources, f"{ids[op]}/", opens_xla)
            nodes += inner
            names.update(zip((tensor.name for tensor in op.outputs), results, strict=True))
        else:
            nodes.append(_node(record, sources, tuple(map(name_of, op.outputs))))
            if op.type in LOOPS:  # A loop hands its handles on, and their later uses are uses of the variable.
                passed = zip(op.outputs, sources, strict=True)
                names.update((tensor.name, source) for tensor, source in passed if tensor.dtype == tf.resource)
    return nodes, name_of


def as_ops(node: Node, specs: Sequence[tf.TensorSpec]) -> list[Node]:
    """A node that a pass has made, as the ops that it builds for inputs of these specs."""

    def build(*inputs: tf.Tensor) -> Sequence[tf.Tensor]:
        with tf.device(node.op.device if node.op else ""):
            return node.build(*inputs)

    with tf.device(None):
        graph = tf.function(build, autograph=False).get_concrete_function(*specs).graph
    nodes, results = read_function(graph, node.inputs, f"{node.outputs[0] if node.outputs else id(node)}/")
    # A loop's result for a handle is its input, under whose name all later nodes already know the variable.
    names = {result: output for result, output in zip(results, node.outputs, strict=True) if result not in node.inputs}

    def renamed(old: Sequence[str]) -> tuple[str, ...]:
        return tuple(names.get(name, name) for name in old)

    return [dataclasses.replace(n, inputs=renamed(n.inputs), outputs=renamed(n.outputs)) for n in nodes]


def _in_order(operations: list[tf.Operation]) -> Iterator[tf.Operation]:
    """Program order, except that a loop's gradient gives the loop inputs that were made after it."""
    done: set[tf.Operation] = set()
    pending = operations[::-1]
    while pending:
        op = pending[-1]
        if missing := [tensor.op for tensor in op.inputs if tensor.op not in done]:
            pending += missing
        elif pending.pop() not in done:
            done.add(op)
            yield op


def _stays_closed(op: OpRecord, opens_xla: bool) -> bool:
    if op.device or SHARD_SUM in op.attrs:
        return True
    if not ("_XlaMustCompile" in op.attrs and op.attrs["_XlaMustCompile"].b):
        return False
    return not opens_xla or any(kind.startswith("Xla") for kind in op.inner_types())


def _node(op: OpRecord, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> Node:
    if MARKER_ATTRIBUTE in op.attrs:
        return Node(op.copy, inputs, outputs, op, TOWER, exchange=op.attrs[MARKER_ATTRIBUTE].s.decode())
    is_stateful = op.source.op_def.is_stateful
    return Node(op.copy, inputs, outputs, op, _place(op, is_stateful), is_stateful and op.type not in READS)


def _place(op: OpRecord, is_stateful: bool) -> str | None:
    dtypes = {tensor.dtype for tensor in itertools.chain(op.source.inputs, op.source.outputs)}
    if op.device:
        return op.device
    if tf.string in dtypes or op.type in PYTHON_OPS or op.type.startswith("LookupTable") or _only_reports(op):
        return HOST
    return TOWER if is_stateful or dtypes & {tf.resource, tf.variant} else None


def _only_reports(op: OpRecord) -> bool:
    """Whether this is the branch around an assertion or a summary."""
    return op.type == "If" and all(tensor.dtype == tf.bool for tensor in op.source.outputs)


def gathers_rows(node: Node) -> bool:
    if node.op is None or node.type not in ("GatherV2", "ResourceGather") or node.op.attrs["batch_dims"].i:
        return False
    return node.type == "ResourceGather" or bool(tf.get_static_value(node.op.source.inputs[2]) == 0)


def prune(nodes: Sequence[Node], results: Iterable[str]) -> list[Node]:
    """The nodes that have an effect, or lead to one or to a result."""
    return ancestors(nodes, results, with_effects=True)


def ancestors(nodes: Sequence[Node], results: Iterable[str], with_effects: bool = False) -> list[Node]:
    """The nodes that lead to a result."""
    needed, kept = set(results), []
    for node in reversed(nodes):
        if (with_effects and node.has_effect) or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def outside(nodes: Sequence[Node]) -> list[str]:
    """What the nodes read that none of them makes."""
    made = {name for node in nodes for name in node.outputs}
    return list(dict.fromkeys(name for node in nodes for name in node.inputs if name not in made))


def emit(nodes: Iterable[Node], values: MutableMapping[str, Any], device: str = "") -> None:
    """Adds the nodes' ops to the current graph, as the tower on `device`, and their outputs to `values`."""
    places = {None: device, TOWER: device, HOST: str(parse_device(device).host)}
    for place, run in itertools.groupby(nodes, key=lambda node: node.place):
        with tf.device(device), tf.device(places.get(place, place)):
            for node in run:
                outputs = node.build(*(_as_tensor(values[name]) for name in node.inputs))
                values.update(zip(node.outputs, outputs, strict=True))


def _as_tensor(value: Any) -> tf.Tensor:
    """A number becomes a constant where it is used, which saves sending it there."""
    return value if isinstance(value, tf.Tensor) else tf.constant(value)
