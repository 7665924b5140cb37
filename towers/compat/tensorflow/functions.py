"""`tf.function`'s own rules for arguments and its cache of traces, for a caller that runs the traces by itself."""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import tensorflow as tf
from tensorflow.core.function import trace_type
from tensorflow.python.eager import record, tape
from tensorflow.python.eager.polymorphic_function import function_type_utils


def bind(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments as a `tf.function` sees them: with its defaults filled in, and cast to its `input_signature`."""
    bound = function_type_utils.canonicalize_function_inputs(
        args, kwargs, function._function_type, function._default_values
    )
    return bound.args, bound.kwargs


def flat_arguments(concrete: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tf.Tensor]:
    """The tensors that a concrete function takes for arguments from `bind`. A variable gives its handle."""
    kwargs = {function_type_utils.function_type_lib.sanitize_arg_name(name): value for name, value in kwargs.items()}
    return concrete.function_type.unpack_inputs(concrete.function_type.bind(*args, **kwargs))


def captured_at_call_time(concrete: Any) -> list[tf.Tensor]:
    """The present values of the last captures, those that are looked up again in each call."""
    graph = concrete.graph
    return concrete.captured_inputs[len(graph.external_captures) :] if graph.deferred_external_captures else []


def trace_type_of(value: Any) -> Hashable:
    """Equal for two arguments exactly if `tf.function` would serve both by one trace."""
    return trace_type.from_value(value)


def identity_trace_type(value: Any) -> Hashable:
    """The trace type of an argument that is compared by identity."""
    return trace_type.Weakref(weakref.ref(value))


@contextlib.contextmanager
def forgetting_new_traces(function: Any) -> Iterator[None]:
    """After the block, a `tf.function`'s cache is as it was before."""
    cache = function._function_cache
    before = set(cache._primary)
    try:
        yield
    finally:
        for context, function_type in set(cache._primary) - before:
            cache.delete(function_type, context)


def on_taped_gradient(results: Any, inputs: Iterable[Any], refuse: Callable[[], NoReturn]) -> None:
    """Has `refuse` called if a tape takes a gradient through these results of the `inputs`: tensors or variables."""
    if record.could_possibly_record():
        inputs = list(inputs)
        for variable in (item for item in inputs if isinstance(item, tf.Variable) and item.trainable):
            tape.variable_accessed(variable)
        floats = [leaf for leaf in tf.nest.flatten(results) if isinstance(leaf, tf.Tensor) and leaf.dtype.is_floating]
        sources = [getattr(item, "handle", item) for item in inputs]
        record.record_operation("towers", floats, sources, lambda *_: refuse())


def on_gradient(results: Any, refuse: Callable[[], NoReturn]) -> None:
    """Has `refuse` called if a gradient is ever asked of the call op that returned these symbolic results."""
    for op in {leaf.op for leaf in tf.nest.flatten(results, expand_composites=True) if tf.is_symbolic_tensor(leaf)}:
        op._gradient_function = lambda *_: refuse()
