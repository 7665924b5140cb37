"""`sharded`, as in FSDP: the variables are spread over the towers' own devices, and no tower ever has all of them.

Small variables are treated as in `central`. A large one stays on its device until a layer group needs it.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.keras.variables import backend_variable
from towers.compiler.ir.values import Values
from towers.compiler.scheduling.layer_groups import large_bytes
from towers.compiler.scheduling.tower_program import TowerIO
from towers.core.options import StepOptions
from towers.core.pinning import home_of, was_spread
from towers.devices.names import parse_device, same_device
from towers.errors import TowersError
from towers.runtime.modes.central import CentralMode


@dataclasses.dataclass(eq=False)
class ShardedMode(CentralMode):
    streams_weights = True

    def __post_init__(self) -> None:
        weights = [item for item in self.read_by_towers if backend_variable(item).shape.rank]
        homes = set(map(home_of, weights))
        if len(set(self.devices)) > 1 and len(weights) > 1 and len(homes) == 1 and not any(map(was_spread, weights)):
            raise TowersError(
                f"variable_mode='sharded' needs the variables spread over the towers, but all {len(weights)} are on "
                f"{homes.pop()}, and a variable cannot move. Build the model like this:\n"
                "    with towers.pin_variables(devices):\n"
                "        model = ..."
            )

    @staticmethod
    def home(options: StepOptions, devices: Sequence[str]) -> str | list[str]:
        return list(dict.fromkeys(devices))

    def read(self, io: TowerIO) -> list[Values]:
        at_home: Values = {}
        for value in (value for value in io.reads if large_bytes(value.variable)):
            with tf.device(home_of(value.variable)):
                at_home[value] = backend_variable(value.variable).read_value()
        small = self._broadcast([value for value in io.reads if value not in at_home], io.packed)
        return [at_home | values for values in small]


def is_spread_over_gpus(variables: Iterable[Any], devices: Sequence[str]) -> bool:
    """Whether weights are on several of the towers' GPUs, so that no one GPU has a model to replicate."""
    homes = {home_of(item) for item in variables if was_spread(item)}
    gpus = {device for device in devices if parse_device(device).kind == "GPU"}
    return sum(any(same_device(home, gpu) for gpu in gpus) for home in homes) > 1
