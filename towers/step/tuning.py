"""The choices in how a step is compiled. None of them changes its result beyond rounding."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from towers.errors import TowersError
from towers.step.options import StepOptions


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Whether XLA compiles the towers, whether it compiles the update, and whether tensors travel in buckets."""

    xla: bool = False
    xla_update: bool = False
    packed: bool = True

    @classmethod
    def by_rule(cls, options: StepOptions, devices: Sequence[str]) -> "Tuning":
        """The choice where nothing can be measured: buckets, and XLA only if it was asked for."""
        return cls().within(options)

    @classmethod
    def parse(cls, choice: Any) -> "Tuning":
        keys = [field.name for field in dataclasses.fields(cls)]
        if not isinstance(choice, dict) or not all(key in keys and isinstance(on, bool) for key, on in choice.items()):
            raise TowersError(f"tuning takes a dict of True or False for {', '.join(keys)}, not {choice!r}.")
        return cls(**choice)

    def within(self, options: StepOptions) -> "Tuning":
        """This choice, as far as the `xla` option leaves it open."""
        if options.xla == "auto":
            return self
        return dataclasses.replace(self, xla=options.xla, xla_update=self.xla_update and options.xla)

    def for_call(self, traced: Any) -> "Tuning":
        return self
