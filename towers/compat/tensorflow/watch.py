"""Hooks that tell a listener where ops run: eagerly, in a `tf.function` and in a `Session`.

TensorFlow's own placement log is written from C++, once per kernel, and says nothing of scopes.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import op_callbacks

from towers.compat.hooks import Hook, hooked
from towers.compat.tensorflow import placed_ops
from towers.compat.tensorflow.placed_ops import PlacedOp, Scope
from towers.compat.versions import TENSORFLOW

Listener = Callable[[PlacedOp], None]


def _open_a_device_scope() -> None:
    with context.eager_mode(), tf.device("/cpu:0"):
        pass


def _call_a_function() -> None:
    with context.eager_mode():
        tf.function(lambda: tf.zeros([]), autograph=False).get_concrete_function()()


_FEATURE, _EAGER = "Watching where ops run", "tensorflow.python.eager"
_ENTER = Hook(_FEATURE, TENSORFLOW, f"{_EAGER}.context:_EagerDeviceContext.__enter__", _open_a_device_scope)
_EXIT = Hook(_FEATURE, TENSORFLOW, f"{_EAGER}.context:_EagerDeviceContext.__exit__", _open_a_device_scope)
_CALL = Hook(
    _FEATURE, TENSORFLOW, f"{_EAGER}.polymorphic_function.atomic_function:AtomicFunction.call_flat", _call_a_function
)


@dataclasses.dataclass(frozen=True)
class _Watcher:
    ran: Listener
    planned: Listener | None


@dataclasses.dataclass(frozen=True)
class _Watch:
    """What the nested `watch` blocks of one thread share, since TensorFlow hands over a placed graph only once."""

    watchers: list[_Watcher] = dataclasses.field(default_factory=list)
    scopes: list[Scope] = dataclasses.field(default_factory=list)

    def enter_scope(self, enter: Any, scope: Any) -> None:
        enter(scope)
        self.scopes.append(Scope(scope._device_name or "", placed_ops.calling_line()))

    def exit_scope(self, leave: Any, scope: Any, *error: Any) -> None:
        del self.scopes[-1:]
        leave(scope, *error)

    def call_function(self, call: Any, function: Any, *inputs: Any) -> Any:
        scopes = tuple(self.scopes)
        for planned in [watcher.planned for watcher in self.watchers if watcher.planned]:
            for op in placed_ops.pinned_ops(function):
                planned(placed_ops.graph_op(op, scopes))
        if not tf.executing_eagerly():
            return call(function, *inputs)
        outputs, found = placed_ops.function_call(function, inputs, lambda: call(function, *inputs), scopes)
        self._report(found)
        return outputs

    def run_session(
        self, run: Any, session: Any, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None
    ) -> Any:
        tracing = tf.compat.v1.RunOptions(output_partition_graphs=True)
        tracing.MergeFrom(options or tf.compat.v1.RunOptions())
        metadata = run_metadata or tf.compat.v1.RunMetadata()
        result = run(session, fetches, feed_dict, tracing, metadata)
        self._report(placed_ops.partitions(metadata.partition_graphs, session.graph))
        return result

    def _report(self, found: list[PlacedOp]) -> None:
        for watcher in self.watchers:
            for placed in found:
                watcher.ran(placed)


_current: contextvars.ContextVar[_Watch | None] = contextvars.ContextVar("watch", default=None)


@contextlib.contextmanager
def watch(ran: Listener, planned: Listener | None = None) -> Iterator[None]:
    """Reports this thread's ops: to `ran` once they have run, and to `planned` before, where they are in a graph."""
    eager = tf.executing_eagerly()

    def on_op(op: str, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None) -> None:
        if eager and graph is None:
            if placed := placed_ops.eager_op(op, inputs, attrs, outputs, tuple(shared.scopes)):
                ran(placed)
        elif not eager and graph is not None and planned:
            planned(placed_ops.graph_op(outputs[0].op if outputs else graph.get_operation_by_name(op_name), ()))

    with contextlib.ExitStack() as stack:
        shared = _current.get() or stack.enter_context(_outermost_watch())
        shared.watchers.append(_Watcher(ran, planned))
        stack.callback(shared.watchers.pop)
        op_callbacks.add_op_callback(on_op)
        stack.callback(op_callbacks.remove_op_callback, on_op)
        yield


@contextlib.contextmanager
def _outermost_watch() -> Iterator[_Watch]:
    TENSORFLOW.require()
    shared = _Watch()
    if tf.executing_eagerly() and context.context().device_name:
        shared.scopes.append(Scope(context.context().device_name, ""))
    with contextlib.ExitStack() as stack:
        stack.callback(_current.reset, _current.set(shared))
        stack.enter_context(_ENTER.using(shared.enter_scope))
        stack.enter_context(_EXIT.using(shared.exit_scope))
        stack.enter_context(_CALL.using(shared.call_function))
        stack.enter_context(hooked(tf.compat.v1.Session, "run", shared.run_session))
        yield shared
