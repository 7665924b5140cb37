"""`replicated`: every tower keeps the densely trained variables and their slots, and makes the same update itself.

The model's own variables are one tower's copy. All other variables are treated as in `central`.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.keras.variables import backend_variable
from towers.compat.tensorflow.variables import hidden_variable
from towers.devices.names import parse_device, same_device
from towers.errors import TowersError
from towers.step.modes.all_reduce import AllReduce
from towers.step.modes.central import Central
from towers.step.modes.copies import catch_up, copy_on, pass_on, refresh
from towers.step.modes.interface import OtherWorkers, Reduced
from towers.step.modes.update import Update
from towers.step.options import StepOptions
from towers.step.passes.program import home_of
from towers.step.tracing.nodes import Values


@dataclasses.dataclass(frozen=True, eq=False)
class _Replicas:
    """The towers' `devices`, less the weights' `home`, and the `update` that each makes on its copies."""

    home: str
    devices: list[str]
    update: Update

    @classmethod
    def of(cls, update: Update, towers: Sequence[str]) -> "_Replicas | None":
        homes = {home_of(update.layout.variables[number]) for number in update.layout.dense}
        devices = [device for device in dict.fromkeys(towers) if not all(same_device(home, device) for home in homes)]
        if not devices:
            return None
        if len(homes) > 1:
            raise TowersError(
                "variable_mode='replicated' needs the trained variables on one device, but they are spread over "
                f"several. Create them under towers.pin_variables('{towers[0]}'), or use variable_mode='central'."
            )
        replicas = cls(homes.pop(), devices, update.portable())
        for variable, device in itertools.product(replicas.variables, devices):
            copy_on(variable, device)
        return replicas

    @property
    def variables(self) -> list[Any]:
        return list(self.update.variables.values())

    def fill_on_first_step(self) -> None:
        """In a `tf.Graph`, no initializer that the user knows of sets the copies."""
        done = hidden_variable(lambda: tf.constant(True), "copies_are_set", str(parse_device(self.home).host))
        tf.cond(done.is_initialized(), tf.no_op, lambda: tf.group(refresh(self.variables), done.assign(True)))


@dataclasses.dataclass(eq=False)
class Replicated(Central):
    has_copies = True

    def __post_init__(self) -> None:
        self._replicas = _Replicas.of(self.update, self.devices) if self.update else None

    @staticmethod
    def home(options: StepOptions, devices: Sequence[str]) -> str | list[str]:
        return devices[0]

    @staticmethod
    def sync(variables: Sequence[Any]) -> tf.Operation | None:
        return refresh(variables)

    def read(self) -> list[Values]:
        if not (replicas := self._replicas):
            return super().read()
        if not tf.compat.v1.executing_eagerly_outside_functions():
            replicas.fill_on_first_step()
        for variable in replicas.variables:
            catch_up(variable, replicas.devices)
        kept = {number: self.layout.variables[number] for number in self.layout.dense}
        towers = self._sent([number for number in self.layout.reads if number not in kept])
        for device, values in zip(self.devices, towers, strict=True):
            with tf.device(device):
                for number, variable in kept.items():
                    own = copy_on(variable, device) if device in replicas.devices else backend_variable(variable)
                    values[f"value/{number}"] = own.read_value()
        return towers

    def reduce(self, towers: Mapping[int, Values], others: OtherWorkers | None) -> Reduced:
        """Keeps the summed buckets for each replica."""
        if not (replicas := self._replicas):
            return super().reduce(towers, others)
        if others:  # The sum over the workers arrives on one device.
            reduced = super().reduce(towers, others)
            dense = {bucket.name: reduced.gradients[bucket.name] for bucket in self.layout.gradients}
            return reduced._replace(kept=dict.fromkeys(replicas.devices, dense))
        totals, joined, _ = self._reduced_at_home(self.layout.totals, towers, None)
        all_reduce, sums = AllReduce(tuple(self.devices)), {device: dict[str, Any]() for device in self.devices}
        for number, bucket in enumerate(self.layout.gradients):
            parts = {index: tower[bucket.name] for index, tower in towers.items()}
            for device, total in zip(self.devices, all_reduce(number, parts), strict=True):
                sums[device][bucket.name] = total
        nearest = next((device for device in self.devices if device not in replicas.devices), self.devices[0])
        return Reduced(totals, joined | sums[nearest], {device: sums[device] for device in replicas.devices})

    def write(self, variable: Any, value: tf.Tensor, *, add: bool) -> None:
        super().write(variable, value, add=add)
        pass_on(variable)

    def apply(self, skipped: tf.Tensor, factor: tf.Tensor, gradients: Values, kept: Any) -> tf.Tensor:
        update, replicas = self.update, self._replicas
        assert update is not None
        if not replicas:
            skipped = super().apply(skipped, factor, gradients, kept)
            for variable in update.written:
                pass_on(variable)
            return skipped

        def everywhere() -> None:
            refresh(replicas.update.read_only)  # So that a new learning rate needs no sync.
            update.run(factor, gradients)
            for device in replicas.devices:
                replicas.update.run(factor, kept[device], device, lambda item, device=device: copy_on(item, device))
            left_out = (self.layout.variables[number] for number in self.layout.sparse + self.layout.ranges)
            mirrored = set(map(id, replicas.update.written)) - set(map(id, left_out))
            for variable in update.written:
                pass_on(variable, apart_from=replicas.devices if id(variable) in mirrored else ())

        tf.cond(skipped, lambda: None, everywhere)
        return skipped
