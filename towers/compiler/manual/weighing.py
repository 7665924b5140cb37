"""The pass that gives the backward pass `total_weight`, by which the whole batch's loss is divided."""

from collections.abc import Sequence

import tensorflow as tf

from towers.compiler.ir.nodes import TOWER, Node, ancestors, compute
from towers.compiler.manual.collectives import SUM


def with_total_weight(
    nodes: Sequence[Node], weight_per_row: int | None, has_micro_batches: bool
) -> tuple[list[Node], list[Node]]:
    """Returns the nodes, and those that must first be run on all micro-batches, since these cannot meet half way.

    Where every row weighs the same, nothing has to be summed.
    """
    first_use = next((position for position, node in enumerate(nodes) if "total_weight" in node.inputs), None)
    if first_use is None:
        return list(nodes), []
    if weight_per_row is not None:
        return [compute("total_weight", lambda rows: _wide(rows) * weight_per_row, "batch_size"), *nodes], []
    weighing = ancestors(nodes, ["weight"])
    if has_micro_batches:
        return list(nodes), weighing
    # The sum cuts the tower's arithmetic in two. A weight such as a mask needs little of it, and so is summed first,
    # unless that would change the order of effects, or that of the exchanges, on which all workers must agree.
    can_go_first = all(node.place is None for node in weighing) and not any(node.exchange for node in nodes)
    before = {*weighing, *(() if can_go_first else nodes[:first_use])}
    total = [
        Node(lambda weight: [weight], ("weight",), ("summed_weight",), place=TOWER, exchange=SUM),
        compute("total_weight", _wide, "summed_weight"),
    ]
    return [*(node for node in nodes if node in before), *total, *(node for node in nodes if node not in before)], []


def _wide(number: tf.Tensor) -> tf.Tensor:
    return tf.cast(number, tf.float64)
