"""Every setting of a run, with its type and default. Needs no TensorFlow."""

import contextlib
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from towers.core.options import StepOptions
from towers.data.options import DataOptions
from towers.models.options import ModelOptions
from towers.settings import AnyCase, Count, Name, Names, Section

Args = Annotated[dict[str, Any], Field(default_factory=dict)]


class LossOptions(Section):
    name: Name | None = None
    factory: str | None = None
    args: Args
    class_weights: Annotated[Literal["balanced"], AnyCase] | list[float] | None = None

    @pydantic.field_validator("class_weights", mode="wrap")
    @classmethod
    def _weights(cls, given: Any, check: Any) -> Any:
        with contextlib.suppress(pydantic.ValidationError):
            weights = check(given)
            if not isinstance(weights, list) or (any(weights) and min(weights) >= 0):
                return weights
        raise ValueError("it should be balanced, or a list with a weight of 0 or more for each class")

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        self.require_one_of("name", "factory")
        return self

    @pydantic.model_validator(mode="before")
    @classmethod
    def _default_name(cls, given: Any) -> Any:
        if isinstance(given, dict) and not given.get("name") and not given.get("factory"):
            return {**given, "name": "cross_entropy"}
        return given


class InitOptions(Section):
    checkpoint: str | None = None
    exclude: Names = Field(default_factory=list)

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.exclude and not self.checkpoint:
            raise ValueError("exclude needs a checkpoint to exclude from")
        return self


class DeviceOptions(Section):
    kind: Annotated[Literal["auto", "gpu", "cpu"], AnyCase] = "auto"
    count: Count | None = None
    ids: list[int] | None = None
    virtual: bool = False
    memory_limit_mb: Count | None = None
    memory_growth: bool = True


class ScheduleOptions(Section):
    name: Name = "constant"
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    args: Args


class OptimizerOptions(Section):
    name: Name = "adam"
    learning_rate: Annotated[float, Field(ge=0)] = 1e-3
    args: Args
    schedule: ScheduleOptions = ScheduleOptions(args={})


class TrainOptions(Section):
    batch_size: Count = 128
    epochs: Count | None = None
    steps: Count | None = None
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    precision: Annotated[Literal["float32", "mixed_float16", "mixed_bfloat16"], AnyCase] = "float32"
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    trainable: Names = Field(default_factory=list)
    checkpoint_every: Count = 500
    keep_checkpoints: Count = 3
    eval_every: Count | None = None
    monitor: Annotated[str, Field(min_length=1)] | None = None
    better: Annotated[Literal["higher", "lower"], AnyCase] | None = None
    patience: Count | None = None
    log_every: Count = 50
    timeout_s: Annotated[float, Field(gt=0, le=1e6)] = 300.0

    @pydantic.model_validator(mode="before")
    @classmethod
    def _default_length(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("epochs") is None and given.get("steps") is None:
            return {**given, "epochs": 5}
        return given

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        self.require_one_of("epochs", "steps")
        if self.better and not self.monitor:
            raise ValueError("better describes the score that monitor names; add monitor, or remove it")
        return self

    @property
    def keeps_best(self) -> bool:
        return bool(self.monitor or self.patience)


class ExportOptions(Section):
    input: Annotated[Literal["tensor", "image_bytes"], AnyCase] = "tensor"


class Config(Section):
    model: ModelOptions
    data: DataOptions
    loss: LossOptions = LossOptions(args={})
    metrics: Names | None = None
    callbacks: Names = Field(default_factory=list)
    init: InitOptions = InitOptions()
    devices: DeviceOptions = DeviceOptions()
    step: StepOptions = StepOptions()
    optimizer: OptimizerOptions = OptimizerOptions(args={})
    train: TrainOptions = TrainOptions()
    cluster: Annotated[Literal["auto", "none"], AnyCase] = "auto"
    export: ExportOptions = ExportOptions()
    output_dir: Annotated[str, Field(min_length=1)]

    @pydantic.field_validator("step", mode="before")
    @classmethod
    def _empty_is_default(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None or key not in StepOptions.model_fields}
