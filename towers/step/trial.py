"""Finds the fastest tuning."""

from typing import Any

from towers.step.tuning import Tuning


def fastest(traced: Any, build: Any, tensors: Any) -> Any:
    tuning = Tuning.by_rule(traced.options, traced.devices)
    return tuning, build(tuning)
