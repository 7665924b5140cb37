"""Keras's three steps as users of `tower_fn`. The towers compute; metrics are updated once, on the joined batch."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from towers.compat.hooks import hooked
from towers.compat.keras import trainer as keras_trainer
from towers.compat.tensorflow.graphs import call
from towers.compat.tensorflow.handles import for_eager_calls_only
from towers.core.pinning import pin_variables
from towers.core.splitting import as_leaf
from towers.keras_fit.losses import shard_loss, share_of_sum, summed_terms, trace_alone
from towers.step.modes.interface import variable_home
from towers.step.options import StepOptions
from towers.step.tower_fn import tower_fn
from towers.step.tracing.signature import Signatures


@dataclasses.dataclass(frozen=True)
class Setup:
    """The arguments of `parallelize`, checked."""

    devices: list[str]
    seed: int | None
    options: StepOptions

    def tower_fn(self, fn: Callable[..., Any]) -> Any:
        unconverted = tf.autograph.experimental.do_not_convert(fn)  # As in Keras's own steps.
        return tower_fn(unconverted, devices=self.devices, seed=self.seed, **self.options.model_dump())

    def pinning(self) -> contextlib.AbstractContextManager[None]:
        return pin_variables(variable_home(self.options, self.devices))


class LossStep:
    """Takes the place of `train_step` or `test_step`, from one `compile` to the next."""

    def __init__(self, model: Any, setup: Setup, training: bool) -> None:
        self._model, self._setup, self._training = model, setup, training
        self._are_sums: dict[str, tuple[bool, ...]] = {}
        self._metrics: dict[str, Any] = {}
        self.function = setup.tower_fn(self._on_tower)

    def prepare(self, data: Any) -> None:
        """Settles `xla: auto`, which only an eager call can."""
        batch = unpack(data)
        are_sums = self._read_model(batch)
        if variables := self._model.trainable_weights:
            self.function.prepare(self._model.optimizer, *batch, variables=variables, are_sums=are_sums)

    def __call__(self, data: Any, is_weighed: bool) -> dict[str, Any]:
        model = self._model
        x, y, weights = batch = unpack(data)
        are_sums = self._read_model(batch)
        if self._training and model.trainable_weights:
            result = self.function.step(model.optimizer, *batch, variables=model.trainable_weights, are_sums=are_sums)
        else:
            if self._training:
                warnings.warn("The model does not have any trainable weights.", stacklevel=1)
            result = self.function(*batch, are_sums=are_sums)
        outputs, rows = result.outputs, first_tensor(x)
        self._update_metrics(outputs["updates"], rows.shape[0] if is_weighed else None)
        keras_trainer.loss_tracker(model).update_state(outputs.get("unreduced", result.loss), tf.shape(rows)[0])
        predictions = tf.nest.map_structure(keras_trainer.with_mask, outputs["predictions"], outputs["masks"])
        logs = model.compute_metrics(x, y, predictions, sample_weight=weights)
        # Keras's loop puts the logs in an Optional, which cannot hold a variable while functions run eagerly.
        return tf.nest.map_structure(lambda log: log.read_value() if isinstance(log, tf.Variable) else log, logs)

    def _read_model(self, batch: Any) -> tuple[bool, ...]:
        structure = repr(tf.nest.map_structure(tf.is_tensor, batch))
        if structure not in self._are_sums:
            with self._setup.pinning():
                self._are_sums[structure] = summed_terms(self._model, batch, self._training)
        return self._are_sums[structure]

    def _on_tower(self, *batch: Any, are_sums: tuple[bool, ...]) -> dict[str, Any]:
        model, in_parts = self._model, self._setup.options.micro_batches > 1
        with self._deferring_metrics() as updates:
            predictions, loss = shard_loss(model, batch, self._training, are_sums, in_parts)
        is_custom = type(model).compute_metrics is not keras.Model.compute_metrics
        if not (is_custom or keras_trainer.has_compiled_metrics(model)):
            predictions = None  # Nothing would read them, and they can be large.
        masks = tf.nest.map_structure(lambda leaf: None if leaf is None else keras_trainer.mask_of(leaf), predictions)
        outputs = {"predictions": predictions, "masks": masks, "updates": updates}
        if loss.shape.rank:  # With reduction=None, Keras descends on the sum and reports the mean.
            return outputs | {"loss": share_of_sum(tf.reduce_sum(loss)), "unreduced": loss}
        return outputs | {"loss": loss}

    @contextlib.contextmanager
    def _deferring_metrics(self) -> Iterator[list[dict[str, Any]]]:
        """Collects the arguments of `update_state` calls, for the towers to return, and updates nothing."""
        updates: list[dict[str, Any]] = []

        def defer(_: Any, metric: Any, *args: Any, **kwargs: Any) -> None:
            self._metrics[str(id(metric))] = metric
            updates.append({str(id(metric)): (args, kwargs)})

        with contextlib.ExitStack() as stack:
            for kind in {type(metric) for metric in self._model.metrics}:
                stack.enter_context(hooked(kind, "update_state", defer))
            yield updates

    def _update_metrics(self, updates: list[dict[str, Any]], weight: int | None) -> None:
        trackers = {str(id(metric)) for metric in keras_trainer.output_loss_trackers(self._model)}
        for key, (args, kwargs) in (item for update in updates for item in update.items()):
            if key in trackers:  # The towers gave it their shards' sizes.
                kwargs = {"sample_weight": weight}
            self._metrics[key].update_state(*args, **kwargs)


def step_function(model: Any, step: LossStep) -> Callable[..., Any]:
    """What `fit` or `evaluate` calls for one execution. `source` is the iterator that a list of batches came from.

    Keras's own way to fetch a batch and find its trace takes half as long as a small model's step. It is left to
    loops over several steps, and to calls from a graph.
    """
    in_graph = keras_trainer.iterator_function(model, lambda data: step(data, model.steps_per_execution == 1))
    signatures, traces = Signatures(), {}

    @tf.function(reduce_retracing=True, autograph=False)
    def one_step(batch: Any, is_weighed: bool) -> dict[str, Any]:
        for_eager_calls_only()
        return step(batch, is_weighed)

    def run(batches: Iterator[Any], source: Any = None) -> Any:
        if model.steps_per_execution > 1 or not tf.executing_eagerly() or tf.config.functions_run_eagerly():
            return in_graph(batches)
        batch, is_weighed = unpack(next(batches)), keras_trainer.weighs_output_losses(source or batches)
        signature, tensors = signatures.read(batch, {"is_weighed": is_weighed})
        if signature.is_relaxed:
            return one_step(batch, is_weighed)
        if signature not in traces:
            traces[signature] = one_step.get_concrete_function(batch, is_weighed)
        return call(traces[signature], tensors)

    return run


def predict_function(model: Any, setup: Setup) -> Callable[[list[Any]], Any]:
    """What `predict` calls with the batches of one execution."""
    function = setup.tower_fn(lambda *batch: {"predictions": model.predict_step(_packed(batch))})
    is_built = False

    def predict(batches: list[Any]) -> Any:
        nonlocal is_built
        if not is_built:
            with setup.pinning():
                trace_alone(lambda batch: model.predict_step(_packed(batch)), unpack(batches[0]))
            is_built = True
        outputs = [function(*unpack(data)).outputs["predictions"] for data in batches]
        if len(outputs) == 1:
            return outputs[0]
        return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *outputs)

    return predict


def unpack(data: Any) -> tuple[Any, Any, Any]:
    """Inputs, labels and weights, as tensors. Keras's data adapters write a missing input as an empty `Optional`."""
    batch = keras.utils.unpack_x_y_sample_weight(data)
    return tf.nest.map_structure(lambda x: None if isinstance(x, tf.experimental.Optional) else as_leaf(x), batch)


def _packed(batch: Any) -> Any:
    return keras.utils.pack_x_y_sample_weight(*batch)


def first_tensor(x: Any) -> tf.Tensor:
    return next(leaf for leaf in tf.nest.flatten(x) if leaf is not None)
