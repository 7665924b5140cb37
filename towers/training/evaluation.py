"""Scores a model on every evaluation example, exactly once."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from towers.data.splits import Position
from towers.errors import TowersError
from towers.settings import describe
from towers.step.function import ManagedFunction
from towers.step.graph.workers import calling_workers
from towers.step.memory.errors import explaining_out_of_memory
from towers.step.options import StepOptions
from towers.training.job import Job


class Evaluator:
    def __init__(self, job: Job) -> None:
        self.job = job
        step = job.config.step
        options = StepOptions(
            xla=False,
            micro_batches=step.micro_batches,
            variable_mode=step.variable_mode,
            variable_device=step.variable_device,
        )

        def scoring(*batch: Any) -> tf.Tensor:
            return tf.reduce_sum(tf.cast(job.objective.scoring(*batch), tf.float64), 0)

        function = ManagedFunction(scoring, job.devices, job.config.train.seed, options)

        def sums(batch: Any) -> tf.Tensor:
            return function.on_share(*batch, share_of=None)

        if split := job.data.eval:
            try:  # Traced now, so that data which does not fit is found before the training and not after it.
                self._sums = tf.function(sums, [split.spec], autograph=False)
                self._sums.get_concrete_function()
            except (ValueError, TypeError, KeyError) as error:
                raise TowersError(f"The model cannot be scored on {split.origin}. {describe(error)}") from error

    def __call__(self, between_batches: Callable[[], None] = lambda: None) -> dict[str, Any] | None:
        """The weighted means of the loss and the metrics, with the averaged weights if there are any.

        The averages are left in the towers' copies, so whoever trains on must `sync` the training step.
        """
        split = self.job.data.eval
        if split is None:
            return None
        names = ["loss", *self.job.objective.metrics]
        totals, examples = np.zeros((len(names), 2)), 0
        memory = explaining_out_of_memory(split.batch_size, self.job.devices, self.job.config.step.parts)
        with self.job.averages.applied(), memory, calling_workers():
            for block in split.blocks(Position(), self.job.share):
                self.job.check_labels(split, block)
                for batch in block.batches(block.size if split.batched else split.batch_size):
                    between_batches()
                    totals += self._sums(batch).numpy()
                examples += block.size
        means = {
            name: finite(total / weight) if weight else None
            for name, (total, weight) in zip(names, totals, strict=True)
        }
        return {**means, "examples": examples}


def finite(value: float) -> float | None:
    """JSON has no NaN."""
    return float(value) if np.isfinite(value) else None
