"""The config's `model` section. Needs no TensorFlow."""

from typing import Any, Self

import pydantic

from towers.settings import Name, Section


class ModelOptions(Section):
    name: Name | None = None
    factory: str | None = None
    args: dict[str, Any] = pydantic.Field(default_factory=dict)

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        self.require_one_of("name", "factory")
        return self
