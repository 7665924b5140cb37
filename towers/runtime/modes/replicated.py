"""`replicated`: every tower keeps the densely trained variables and their slots, and makes the same update itself.

The model's own variables are one tower's copy. Towers also keep the variables that a step only reads. All others are
treated as in `central`.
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
from towers.compiler.ir.nodes import Values, emit
from towers.compiler.scheduling.buckets import Bucket
from towers.compiler.scheduling.global_ops import Mirrored, Work
from towers.compiler.scheduling.layer_groups import LARGE_BYTES
from towers.compiler.scheduling.tower_program import Layout, home_of
from towers.core.options import StepOptions
from towers.devices.kernels import can_hold_variable
from towers.devices.names import parse_device, same_device
from towers.errors import TowersError
from towers.runtime.modes.all_reduce import by_copies, by_nccl, from_host, is_worth_slicing, require_nccl
from towers.runtime.modes.central import Central
from towers.runtime.modes.copies import catch_up, copy_on, pass_on, refresh
from towers.runtime.modes.fingerprints import can_be_watched, refresh_if_assigned, refresh_what_differs
from towers.runtime.modes.interface import OtherWorkers, Reduced
from towers.runtime.modes.update import Update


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
                f"several. Create them under towers.pin_variables('{towers[0]}'), or use variable_mode='sharded' "
                "or 'central'."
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
        if self.options.all_reduce == "nccl" and len(self.devices) > 1:
            require_nccl(self.devices)
        self._frozen, self._replicas = self._worth_keeping(), None
        for variable in self._frozen:
            for device in self._away_from(variable):
                copy_on(variable, device)
        if update := self.update:
            weights = [update.layout.variables[number] for number in update.layout.dense]
            if not self.options.may_be_central or (update.is_portable and self._are_on_one_tower(weights)):
                self._replicas = _Replicas.of(weights, lambda: list(self._portable.variables.values()), self.devices)
        elif (mirrored := self.mirrored) and self._can_mirror(mirrored):
            self._replicas = _Replicas.of(mirrored.weights, lambda: mirrored.variables, self.devices)

    @property
    def copied(self) -> list[Any]:
        return [*self._frozen, *(self._replicas.variables if self._replicas else ())]

    def _worth_keeping(self) -> list[Any]:
        """A few frozen variables are sent more quickly than they are checked. In a `tf.Graph`, nothing sets a copy."""
        frozen = [item for item in self.frozen if self._away_from(item) and can_be_watched(item, self.devices)]
        size = sum(item.shape.num_elements() * item.dtype.size for item in map(backend_variable, frozen))
        return frozen if size >= LARGE_BYTES and tf.compat.v1.executing_eagerly_outside_functions() else []

    def _away_from(self, variable: Any) -> list[str]:
        home = home_of(variable)
        return [device for device in dict.fromkeys(self.devices) if not same_device(home, device)]

    @functools.cached_property
    def _portable(self) -> Update:
        assert self.update is not None
        return self.update.portable()

    def _can_mirror(self, mirrored: Mirrored) -> bool:
        kinds = {parse_device(device).kind or "CPU" for device in self.devices} - {"CPU"}
        dtypes = {tf.as_dtype(variable.dtype) for variable in mirrored.variables}
        fits = all(can_hold_variable(dtype, kind) for dtype in dtypes for kind in kinds)
        return fits and (not self.options.may_be_central or self._are_on_one_tower(mirrored.weights))

    def _are_on_one_tower(self, weights: Sequence[Any]) -> bool:
        """`auto` updates any others where they are."""
        homes = set(map(home_of, weights))
        return len(homes) == 1 and any(same_device(home, device) for home in homes for device in self.devices)

    @staticmethod
    def home(options: StepOptions, devices: Sequence[str]) -> str | list[str]:
        return devices[0]

    @staticmethod
    def sync(variables: Sequence[Any]) -> tf.Operation | None:
        return refresh_what_differs(variables) if tf.executing_eagerly() else refresh(variables)

    @staticmethod
    def follow(variables: Sequence[Any]) -> None:
        if tf.executing_eagerly():
            refresh(variables)
            return
        for variable in variables:
            pass_on(variable)

    def read(self, layout: Layout) -> list[Values]:
        read = {id(layout.variables[number]): number for number in layout.reads}
        frozen, weights = [item for item in self._frozen if id(item) in read], []
        if replicas := self._replicas:
            if not tf.compat.v1.executing_eagerly_outside_functions():
                replicas.fill_on_first_step()
            for variable in replicas.variables:
                catch_up(variable, replicas.devices)
            weights = [item for item in replicas.weights if id(item) in read]
            if not self.calls_sync:
                refresh_if_assigned(weights, replicas.variables)
        if self.calls_sync:
            for variable in frozen:
                catch_up(variable, self.devices)
        else:
            refresh_if_assigned(frozen, frozen)
        kept = {read[id(variable)]: variable for variable in (*frozen, *weights)}
        towers = self._sent(layout, [number for number in layout.reads if number not in kept])
        for device, values in zip(self.devices, towers, strict=True):
            with tf.device(device):
                for number, item in kept.items():
                    own = backend_variable(item) if same_device(home_of(item), device) else copy_on(item, device)
                    values[f"value/{number}"] = own.read_value()
        return towers

    def reduce(self, layout: Layout, towers: Mapping[int, Values], others: OtherWorkers | None) -> Reduced:
        """Keeps the summed buckets for each replica."""
        if not (replicas := self._replicas):
            return super().reduce(layout, towers, others)
        sums = {device: dict[str, Any]() for device in self.devices}
        totals, joined, _ = self._reduced_at_home(layout, layout.sums if others else layout.totals, towers, others)
        for bucket in layout.gradients:
            if not others:
                all_reduce = by_nccl if self.options.all_reduce == "nccl" else by_copies
                each = all_reduce({index: tower[bucket.name] for index, tower in towers.items()}, self.devices)
            elif self._crosses_in_slices(bucket):
                each = from_host(joined[bucket.name], self.devices)
            else:
                each = [joined[bucket.name]] * len(self.devices)
            for device, total in zip(self.devices, each, strict=True):
                sums[device][bucket.name] = total
        nearest = next((device for device in self.devices if device not in replicas.devices), self.devices[0])
        return Reduced(totals, joined | sums[nearest], {device: sums[device] for device in replicas.devices})

    def _crosses_in_slices(self, bucket: Bucket) -> bool:
        return is_worth_slicing(bucket.spec, self.devices) if self._replicas else super()._crosses_in_slices(bucket)

    def write(self, variable: Any, value: tf.Tensor, *, add: bool, only_if: tf.Tensor | None) -> None:
        super().write(variable, value, add=add, only_if=only_if)
        pass_on(variable)

    def apply(self, skipped: tf.Tensor, factor: tf.Tensor, gradients: Values, kept: Any) -> tf.Tensor:
        update, replicas = self.update, self._replicas
        assert update is not None
        if not replicas:
            skipped = super().apply(skipped, factor, gradients, kept)
            for variable in update.written:
                pass_on(variable)
            return skipped
        refresh(self._portable.read_only)  # So that a new learning rate needs no sync.
        update.run_on(update.home, backend_variable, skipped, factor, gradients)
        for device in replicas.devices:
            self._portable.run_on(device, functools.partial(copy_on, device=device), skipped, factor, kept[device])
        left_out = (update.layout.variables[number] for number in update.layout.sparse + update.layout.ranges)
        mirrored = set(map(id, self._portable.written)) - set(map(id, left_out))
        for variable in update.written:
            pass_on(variable, apart_from=replicas.devices if id(variable) in mirrored else ())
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
