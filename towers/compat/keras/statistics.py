"""Undoes what a forward pass wrote to its model's statistics, once its gradient has turned out not to be finite."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from towers.compat.keras.variables import backend_variable
from towers.compat.tensorflow.graphs import written_inputs


class Statistics:
    """The float variables that are not trained, as they are at this point of the function that is being traced."""

    def __init__(self, variables: Iterable[Any]) -> None:
        self._graph = tf.compat.v1.get_default_graph()
        own = (backend_variable(variable) for variable in variables if not variable.trainable)
        floats = [variable for variable in own if variable.dtype.is_floating]
        self._before = {id(self._graph.capture(item.handle)): (item, item.read_value()) for item in floats}

    def restore_unless(self, is_finite: tf.Tensor) -> None:
        users = (op for op in self._graph.get_operations() if any(id(item) in self._before for item in op.inputs))
        handles = dict.fromkeys(id(op.inputs[position]) for op in users for position in sorted(written_inputs(op)))
        written = [self._before[handle] for handle in handles if handle in self._before]

        def restore() -> None:
            for variable, value in written:
                variable.assign(value)

        if written:
            tf.cond(is_finite, lambda: None, restore)
