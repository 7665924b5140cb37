"""Where the checks create a model's variables."""

from typing import Any

from towers.core.options import parse_options


def variable_device(devices: list[str], options: dict[str, Any]) -> str:
    """The device on which a step with these options wants its variables."""
    return devices[0] if parse_options(options).mode_on(devices) == "replicated" else "/cpu:0"
