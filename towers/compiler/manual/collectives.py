"""Ops that look across towers: markers while tracing, and plain sums and joins once the towers exist."""

import dataclasses
import itertools
from collections.abc import Sequence

import tensorflow as tf

from towers.compat.tensorflow.custom_gradients import custom_gradient
from towers.compat.tensorflow.graphs import set_text_attribute
from towers.compiler.ir.nodes import MARKER_ATTRIBUTE
from towers.core.averaging import widened, zero_unless
from towers.core.context import TowerContext
from towers.core.splitting import length_of
from towers.errors import TowersError

SUM, GATHER, SUM_BEFORE = "sum", "gather", "sum_before"


@dataclasses.dataclass(frozen=True, eq=False)
class ExchangingContext(TowerContext):
    """The current tower under `tower_fn`. `equal_shards` is their number, where all have one static size."""

    equal_shards: int | None = None

    def all_sum(self, x: tf.Tensor) -> tf.Tensor:
        @custom_gradient
        def all_sum(value: tf.Tensor) -> tuple[tf.Tensor, object]:
            return tf.cast(self._mark(SUM, widened(value), value.shape), value.dtype), self.all_sum

        return all_sum(tf.convert_to_tensor(x))

    def all_gather(self, x: tf.Tensor) -> tf.Tensor:
        @custom_gradient
        def all_gather(value: tf.Tensor) -> tuple[tf.Tensor, object]:
            def own_rows(gradient: tf.Tensor) -> tf.Tensor:
                length = tf.shape(value)[0]
                start = self._mark(SUM_BEFORE, length, length.shape)
                return tf.ensure_shape(self.all_sum(gradient)[start : start + length], value.shape)

            joined = self._mark(GATHER, value, [None, *value.shape[1:]])
            rows = (self.equal_shards or 0) * (length_of(value) or 0)
            return tf.ensure_shape(joined, [rows or None, *value.shape[1:]]), own_rows

        x = tf.convert_to_tensor(x)
        if not x.shape.rank:
            raise TowersError(
                f"all_gather joins on axis 0, but its input has shape {x.shape}. Pass x[None] for a scalar."
            )
        return all_gather(x)

    def _mark(self, kind: str, value: tf.Tensor, shape: object) -> tf.Tensor:
        if tf.compat.v1.get_default_graph() is not self.index.graph:
            raise TowersError(
                "all_sum, all_gather and sync batch norm cannot be used inside a branch, a loop or an inner "
                "tf.function, since all towers must reach them together. Move the call out, and pass `training` "
                "as a Python bool."
            )
        marker = tf.raw_ops.PlaceholderWithDefault(input=value, shape=shape, name=f"all_{kind}")
        set_text_attribute(marker.op, MARKER_ATTRIBUTE, kind)
        return marker


def contribution(kind: str, value: tf.Tensor, is_real: tf.Tensor | None) -> tf.Tensor:
    """What a tower adds to a sum or a join: nothing, if it turns out to run on a stand-in for an empty shard."""
    if is_real is None:
        return value
    return value[: tf.where(is_real, tf.shape(value)[0], 0)] if kind == GATHER else zero_unless(is_real, value)


def combine(kind: str, parts: Sequence[tf.Tensor]) -> tf.Tensor:
    if len(parts) == 1:
        return parts[0]
    return tf.concat(list(parts), 0) if kind == GATHER else tf.add_n(list(parts))


def exchange(kind: str, parts: Sequence[tf.Tensor], are_real: Sequence[tf.Tensor | None]) -> list[tf.Tensor]:
    """Each tower's result of a marker, from the towers' contributions."""
    if kind != SUM_BEFORE:
        return [combine(kind, parts)] * len(parts)
    starts = itertools.accumulate(parts[:-1], initial=tf.zeros_like(parts[0]))
    return [contribution(SUM, start, is_real) for start, is_real in zip(starts, are_real, strict=True)]
