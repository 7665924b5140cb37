"""All of the table's rules."""

import tensorflow as tf

from towers.compiler.ir.shard_sums import SHARD_SUM, sum_over_rows
from towers.compiler.rules import elementwise, lists, products, random_ops, reductions, shaping
from towers.compiler.rules.op_sharding import Use, Way

RULES = elementwise.RULES | reductions.RULES | products.RULES | shaping.RULES | lists.RULES | random_ops.RULES
MEASURES = frozenset({"Shape", "ShapeN", "Size", "TensorListElementShape"})
"""Ops that read only their input's shape, which any tower can work out from its own part."""


def ways_of(use: Use) -> list[Way]:
    if SHARD_SUM in use.op.attrs:
        return [Way({0: 0}, [0], build=lambda op, rows, value: [sum_over_rows(value)])]
    tensors = zip([*use.op.source.inputs, *use.op.source.outputs], [*use.inputs, *use.outputs], strict=True)
    has_ranks = all(fact.shape is not None or is_opaque(item) for item, fact in tensors)
    if use.op.type not in RULES or not (has_ranks or use.op.type in products.RECURRENT):
        return []
    return list(RULES[use.op.type](use))


def is_opaque(tensor: tf.Tensor | tf.TensorSpec) -> bool:
    return tensor.dtype in (tf.variant, tf.resource)
