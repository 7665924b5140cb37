"""The whole batch's gradients, in the form in which they are reduced: flat buckets and joined rows, by name."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from towers.compat.keras.variables import backend_variable
from towers.compiler.ir.nodes import Values
from towers.compiler.scheduling.buckets import unpack_all
from towers.compiler.scheduling.tower_program import Layout, home_of, number_in
from towers.core.averaging import Gradient, sum_duplicate_rows, widened


class Summed(NamedTuple):
    """`factor` turns the tensors into the gradients to apply: it undoes the loss scale, and clips. `None` is 1."""

    tensors: Values
    factor: tf.Tensor | None

    def unpacked(self, layout: Layout, at_home: bool = True) -> dict[int, Gradient]:
        """The gradients, by the number of their variable."""
        scaled = {}
        for bucket in layout.gradients:
            with tf.device(bucket.home if at_home else ""):
                scaled[bucket.name] = self._scaled(bucket.name)
        items = unpack_all(layout.gradients, scaled, at_home)
        gradients: dict[int, Gradient] = {}
        for name, total in items.items():
            variable = layout.variables[number_in(name)]
            with tf.device(home_of(variable) if at_home else ""):
                gradients[number_in(name)] = tf.cast(total, variable.dtype)  # Half precision is summed in float32.
        for number in layout.sparse:
            (values, indices), variable = _sparse_names(number), layout.variables[number]
            with tf.device(home_of(variable)):
                shape = tf.constant(tf.TensorShape(variable.shape).as_list(), tf.int64)
                gradients[number] = tf.IndexedSlices(self._scaled(values), self.tensors[indices], shape)
        return gradients | {number: self.tensors[f"largest/{number}"][0] for number in layout.ranges}

    def overflows(self, layout: Layout) -> list[tf.Tensor]:
        """For each float16 variable, whether its gradient, which is finite in float32, is too large for that type."""
        numbers = [number for number in layout.dense if layout.variables[number].dtype == tf.float16]
        gradients = self.unpacked(layout) if numbers else {}
        return [tf.reduce_any(tf.math.is_inf(gradients[number])) for number in numbers]

    def _scaled(self, name: str) -> tf.Tensor:
        tensor = self.tensors[name]
        return tensor if self.factor is None else tensor * tf.cast(self.factor, tensor.dtype)


def gradient_specs(layout: Layout) -> dict[str, tf.TensorSpec]:
    specs = {bucket.name: bucket.spec for bucket in layout.gradients}
    for number in layout.sparse:
        (values, indices), table = _sparse_names(number), layout.variables[number]
        specs |= {
            values: tf.TensorSpec([None, *table.shape[1:]], table.dtype),
            indices: tf.TensorSpec([None], tf.int64),
        }
    for number in layout.ranges:
        variable = layout.variables[number]
        specs[f"largest/{number}"] = tf.TensorSpec([1, *variable.shape], variable.dtype)
    return specs


def merge_joined(layout: Layout, rows: Mapping[str, tf.Tensor]) -> Values:
    """Joined rows, with one left for each index of a sparse gradient, and one for each float8 range."""
    merged = dict(rows)
    for values, indices in map(_sparse_names, layout.sparse):
        with tf.device(layout.rows[values]):
            unique = sum_duplicate_rows(rows[values], rows[indices], None)
        merged |= {values: unique.values, indices: unique.indices}
    for name in (f"largest/{number}" for number in layout.ranges):
        with tf.device(layout.rows[name]):
            merged[name] = tf.reduce_max(rows[name], 0, keepdims=True)
    return merged


def norm_of(tensors: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """The global norm, in float64. Each tensor is reduced where it is."""
    halves = []
    for name, tensor in tensors.items():
        if not name.endswith("/indices") and not name.startswith("largest/"):
            with tf.device(tensor.device):
                halves.append(tf.cast(tf.nn.l2_loss(widened(tensor)), tf.float64))
    return tf.sqrt(2 * tf.add_n(halves or [tf.constant(0, tf.float64)]))


def _sparse_names(number: int) -> tuple[str, str]:
    return f"gradient/{number}/values", f"gradient/{number}/indices"


@dataclasses.dataclass(frozen=True, eq=False)
class Pairs:
    """Makes the `(gradient, variable)` pairs of the variables that were asked for."""

    layout: Layout
    variables: Sequence[Any]

    def of(self, summed: Summed) -> list[tuple[Gradient | None, Any]]:
        by_number = summed.unpacked(self.layout)
        found = {id(backend_variable(self.layout.variables[number])): item for number, item in by_number.items()}
        return [(found.get(id(backend_variable(variable))), variable) for variable in self.variables]
