"""Chooses a run's variable mode and number of micro-batches from its predicted peak memory.

The prediction builds the model in a `tf.Graph`. A user's factory may cache its model, or draw from a generator of its
own, so that is done in another process, and the run's own call stays the first.
"""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from towers.cluster.joining import alone
from towers.compiler.memory.fitting import cannot_fit
from towers.data.sources import Data
from towers.settings import describe
from towers.training.config.schema import Config
from towers.training.job import load_data
from towers.training.planning.modes import Modes


@dataclasses.dataclass(frozen=True)
class Hardware:
    devices: list[str]
    workers: int
    memory: int
    xla: bool


@dataclasses.dataclass(frozen=True)
class Outcome:
    """`settings` are for the config's `step`. Without a prediction there are none, and `why` gives the cause."""

    why: str
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    refusal: str | None = None


def decide(config: Config, hardware: Hardware, data: Data) -> Outcome:
    if not (config.model.factory or config.loss.factory or any(":" in name for name in config.metrics or ())):
        return _decide(config, hardware, data)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "decision.json")
        file.write_text(json.dumps([config.model_dump(mode="json"), dataclasses.asdict(hardware)]))
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-m", __name__, str(file)]
        if status := subprocess.run(command, env=environment, input=b"", capture_output=True).returncode:
            return Outcome(f"the process that makes it ended with status {status}.")
        return Outcome(**json.loads(file.read_text()))


def _decide(config: Config, hardware: Hardware, data: Data | None = None) -> Outcome:
    try:
        with alone():
            modes = Modes(config, hardware.devices, data or load_data(config), hardware.memory, hardware.workers)
            choice = modes.choose()
            is_refused = cannot_fit(choice.peak, hardware.memory, hardware.xla)
            refusal = " ".join(modes.refusal(choice, hardware.memory)) if is_refused else None
    except Exception as error:  # A factory may need eager execution. A real fault shows again when it is built.
        return Outcome(f"the model cannot be built in a graph: {describe(error)}")
    return Outcome(choice.why, choice.step.model_dump(include={"variable_mode", "micro_batches"}), refusal)


def _answer(file: Path) -> None:
    config, hardware = json.loads(file.read_text())
    file.write_text(json.dumps(dataclasses.asdict(_decide(Config.model_validate(config), Hardware(**hardware)))))


if __name__ == "__main__":
    _answer(Path(sys.argv[1]))
