"""Functions that run the first parts of a step by themselves, and so change nothing."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.tensorflow.graphs import leave_results_in_place
from towers.compat.tensorflow.handles import eager_function
from towers.step.graph.step import Program


class _WithoutReduction(Program):
    def _reduce(self, towers: Any, *_: Any) -> Any:
        return towers


def towers_only(program: Program, tensors: Sequence[tf.Tensor]) -> Callable[[], Any]:
    """Hands out the variables, and runs the forward and backward passes."""
    fields = {field.name: getattr(program, field.name) for field in dataclasses.fields(program)}
    return until_update(_WithoutReduction(**fields), tensors)


def until_update(program: Program, tensors: Sequence[tf.Tensor]) -> Callable[[], Any]:
    """Also reduces the gradients."""

    def compute(*tensors: tf.Tensor) -> Any:
        computed = program.compute(*tensors)
        leave_results_in_place()
        return computed

    function = eager_function(compute, [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors])
    return lambda: function(tensors)
