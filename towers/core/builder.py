"""Replicates a model across devices, in the caller's own graph."""

import contextlib
import dataclasses
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from towers.compat.ledger import Ledger
from towers.compat.slim.variable_store import VariableStore
from towers.compat.tensorflow.graphs import with_callers_autograph
from towers.compat.tensorflow.variables import statistics_written_only_if
from towers.compat.versions import TENSORFLOW
from towers.core.context import TowerContext, inside
from towers.core.pinning import Pin, device_list, summaries_on_host
from towers.core.splitting import Count, Span, as_leaf, global_batch, has_batch_dimension
from towers.errors import TowersError

_KEYS = tf.compat.v1.GraphKeys
_FROM_EVERY_TOWER = (_KEYS.LOSSES, _KEYS.UPDATE_OPS)
_FROM_FIRST_TOWER = (_KEYS.REGULARIZATION_LOSSES, _KEYS.SUMMARIES)
_stores: weakref.WeakKeyDictionary[Callable[..., Any], VariableStore] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True, eq=False)
class Tower:
    """One copy of the model.

    `scope` is its name scope, with the closing slash that keeps `tower_1/` from matching `tower_10/`.
    `size` is its number of examples. `update_ops` are the ops that a Session must run for its moving statistics.
    """

    index: int
    device: str
    scope: str
    size: Count
    outputs: Any
    update_ops: list[Any]


def build_towers(
    fn: Callable[..., Any], inputs: Any, devices: Any, *, variable_device: Any = "/cpu:0", scope: str = "tower"
) -> list[Tower]:
    """Splits the tuple `inputs`, and calls `fn(*shard)` on each device, with shared and pinned variables."""
    TENSORFLOW.require()
    if not isinstance(inputs, tuple | list):
        raise TowersError(f"inputs must be a tuple of fn's arguments, not a {type(inputs).__name__}. Write (inputs,).")
    if not re.fullmatch(r"[A-Za-z0-9.][\w.\-/]*", scope, re.ASCII):
        raise TowersError(f"'{scope}' cannot name a TensorFlow scope. Use letters, digits, '_', '-' and '.'.")
    names = device_list(devices, "devices")
    pin = Pin(device_list(variable_device, "variable_device"))
    store = _store_for(fn)
    leaves = [as_leaf(leaf) for leaf in tf.nest.flatten(inputs)]
    with tf.device(str(names[0].host)):
        batch = global_batch([leaf for leaf in leaves if has_batch_dimension(leaf)])
        spans = batch.shards(len(names))
        shards = [[span.take(leaf) if has_batch_dimension(leaf) else leaf for leaf in leaves] for span in spans]

    towers = []
    with _separate_collections() as collections:
        for index, (name, span, shard) in enumerate(zip(names, spans, shards, strict=True)):
            with (
                _on_device(str(name)),
                tf.name_scope(f"{scope}_{index}") as name_scope,
                collections() as update_ops,
                pin.scope(),
                store.scope(reuse=index > 0),
                _as_tower(index, len(names), span, batch),
            ):
                outputs = with_callers_autograph(fn)(*tf.nest.pack_sequence_as(inputs, shard))
            towers.append(Tower(index, str(name), name_scope, span.size, outputs, update_ops))
    return towers


def _store_for(fn: Callable[..., Any]) -> VariableStore:
    """The caller's variable store, or else one that lasts as long as `fn`, so that an eager loop can train."""
    if store := VariableStore.of_caller():
        return store
    try:
        return _stores.setdefault(getattr(fn, "__self__", fn), VariableStore())
    except TypeError:  # It cannot be hashed or weakly referenced.
        return VariableStore()


def _is_in_graph() -> bool:
    return not tf.executing_eagerly() and not tf.inside_function()


@contextlib.contextmanager
def _on_device(device: str) -> Iterator[None]:
    # The outer of two device scopes is asked last.
    with tf.compat.v1.device(summaries_on_host) if _is_in_graph() else contextlib.nullcontext(), tf.device(device):
        yield


@contextlib.contextmanager
def _as_tower(index: int, count: int, span: Span, batch: Span) -> Iterator[None]:
    def refuse_new_weights(create: Callable[..., tf.Variable], **kwargs: Any) -> tf.Variable:
        variable = create(**kwargs)
        if variable.trainable:
            raise TowersError(
                f"Tower {index} made a new trainable variable, '{variable.name}', so the towers do not share it. "
                "Create the model once, outside the tower's function, or get its variables with get_variable."
            )
        return variable

    numbers = [tf.convert_to_tensor(number, tf.int32) for number in (index, span.size, span.offset, batch.size)]
    with contextlib.ExitStack() as stack:
        stack.enter_context(inside(TowerContext(count, *numbers)))
        if index > 0:
            stack.enter_context(tf.variable_creator_scope(refuse_new_weights))
            stack.enter_context(tf.summary.record_if(False))
        if tf.is_tensor(span.size) or span.size == 0:  # Batch norm's statistics of an empty shard are NaN.
            stack.enter_context(statistics_written_only_if(numbers[1] > 0))
        yield


@contextlib.contextmanager
def _separate_collections() -> Iterator[Callable[[], contextlib.AbstractContextManager[list[Any]]]]:
    """Yields a scope for each tower, in which the graph's collections hold nothing of the other towers."""
    live = {key: tf.compat.v1.get_collection_ref(key) for key in _FROM_EVERY_TOWER + _FROM_FIRST_TOWER}
    before = {key: list(items) for key, items in live.items()}
    after: list[dict[str, list[Any]]] = []

    @contextlib.contextmanager
    def tower_scope() -> Iterator[list[Any]]:
        for key, items in live.items():
            items[:] = before[key]
        graph, update_ops = tf.compat.v1.get_default_graph(), list[Any]()
        if not _is_in_graph():
            yield update_ops
        else:
            first_op, ledger = len(graph.get_operations()), Ledger(for_a_step=False)
            with ledger.recording():
                yield update_ops
            live[_KEYS.UPDATE_OPS] += ledger.keras_updates(graph.get_operations()[first_op:])
            update_ops += live[_KEYS.UPDATE_OPS][len(before[_KEYS.UPDATE_OPS]) :]
        after.append({key: list(items) for key, items in live.items()})

    try:
        yield tower_scope
    finally:
        towers = [] if tf.executing_eagerly() else after  # Eager code has no graph whose end would empty them.
        for key in _FROM_EVERY_TOWER:
            live[key][:] = before[key] + [item for tower in towers for item in tower[key][len(before[key]) :]]
        for key in _FROM_FIRST_TOWER:
            live[key][:] = towers[0][key] if towers else before[key]
