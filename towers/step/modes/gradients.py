"""The towers' summed gradients, and the one division that makes them the batch's."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from towers.core.averaging import Gradient, sum_duplicate_rows
from towers.step.passes.order import Layout, home_of, number_in
from towers.step.passes.packing import unpack_all
from towers.step.tracing.exchange import GATHER, combine


class Summed(NamedTuple):
    """Flat buckets and sparse rows, by name, which `factor` turns into the gradients to apply. `None` is 1."""

    tensors: dict[str, tf.Tensor]
    factor: tf.Tensor | None

    def unpacked(self, layout: Layout, at_home: bool = True) -> dict[int, Gradient]:
        """The gradients, by the number of their variable."""
        scaled = {}
        for bucket in layout.gradients:
            with tf.device(bucket.home if at_home else ""):
                scaled[bucket.name] = self._scaled(bucket.name)
        items = unpack_all(layout.gradients, scaled, at_home)
        gradients: dict[int, Gradient] = {number_in(name): gradient for name, gradient in items.items()}
        for number in layout.sparse:
            name, variable = f"gradient/{number}", layout.variables[number]
            if f"{name}/values" in self.tensors:
                with tf.device(home_of(variable)):
                    shape = tf.constant(list(variable.shape), tf.int64)
                    gradients[number] = tf.IndexedSlices(
                        self._scaled(f"{name}/values"), self.tensors[f"{name}/indices"], shape
                    )
        return gradients

    def _scaled(self, name: str) -> tf.Tensor:
        tensor = self.tensors[name]
        return tensor if self.factor is None else tensor * tf.cast(self.factor, tensor.dtype)


def fold_in_penalties(layout: Layout, tower: dict[str, tf.Tensor], ratio: tf.Tensor) -> None:
    """Adds a tower's regularization gradients to its others, times the `ratio` that these are divided by later."""
    for name in layout.penalties:
        tower[name] += tower[f"{name}/penalty"] * tf.cast(ratio, tower[name].dtype)
    for number in layout.sparse:
        if (values := tower.get(f"penalty/{number}/values")) is not None:
            extra = {"values": values * tf.cast(ratio, values.dtype), "indices": tower[f"penalty/{number}/indices"]}
            for part, rows in extra.items():
                tower[f"gradient/{number}/{part}"] = tf.concat([tower[f"gradient/{number}/{part}"], rows], 0)


def join_sparse(layout: Layout, towers: Sequence[Mapping[str, tf.Tensor]]) -> dict[str, tf.Tensor]:
    joined: dict[str, tf.Tensor] = {}
    for number in layout.sparse:
        names = (f"gradient/{number}/values", f"gradient/{number}/indices")
        with tf.device(layout.rows[names[0]]):
            values, indices = (combine(GATHER, [tower[name] for tower in towers]) for name in names)
            rows = sum_duplicate_rows(values, indices, None)
        joined.update(zip(names, (rows.values, rows.indices), strict=True))
    return joined


def norm_of(tensors: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """The global norm, in float64. Each tensor is reduced where it is."""
    halves = []
    for name, tensor in tensors.items():
        if not name.endswith("/indices"):
            with tf.device(tensor.device):
                wide = tensor if tensor.dtype.size >= 4 else tf.cast(tensor, tf.float32)
                halves.append(tf.cast(tf.nn.l2_loss(wide), tf.float64))
    return tf.sqrt(2 * tf.add_n(halves))


@dataclasses.dataclass(frozen=True, eq=False)
class Pairs:
    """Makes the `(gradient, variable)` pairs of the variables that were asked for."""

    layout: Layout
    variables: Sequence[Any]
    numbers: Sequence[int | None]

    def of(self, summed: Summed) -> list[tuple[Gradient | None, Any]]:
        gradients = summed.unpacked(self.layout)
        return [
            (None if number is None else gradients.get(number), variable)
            for number, variable in zip(self.numbers, self.variables, strict=True)
        ]
