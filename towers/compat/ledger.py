"""Which variables a model uses, and which of them it trains.

A traced graph holds only handles. Nothing links a handle to its variable, nor that to the Keras variable which knows
its constraint, nor that to the layer which may be frozen. So all three are noted while the model's Python runs.
"""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from towers.compat.hooks import Hook, hooked
from towers.compat.keras.variables import as_known, backend_variable, name_of, remember
from towers.compat.tensorflow.graphs import ConcreteFunction, Function, source_files, trace_again
from towers.compat.tensorflow.split_variables import as_one_variable, table_of_shard
from towers.compat.tensorflow.variables import is_result_of_a_write, is_variable_handle
from towers.compat.versions import KERAS, TENSORFLOW, TF_KERAS
from towers.errors import TowersError

_FEATURE = "Finding a model's variables"
_WRITES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")


def _write_a_variable() -> None:
    with tf.Graph().as_default():
        tf.compat.v1.Variable(0.0, use_resource=True).assign(1.0, read_value=False)


def _read_a_keras_variable() -> None:
    with tf.Graph().as_default():
        tf.convert_to_tensor(keras.Variable(0.0))


def _call_a_tf_keras_layer() -> None:
    with tf.Graph().as_default():
        sys.modules["tf_keras"].layers.Layer()(tf.zeros([1]))


_HANDLE = Hook(
    _FEATURE, TENSORFLOW, "tensorflow.python.ops.resource_variable_ops:BaseResourceVariable.handle", _write_a_variable
)
_KERAS_VALUE = Hook(_FEATURE, KERAS, "keras:Variable.value", _read_a_keras_variable)
_GRAPH_LAYER = Hook(_FEATURE, TF_KERAS, "tf_keras.src.engine.base_layer_v1:Layer.__call__", _call_a_tf_keras_layer)


class Ledger:
    """The variables and layers that the code inside `recording` has used.

    With `for_a_step`, a split table is traced as one variable, so only the step's compiler can make the graph run.
    """

    def __init__(self, for_a_step: bool = True) -> None:
        self._for_a_step = for_a_step
        self._by_handle: dict[int, tf.Variable] = {}
        self._from_keras: dict[int, Any] = {}
        self._layers: dict[int, Any] = {}
        self._outermost: dict[int, Any] = {}
        self._depth = 0
        self._to_replay: list[tuple[Any, ...]] = []
        self._called: list[Any] = []
        self._traced_elsewhere: list[Any] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._require_supported_keras)
            stack.enter_context(self.noting_handles())
            stack.enter_context(_KERAS_VALUE.using(self._on_keras_variable))
            stack.enter_context(hooked(keras.Variable, "assign", self._on_keras_variable))
            stack.enter_context(hooked(keras.Layer, "__call__", self._on_layer))
            stack.enter_context(hooked(Function, "__call__", self._on_function))
            stack.enter_context(hooked(ConcreteFunction, "__call__", self._on_concrete_function))
            if tf_keras := sys.modules.get("tf_keras"):
                stack.enter_context(hooked(tf_keras.layers.Layer, "__call__", self._on_layer))
                stack.enter_context(_GRAPH_LAYER.using(self._on_layer))
            yield
            self._replay()

    @contextlib.contextmanager
    def noting_handles(self) -> Iterator[None]:
        """Records only which variable each handle belongs to, for code that names its trained variables itself."""
        with _HANDLE.using(self._on_handle), as_one_variable() if self._for_a_step else contextlib.nullcontext():
            yield

    def note(self, variables: Iterable[Any]) -> None:
        """Adds variables that are known in another way, such as those that a caller has named."""
        for variable in variables:
            if isinstance(variable, keras.Variable):
                self._from_keras[id(variable)] = variable
            elif hasattr(variable, "handle"):
                self._note_handle(variable.handle, variable)

    def known_owners(self, graph: tf.Graph) -> dict[int, Any]:
        """The variable of each handle that a function's graph captures, by the handle's `id`. Keras's own, if any."""
        self.note(graph.variables)  # Those of a loaded SavedModel, whose Python is gone.
        known = self._known()
        tables = [table for table in map(table_of_shard, graph.external_captures) if table is not None]
        if tables and self._for_a_step:
            raise TowersError(
                f"'{name_of(as_known(tables[0]))}' is split by rows, and is used through a concrete function that was "
                "traced outside this step, where it would not be trained. Call the model, or the tf.function itself."
            )
        return {id(tensor): known[id(tensor)] for tensor in graph.external_captures if id(tensor) in known}

    def owners(self, graph: tf.Graph) -> dict[int, Any]:
        """As `known_owners`, but no variable may be left out."""
        found = self.known_owners(graph)
        for tensor in graph.external_captures:
            if id(tensor) not in found and is_variable_handle(tensor):
                raise TowersError(
                    "The function uses a variable through its bare handle, so towers cannot tell which variable it "
                    "is, or whether to train it. Use the variable itself inside the function, or list it in "
                    "`variables`."
                )
        return found

    def trainable(self, variables: Iterable[Any]) -> list[Any]:
        """Leaves out the frozen ones. A layer that the code called itself decides for all the weights that it holds."""
        layers = self._outermost.values()
        frozen = _handle_ids(weight for layer in layers for weight in layer.weights)
        frozen -= _handle_ids(weight for layer in layers for weight in layer.trainable_weights)
        return [item for item in variables if item.trainable and frozen.isdisjoint(_handle_ids([item]))]

    def require_settings_of(self, variables: Iterable[Any]) -> None:
        """Refuses variables that may be Keras's, whose layers were traced where nothing was recording."""
        library = str(Path(keras.__file__).parent)
        held = {id(weight) for layer in self._outermost.values() for weight in layer.weights}
        unsure = {id(variable) for variable in variables if not isinstance(variable, keras.Variable)} - held
        for function in self._traced_elsewhere:
            hidden = [variable for variable in function.variables if id(variable) in unsure]
            if hidden and any(file.startswith(library) for file in source_files(function.graph)):
                raise TowersError(
                    f"'{name_of(hidden[0])}' is used by an earlier trace of Keras layers, which does not say "
                    "whether it is frozen or constrained. Call the model itself, or pass "
                    "variables=model.trainable_variables."
                )

    @property
    def layers(self) -> list[Any]:
        """The layers whose `trainable` flag matters beyond their variables' own flags."""
        return list(self._layers.values())

    def keras_updates(self, operations: Iterable[tf.Operation]) -> list[tf.Operation]:
        """The writes to Keras layers' state among graph ops. In a `tf.Graph` nothing else would run them."""
        known = self._known()
        return [
            op
            for op in operations
            if op.type in _WRITES
            and isinstance(variable := known.get(id(op.inputs[0])), keras.Variable)
            and not variable.trainable
            and op is not backend_variable(variable).initializer
        ]

    def _known(self) -> dict[int, Any]:
        held = (weight for layer in self._outermost.values() for weight in layer.weights)
        wrappers = [item for item in (*held, *self._from_keras.values()) if isinstance(item, keras.Variable)]
        for wrapper in wrappers:
            remember(wrapper)
        noted = {key: as_known(variable) for key, variable in self._by_handle.items()}
        return noted | {key: wrapper for wrapper in wrappers for key in _handle_ids([wrapper])}

    def _require_supported_keras(self) -> None:
        if self._from_keras or any(isinstance(layer, keras.Layer) for layer in self._layers.values()):
            KERAS.require()

    def _note_handle(self, handle: tf.Tensor, variable: tf.Variable) -> None:
        if id(handle) not in self._by_handle and not is_result_of_a_write(variable):
            self._by_handle[id(handle)] = variable

    def _on_handle(self, get: Any, variable: tf.Variable) -> tf.Tensor:
        self._note_handle(handle := get(variable), variable)
        return handle

    def _on_keras_variable(self, use: Any, variable: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._from_keras[id(variable)] = variable
        return use(variable, *args, **kwargs)

    def _on_layer(self, call: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(layer, "_is_legacy_layer", False):  # tf.layers and slim make one for each call, and own nothing.
            return call(layer, *args, **kwargs)
        if not self._depth:
            self._outermost[id(layer)] = layer
        if not self._depth or not isinstance(layer, keras.Layer):  # Keras 3 hands a layer's flag to its variables.
            self._layers[id(layer)] = layer
        self._depth += 1
        try:
            return call(layer, *args, **kwargs)
        finally:
            self._depth -= 1

    def _on_function(self, call: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        traces = function.experimental_get_tracing_count()
        result = call(function, *args, **kwargs)
        if tf.executing_eagerly() or tf.config.functions_run_eagerly():
            return result
        was_traced_now = function.experimental_get_tracing_count() > traces
        concrete = function.get_concrete_function(*args, **kwargs)
        if not was_traced_now and concrete.variables and concrete not in self._called:
            self._to_replay.append((self._depth, function, concrete, args, kwargs))
        self._called.append(concrete)
        return result

    def _replay(self) -> None:
        """An earlier trace of a `tf.function` runs none of its Python, so that is run again, and its ops dropped.

        It waits for the end of the block, since it leaves the dropped tensors in attributes such as `model.losses`.
        """
        while self._to_replay:
            self._depth, function, concrete, args, kwargs = self._to_replay.pop()
            used: set[int] = set()
            with contextlib.suppress(Exception):  # What worked when it was traced need not work now.
                used = _handle_ids(trace_again(function, args, kwargs).variables)
            if not _handle_ids(concrete.variables) <= used:
                self._traced_elsewhere.append(concrete)
        self._depth = 0

    def _on_concrete_function(self, call: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._traced_elsewhere.append(function)
        return call(function, *args, **kwargs)


def _handle_ids(variables: Iterable[Any]) -> set[int]:
    """A reference variable has no handle, nor has a Keras variable that was made symbolically and never filled."""
    return {id(own.handle) for own in map(backend_variable, variables) if hasattr(own, "handle")}
