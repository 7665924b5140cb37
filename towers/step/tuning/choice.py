"""The choices in how a step is compiled. None of them changes its result beyond rounding."""

import dataclasses
from typing import Any

from towers.errors import TowersError
from towers.step.options import StepOptions


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Whether XLA compiles the towers, and whether large tensors travel in buckets as small ones do.

    The defaults are the rule for where nothing can be measured.
    """

    xla: bool = False
    packed: bool = True

    @classmethod
    def parse(cls, choice: Any) -> "Tuning":
        keys = [field.name for field in dataclasses.fields(cls)]
        if not isinstance(choice, dict) or not all(key in keys and isinstance(on, bool) for key, on in choice.items()):
            raise TowersError(f"tuning takes a dict of True or False for {' and '.join(keys)}, not {choice!r}.")
        return cls(**choice)

    def within(self, options: StepOptions, is_relaxed: bool = False) -> "Tuning":
        """This choice, as far as the `xla` option leaves it open. XLA would compile a relaxed call for every shape."""
        return dataclasses.replace(self, xla=self.xla and not is_relaxed if options.xla == "auto" else options.xla)
