"""Where TensorFlow makes its variables, and when it writes them."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import handle_data_util, resource_variable_ops

from towers.compat.hooks import hooked
from towers.compat.tensorflow.split_variables import split_like

_device_is_chosen = contextvars.ContextVar("device_is_chosen", default=False)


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
    """Marks optimizer slots as placed. Their colocation is invisible to a variable creator, and lost in a trace."""

    @contextlib.contextmanager
    def with_its_variable(colocate: Any, strategy: Any, variable: tf.Variable) -> Iterator[None]:
        is_lifted = tf.inside_function() and tf.compat.v1.executing_eagerly_outside_functions()
        with (
            keeping_device(colocate(strategy, variable)),
            tf.device(variable.device if is_lifted else ""),
            split_like(variable),
        ):
            yield

    return hooked(type(tf.distribute.get_strategy().extended), "colocate_vars_with", with_its_variable)


def is_colocating() -> bool:
    """Whether new graph ops take their device from another op."""
    return bool(tf.compat.v1.get_default_graph()._colocation_stack)


def hidden_variable(initial_value: Callable[[], tf.Tensor], name: str, device: str) -> tf.Variable:
    """A variable of our own, which no pin moves and no collection, Saver or initializer sees."""
    with tf.init_scope(), tf.name_scope("towers/"), tf.device(None), keeping_device(tf.device(device)):
        return tf.compat.v1.Variable(initial_value(), name=name, trainable=False, collections=[], use_resource=True)


def is_result_of_a_write(variable: tf.Variable) -> bool:
    """`assign` returns a second variable with the same handle."""
    return isinstance(variable, resource_variable_ops._UnreadVariable)


def is_variable_handle(tensor: tf.Tensor) -> bool:
    """Tells a variable from the other resources, such as tables, queues, iterators and summary writers."""
    if tensor.dtype != tf.resource:
        return False
    if not tf.is_symbolic_tensor(tensor):
        return len(getattr(tensor._handle_data, "shape_and_type", ())) == 1 or "tensorflow::Var" in repr(tensor)
    if tensor.op.type == "Placeholder":
        return len(handle_data_util.get_resource_handle_data(tensor).shape_and_type) == 1
    return tensor.op.type == "VarHandleOp"


def held_by(handle: tf.Tensor) -> tf.TensorSpec | None:
    """What the variable of this handle holds, or `None` for any other tensor."""
    if handle.dtype != tf.resource:
        return None
    data = handle_data_util.get_resource_handle_data(handle) if tf.is_symbolic_tensor(handle) else handle._handle_data
    held = getattr(data, "shape_and_type", [])
    return tf.TensorSpec(tf.TensorShape(held[0].shape), held[0].dtype) if len(held) == 1 else None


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
        for name, unchanged in {"assign": tf.convert_to_tensor, "assign_add": zero, "assign_sub": zero}.items():
            stack.enter_context(hooked(resource_variable_ops.ResourceVariable, name, guard(unchanged)))
        yield
