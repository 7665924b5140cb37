"""Hooks that tell a listener where ops run: eagerly, in a `tf.function` and in a `Session`.

TensorFlow's own placement log is written from C++, once per kernel, and says nothing of scopes.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction
from tensorflow.python.framework import op_callbacks

from towers.compat.tensorflow import sightings
from towers.compat.tensorflow.sightings import Scope, Sighting

Listener = Callable[[Sighting], None]


@dataclasses.dataclass(frozen=True)
class _Watcher:
    ran: Listener
    planned: Listener | None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.watchers: list[_Watcher] = []
        self.scopes: list[Scope] = []


_thread = _Thread()
_lock = threading.Lock()
_originals: dict[str, Any] = {}
_active: list[_Watcher] = []


@contextlib.contextmanager
def watch(ran: Listener, planned: Listener | None = None) -> Iterator[None]:
    """Reports this thread's ops: to `ran` once they have run, and to `planned` before, where they are in a graph."""
    watcher, eager = _Watcher(ran, planned), tf.executing_eagerly()

    def on_op(op: str, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None) -> None:
        if eager and graph is None and (sighting := sightings.eager_op(op, inputs, attrs, outputs, _scopes())):
            ran(sighting)
        elif not eager and graph is not None and planned:
            planned(sightings.graph_op(outputs[0].op if outputs else graph.get_operation_by_name(op_name), ()))

    with contextlib.ExitStack() as stack:
        stack.enter_context(_hooks(watcher))
        if eager and not _thread.watchers and context.context().device_name:
            _thread.scopes.append(Scope(context.context().device_name, ""))
            stack.callback(_thread.scopes.pop)
        _thread.watchers.append(watcher)
        stack.callback(_thread.watchers.pop)
        op_callbacks.add_op_callback(on_op)
        stack.callback(op_callbacks.remove_op_callback, on_op)
        yield


@contextlib.contextmanager
def _hooks(watcher: _Watcher) -> Iterator[None]:
    """Keeps the methods replaced for as long as any thread is watching."""
    hooks = [
        (context._EagerDeviceContext, "__enter__", _enter_scope),
        (context._EagerDeviceContext, "__exit__", _exit_scope),
        (AtomicFunction, "call_flat", _call_function),
        (tf.compat.v1.Session.__base__, "run", _run_session),
    ]
    with _lock:
        for owner, name, hook in () if _active else hooks:
            _originals[name] = getattr(owner, name)
            setattr(owner, name, hook)
        _active.append(watcher)
    try:
        yield
    finally:
        with _lock:
            _active.remove(watcher)
            for owner, name, _ in () if _active else hooks:
                setattr(owner, name, _originals[name])


def _scopes() -> tuple[Scope, ...]:
    return tuple(_thread.scopes)


def _enter_scope(scope: Any) -> None:
    _originals["__enter__"](scope)
    if _thread.watchers:
        _thread.scopes.append(Scope(scope._device_name or "", sightings.calling_line()))


def _exit_scope(scope: Any, *error: Any) -> None:
    if _thread.watchers and _thread.scopes:
        _thread.scopes.pop()
    _originals["__exit__"](scope, *error)


def _call_function(function: AtomicFunction, *inputs: Any) -> Any:
    def call() -> Any:
        return _originals["call_flat"](function, *inputs)

    if not _thread.watchers:
        return call()
    for planned in [watcher.planned for watcher in _thread.watchers if watcher.planned]:
        for op in sightings.pinned_ops(function):
            planned(sightings.graph_op(op, _scopes()))
    if not tf.executing_eagerly():
        return call()
    outputs, found = sightings.function_call(function, inputs, call, _scopes())
    _report(found)
    return outputs


def _run_session(
    session: Any, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None
) -> Any:
    if not _thread.watchers:
        return _originals["run"](session, fetches, feed_dict, options, run_metadata)
    tracing = tf.compat.v1.RunOptions(output_partition_graphs=True)
    tracing.MergeFrom(options or tf.compat.v1.RunOptions())
    metadata = run_metadata or tf.compat.v1.RunMetadata()
    result = _originals["run"](session, fetches, feed_dict, tracing, metadata)
    _report(sightings.partitions(metadata.partition_graphs, session.graph))
    return result


def _report(found: list[Sighting]) -> None:
    for watcher in _thread.watchers:
        for sighting in found:
            watcher.ran(sighting)
