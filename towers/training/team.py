"""A run's processes: one, several synchronous workers, or a chief with other tasks' devices."""

import contextlib
import dataclasses
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from towers.cluster.driving import Driver
from towers.cluster.joining import current_driver, current_workers, join
from towers.cluster.layout import read_layout
from towers.cluster.node_gpus import hide_other_tasks_gpus
from towers.cluster.workers import Workers
from towers.core.options import StepOptions
from towers.data.shares import FULL_BATCH, Share
from towers.data.sources import Data
from towers.data.splits import TableSplit
from towers.devices.configure import configure_devices
from towers.devices.names import parse_device
from towers.errors import RunFailedError, TowersError
from towers.training.config.flat import flattened
from towers.training.config.schema import Config
from towers.training.signals import RESUMABLE, Stopped, noting_signals, stopping_when_asked


@dataclasses.dataclass(frozen=True)
class Team:
    """Workers must call its methods in the same order."""

    workers: Workers | None = None
    driver: Driver | None = None
    has_signal: Callable[[], bool] | None = None

    @property
    def is_chief(self) -> bool:
        return self.workers is None or self.workers.layout.is_chief

    def share(self, towers: int) -> Share:
        return Share(self.workers.index, self.workers.count, towers) if self.workers else FULL_BATCH

    def all_devices(self, own: Sequence[str]) -> list[str]:
        """The towers of the whole run, given this process's."""
        tasks = [task.device for task in self.workers.layout.tasks] if self.workers else [""]
        return [task + device for task in tasks for device in own]

    def placed(self, config: Config) -> Config:
        """The config with its variables on the parameter servers, if there are any."""
        step = config.step
        if self.driver is None:
            if remote := remote_variable_devices(step):
                raise TowersError(
                    f"step.variable_device names {remote[0]}, but this run has no parameter servers. "
                    "Start it with towers launch --ps, or remove the setting."
                )
            return config
        if step.variable_mode not in ("central", "auto"):
            raise TowersError(
                f"step.variable_mode is {step.variable_mode}, which would leave the ps tasks idle. Use central."
            )
        self.driver.require(remote := remote_variable_devices(step))
        return with_variables_on(config, step.variable_device if remote else self.driver.variable_devices)

    def require_same(self, config: Config, devices: Sequence[str], data: Data) -> None:
        if self.workers:
            facts = {**_settings(config), "the number of towers": len(devices), **_data_facts(data)}
            self.workers.require_same(facts, "Give every worker the same config and data.")

    def from_chief(self, value: Any) -> Any:
        return self.workers.gather(value)[0] if self.workers else value

    def least(self, number: int) -> int:
        return int(self.workers.poll(number).min()) if self.workers else number

    def stopping_when_asked(self) -> contextlib.AbstractContextManager[Callable[[], None]]:
        """Yields a function that raises `Stopped`, on all workers at once, when any task has had a signal."""
        return contextlib.nullcontext(self._check_signals) if self.has_signal else stopping_when_asked()

    def _check_signals(self) -> None:
        here = bool(self.has_signal and self.has_signal())
        if not self.least(not here) or (self.driver and self.driver.is_asked_to_stop()):
            raise Stopped


@contextlib.contextmanager
def joined(config: Config) -> Iterator[Team]:
    """A task that only serves the chief never gets into the block, and exits when the chief does."""
    layout = read_layout() if config.cluster == "auto" else None
    if layout is None:
        if current_workers() or current_driver():
            raise TowersError("cluster is none, but this process has joined one. Remove one of the two.")
        yield Team()
        return
    if layout.own.job == "ps":
        configure_devices(kind="cpu")
    else:
        hide_other_tasks_gpus(layout)
        own_devices(config)
    with noting_signals() as has_signal:  # From the start, since no worker may leave without the others.
        join(layout, config.train.timeout_s, has_signal)
        team = Team(current_workers(), current_driver(), has_signal)
        try:
            yield team
        except (Stopped, Exception) as error:
            is_bad_input = isinstance(error, TowersError) and not isinstance(error, RunFailedError)
            if team.driver:
                team.driver.status = RESUMABLE if isinstance(error, Stopped) else 2 if is_bad_input else 1
            raise


def own_devices(config: Config) -> list[str]:
    try:
        return configure_devices(**config.devices.model_dump())
    except TowersError as error:
        raise TowersError(f"devices: {error}") from None


def remote_variable_devices(step: StepOptions) -> list[str]:
    names = [step.variable_device] if isinstance(step.variable_device, str) else step.variable_device
    return [name for name in names if parse_device(name).job not in (None, "localhost")]


def with_variables_on(config: Config, devices: str | list[str]) -> Config:
    step = config.step.model_copy(update={"variable_mode": "central", "variable_device": devices})
    return config.model_copy(update={"step": step})


def _settings(config: Config) -> dict[str, Any]:
    """All that decides a step or its order. Paths and GPUs may differ from host to host."""
    left_out = {"data.train", "data.eval", "train.timeout_s", "devices", "init", "export", "output_dir"}
    settings = {key: value for key, value in flattened(config).items() if not {key, key.split(".")[0]} & left_out}
    for key in (key for key in settings if key.endswith((".factory", ".preprocess")) and settings[key]):
        settings[key] = Path(settings[key]).name
    if settings.get("model.preset"):
        settings["model.preset"] = Path(settings["model.preset"]).name
    lists = {"metrics": config.metrics, "callbacks": config.callbacks}
    return settings | {key: names and [Path(name).name for name in names] for key, names in lists.items()}


def _data_facts(data: Data) -> dict[str, str]:
    facts = {}
    for name, split in (("the training data", data.train), ("the evaluation data", data.eval)):
        if isinstance(split, TableSplit):
            checksum = zlib.crc32(np.ascontiguousarray(split.labels).tobytes())
            facts[name] = f"{len(split.table):,} examples with the label checksum {checksum}"
        elif split:
            facts[name] = f"a dataset of cardinality {int(split.dataset.cardinality())}"
            facts[f"the order of {name}"] = f"first labels with the checksum {split.order_checksum()}"
    return facts
