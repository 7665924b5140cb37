"""The training loop: steps up to the next boundary, then logging, evaluation and a checkpoint."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from towers.compat.keras.variables import backend_variable
from towers.data.splits import Block, Position
from towers.errors import RunFailedError, TowersError
from towers.training.display import Progress
from towers.training.evaluation import Evaluator, finite
from towers.training.learner import Learner
from towers.training.signals import Stopped
from towers.training.storage import checkpoints
from towers.training.storage.checkpoints import State
from towers.training.storage.history import History
from towers.training.storage.run_folder import RunFolder

# Dynamic loss scaling may rightly skip some twenty steps in a row while it finds its scale.
MAX_FAILURES = 50
# A signal is seen only between calls.
_SECONDS_PER_CALL = 0.5


@dataclasses.dataclass
class _Meter:
    """The time spent on steps and on their input since the last logged step."""

    steps: int = 0
    examples: int = 0
    computing: float = 0.0
    waiting: float = 0.0


@dataclasses.dataclass
class Loop:
    """Only the chief has a `folder` and a `history`."""

    learner: Learner
    evaluator: Evaluator
    folder: RunFolder | None
    history: History | None
    state: State
    total_steps: int
    scores: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        self._options = self.learner.job.config.train
        self._saved_step, self._owes_checkpoint = self.state.step, False
        self._steps_per_call, self._meter = 1, _Meter()

    def run(self) -> None:
        options, team = self._options, self.learner.job.team
        display = Progress(self.state.step, self.total_steps, quiet=not team.is_chief)
        with team.stopping_when_asked() as check_signals, display.shown() as progress:
            try:
                for _ in self._calls():
                    progress.advance(self.state.step)
                    self._require_progress()
                    if self._is_due(options.log_every) or self._is_due(options.eval_every):
                        self._log(progress, check_signals)
                    if self._owes_checkpoint or self._is_due(options.checkpoint_every):
                        self._save()
                    check_signals()
            except (Stopped, TowersError) as error:
                if not isinstance(error, RunFailedError):  # A signal or bad data leaves the state whole.
                    self._save()
                raise

    def _is_due(self, every: int | None) -> bool:
        return self.state.step == self.total_steps or bool(every and self.state.step % every == 0)

    def _calls(self) -> Iterator[None]:
        """Trains to the last step, and pauses after every call of the compiled loop."""
        split = self.learner.job.data.train
        blocks = self.learner.blocks(self.state.position)
        while self.state.step < self.total_steps:
            started = time.perf_counter()
            block, row = next(blocks), 0
            self.learner.job.check_labels(split, block)
            self._meter.waiting += time.perf_counter() - started
            while row < block.size and self.state.step < self.total_steps:
                row = self._call(block, row, split.batched)
                yield

    def _call(self, block: Block, row: int, batched: bool) -> int:
        """Makes as many steps as the block and the next boundary allow. Returns the first row that is left."""
        options, state = self._options, self.state
        size = block.size if batched else min(options.batch_size, block.size - row)
        periods = filter(None, (options.log_every, options.eval_every, options.checkpoint_every))
        limits = [every - state.step % every for every in periods]
        count = min(*limits, (block.size - row) // size, self.total_steps - state.step, self._steps_per_call)
        self.learner.warm_up(block, size)
        started = time.perf_counter()
        outcome = self.learner.run(block, row, size, count, state.failures)
        seconds = time.perf_counter() - started
        self._steps_per_call = self.learner.job.team.least(max(1, int(_SECONDS_PER_CALL * count / seconds)))
        self._meter.steps += count
        self._meter.examples += count * size
        self._meter.computing += seconds
        row += count * size
        self.state = dataclasses.replace(
            state,
            step=state.step + count,
            examples=state.examples + count * size,
            position=Position(block.start.epoch, block.start.offset + (1 if batched else row)),
            loss=finite(outcome.loss),
            failures=outcome.failures,
        )
        return row

    def _require_progress(self) -> None:
        state = self.state
        ends_badly = state.step == self.total_steps and state.loss is None and state.failures >= min(3, state.step)
        if state.failures >= MAX_FAILURES or ends_badly:
            kept = f"The last good checkpoint is that of step {self._saved_step}." if self._saved_step else ""
            raise RunFailedError(
                f"The loss or its gradient has not been finite since step {state.step - state.failures + 1}. Lower "
                f"optimizer.learning_rate, set step.global_clip_norm, or look for NaN in the data. {kept}".strip()
            )

    def _log(self, progress: Progress, check_signals: Callable[[], None]) -> None:
        meter, self._meter = self._meter, _Meter()
        seconds = meter.computing + meter.waiting
        entry: dict[str, Any] = {
            "step": self.state.step,
            "loss": self.state.loss,
            "learning_rate": self.learner.last_rate(),
            "examples_per_second": meter.examples / seconds,
            "input_wait_fraction": meter.waiting / seconds,
        }
        try:
            if self._is_due(self._options.eval_every) and (scores := self.evaluator(check_signals)):
                entry["eval"] = self.scores = scores
        finally:
            if self.history:
                self.history.append(entry)
        progress.report(entry, seconds / meter.steps)

    def _save(self) -> None:
        """Waits while the loss is not finite, so that broken weights never displace a good checkpoint."""
        if self.folder is None or self.history is None:
            return
        state = self.state
        is_suspect = state.loss is None and state.step < self.total_steps
        self._owes_checkpoint = state.step != self._saved_step
        if not self._owes_checkpoint or is_suspect or not self._weights_are_finite():
            return
        self.history.flush()
        checkpoints.save(self.folder.checkpoints, self.learner.variables, state, self._options.keep_checkpoints)
        self.folder.note_checkpoint()
        self._saved_step, self._owes_checkpoint = state.step, False

    def _weights_are_finite(self) -> bool:
        variables = map(backend_variable, self.learner.job.trainable)
        return all(tf.reduce_all(tf.math.is_finite(variable)) for variable in variables)
