"""Reads an op's device, and the scopes around it, from TensorFlow's private records."""

import contextlib
import dataclasses
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction

from towers.compat.tensorflow.registry import GraphDef, NodeDef, find_op

_LIBRARY_FILES = (str(Path(tf.__file__).parent), str(Path(__file__).parents[1]), contextlib.__file__)
_PLUMBING = {
    *("_Arg", "_Retval", "_DeviceArg", "_DeviceRetval", "_Send", "_Recv", "_HostSend", "_HostRecv", "NoOp"),
    *("Switch", "_SwitchN", "Merge", "Enter", "Exit", "NextIteration", "LoopCond", "ControlTrigger"),
}


@dataclasses.dataclass(frozen=True)
class Scope:
    """A `tf.device` block: its argument, and where it is, if that is known, as `at model.py:12`."""

    device: str
    source: str


@dataclasses.dataclass(frozen=True)
class PlacedOp:
    """An op, with its device in `node.device`, and the scopes around it from the outermost in."""

    node: NodeDef
    scopes: tuple[Scope, ...]


# TensorFlow hands over a function's placed graphs only on the call that places them.
_placed: weakref.WeakKeyDictionary[tf.Graph, dict[tuple[str, ...], list[PlacedOp]]] = weakref.WeakKeyDictionary()


def calling_line() -> str:
    """The innermost line of the user's code that is running."""
    frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    return _users_line("at", frames)


def eager_op(op: str, inputs: Any, attrs: Any, outputs: Any, scopes: tuple[Scope, ...]) -> PlacedOp | None:
    """An op that has just run. None for a function, which has no single device."""
    definition = find_op(op)
    if definition is None:
        return None
    handles = [tensor for tensor in tf.nest.flatten(inputs) if getattr(tensor, "dtype", None) is tf.resource]
    node = NodeDef(name=op, op=op, device=_device_of([*handles, *(outputs or ())]))
    values = dict(zip(attrs[::2], attrs[1::2], strict=True)) if attrs else {}
    for attr in definition.attr:
        if attr.type == "type" and values.get(attr.name):
            node.attr[attr.name].type = tf.as_dtype(values[attr.name]).as_datatype_enum
    return PlacedOp(node, scopes)


def graph_op(op: tf.Operation, outer: tuple[Scope, ...]) -> PlacedOp:
    """An op in a graph, on the device that it asks for."""
    return PlacedOp(op.node_def, outer + _graph_scopes(op))


def pinned_ops(function: AtomicFunction) -> Iterator[tf.Operation]:
    """The ops that name a device, in a function and those that it calls. XLA ignores such names."""
    if not _is_compiled(function):
        yield from _pinned(function.graph)


def function_call(
    function: AtomicFunction, inputs: Sequence[Any], call: Callable[[], Any], scopes: tuple[Scope, ...]
) -> tuple[Any, list[PlacedOp]]:
    """Makes the call, and returns its outputs and the ops that the runtime's optimizer left to run."""
    with _collecting_graphs() as collected:
        outputs = call()
    known = _placed.setdefault(function.graph, {})
    key = (context.context().device_name, *(getattr(tensor, "device", "") for tensor in inputs))
    if collected:
        known[key] = partitions(collected, function.graph)
    if key not in known:
        node = NodeDef(name=function.graph.name, op="XlaLaunch", device=_device_of(outputs or ()))
        return outputs, [PlacedOp(node, scopes)]
    return outputs, [PlacedOp(found.node, scopes + found.scopes) for found in known[key]]


def partitions(placed: Iterable[GraphDef], source: tf.Graph) -> list[PlacedOp]:
    """The nodes of placed graphs, each with the scopes of the op in `source` that it came from."""
    scopes = {op.name: _graph_scopes(op) for op in _pinned(source)}
    own = {op.name for op in source.get_operations()}
    found = []
    for node in (node for graph in placed for node in graph.node if node.op not in _PLUMBING):
        # An inlined op is named after the call in `source`, then any further calls, then itself.
        path = node.name.split("/")
        depths = range(len(path), 0, -1)
        call = next((name for depth in depths if (name := "/".join(path[:depth])) in own), "")
        tails = () if call == node.name else ("/".join(path[depth:]) for depth in reversed(depths))
        inner = next((scopes[name] for name in tails if name in scopes), ())
        types = {name: value for name, value in node.attr.items() if value.HasField("type")}
        small = NodeDef(name=node.name, op=node.op, device=node.device, attr=types)
        found.append(PlacedOp(small, scopes.get(call, ()) + inner))
    return found


@contextlib.contextmanager
def _collecting_graphs() -> Iterator[list[GraphDef]]:
    runtime, collected = context.context(), list[GraphDef]()
    options = runtime.function_call_options
    config = tf.compat.v1.ConfigProto.FromString(options.config_proto_serialized)
    # A config of its own gets the function placed again, even if it has run before.
    config.experimental.session_metadata.name = "towers"
    runtime.function_call_options = context.FunctionCallOptions(options.executor_type, config)
    runtime.enable_graph_collection()
    runtime.export_run_metadata()  # Drops the graphs that a failed call or tf.summary.trace_on left uncollected.
    try:
        yield collected
        for function in runtime.export_run_metadata().function_graphs:
            collected.extend(function.partition_graphs)
    finally:
        runtime.disable_graph_collection()
        runtime.function_call_options = options


def _pinned(graph: tf.Graph) -> Iterator[tf.Operation]:
    functions = (function for function in graph._functions.values() if isinstance(function, AtomicFunction))
    bodies = [function.graph for function in functions if not _is_compiled(function)]
    return (op for body in (*bodies, graph) for op in body.get_operations() if op.device)


def _is_compiled(function: AtomicFunction) -> bool:
    attr = function.cached_definition.attr
    return "_XlaMustCompile" in attr and attr["_XlaMustCompile"].b


def _graph_scopes(op: tf.Operation) -> tuple[Scope, ...]:
    if not op.device:
        return ()
    entries = reversed(op._device_assignments)
    scopes = [Scope(str(entry.obj), _users_line("at", [(entry.filename, entry.lineno)])) for entry in entries]
    if not scopes:  # It was loaded with its device.
        return (Scope(op.device, ""),)
    # In a tf.function TensorFlow records its own line for a scope, so the op's line has to do.
    frames = ((frame.filename, frame.lineno) for frame in reversed(op.traceback))
    return (*scopes[:-1], Scope(op.device, scopes[-1].source or _users_line("around", frames)))


def _users_line(preposition: str, frames: Iterable[tuple[str | None, int | None]]) -> str:
    for file, line in frames:
        if file and not file.startswith(_LIBRARY_FILES) and "__autograph_generated" not in file:
            return f"{preposition} {Path(file).name}:{line}"
    return ""


def _device_of(tensors: Sequence[Any]) -> str:
    return tensors[0].device if tensors else context.context().device_name
