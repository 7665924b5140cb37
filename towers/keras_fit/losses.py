"""Keras's loss rules on a shard. A tower's share is the value whose mean by shard size is the batch's loss."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from towers.compat.keras.trainer import call_model, mask_of, replaced_terms, total_loss, watch_reduction, with_mask
from towers.core.context import TowerContext, current_tower, inside
from towers.errors import TowersError
from towers.keras_fit.batch_terms import WHOLE, batch_power

_REMEDY = (
    "Make it a mean over the examples, take its sums over the batch with towers.current_tower().all_sum, "
    "or write the step with towers.tower_fn."
)


def shard_loss(model: Any, batch: Any, training: bool, are_sums: Sequence[bool], in_parts: bool) -> tuple[Any, Any]:
    """The predictions, and the tower's share of the loss. `in_parts` says that there are micro-batches."""
    x, y, weights = batch
    predictions, kinds = call_model(model, x, training), iter(are_sums)
    compiled = functools.partial(_compiled_share, in_parts)
    with replaced_terms(model, compiled, lambda term: share_of_sum(term) if next(kinds) else term):
        return predictions, total_loss(model, x, y, predictions, weights, training)


def share_of_sum(value: tf.Tensor) -> tf.Tensor:
    tower = current_tower()
    return value * tf.cast(tower.batch_size / tower.size, value.dtype)


def _compiled_share(in_parts: bool, loss: Any, call: Any, labels: Any, predictions: Any, weights: Any) -> tf.Tensor:
    tower = current_tower()
    value, reduced = watch_reduction(call, labels, predictions, weights)
    is_per_example = reduced and reduced.values.shape.rank and not isinstance(loss, keras.losses.Circle)
    if reduced and is_per_example and reduced.divisor is None:
        return share_of_sum(value) if loss.reduction == "sum" else value
    if in_parts:
        cause = "divides by the batch's total mask or weight" if is_per_example else "looks at the whole batch"
        raise TowersError(
            f"The loss '{loss.name}' {cause}, but micro_batches runs the batch part by part. "
            "Use micro_batches=1, or write the step with towers.tower_fn, which takes a 'weight' for each loss."
        )
    if reduced and is_per_example:
        part = tf.math.divide_no_nan(reduced.divisor, tower.all_sum(reduced.divisor))
        return share_of_sum(value * tf.cast(part, value.dtype))

    def gather(leaf: tf.Tensor | None) -> tf.Tensor | None:
        return None if leaf is None else with_mask(tower.all_gather(leaf), gather(mask_of(leaf)))

    whole = call(*tf.nest.map_structure(gather, (labels, predictions, weights)))
    return whole[tower.offset : tower.offset + tower.size] if whole.shape.rank else whole


class _OnlyTower(TowerContext):
    """Stands in for the tower while the model is traced only to be built or read."""

    def all_sum(self, x: tf.Tensor) -> tf.Tensor:
        return tf.identity(x, WHOLE)

    def all_gather(self, x: tf.Tensor) -> tf.Tensor:
        return tf.identity(x, WHOLE)


def trace_alone(fn: Any, batch: Any, *, any_size: bool = False) -> None:
    """Traces `fn(batch)` and runs nothing, which builds the layers that it calls."""
    leaves = tf.nest.flatten(batch)
    tensors = [leaf for leaf in leaves if tf.is_tensor(leaf)]
    shapes = [[None, *item.shape[1:]] if any_size and item.shape.rank else item.shape for item in tensors]
    specs = [tf.TensorSpec(shape, item.dtype) for shape, item in zip(shapes, tensors, strict=True)]

    def traced(*inputs: tf.Tensor) -> None:
        size, zero, given = tf.shape(next(item for item in inputs if item.shape.rank))[0], tf.constant(0), iter(inputs)
        with inside(_OnlyTower(1, zero, size, zero, tf.identity(size, WHOLE))):
            fn(tf.nest.pack_sequence_as(batch, [next(given) if tf.is_tensor(leaf) else leaf for leaf in leaves]))

    with tf.init_scope():
        tf.function(traced, autograph=False).get_concrete_function(*specs)


def summed_terms(model: Any, batch: Any, training: bool) -> tuple[bool, ...]:
    """Builds the model and its losses, and says which of `model.losses` are sums over the batch."""
    terms: list[tf.Tensor] = []
    totals: list[tf.Tensor] = []

    def set_aside(term: tf.Tensor) -> tf.Tensor:
        terms.append(term)
        return tf.identity(term, WHOLE)

    def trace(batch: Any) -> None:
        terms.clear()
        x, y, weights = batch
        predictions = call_model(model, x, training)
        with replaced_terms(model, lambda _, call, *args: tf.identity(call(*args), WHOLE), set_aside):
            totals.append(total_loss(model, x, y, predictions, weights, training))

    trace_alone(trace, batch)
    is_custom = type(model).compute_loss is not keras.Model.compute_loss
    if not is_custom and len(terms) == sum(weight.regularizer is not None for weight in model.trainable_weights):
        return (False,) * len(terms)
    trace_alone(trace, batch, any_size=True)
    powers = [batch_power(term) for term in terms]
    if None in powers:
        raise TowersError(
            f"Term {powers.index(None)} of model.losses is neither a mean nor a sum over the batch, so the towers' "
            f"values of it cannot be merged. {_REMEDY}"
        )
    if batch_power(totals[-1]) != 0:
        raise TowersError(
            f"What {type(model).__name__}.compute_loss returns is not a mean over the batch, so the towers' values "
            f"of it cannot be merged. {_REMEDY}"
        )
    return tuple(map(bool, powers))
