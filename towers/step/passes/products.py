"""The pass for towers on CPUs that keeps small matrix products apart from their biases."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from towers.compat.tensorflow.small_updates import keep_unfused
from towers.step.tracing.nodes import Node

_SMALL = 1 << 13
"""Elements of the result. Apart is a quarter faster at half of this, and a tenth slower at four times it."""


def small_products_apart(nodes: Sequence[Node]) -> list[Node]:
    biased = {node.inputs[0] for node in nodes if node.type == "BiasAdd"}
    return [_apart(node) if node.type == "MatMul" and node.outputs[0] in biased else node for node in nodes]


def _apart(node: Node) -> Node:
    def build(*factors: tf.Tensor) -> list[tf.Tensor]:
        (product,) = node.build(*factors)
        if 0 < (product.shape.num_elements() or 0) <= _SMALL:
            keep_unfused(product)
        return [product]

    return dataclasses.replace(node, build=build)
