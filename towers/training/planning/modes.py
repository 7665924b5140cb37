"""What a config's step holds on each card in each variable mode, and which settings fit."""

import dataclasses
import functools
from collections.abc import Sequence

import tensorflow as tf

from towers.compat.tensorflow.comparing import comparing_by_element
from towers.compiler.memory.fitting import MicroBatchSearch, too_large
from towers.compiler.memory.peaks import Peak, predict_peaks
from towers.core.options import NeedsGlobalBatchError, StepOptions
from towers.core.splitting import Span
from towers.data.sources import Data
from towers.devices.sizes import size
from towers.placement.predict.planning import ModeFit
from towers.training.config.schema import Config
from towers.training.job import Job
from towers.training.learner import Learner, in_a_configs_terms
from towers.training.planning.step_graph import batch_specs, job_in_a_graph

MODES = ("replicated", "sharded", "central")


@dataclasses.dataclass(frozen=True)
class Decision:
    """`step` has no `micro_batches: auto`, and `peak` is its fullest card's."""

    step: StepOptions
    peak: Peak
    why: str


@dataclasses.dataclass(frozen=True, eq=False)
class Modes:
    """Builds the model once for each mode that is asked about. `memory` is the smallest card's, if that is known."""

    config: Config
    devices: Sequence[str]
    data: Data
    memory: int | None
    workers: int = 1
    _fittings: dict[str, MicroBatchSearch] = dataclasses.field(default_factory=dict)

    def fitting(self, mode: str) -> MicroBatchSearch:
        if mode not in self._fittings:
            config = with_step(self.config, self._options(mode, 1))
            graph, job = job_in_a_graph(config, self.devices, self.data, self.memory)
            shard = Span(0, self._rows).shard(0, len(self.devices)).size
            self._fittings[mode] = MicroBatchSearch(functools.partial(self._predict, graph, job, mode), shard)
        return self._fittings[mode]

    def fit(self, mode: str) -> ModeFit:
        fitting, parts, memory = self.fitting(mode), self.config.step.num_micro_batches, self.memory
        peak = fitting.peak(parts)
        assert peak is not None
        peaks = [each.total for each in fitting.peaks(parts) or ()]
        return ModeFit(mode, peaks, peak.largest[0], None if memory is None else fitting.fewest(memory))

    def choose(self) -> Decision:
        """Replicas move the fewest bytes, so `auto` shards only if they do not fit."""
        step, memory = self.config.step, self.memory
        first = self._in_mode(step.mode_on(self.devices))
        may_shard = step.variable_mode == "auto" and step.mode_on(self.devices) == "replicated"
        if memory is None or not may_shard or len(self.devices) == 1 or step.all_reduce == "nccl":
            return first
        if self.fitting("replicated").has_room(first.step.num_micro_batches, memory):
            return first
        second = self._in_mode("sharded")
        why = f"{second.why} Replicas would need {size(first.peak.total)}."
        return dataclasses.replace(second, why=why) if second.peak.total < first.peak.total else first

    def refusal(self, choice: Decision, memory: int) -> tuple[str, str]:
        """What is wrong, and the settings that would fit."""
        fitting = [(mode, parts) for mode in MODES if (parts := self.fitting(mode).fewest(memory))]
        settings = [f"step.variable_mode: {mode} with step.micro_batches: {parts}" for mode, parts in fitting]
        fix = f"These would fit: {'; '.join(settings)}." if settings else _NOTHING_FITS
        fix += in_a_configs_terms(self.fitting(choice.step.mode_on(self.devices)).obstacle())
        return too_large(choice.peak, memory), fix

    def _in_mode(self, mode: str) -> Decision:
        step, fitting, memory = self.config.step, self.fitting(mode), self.memory
        parts = step.num_micro_batches if memory is None else fitting.micro_batches_for(step, memory)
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
        return Span(0, self.config.train.batch_size).shard(0, self.workers).size

    def _predict(self, graph: tf.Graph, job: Job, mode: str, parts: int) -> list[Peak] | None:
        job = dataclasses.replace(job, config=with_step(job.config, self._options(mode, parts)))
        specs = batch_specs(job.data, self._rows)
        try:
            with graph.as_default(), comparing_by_element():
                return predict_peaks(Learner(job, total_steps=2**31).step, specs, self.devices)
        except NeedsGlobalBatchError:
            if parts == self.config.step.num_micro_batches:
                raise
            return None


_NOTHING_FITS = "No mode fits. Use more or larger cards, mixed precision, or train fewer variables (train.trainable)."


def with_step(config: Config, step: StepOptions) -> Config:
    return config.model_copy(update={"step": step})
