"""Finds the micro-batches with which a step fits its cards, and words the refusal of one that cannot fit."""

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
_SHARD_OR_GROW = (
    "Build the model under towers.pin_variables(devices), and use variable_mode='sharded'.",
    "Use more or larger cards, or mixed precision, or train fewer variables.",
)
_NO_PARTS = (
    " This step cannot run in micro-batches, as its rows meet. If batch norm is the cause, use batch_norm='local'."
)


@dataclasses.dataclass(frozen=True, eq=False)
class MicroBatchSearch:
    """`predict` gives the cards' peaks for a number of micro-batches, or `None` if the step cannot have that many."""

    predict: Callable[[int], Sequence[Peak] | None]
    shard: int

    def peak(self, parts: int) -> Peak | None:
        """That of the fullest card."""
        peaks = self.peaks(parts)
        return max(peaks, key=lambda peak: peak.total) if peaks else None

    @functools.cached_property
    def peaks(self) -> Callable[[int], Sequence[Peak] | None]:
        return functools.cache(self.predict)

    def has_room(self, parts: int, memory: int) -> bool:
        return (peak := self.peak(parts)) is not None and peak.total * (1 + MARGIN) <= memory

    def fewest(self, memory: int) -> int | None:
        """The fewest micro-batches that leave room, or failing that the most, if they may just fit."""
        if self.has_room(1, memory):
            return 1
        counts = self._counts
        if (whole := self.peak(1)) and whole.variables > memory:
            return None
        if counts and self.has_room(counts[-1], memory):
            return counts[bisect.bisect_left(counts, True, key=lambda parts: self.has_room(parts, memory))]
        return next((n for n in (1, *counts[-1:]) if (peak := self.peak(n)) and peak.total <= memory), None)

    def micro_batches_for(self, options: StepOptions, memory: int) -> int:
        """The number of micro-batches for these options. Where none fits, `auto` gives the one with the lowest peak."""
        if options.micro_batches != "auto":
            return options.num_micro_batches
        return self.fewest(memory) or min(
            (1, *self._counts[-1:]), key=lambda parts: peak.total if (peak := self.peak(parts)) else math.inf
        )

    def settle(self, options: StepOptions, memory: int, xla: bool) -> int:
        """As `micro_batches_for`, but raises if the step cannot fit."""
        parts = self.micro_batches_for(options, memory)
        if (peak := self.peak(parts)) and cannot_fit(peak, memory, xla):
            enough = self.fewest(memory)
            fix = (
                f"It would fit with micro_batches={enough}."
                if enough
                else _SHARD_OR_GROW[options.variable_mode == "sharded"]
            )
            raise TowersError(f"{too_large(peak, memory)} {fix}{self.obstacle()}")
        return parts

    def obstacle(self) -> str:
        """A sentence to add to a refusal, where micro-batches would help and cannot be had."""
        whole = self.peak(1)
        is_wanted = whole is not None and whole.largest[0] == "activations" and self.shard > 1
        return _NO_PARTS if is_wanted and self.peak(2) is None else ""

    @property
    def _counts(self) -> list[int]:
        """Above 1, the fewest for each size of micro-batch."""
        counts = {math.ceil(self.shard / rows) for rows in range(1, self.shard)}
        return sorted(count for count in counts if count <= MAX_MICRO_BATCHES)


def cannot_fit(peak: Peak, memory: int, xla: bool) -> bool:
    """XLA fuses many activations away, so under it they do not count against a step."""
    return peak.variables + (peak.gradients + (0 if xla else peak.activations)) * (1 - MARGIN) > memory


def too_large(peak: Peak, memory: int) -> str:
    holder, held = peak.largest
    return f"{peak.device} needs {size(peak.total)}, and has {size(memory)}. The most, {size(held)}, is for {holder}."
