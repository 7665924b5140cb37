"""The parts of Keras's trainer that `parallelize` needs, and that Keras keeps private."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.losses import loss as loss_module

from towers.compat.hooks import wrapped


class Reduced(NamedTuple):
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


def has_compiled_metrics(model: Any) -> bool:
    return model._compile_metrics is not None


def has_strategy(model: Any) -> bool:
    return model._distribute_strategy is not None or tf.distribute.has_strategy()


def mask_of(tensor: Any) -> tf.Tensor | None:
    return get_keras_mask(tensor)


def with_mask(tensor: Any, mask: tf.Tensor | None) -> Any:
    if mask is not None:
        set_keras_mask(tensor, mask)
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

    `compiled(loss, labels, predictions, weights)` computes a loss that was given to `compile`.
    `added(term)` gets each of `model.losses` in turn, as a scalar.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(wrapped(model, "_aggregate_additional_loss", lambda total, term: added(total(term))))
        if model._compile_loss is not None:

            def call_loss(call: Any, loss: Any, labels: Any, predictions: Any, weights: Any, name: str) -> Any:
                return call(lambda *args: compiled(loss, *args), labels, predictions, weights, name)

            stack.enter_context(wrapped(model._compile_loss, "_call_loss", call_loss))
        yield


def watch_reduction(loss: Any, *args: Any) -> tuple[tf.Tensor, Reduced | None]:
    """`loss(*args)`, and what it reduced, unless it went round Keras's reduction."""
    seen: list[tuple[tf.Tensor, Reduced]] = []

    def watch(reduce: Any, values: Any, sample_weight: Any, mask: Any, reduction: Any, dtype: Any) -> tf.Tensor:
        counted = mask if reduction in ("mean", "sum_over_batch_size") else None
        if reduction == "mean_with_sample_weight":
            counted = loss_module.apply_mask(sample_weight, mask, dtype, reduction)
        divisor = None if counted is None else tf.reduce_sum(tf.cast(counted, tf.float64))
        value = reduce(values, sample_weight, mask, reduction, dtype)
        seen.append((value, Reduced(tf.convert_to_tensor(values), divisor)))
        return value

    with wrapped(loss_module, "reduce_weighted_values", watch):
        value = loss(*args)
    return value, next((reduced for result, reduced in reversed(seen) if result is value), None)
