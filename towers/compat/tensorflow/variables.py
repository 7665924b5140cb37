"""What TensorFlow and Keras do not tell about their variables."""

import contextlib
import contextvars
import gc
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.ops import resource_variable_ops

from towers.compat.hooks import wrapped

_device_is_chosen = contextvars.ContextVar("device_is_chosen", default=False)
_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def device_is_chosen() -> bool:
    """Whether the variable now being made has a device that no pin may change."""
    return _device_is_chosen.get()


@contextlib.contextmanager
def keeping_device(scope: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
    """Enters a device scope that holds for the variables made inside it, whatever pin is around it."""
    token = _device_is_chosen.set(True)
    try:
        with scope:
            yield
    finally:
        _device_is_chosen.reset(token)


def slots_keep_their_device() -> contextlib.AbstractContextManager[None]:
    """Marks optimizer slots as placed. Their colocation is invisible to a variable creator."""
    return wrapped(
        tf.distribute.get_strategy().extended,
        "colocate_vars_with",
        lambda colocate, variable: keeping_device(colocate(variable)),
    )


def is_colocating() -> bool:
    """Whether new graph ops take their device from another op."""
    return bool(tf.compat.v1.get_default_graph()._colocation_stack)


def backend_variable(variable: Any) -> tf.Variable:
    """The `tf.Variable` behind a Keras variable, or the variable itself."""
    return variable._value if isinstance(variable, keras.Variable) else variable


def hidden_variable(initial_value: Callable[[], tf.Tensor], name: str, device: str) -> tf.Variable:
    """A variable of our own, which no pin moves and no collection, Saver or initializer sees."""
    with tf.init_scope(), tf.name_scope("towers/"), tf.device(None), keeping_device(tf.device(device)):
        return tf.compat.v1.Variable(initial_value(), name=name, trainable=False, collections=[], use_resource=True)


def owners(handles: Iterable[tf.Tensor]) -> dict[int, Any]:
    """The variable of each handle, by the handle's `id`: the Keras variable where there is one.

    Nothing links a handle to its variable, nor that to the Keras variable which alone knows whether it is
    trainable and what constrains it. So new handles cost a look through the live objects, about 0.1 s.
    """
    wanted = [id(handle) for handle in handles]
    if not all(key in _owners for key in wanted):
        objects = gc.get_objects()
        kinds = {kind for kind in set(map(type, objects)) if _is_variable_class(kind)}
        for variable in [item for item in objects if type(item) in kinds]:
            is_keras = isinstance(variable, keras.Variable)
            handle = getattr(getattr(variable, "_value", None) if is_keras else variable, "_handle", None)
            if handle is not None and (is_keras or id(handle) not in _owners):
                _owners[id(handle)] = variable
    return {key: variable for key in wanted if (variable := _owners.get(key)) is not None}


def _is_variable_class(kind: type) -> bool:
    bases = type.mro(kind)  # issubclass would run every class's own hooks.
    is_view = kind is resource_variable_ops._UnreadVariable
    return keras.Variable in bases or (resource_variable_ops.BaseResourceVariable in bases and not is_view)


def name_of(variable: Any) -> str:
    """The name by which a user knows a variable."""
    return variable.path if isinstance(variable, keras.Variable) else variable.name.removesuffix(":0")


def is_random_state(variable: Any) -> bool:
    """Whether this is the state of a Keras `SeedGenerator` or of a `tf.random.Generator`."""
    last_part = backend_variable(variable).name.rpartition("/")[2]
    return tf.as_dtype(variable.dtype).is_integer and last_part.startswith(("seed_generator_state", "StateVar"))


@contextlib.contextmanager
def statistics_written_only_if(condition: tf.Tensor) -> Iterator[None]:
    """Inside the block, a write to a non-trainable float variable changes nothing unless `condition` holds."""

    def guard(unchanged: Any) -> Any:
        def write(original: Any, variable: tf.Variable, value: Any, *args: Any, **kwargs: Any) -> Any:
            if variable.dtype.is_floating and not variable.trainable:
                value = tf.convert_to_tensor(value, variable.dtype)
                value = tf.where(condition, value, unchanged(variable))
            return original(variable, value, *args, **kwargs)

        return write

    def zero(variable: tf.Variable) -> tf.Tensor:
        return tf.zeros([], variable.dtype)

    with contextlib.ExitStack() as stack:
        for kind in (resource_variable_ops.BaseResourceVariable, resource_variable_ops.ResourceVariable):
            for name, unchanged in {"assign": tf.convert_to_tensor, "assign_add": zero, "assign_sub": zero}.items():
                stack.enter_context(wrapped(kind, name, guard(unchanged)))
        yield


def keras_updates(operations: Iterable[tf.Operation]) -> list[tf.Operation]:
    """The writes to Keras layers' state among graph ops. In a `tf.Graph` nothing else would run them."""
    writes = [op for op in operations if op.type in ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")]
    variables = owners(op.inputs[0] for op in writes)
    return [
        op
        for op in writes
        if isinstance(variable := variables.get(id(op.inputs[0])), keras.Variable)
        and not variable.trainable
        and op is not backend_variable(variable).initializer
    ]
