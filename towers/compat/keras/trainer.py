"""The parts of Keras's trainer that `parallelize` needs, and that Keras keeps private."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras.src.losses.loss import apply_mask

from towers.compat.hooks import Hook, Probe, hooked
from towers.compat.versions import KERAS


def _compute_a_loss() -> Any:
    """Returns the model, which has a loss of each kind."""
    with tf.Graph().as_default():
        model, x = keras.Sequential([keras.layers.ActivityRegularization(1.0)]), tf.zeros([1, 1])
        model.compile("sgd", "mse", jit_compile=False)
        total_loss(model, x, x, call_model(model, x, True), None, True)
        return model


def _has_its_private_parts() -> bool:
    model = _compute_a_loss()
    is_plain = not (has_strategy(model) or has_compiled_metrics(model) or output_loss_trackers(model))
    has_parts = loss_tracker(model) is not None and len(_compiled_losses(model)) == 1
    return is_plain and has_parts and callable(iterator_function(model, model.test_step))


_ADDED = Hook("parallelize", KERAS, "keras:Model._aggregate_additional_loss", _compute_a_loss)
_REDUCE = Hook("parallelize", KERAS, "keras.src.losses.loss:reduce_weighted_values", _compute_a_loss)
PROBE = Probe("parallelize", KERAS, _has_its_private_parts)


class LossReduction(NamedTuple):
    """What a Keras loss made one number of. `divisor` is set where the data decides it, not the batch's size."""

    values: tf.Tensor
    divisor: tf.Tensor | None


def call_model(model: Any, x: Any, training: bool) -> Any:
    return model(x, training=training) if model._call_has_training_arg else model(x)


def total_loss(model: Any, x: Any, y: Any, predictions: Any, weights: Any, training: bool) -> tf.Tensor:
    return model._compute_loss(x=x, y=y, y_pred=predictions, sample_weight=weights, training=training)


def loss_tracker(model: Any) -> Any:
    return model._loss_tracker


def output_loss_trackers(model: Any) -> list[Any]:
    return model._compile_loss.metrics if model._compile_loss else []


def weighs_output_losses(batches: Any) -> bool:
    """Whether Keras's step would see the batch's static size, by which it weighs each output's reported loss.

    Before 3.16, Keras fetched a dataset's batches inside the graph, where only the dataset's spec is known.
    """
    if KERAS.is_at_least("3.16") or not isinstance(batches, tf.data.Iterator):
        return True
    specs = (spec for spec in tf.nest.flatten(batches.element_spec) if isinstance(spec, tf.TensorSpec))
    return next(specs).shape[:1].is_fully_defined()


def has_compiled_metrics(model: Any) -> bool:
    return model._compile_metrics is not None


def has_strategy(model: Any) -> bool:
    return model._distribute_strategy is not None or tf.distribute.has_strategy()


def mask_of(tensor: Any) -> tf.Tensor | None:
    return getattr(tensor, "_keras_mask", None)


def with_mask(tensor: Any, mask: tf.Tensor | None) -> Any:
    if mask is not None:
        tensor._keras_mask = mask
    return tensor


def iterator_function(model: Any, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Keras's own loop around a step, less its XLA, which cannot compile a graph that spans devices."""
    before, model._jit_compile = model._jit_compile, False
    try:
        return model._make_function(step)
    finally:
        model._jit_compile = before


@contextlib.contextmanager
def replaced_terms(model: Any, compiled: Callable[..., Any], added: Callable[[tf.Tensor], Any]) -> Iterator[None]:
    """Inside the block, each term of the model's loss goes through one of two functions.

    `compiled(loss, call, labels, predictions, weights)` stands in for a loss that was given to `compile`, once Keras
    has built it; `call` takes the last three. `added(term)` gets each of `model.losses` in turn, as a scalar.
    """
    losses, is_inside = _compiled_losses(model), False

    def call_loss(call: Any, loss: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        nonlocal is_inside
        if is_inside or not any(loss is own for own in losses):
            return call(loss, y_true, y_pred, sample_weight)
        is_inside = True  # A subclass's `__call__` may go on to its base's.
        try:
            return compiled(loss, functools.partial(call, loss), y_true, y_pred, sample_weight)
        finally:
            is_inside = False

    with contextlib.ExitStack() as stack:
        stack.enter_context(_ADDED.using(lambda total, *args: added(total(*args))))
        for kind in set(map(type, losses)):
            stack.enter_context(hooked(kind, "__call__", call_loss))
        yield


def _compiled_losses(model: Any) -> list[Any]:
    return [entry.loss for entry in getattr(model._compile_loss, "_flat_losses", None) or ()]


def watch_reduction(loss: Any, *args: Any) -> tuple[tf.Tensor, LossReduction | None]:
    """`loss(*args)`, and what it reduced, unless it went round Keras's reduction."""
    seen: list[tuple[tf.Tensor, LossReduction]] = []

    def watch(reduce: Any, values: Any, sample_weight: Any, mask: Any, reduction: Any, dtype: Any) -> tf.Tensor:
        counted = mask if reduction in ("mean", "sum_over_batch_size") else None
        if reduction == "mean_with_sample_weight":
            counted = apply_mask(sample_weight, mask, dtype, reduction)
        divisor = None if counted is None else tf.reduce_sum(tf.cast(counted, tf.float64))
        value = reduce(values, sample_weight, mask, reduction, dtype)
        seen.append((value, LossReduction(tf.convert_to_tensor(values), divisor)))
        return value

    with _REDUCE.using(watch):
        value = loss(*args)
    return value, next((reduced for result, reduced in reversed(seen) if result is value), None)
