"""Sharing `get_variable` and slim variables between the calls of a model."""

import contextlib
import contextvars
import functools
import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import variable_scope

from towers.compat.hooks import Hook
from towers.compat.slim.repair import repair_if_imported, slim_is_imported
from towers.compat.versions import TENSORFLOW, TF_KERAS

_PENALTIES = tf.compat.v1.GraphKeys.REGULARIZATION_LOSSES
_recording_penalties = contextvars.ContextVar("recording_penalties", default=False)
# Outside a tf.Graph, TensorFlow keeps the current store and the collections for the whole process.
_one_thread = threading.RLock()


def _hook(library: Any, target: str, make_variable: Callable[[], object]) -> Hook:
    def use() -> None:
        with tf.Graph().as_default():
            make_variable()

    return Hook("Sharing a model's variables between towers", library, target, use)


def _get_variable() -> None:
    tf.compat.v1.get_variable("probe", initializer=0.0)


def _layer_hook(library: Any, module: str) -> Hook:
    def add_weight() -> None:
        importlib.import_module(module).Layer().add_weight("probe", [], initializer=tf.compat.v1.zeros_initializer())

    return _hook(library, f"{module}:Layer.add_weight", add_weight)


_STORE = _hook(TENSORFLOW, "tensorflow.python.ops.variable_scope:_VariableStore.get_variable", _get_variable)
_SCOPE = _hook(TENSORFLOW, "tensorflow.python.ops.variable_scope:VariableScope.get_variable", _get_variable)
_SLIM_LAYER = _layer_hook(TENSORFLOW, "tensorflow.python.keras.legacy_tf_layers.base")
_TF_LAYER = _layer_hook(TF_KERAS, "tf_keras.src.legacy_tf_layers.base")


class VariableStore:
    """Gives every call of a model the variables, and the default layer names, of its first call.

    A `tf.Graph` has a store of its own, which is used. Outside one, the variables are kept here.
    """

    def __init__(self) -> None:
        self._eager = variable_scope.EagerVariableStore()
        self._name_counts: dict[str, int] | None = None
        self._variables: dict[str, tf.Variable] = {}

    @classmethod
    def of_caller(cls) -> "VariableStore | None":
        """A view of the store that the caller is using, if any: a graph's, a template's or an `EagerVariableStore`."""
        store, current = cls(), variable_scope._get_default_variable_store()
        if tf.compat.v1.executing_eagerly_outside_functions():
            if not current._store_eager_variables:
                return None
            store._eager = variable_scope.EagerVariableStore(current)
            store._name_counts = dict(variable_scope.get_variable_scope_store().variable_scopes_count)
        return store

    @property
    def variables(self) -> list[tf.Variable]:
        """The variables asked for inside `scope`, in the order of their first use."""
        return list(self._variables.values())

    @contextlib.contextmanager
    def scope(self, reuse: bool = True) -> Iterator[None]:
        """One call of the model. With `reuse=False`, the caller's own reuse flag applies."""
        repair_if_imported()
        with _one_thread, contextlib.ExitStack() as stack:
            if tf.compat.v1.executing_eagerly_outside_functions():
                stack.enter_context(self._eager.as_default())
            elif tf.inside_function():
                stack.enter_context(tf.variable_creator_scope(_into_the_graphs_collections))
            stack.enter_context(self._same_default_names())
            # tf.map_fn sets a caching device on the process's scope, and leaves it there if its function raises.
            current = tf.compat.v1.get_variable_scope()
            stack.callback(setattr, current, "_caching_device", current.caching_device)
            if reuse:
                stack.enter_context(_reusing())
            stack.enter_context(_STORE.using(self._remember))
            if not _recording_penalties.get():
                stack.enter_context(_each_penalty_once())
            yield

    def _remember(self, get_variable: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        found = get_variable(*args, **kwargs)
        for variable in _parts(found):
            self._variables.setdefault(variable.name, variable)
        return found

    @contextlib.contextmanager
    def _same_default_names(self) -> Iterator[None]:
        scopes = variable_scope.get_variable_scope_store()
        outside, has_own_names = scopes.variable_scopes_count, tf.compat.v1.executing_eagerly_outside_functions()
        if self._name_counts is None:
            self._name_counts = {} if has_own_names else dict(outside)
        scopes.variable_scopes_count = dict(self._name_counts)
        try:
            yield
        finally:
            if not has_own_names:  # A layer that the caller adds to the graph later must not take one of our names.
                for name, count in scopes.variable_scopes_count.items():
                    outside[name] = max(count, outside.get(name, 0))
            scopes.variable_scopes_count = outside


def _into_the_graphs_collections(create: Callable[..., tf.Variable], **kwargs: Any) -> tf.Variable:
    """A function gives a `tf.Graph` its variables, but leaves them out of the trainable and all other collections."""
    variable = create(**kwargs)
    keys = [*(kwargs.get("collections") or ()), *[tf.compat.v1.GraphKeys.TRAINABLE_VARIABLES] * variable.trainable]
    with tf.init_scope():
        for collection in map(tf.compat.v1.get_collection_ref, keys):
            if not any(item is variable for item in collection):
                collection.append(variable)
    return variable


@contextlib.contextmanager
def _reusing() -> Iterator[None]:
    # Re-entering the scope with reuse=AUTO_REUSE would do, but that forgets the names used inside it.
    scope = tf.compat.v1.get_variable_scope()
    before = scope.reuse
    scope._reuse = before or tf.compat.v1.AUTO_REUSE
    try:
        yield
    finally:
        scope._reuse = before


@contextlib.contextmanager
def _each_penalty_once() -> Iterator[None]:
    """Fills the regularization collection with one term for each regularized variable that the block uses.

    Left alone, `get_variable` adds its term only when it makes the variable, and a slim layer on every call.
    """
    collection = tf.compat.v1.get_collection_ref(_PENALTIES)
    outside = list(collection)
    # Outside a tf.Graph the collection is the whole process's, and holds other models' terms.
    is_shared = tf.compat.v1.executing_eagerly_outside_functions()
    earlier = {} if is_shared else {_penalized_variable(term): term for term in outside}
    if is_shared:
        collection.clear()
    seen: set[int] = set()

    def record(make: Callable[..., Any], *args: Any, regularizer: Any = None, **kwargs: Any) -> Any:
        found = make(*args, **kwargs)
        for variable in _parts(found) if regularizer else ():
            if id(variable) not in seen:
                seen.add(id(variable))
                _replace_term(earlier.get(variable.name), variable, regularizer)
        return found

    def record_in_layer(add_weight: Any, layer: Any, *args: Any, regularizer: Any = None, **kwargs: Any) -> Any:
        found = record(add_weight, layer, *args, regularizer=regularizer, **kwargs)
        for variable in _parts(found) if regularizer else ():  # A layer that is kept still has its own `losses`.
            layer._callable_losses.append(functools.partial(regularizer, variable))
        return found

    token = _recording_penalties.set(True)
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_SCOPE.using(record))
            if slim_is_imported():
                stack.enter_context(_SLIM_LAYER.using(record_in_layer))
            if "tf_keras" in sys.modules:
                stack.enter_context(_TF_LAYER.using(record_in_layer))
            yield
    finally:
        _recording_penalties.reset(token)
        if tf.executing_eagerly():
            collection[:] = outside


def _replace_term(earlier: Any, variable: tf.Variable, regularizer: Callable[..., Any]) -> None:
    collection = tf.compat.v1.get_collection_ref(_PENALTIES)
    collection[:] = [term for term in collection if term is not earlier]
    with tf.name_scope("Regularizer"):
        term = regularizer(variable)
    if term is not None:
        collection.append(term)


def _penalized_variable(term: Any) -> str | None:
    """The name of the one variable that a graph's regularization term is computed from."""
    pending, seen, names = [getattr(term, "_master_tensor", term).op], set(), set()
    while pending:
        op = pending.pop()
        if op.type in ("VarHandleOp", "VariableV2"):
            names.add(op.outputs[0].name)
        elif op not in seen:
            seen.add(op)
            pending.extend(tensor.op for tensor in op.inputs)
    return names.pop() if len(names) == 1 else None


def _parts(found: Any) -> list[tf.Variable]:
    """The variables in what a getter returned: a partitioned variable has several, a custom getter's tensor none."""
    return [part for part in getattr(found, "_variable_list", [found]) if isinstance(part, tf.Variable)]
