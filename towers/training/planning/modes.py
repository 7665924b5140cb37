"""What a config's step holds on each card in each variable mode, and which settings fit."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from towers.compat.tensorflow.comparing import comparing_by_element
from towers.core.splitting import Span
from towers.data.sources import Data
from towers.devices.sizes import size
from towers.placement.predict.planning import ModeFit
from towers.settings import load_function
from towers.step.memory.fitting import Fitting, too_large
from towers.step.memory.peaks import Peak, predict_peaks
from towers.step.options import NeedsWholeBatchError, StepOptions
from towers.training.config.schema import Config
from towers.training.job import Job, build_job, count_classes
from towers.training.learner import Learner

MODES = ("replicated", "sharded", "central")


@dataclasses.dataclass(frozen=True)
class Decision:
    """`step` has no `micro_batches: auto`, and `peak` is its fullest card's."""

    step: StepOptions
    peak: Peak
    why: str


@dataclasses.dataclass(frozen=True, eq=False)
class Modes:
    """Builds the model in a `tf.Graph`, where it takes no memory, once for each mode that is asked about."""

    config: Config
    devices: Sequence[str]
    data: Data
    workers: int = 1
    _fittings: dict[str, Fitting] = dataclasses.field(default_factory=dict)

    def fitting(self, mode: str) -> Fitting:
        if mode not in self._fittings:
            if self.config.model.name and "num_classes" not in self.config.model.args:
                count_classes(self.config, self.data)  # Reads a factory's labels now, which cannot be done in a graph.
            for key, options in {"model": self.config.model, "loss": self.config.loss}.items():
                if options.factory:  # The tensors that its file makes on import must outlive the graph.
                    load_function(f"{key}.factory", options.factory)
            with tf.Graph().as_default() as graph:
                job = build_job(with_step(self.config, self._options(mode, 1)), self.devices, self.data)
            shard = Span(0, self._rows).part(0, len(self.devices)).size
            self._fittings[mode] = Fitting(functools.partial(self._predict, graph, job, mode), shard)
        return self._fittings[mode]

    def fit(self, mode: str, memory: int | None) -> ModeFit:
        fitting, parts = self.fitting(mode), self.config.step.parts
        peak = fitting.peak(parts)
        assert peak is not None
        peaks = [each.total for each in fitting.peaks(parts) or ()]
        return ModeFit(mode, peaks, peak.largest[0], None if memory is None else fitting.fewest(memory))

    def choose(self, memory: int | None) -> Decision:
        """Replicas move the fewest bytes, so `auto` shards only if they do not fit."""
        step = self.config.step
        first = self._in_mode(step.mode_on(self.devices), memory)
        may_shard = step.variable_mode == "auto" and step.mode_on(self.devices) == "replicated"
        if memory is None or not may_shard or len(self.devices) == 1 or step.all_reduce == "nccl":
            return first
        if self.fitting("replicated").has_room(first.step.parts, memory):
            return first
        second = self._in_mode("sharded", memory)
        why = f"{second.why} Replicas would need {size(first.peak.total)}."
        return dataclasses.replace(second, why=why) if second.peak.total < first.peak.total else first

    def refusal(self, choice: Decision, memory: int) -> tuple[str, str]:
        """What is wrong, and the settings that would fit."""
        fitting = [(mode, parts) for mode in MODES if (parts := self.fitting(mode).fewest(memory))]
        settings = [f"step.variable_mode: {mode} with step.micro_batches: {parts}" for mode, parts in fitting]
        fix = f"These would fit: {'; '.join(settings)}." if settings else _NOTHING_FITS
        fix += self.fitting(choice.step.mode_on(self.devices)).obstacle()
        return too_large(choice.peak, memory), fix

    def _in_mode(self, mode: str, memory: int | None) -> Decision:
        step, fitting = self.config.step, self.fitting(mode)
        parts = step.parts
        if step.micro_batches == "auto" and memory is not None:
            parts = fitting.fewest(memory) or fitting.least()
        peak = fitting.peak(parts)
        assert peak is not None
        named = "sharded" if mode == "sharded" else step.variable_mode
        room = "" if memory is None else f" of {size(memory)}"
        why = f"{mode}, micro_batches {parts}: the fullest card needs {size(peak.total)}{room}."
        return Decision(step.model_copy(update={"variable_mode": named, "micro_batches": parts}), peak, why)

    def _options(self, mode: str, parts: int) -> StepOptions:
        return self.config.step.model_copy(update={"variable_mode": mode, "micro_batches": parts, "xla": False})

    @property
    def _rows(self) -> int:
        return Span(0, self.config.train.batch_size).part(0, self.workers).size

    def _predict(self, graph: tf.Graph, job: Job, mode: str, parts: int) -> list[Peak] | None:
        job = dataclasses.replace(job, config=with_step(job.config, self._options(mode, parts)))
        specs = batch_specs(self.data, self._rows)
        try:
            with graph.as_default(), comparing_by_element():
                return predict_peaks(Learner(job, total_steps=2**31).step, specs, self.devices)
        except NeedsWholeBatchError:
            if parts == self.config.step.parts:
                raise
            return None


_NOTHING_FITS = "No mode fits. Use more or larger cards, mixed precision, or train fewer variables (train.trainable)."


def with_step(config: Config, step: StepOptions) -> Config:
    return config.model_copy(update={"step": step})


def batch_specs(data: Data, rows: int) -> Any:
    return tf.nest.map_structure(lambda leaf: tf.TensorSpec([rows, *leaf.shape[1:]], leaf.dtype), data.train.spec)
