"""Finds the number of micro-batches with which a step fits its GPUs, and words the error for one that cannot fit."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

from towers.compiler.memory.peaks import Peak
from towers.core.options import MAX_MICRO_BATCHES, StepOptions
from towers.devices.sizes import size
from towers.errors import TowersError

MARGIN = 0.15
"""How far a prediction may be off. A choice leaves this much room, and a refusal gives it."""
_USE_SHARDING = "Build the model under towers.pin_variables(devices), and use variable_mode='sharded'."
_USE_MORE_MEMORY = "Use more or larger GPUs, or mixed precision, or train fewer variables."
_NO_MICRO_BATCHES = (
    " This step cannot run in micro-batches, as it combines examples. "
    "If batch norm is the cause, use batch_norm='local'."
)


@dataclasses.dataclass(frozen=True, eq=False)
class MicroBatchSearch:
    """`predict` gives each GPU's peak for a number of micro-batches, or `None` if the step cannot have that many."""

    predict: Callable[[int], Sequence[Peak] | None]
    shard_size: int

    @functools.cached_property
    def peaks(self) -> Callable[[int], Sequence[Peak] | None]:
        return functools.cache(self.predict)

    def peak(self, count: int) -> Peak | None:
        """The peak of the fullest GPU."""
        return max(self.peaks(count) or (), key=lambda peak: peak.total, default=None)

    def has_room(self, count: int, memory: int) -> bool:
        return (peak := self.peak(count)) is not None and peak.total * (1 + MARGIN) <= memory

    def fewest(self, memory: int) -> int | None:
        """The fewest micro-batches that leave room, or failing that the most, if they may just fit."""
        if self.has_room(1, memory):
            return 1
        counts = self._counts
        if (at_once := self.peak(1)) and at_once.variables > memory:
            return None
        if counts and self.has_room(counts[-1], memory):
            return counts[bisect.bisect_left(counts, True, key=lambda count: self.has_room(count, memory))]
        return next((n for n in (1, *counts[-1:]) if (peak := self.peak(n)) and peak.total <= memory), None)

    def micro_batches_for(self, options: StepOptions, memory: int) -> int:
        """The number of micro-batches for these options. Where none fits, `auto` gives the one with the lowest peak."""
        if options.micro_batches != "auto":
            return options.num_micro_batches
        if fewest := self.fewest(memory):
            return fewest
        return min((1, *self._counts[-1:]), key=lambda count: peak.total if (peak := self.peak(count)) else math.inf)

    def settle(self, options: StepOptions, memory: int, xla: bool) -> int:
        """As `micro_batches_for`, but raises if the step cannot fit."""
        count = self.micro_batches_for(options, memory)
        if (peak := self.peak(count)) and cannot_fit(peak, memory, xla):
            fix = _USE_MORE_MEMORY if options.variable_mode == "sharded" else _USE_SHARDING
            if enough := self.fewest(memory):
                fix = f"It would fit with micro_batches={enough}."
            raise TowersError(f"{too_large(peak, memory)} {fix}{self.obstacle()}")
        return count

    def obstacle(self) -> str:
        """A sentence to add to a refusal, where micro-batches would help and cannot be had."""
        at_once = self.peak(1)
        is_wanted = at_once is not None and at_once.largest[0] == "activations" and self.shard_size > 1
        return _NO_MICRO_BATCHES if is_wanted and self.peak(2) is None else ""

    @property
    def _counts(self) -> list[int]:
        """The numbers of micro-batches above 1 that are worth trying: the smallest for each size of micro-batch."""
        counts = {math.ceil(self.shard_size / examples) for examples in range(1, self.shard_size)}
        return sorted(count for count in counts if count <= MAX_MICRO_BATCHES)


def cannot_fit(peak: Peak, memory: int, xla: bool) -> bool:
    """XLA fuses many activations away, so under it they do not count against a step."""
    return peak.variables + (peak.gradients + (0 if xla else peak.activations)) * (1 - MARGIN) > memory


def too_large(peak: Peak, memory: int) -> str:
    holder, held = peak.largest
    return f"{peak.device} needs {size(peak.total)}, and has {size(memory)}. The most, {size(held)}, is for {holder}."
