"""`replicated`: every tower keeps the densely trained variables and their slots, and makes the same update itself.

The model's own variables are one tower's copy. All other variables are treated as in `central`.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.keras.variables import backend_variable
from towers.compat.tensorflow.variables import hidden_variable
from towers.devices.kernels import can_hold_variable
from towers.devices.names import parse_device, same_device
from towers.errors import TowersError
from towers.step.modes.all_reduce import AllReduce
from towers.step.modes.central import Central
from towers.step.modes.copies import catch_up, copy_on, pass_on, refresh
from towers.step.modes.fingerprints import refresh_if_assigned
from towers.step.modes.interface import OtherWorkers, Reduced
from towers.step.modes.update import Update
from towers.step.options import StepOptions
from towers.step.passes.program import Layout, home_of
from towers.step.passes.work import Mirrored, Work
from towers.step.tracing.nodes import Values, emit


@dataclasses.dataclass(frozen=True, eq=False)
class _Replicas:
    """The towers' `devices`, less the `home` of the `weights`. Each has copies of all the `variables`."""

    home: str
    devices: list[str]
    weights: Sequence[Any]
    variables: Sequence[Any]

    @classmethod
    def of(
        cls, weights: Sequence[Any], variables: Callable[[], Sequence[Any]], towers: Sequence[str]
    ) -> "_Replicas | None":
        homes = set(map(home_of, weights))
        devices = [device for device in dict.fromkeys(towers) if not all(same_device(home, device) for home in homes)]
        if not devices:
            return None
        if len(homes) > 1:
            raise TowersError(
                "variable_mode='replicated' needs the trained variables on one device, but they are spread over "
                f"several. Create them under towers.pin_variables('{towers[0]}'), or use variable_mode='central'."
            )
        replicas = cls(homes.pop(), devices, weights, variables())
        for variable, device in itertools.product(replicas.variables, devices):
            copy_on(variable, device)
        return replicas

    def fill_on_first_step(self) -> None:
        """In a `tf.Graph`, no initializer that the user knows of sets the copies."""
        done = hidden_variable(lambda: tf.constant(True), "copies_are_set", str(parse_device(self.home).host))
        tf.cond(done.is_initialized(), tf.no_op, lambda: tf.group(refresh(self.variables), done.assign(True)))


@dataclasses.dataclass(eq=False)
class Replicated(Central):
    has_copies = True

    def __post_init__(self) -> None:
        self._replicas = None
        if update := self.update:
            weights = [update.layout.variables[number] for number in update.layout.dense]
            self._replicas = _Replicas.of(weights, lambda: list(self._portable.variables.values()), self.devices)
        elif (mirrored := self.mirrored) and self._can_mirror(mirrored):
            self._replicas = _Replicas.of(mirrored.weights, lambda: mirrored.variables, self.devices)

    @functools.cached_property
    def _portable(self) -> Update:
        assert self.update is not None
        return self.update.portable()

    def _can_mirror(self, mirrored: Mirrored) -> bool:
        """`auto` leaves variables that are spread over several devices where they are."""
        kinds = {parse_device(device).kind or "CPU" for device in self.devices} - {"CPU"}
        dtypes = {tf.as_dtype(variable.dtype) for variable in mirrored.variables}
        fits = all(can_hold_variable(dtype, kind) for dtype in dtypes for kind in kinds)
        return fits and (self.options.variable_mode != "auto" or len(set(map(home_of, mirrored.weights))) == 1)

    @staticmethod
    def home(options: StepOptions, devices: Sequence[str]) -> str | list[str]:
        return devices[0]

    @staticmethod
    def sync(variables: Sequence[Any]) -> tf.Operation | None:
        return refresh(variables)

    @staticmethod
    def follow(variables: Sequence[Any]) -> None:
        if tf.executing_eagerly():
            refresh(variables)
            return
        for variable in variables:
            pass_on(variable)

    def read(self, layout: Layout) -> list[Values]:
        if not (replicas := self._replicas):
            return super().read(layout)
        if not tf.compat.v1.executing_eagerly_outside_functions():
            replicas.fill_on_first_step()
        for variable in replicas.variables:
            catch_up(variable, replicas.devices)
        weights = set(map(id, replicas.weights))
        kept = {number: layout.variables[number] for number in layout.reads if id(layout.variables[number]) in weights}
        if kept and self.mirrored and self.mirrored.may_be_assigned:
            refresh_if_assigned(list(kept.values()), replicas.variables, replicas.devices)
        towers = self._sent(layout, [number for number in layout.reads if number not in kept])
        for device, values in zip(self.devices, towers, strict=True):
            with tf.device(device):
                for number, variable in kept.items():
                    own = copy_on(variable, device) if device in replicas.devices else backend_variable(variable)
                    values[f"value/{number}"] = own.read_value()
        return towers

    def reduce(self, layout: Layout, towers: Mapping[int, Values], others: OtherWorkers | None) -> Reduced:
        """Keeps the summed buckets for each replica."""
        if not (replicas := self._replicas):
            return super().reduce(layout, towers, others)
        if others:  # The sum over the workers arrives on one device.
            reduced = super().reduce(layout, towers, others)
            dense = {bucket.name: reduced.gradients[bucket.name] for bucket in layout.gradients}
            return reduced._replace(kept=dict.fromkeys(replicas.devices, dense))
        totals, joined, _ = self._reduced_at_home(layout, layout.totals, towers, None)
        all_reduce, sums = AllReduce(tuple(self.devices)), {device: dict[str, Any]() for device in self.devices}
        for number, bucket in enumerate(layout.gradients):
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
            refresh(self._portable.read_only)  # So that a new learning rate needs no sync.
            update.run(factor, gradients)
            for device in replicas.devices:
                self._portable.run(factor, kept[device], device, lambda item, device=device: copy_on(item, device))
            left_out = (update.layout.variables[number] for number in update.layout.sparse + update.layout.ranges)
            mirrored = set(map(id, self._portable.written)) - set(map(id, left_out))
            for variable in update.written:
                pass_on(variable, apart_from=replicas.devices if id(variable) in mirrored else ())

        tf.cond(skipped, lambda: None, everywhere)
        return skipped

    def run(self, work: Work, values: Values, kept: Any) -> None:
        devices = self._replicas.devices if self._replicas and work.mirrored else []
        if devices:
            for variable in work.mirrored_variables.values():
                catch_up(variable, devices)
            refresh(work.settings)  # So that a new learning rate needs no sync.
            emit(work.nodes, values)  # Just as on the replicas, so that all round alike.
        else:
            super().run(work, values, kept)
        for device in devices:
            handles = {name: copy_on(item, device).handle for name, item in work.mirrored_variables.items()}
            emit(work.mirrored, collections.ChainMap(kept.setdefault(device, {}), handles, values), device)
        mirrored = set(map(id, work.mirrored_variables.values()))
        for variable in work.written:
            pass_on(variable, apart_from=devices if id(variable) in mirrored else ())
