"""The config's `data` section. Needs no TensorFlow."""

from typing import Annotated, Any, Literal, Self

import pydantic

from towers.settings import AnyCase, Count, Section


class DataOptions(Section):
    name: Annotated[Literal["digits", "synthetic"], AnyCase] | None = None
    format: Annotated[Literal["npz", "idx", "image_folder", "tfrecord"], AnyCase] | None = None
    factory: str | None = None
    train: str | None = None
    eval: str | None = None
    args: dict[str, Any] = pydantic.Field(default_factory=dict)
    image_size: tuple[Count, Count] | None = None
    preprocess: str | None = None
    batched: bool = False

    @pydantic.field_validator("image_size", mode="before")
    @classmethod
    def _square(cls, size: Any) -> Any:
        return (size, size) if isinstance(size, int | float | str) else size

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        self.require_one_of("name", "format", "factory")
        if self.format and not self.train:
            raise ValueError(f"the format {self.format} needs train: PATH")
        if not self.format and (self.train or self.eval):
            raise ValueError("train and eval are read only with a format; add format, or remove them")
        if self.batched and not self.factory:
            raise ValueError("batched describes a factory's dataset; remove it")
        return self
