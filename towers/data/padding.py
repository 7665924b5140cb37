"""A factory's examples of different lengths, as dense batches: padded with zeros, with no weight on padded labels."""

from typing import Any

import tensorflow as tf


def without_ragged(dataset: tf.data.Dataset, batched: bool) -> tf.data.Dataset:
    """The same elements in dense tensors. Labels that may differ in length get a weight for each item."""
    labels = dataset.element_spec[1]
    is_ragged = isinstance(labels, tf.RaggedTensorSpec)
    weighs = is_ragged if batched else not tf.nest.is_nested(labels) and _is_sequence(labels)
    if not weighs and not any(isinstance(leaf, tf.RaggedTensorSpec) for leaf in tf.nest.flatten(dataset.element_spec)):
        return dataset

    def convert(*element: Any) -> tuple[Any, ...]:
        dense = tf.nest.map_structure(_dense, element)
        if not weighs or (len(dense) == 3 and (tf.nest.is_nested(dense[2]) or dense[2].shape.rank != batched)):
            return dense
        lengths = element[1].row_lengths() if batched else tf.shape(dense[1])[0]
        weights = tf.sequence_mask(lengths, dtype=tf.float32)
        return *dense[:2], weights * tf.cast(dense[2], tf.float32)[..., None] if len(dense) == 3 else weights

    return dataset.map(tf.autograph.experimental.do_not_convert(convert))


def in_batches(examples: tf.data.Dataset, size: int) -> tf.data.Dataset:
    """Only sequences are padded, along their first axis. Images are not, nor labels that have no weights."""
    spec = examples.element_spec
    uneven = [leaf for leaf in tf.nest.flatten(spec) if not leaf.shape.is_fully_defined()]
    are_labels_safe = all(leaf.shape.is_fully_defined() for leaf in tf.nest.flatten(spec[1])) or any(
        map(_is_sequence, tf.nest.flatten(spec[2:]))
    )
    is_padded = uneven and all(map(_is_sequence, uneven)) and are_labels_safe
    return examples.padded_batch(size) if is_padded else examples.batch(size)


def _is_sequence(spec: Any) -> bool:
    return bool(spec.shape.rank) and spec.shape[0] is None and spec.shape[1:].is_fully_defined()


def _dense(leaf: Any) -> Any:
    return leaf.to_tensor() if isinstance(leaf, tf.RaggedTensor) else leaf
