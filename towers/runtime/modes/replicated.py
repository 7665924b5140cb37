"""`replicated`, or data parallelism: every tower keeps the densely trained variables and their slots, and makes the
same update itself.

The model's own variables are one tower's copy. Towers also keep the variables that a step only reads. All others are
treated as in `central`.
"""

import collections
import copy
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.keras.variables import backend_variable
from towers.compat.tensorflow.graphs import leave_results_in_place
from towers.compat.tensorflow.variables import hidden_variable
from towers.compiler.ir.nodes import emit
from towers.compiler.ir.values import Values
from towers.compiler.scheduling.buckets import Bucket
from towers.compiler.scheduling.global_ops import GlobalOps
from towers.compiler.scheduling.layer_groups import LARGE_BYTES
from towers.compiler.scheduling.replicated_update import ReplicatedUpdate
from towers.compiler.scheduling.tower_program import TowerIO
from towers.core.options import StepOptions
from towers.core.pinning import home_of
from towers.devices.kernels import can_hold_variable
from towers.devices.names import host_of, parse_device, same_device
from towers.errors import TowersError
from towers.runtime.modes.all_reduce import by_copies, by_nccl, from_host, is_worth_slicing, on_device
from towers.runtime.modes.central import CentralMode
from towers.runtime.modes.copies import catch_up, copy_on, pass_on, refresh
from towers.runtime.modes.fingerprints import are_current, can_be_watched, refresh_if_assigned, refresh_what_differs
from towers.runtime.modes.interface import ByDevice, ByTower, Nest, VariableMode
from towers.runtime.workers import CrossWorker


@dataclasses.dataclass(eq=False)
class ReplicatedMode(CentralMode):
    """`_replica_devices` repeat the update on their copies: all the towers' devices but the home of the weights."""

    has_copies = True

    def __post_init__(self) -> None:
        self._frozen, self._checks_copies = self._worth_keeping(), not self.calls_sync
        for variable in self._frozen:
            for device in self._away_from(variable):
                copy_on(variable, device)
        self._replica_devices = self._devices_to_repeat(self.update) if self.update else []
        self._replicated = self.update.variables if self.update and self._replica_devices else []
        for variable, device in itertools.product(self._replicated, self._replica_devices):
            copy_on(variable, device)

    @property
    def copied(self) -> list[Any]:
        return [*self._frozen, *self._replicated]

    def _worth_keeping(self) -> list[Any]:
        """A few frozen variables are sent more quickly than they are checked. In a `tf.Graph`, nothing sets a copy."""
        frozen = [item for item in self.frozen if self._away_from(item) and can_be_watched(item, self.devices)]
        size = sum(item.shape.num_elements() * item.dtype.size for item in map(backend_variable, frozen))
        return frozen if size >= LARGE_BYTES and tf.compat.v1.executing_eagerly_outside_functions() else []

    def _away_from(self, variable: Any) -> list[str]:
        home = home_of(variable)
        return [device for device in dict.fromkeys(self.devices) if not same_device(home, device)]

    def _devices_to_repeat(self, update: ReplicatedUpdate) -> list[str]:
        """Under `auto`, weights that are not all on one tower's device are updated only where they are."""
        kinds = {parse_device(device).kind or "CPU" for device in self.devices} - {"CPU"}
        dtypes = {tf.as_dtype(variable.dtype) for variable in update.variables}
        if not all(can_hold_variable(dtype, kind) for dtype in dtypes for kind in kinds):
            return []
        homes, towers = set(map(home_of, update.weights)), list(dict.fromkeys(self.devices))
        others = [device for device in towers if not all(same_device(home, device) for home in homes)]
        if self.options.may_be_central and (len(homes) > 1 or others == towers):
            return []
        if others and len(homes) > 1:
            raise TowersError(
                "variable_mode='replicated' needs the trained variables on one device, but they are spread over "
                f"several. Create them under towers.pin_variables('{towers[0]}'), or use variable_mode='sharded' "
                "or 'central'."
            )
        return others

    def _fill_copies_on_first_step(self, home: str) -> None:
        """In a `tf.Graph`, no initializer that the user knows of sets the copies."""
        done = hidden_variable(lambda: tf.constant(True), "copies_are_set", host_of(home))
        tf.cond(done.is_initialized(), tf.no_op, lambda: tf.group(refresh(self._replicated), done.assign(True)))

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

    def optimistically(self, run: Callable[[VariableMode], Nest]) -> Nest:
        """Checks the copies beside the towers' work, so that the GPUs do not wait for the host to compare them."""
        watched = [*self._frozen, *(self.update.weights if self.update and self._replica_devices else ())]
        if self.calls_sync or not watched:
            return run(self)
        trusting = copy.copy(self)
        trusting._checks_copies = False
        results = run(trusting)

        def is_stale(stale: tf.Tensor, _: Nest) -> tf.Tensor:
            leave_results_in_place()
            return stale

        def again(stale: tf.Tensor, first: Nest) -> tuple[tf.Tensor, Nest]:
            # The first attempt must have finished, so that the two do not hold their activations at once.
            with tf.control_dependencies(tf.nest.flatten(first)):
                refresh(self.copied)
            second = run(trusting)
            redone = tf.nest.map_structure(lambda like, own: on_device(like.device, tf.identity, own), results, second)
            with tf.device(host):
                stale = tf.logical_not(stale)
            leave_results_in_place()
            return stale, redone

        with tf.device(host := host_of(self.devices[0])):
            stale = tf.logical_not(are_current(watched))
        # A loop that runs once or never. It leaves each tensor on its device, where a branch would move all to one.
        with tf.device(None):
            return tf.while_loop(is_stale, again, (stale, results), parallel_iterations=1, name="redo")[1]

    def read(self, io: TowerIO) -> list[Values]:
        read = {id(value.variable): value for value in io.reads}
        frozen, weights = [item for item in self._frozen if id(item) in read], []
        if self.update and self._replica_devices:
            if not tf.compat.v1.executing_eagerly_outside_functions():
                self._fill_copies_on_first_step(home_of(self.update.weights[0]))
            for variable in self._replicated:
                catch_up(variable, self._replica_devices)
            weights = [item for item in self.update.weights if id(item) in read]
            if self._checks_copies:
                refresh_if_assigned(weights, self._replicated)
        if self.calls_sync:
            for variable in frozen:
                catch_up(variable, self.devices)
        elif self._checks_copies:
            refresh_if_assigned(frozen, frozen)
        kept = {read[id(variable)]: variable for variable in (*frozen, *weights)}
        towers = self._broadcast([value for value in io.reads if value not in kept], io.packed)
        for device, values in zip(self.devices, towers, strict=True):
            with tf.device(device):
                for value, item in kept.items():
                    own = backend_variable(item) if same_device(home_of(item), device) else copy_on(item, device)
                    values[value] = own.read_value()
        return towers

    def reduce(
        self, io: TowerIO, towers: ByTower, workers: CrossWorker | None, values: Values, replicas: ByDevice
    ) -> None:
        nccl = self.nccl if self.nccl and (self.nccl.worker_count > 1 or not workers) else None
        if not (self._replica_devices or nccl):
            super().reduce(io, towers, workers, values, replicas)
            return
        to_all = io.buckets if io.nccl else io.for_replicas
        at_home = io.buckets if workers and not nccl else [] if io.nccl else io.others
        values |= self._reduced_at_home(io, at_home, towers, workers)
        nearest = next((device for device in self.devices if device not in self._replica_devices), self.devices[0])
        for bucket in to_all:
            operands = {index: tower[bucket.value] for index, tower in towers.items()}
            if io.nccl:
                sums = list(operands.values())
            elif nccl:
                name, after = (workers.next_name(), [workers.agreed]) if workers else (next(nccl.names), [])
                sums = by_nccl(operands, nccl, name, after)
            elif not workers:
                sums = by_copies(operands, self.devices)
            elif self._crosses_in_slices(bucket):
                sums = from_host(values[bucket.value], self.devices)
            else:
                sums = [values[bucket.value]] * len(self.devices)
            totals = dict(zip(self.devices, sums, strict=True))
            values[bucket.value] = totals[nearest]
            for device in self._replica_devices:
                replicas.setdefault(device, {})[bucket.value] = totals[device]

    def _crosses_in_slices(self, bucket: Bucket) -> bool:
        has_replicas = bool(self._replica_devices)
        return is_worth_slicing(bucket.spec, self.devices) if has_replicas else super()._crosses_in_slices(bucket)

    def run(self, ops: GlobalOps, values: Values, replicas: ByDevice) -> None:
        devices = self._replica_devices if ops.repeated else []
        if devices:
            for variable in ops.replica_variables.values():
                catch_up(variable, devices)
            refresh(ops.hyperparameters)  # So that a new learning rate needs no sync.
            emit(ops.staged.at_home, values)  # Just as on the replicas, so that all round alike.
        else:
            super().run(ops, values, replicas)
        for device in devices:
            handles = {handle: copy_on(item, device).handle for handle, item in ops.replica_variables.items()}
            emit(ops.staged.on_replicas, collections.ChainMap(replicas.setdefault(device, {}), handles, values), device)
        replicated = set(map(id, ops.replica_variables.values()))
        for variable in ops.written:
            pass_on(variable, apart_from=devices if id(variable) in replicated else ())
