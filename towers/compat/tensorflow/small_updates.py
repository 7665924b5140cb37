"""Keeps the update of small variables on a CPU out of the thread pool.

The Adam kernel overrates its own cost, and hands even a 64x64 variable to the pool, which takes several times as long
as the arithmetic. Only `MapDefun` can keep the ops of one part of a graph to one thread each.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.hooks import Probe
from towers.compat.tensorflow.graphs import eager_mode, temporary_variable
from towers.compat.versions import TENSORFLOW

_SMALL = 1 << 18
"""A variable of up to this many elements is not worth several threads."""


def are_small(variables: Iterable[Any]) -> bool:
    sizes = (tf.TensorShape(variable.shape).num_elements() for variable in variables)
    return all(size is not None and size <= _SMALL for size in sizes)


def call_unless(condition: tf.Tensor, function: Any, arguments: Sequence[tf.Tensor]) -> tf.Tensor:
    """Calls a concrete function, which must return its first argument, unless `condition` holds.

    It maps the function over a batch of one element, or of none. It returns `condition`, computed from the mapped
    result, so that whatever reads it depends on the call.
    The function's variables must be on the current device, which must be a CPU. XLA cannot compile the call.
    """
    first, *others = arguments
    (done,) = _mapped(function, first[None][tf.cast(condition, tf.int32) :], others)
    return tf.equal(tf.size(done), 0)


def call_once(function: Any) -> list[tf.Tensor]:
    """As `call_unless`, for a function that takes a float and returns it before its results."""
    return [tf.squeeze(result, 0) for result in _mapped(function, tf.zeros([1]), [])[1:]]


def _mapped(function: Any, elements: tf.Tensor, others: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    results = tf.raw_ops.MapDefun(
        arguments=[elements],
        captured_inputs=[*others, *function.captured_inputs],
        output_types=[output.dtype for output in function.outputs],
        output_shapes=[output.shape for output in function.outputs],
        f=function,
        max_intra_op_parallelism=1,
    )
    temporary_variable(results[0])  # TensorFlow takes MapDefun for pure, and would prune it if nothing read it.
    return results


def _writes_once_and_in_order() -> bool:
    def add(amount: tf.Tensor) -> tf.Tensor:
        variable.assign_add(amount)
        return amount

    def twice(condition: tf.Tensor) -> tf.Tensor:
        call_unless(condition, inner, [tf.constant(1.0)])
        between = variable.read_value()
        call_unless(condition, inner, [tf.constant(2.0)])
        return between

    with eager_mode(), tf.device("/cpu:0"):
        variable = tf.Variable(0.0)
        inner = tf.function(add, autograph=False).get_concrete_function(tf.TensorSpec([]))
        outer = tf.function(twice, autograph=False).get_concrete_function(tf.TensorSpec([], tf.bool))
        return [(outer(tf.constant(skips)).numpy(), variable.numpy()) for skips in (False, True)] == [(1, 3), (3, 3)]


PROBE = Probe("The single-threaded update", TENSORFLOW, _writes_once_and_in_order)
