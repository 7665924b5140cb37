"""`all_sum` and `all_gather` in a manual region. Each is traced as a marked op, and then read as a collective."""

import dataclasses

import tensorflow as tf

from towers.compat.tensorflow.custom_gradients import custom_gradient
from towers.compat.tensorflow.graphs import set_text_attribute
from towers.compiler.ir.nodes import Node
from towers.compiler.ir.spmd import AllGather, AllReduce
from towers.core.averaging import widened
from towers.core.context import TowerContext
from towers.core.splitting import length_of
from towers.errors import TowersError

_MARK = "_towers_collective"
_KINDS = {"all_sum": AllReduce, "all_gather": AllGather}


@dataclasses.dataclass(frozen=True, eq=False)
class ManualTower(TowerContext):
    """The current tower under `tower_fn`. `equal_shards` is the number of shards, where all have one static size."""

    equal_shards: int | None = None

    def all_sum(self, x: tf.Tensor) -> tf.Tensor:
        @custom_gradient
        def all_sum(value: tf.Tensor) -> tuple[tf.Tensor, object]:
            total = tf.cast(self._marked("all_sum", widened(value), value.shape), value.dtype)
            return total, lambda gradient: self.all_sum(tf.ensure_shape(gradient, value.shape))

        return all_sum(tf.convert_to_tensor(x))

    def all_gather(self, x: tf.Tensor) -> tf.Tensor:
        @custom_gradient
        def all_gather(value: tf.Tensor) -> tuple[tf.Tensor, object]:
            def reduce_scatter(gradient: tf.Tensor) -> tf.Tensor:
                length = tf.shape(value)[0]
                lengths, total = self.all_sum(tf.one_hot(self.index, self.count, length, 0)), self.all_sum(gradient)
                # A tower without examples runs on one that does not count, and must still get a slice of this length.
                start = tf.maximum(tf.minimum(tf.reduce_sum(lengths[: self.index]), tf.shape(total)[0] - length), 0)
                return tf.ensure_shape(total[start : start + length], value.shape)

            gathered = self._marked("all_gather", value, [None, *value.shape[1:]])
            length = (self.equal_shards or 0) * (length_of(value) or 0)
            return tf.ensure_shape(gathered, [length or None, *value.shape[1:]]), reduce_scatter

        x = tf.convert_to_tensor(x)
        if not x.shape.rank:
            raise TowersError(
                f"all_gather concatenates on axis 0, but its input has shape {x.shape}. Pass x[None] for a scalar."
            )
        return all_gather(x)

    def _marked(self, kind: str, value: tf.Tensor, shape: object) -> tf.Tensor:
        if tf.compat.v1.get_default_graph() is not self.index.graph:
            raise TowersError(
                "all_sum, all_gather and sync batch norm cannot be used inside a branch, a loop or an inner "
                "tf.function, since all towers must reach them together. Move the call out, and pass `training` "
                "as a Python bool."
            )
        marked = tf.raw_ops.PlaceholderWithDefault(input=value, shape=shape, name=kind)
        set_text_attribute(marked.op, _MARK, kind)
        return marked


def as_collective(node: Node) -> Node:
    """The collective that a marked op stands for, or else the node as it is."""
    if node.op is None or _MARK not in node.op.attrs:
        return node
    return node.converted(_KINDS[node.op.attrs[_MARK].s.decode()])
