"""`sharded`, as in FSDP: the variables are spread over the towers' own devices, and no tower ever has all of them.

Small variables are treated as in `central`. A large one stays at home until a layer group of the towers' program needs
it.
"""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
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
                f"    with towers.pin_variables(devices):\n"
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

    def prefetcher(self) -> "_LayerGroupPrefetcher":
        return _LayerGroupPrefetcher()


class _LayerGroupPrefetcher:
    """TensorFlow sends a tensor as soon as it exists. So each is made anew at its home, once the towers are near it.

    While the towers are in one stretch, the weights of the next arrive and the gradients of the last leave. Nothing
    else is under way, since a fetch also waits for the sums before those.
    """

    def __init__(self) -> None:
        self._done: collections.deque[list[tf.Tensor]] = collections.deque([[], []], maxlen=2)
        self._summed: collections.deque[list[tf.Tensor]] = collections.deque([[], [], []], maxlen=3)

    def advance(self, made: Sequence[tf.Tensor]) -> None:
        self._done.append(list(made) or self._done[-1])
        self._summed.append([])

    def reduce(self, operands: Mapping[int, tf.Tensor], devices: Sequence[str], home: str) -> tf.Tensor:
        """Along a ring that ends at home, so that no device holds more than its own part and one other."""
        last = next((index for index, device in enumerate(devices) if same_device(device, home)), -1)
        first, *others = sorted(operands, key=lambda index: (index - last - 1) % len(devices))
        total = operands[first]
        for index in others:
            with tf.device(devices[index]):
                total = tf.add(total, operands[index])
        with tf.device(home):
            self._summed[-1].append(total := tf.identity(total))
        return total

    def fetch(self, values: Sequence[tf.Tensor], homes: Sequence[str], devices: Sequence[str]) -> list[list[tf.Tensor]]:
        with tf.device(devices[0]):
            is_near = tf.group(*self._done[0], *self._summed[0])
        sent = []
        for value, home in zip(values, homes, strict=True):
            with tf.device(home), tf.control_dependencies([is_near]):
                sent.append(tf.identity(value))
        fetched = []
        for device in devices:
            with tf.device(device):  # Or each stage that reads one would fetch it for itself.
                fetched.append(list(map(tf.identity, sent)))
        return fetched


def is_spread_over_gpus(variables: Iterable[Any], devices: Sequence[str]) -> bool:
    """Whether weights are on several of the towers' GPUs, so that no one card has a model to replicate."""
    homes = {home_of(item) for item in variables if was_spread(item)}
    cards = {device for device in devices if parse_device(device).kind == "GPU"}
    return sum(any(same_device(home, card) for card in cards) for home in homes) > 1
