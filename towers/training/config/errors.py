"""Pydantic's findings about a config, as one sentence."""

from collections.abc import Sequence
from typing import Any

import pydantic

from towers.errors import did_you_mean
from towers.training.config.schema import Config


def explain(error: pydantic.ValidationError) -> str:
    """An unknown key comes first, since a misspelt key is also a missing one."""
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    place, kind = problem["loc"][:2], problem["type"]
    # A value that may have several types has one finding for each, under the name of that type.
    alike = [other for other in error.errors() if place[0:1] == ("step",) and other["loc"][:2] == place]
    key = ".".join(map(str, place if len(alike) > 1 else problem["loc"]))
    reasons = [other["msg"].removeprefix("Value error, ").rstrip(".") for other in alike or [problem]]
    message = ", or ".join(reasons).replace("Input should", "it should")
    if kind == "extra_forbidden":
        *sections, last = problem["loc"]
        known = _keys(sections)
        elsewhere = [f"{name}.{last}" for name in Config.model_fields if last in _keys([name])]
        nearest = f" Did you mean '{elsewhere[0]}'?" if len(elsewhere) == 1 else did_you_mean(str(last).lower(), known)
        return f"unknown key '{key}'.{nearest} The keys here are {', '.join(known)}."
    if kind == "missing":
        return (
            f"'{key}' is missing. A config needs model and data, such as model: {{name: mlp}}, data: {{name: digits}}."
        )
    if kind == "model_type":
        return f"{key} is {problem['input']!r}, but it is a section, with the keys {', '.join(_keys(problem['loc']))}."
    if isinstance(problem["input"], dict):
        return f"{key}: {message}."
    return f"{key} is {problem['input']!r}, but {message}."


def _keys(sections: Sequence[Any]) -> list[str]:
    model: Any = Config
    for section in sections:
        model = model.model_fields[section].annotation
    return list(getattr(model, "model_fields", ()))
