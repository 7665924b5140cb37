"""A model's own `train_step`, `test_step` and `predict_step` under `towers.function`, as Keras's loops call them."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from towers.api.managed import ManagedFunction
from towers.api.tower_fn import TowerFunction
from towers.cluster.joining import alone, current_workers, without_examples
from towers.cluster.workers import Workers
from towers.compat.keras import trainer as keras_trainer
from towers.compiler.tracing.tracer import TracingOptions
from towers.core.options import StepOptions
from towers.runtime.out_of_memory import explaining_out_of_memory
from towers.runtime.progress import with_progress
from towers.runtime.workers import calling_workers


@dataclasses.dataclass(frozen=True)
class Setup:
    """The arguments of `parallelize`, checked."""

    devices: list[str]
    seed: int | None
    options: StepOptions
    reads_own_rows: bool


def model_step(model: Any, name: str, setup: Setup) -> ManagedFunction:
    """Traced as Keras traces it: without AutoGraph, and with a length left open once it has changed."""

    @tf.autograph.experimental.do_not_convert
    def step(data: Any) -> Any:
        return getattr(model, name)(data)

    step.__name__ = f"{type(model).__name__}.{name}"
    tracing = TracingOptions(reduce_retracing=True, autograph=False)
    options = _options_for(model, setup)
    function = ManagedFunction(step, setup.devices, setup.seed, options, setup.reads_own_rows, tracing)
    function.calls_sync = False
    return function


def _options_for(model: Any, setup: Setup) -> StepOptions:
    """Keras has settled `jit_compile` from `compile`'s argument and from its layers' `supports_jit`."""
    is_ruled_out = setup.options.xla == "auto" and not model.jit_compile
    return setup.options.model_copy(update={"xla": False}) if is_ruled_out else setup.options


class StepLoop:
    """What `fit` or `evaluate` calls for one execution.

    Keras's own code to fetch a batch and find its trace takes half as long as a small model's step, so it is used only
    for loops over several steps, and for calls from a graph.
    """

    def __init__(self, model: Any, name: str, setup: Setup) -> None:
        self._model, self._setup, self._batch_size = model, setup, 0
        self.step = model_step(model, name, setup)
        self._latest: Any = None
        self._prepared_for: set[Workers | None] = set()
        self._graphs: dict[tuple[Workers | None, bool], Callable[[Any], Any]] = {}
        self._latest_batches: Any = None

    def __call__(self, batches: Iterator[Any], in_one_epoch: bool = False) -> Any:
        """`in_one_epoch` promises that no weight was assigned since the last call, if that had the same `batches`.

        Any other call of a replicated step has to check the towers' copies.
        """
        self.step.calls_sync = in_one_epoch and tf.executing_eagerly()
        if self.step.calls_sync and batches is not self._latest_batches:
            self.step.sync()
        self._latest_batches = batches if self.step.calls_sync else None
        model, setup = self._model, self._setup
        if not tf.executing_eagerly():
            return self._in_graph(batches)
        if (workers := current_workers()) and setup.reads_own_rows:
            return self._on_own_examples(batches, workers)
        spec = keras_trainer.traced_spec(model, batches)
        if model.steps_per_execution == 1:
            return self.step.on_element(_without_optionals(next(batches)), spec)
        if workers not in self._prepared_for:
            batches = self._prepared(batches, spec)
            self._prepared_for.add(workers)
        micro_batches = setup.options.num_micro_batches
        with explaining_out_of_memory(self._batch_size, setup.devices, micro_batches), calling_workers():
            return self._in_graph(batches)

    def end_epoch(self) -> None:
        self._latest_batches = None

    def _in_graph(self, batches: Any) -> Any:
        """A worker has one function for the calls that it makes alone, and one for the others."""
        if (key := (current_workers(), self.step.calls_sync)) not in self._graphs:
            function = keras_trainer.iterator_function(self._model, lambda x: self.step(_without_optionals(x)))
            self._graphs[key] = with_progress(function, self.step.is_compiled and tf.executing_eagerly())
        return self._graphs[key](batches)

    def _on_own_examples(self, batches: Iterator[Any], workers: Workers) -> Any:
        """A worker whose batches have run out goes on without examples, for as long as another has any."""
        logs = []
        with contextlib.suppress(StopIteration):
            for _ in range(self._model.steps_per_execution):
                data = next(batches, None)
                if self._latest is None:
                    workers.require_a_batch(data is not None)
                self._latest = self._latest if data is None else _without_optionals(data)
                own = without_examples(self._latest) if data is None else self._latest
                logs.append(self.step.unless_all_ended(workers, data is None, own))
        if not logs:
            raise StopIteration
        return logs[-1]

    def _prepared(self, batches: Iterator[Any], spec: Any) -> Iterator[Any]:
        """Prepares the step on the batches of one execution, and returns them with the spec that they came with."""
        first = list(itertools.islice(batches, self._model.steps_per_execution))
        if not first:
            raise StopIteration  # How Keras learns that the data has run out.
        self._batch_size = self.step.prepare_element(_without_optionals(first[0]), spec)
        return iter(first if spec is None else tf.data.Dataset.from_generator(lambda: first, output_signature=spec))


def predict_function(model: Any, setup: Setup) -> Callable[[list[Any]], Any]:
    """What `predict` calls with the batches of one execution."""
    on_batch = model_step(model, "predict_step", setup)
    on_shard = tf.autograph.experimental.do_not_convert(lambda data: {"outputs": model.predict_step(data)})
    by_shard = TowerFunction(on_shard, setup.devices, setup.seed, _options_for(model, setup), reduce_retracing=True)
    asks_for_its_tower: list[bool] = []

    def predict_one(data: Any) -> Any:
        """A model that asks `current_tower()` which examples it has was written for a shard, and gets one."""
        if not asks_for_its_tower:
            asks_for_its_tower.append(on_batch.reads_its_tower(data))
        workers = current_workers() if asks_for_its_tower[0] or setup.reads_own_rows else None
        if workers:
            workers.start_from_chief(model.weights)
        with alone() if workers else contextlib.nullcontext():
            return by_shard(data).outputs["outputs"] if asks_for_its_tower[0] else on_batch(data)

    def predict(batches: list[Any]) -> Any:
        outputs = [predict_one(_without_optionals(data)) for data in batches]
        return outputs[0] if len(outputs) == 1 else keras.tree.map_structure(keras_trainer.joined, *outputs)

    return predict


def _without_optionals(data: Any) -> Any:
    """Keras's data adapters write a missing input as an empty `Optional`."""
    if not any(isinstance(leaf, tf.experimental.Optional) for leaf in tf.nest.flatten(data)):
        return data
    return tf.nest.map_structure(lambda leaf: None if isinstance(leaf, tf.experimental.Optional) else leaf, data)
