"""Gives `==` and `!=` the meaning that they have in an eager program's functions, also under a `tf.Graph`.

There TensorFlow compares tensors by identity. `tf.recompute_grad` then loses the test that makes it wait for the
backward pass, and saves nothing.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from towers.compat.hooks import hooked


@contextlib.contextmanager
def comparing_by_element() -> Iterator[None]:
    with (
        hooked(tf.Tensor, "__eq__", functools.partial(_compare, tf.raw_ops.Equal)),
        hooked(tf.Tensor, "__ne__", functools.partial(_compare, tf.raw_ops.NotEqual)),
    ):
        yield


def _compare(op: Any, original: Any, tensor: Any, other: Any) -> Any:
    if other is None or not tf.is_symbolic_tensor(tensor) or not tensor.graph.building_function:
        return original(tensor, other)
    return op(x=tensor, y=other, incompatible_shape_error=False)
