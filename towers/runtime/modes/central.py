"""`central`: a variable stays at home. In every step its value goes to the towers, and its gradient comes back."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf

from towers.cluster.joining import current_workers
from towers.compat.keras.variables import backend_variable
from towers.compiler.ir.nodes import Values
from towers.compiler.manual.collectives import GATHER, SUM, combine
from towers.compiler.scheduling.buckets import Bucket, make_buckets, unpack_all
from towers.compiler.scheduling.global_ops import Work
from towers.compiler.scheduling.tower_program import Layout, home_of, item_of, number_in
from towers.core.options import StepOptions
from towers.devices.names import parse_device, same_device
from towers.runtime.modes.all_reduce import from_host, is_worth_slicing, to_host
from towers.runtime.modes.gradients import merge_joined
from towers.runtime.modes.home import run_at_home
from towers.runtime.modes.interface import OtherWorkers, Reduced, VariableMode


class Central(VariableMode):
    @staticmethod
    def home(options: StepOptions, devices: Sequence[str]) -> str | list[str]:
        return options.variable_device

    @staticmethod
    def sync(variables: Sequence[Any]) -> tf.Operation | None:
        return None if tf.executing_eagerly() else tf.no_op()

    @staticmethod
    def follow(variables: Sequence[Any]) -> None:
        """There are no copies to set."""

    def read(self, layout: Layout) -> list[Values]:
        return self._sent(layout, layout.reads)

    def reduce(self, layout: Layout, towers: Mapping[int, Values], others: OtherWorkers | None) -> Reduced:
        return self._reduced_at_home(layout, layout.sums, towers, others)

    def write(self, variable: Any, value: tf.Tensor, *, add: bool, only_if: tf.Tensor | None) -> None:
        own = backend_variable(variable)
        with tf.device(home_of(own)):
            value = tf.cast(value, own.dtype)
            if only_if is not None and tf.get_static_value(only_if) is None:
                value = tf.where(only_if, value, tf.zeros([], own.dtype) if add else own.read_value())
            (own.assign_add if add else own.assign)(value, read_value=False)

    def apply(self, skipped: tf.Tensor, factor: tf.Tensor, gradients: Values, kept: Any) -> tf.Tensor:
        assert self.update is not None
        return self.update.run_unless(skipped, factor, gradients)

    def run(self, work: Work, values: Values, kept: Any) -> None:
        run_at_home(work, values)

    def _sent(self, layout: Layout, numbers: Collection[int]) -> list[Values]:
        """Reads each of these variables once. A tower on another device gets them in buckets."""
        variables = [backend_variable(variable) for variable in layout.variables]
        items = [item_of(f"value/{number}", layout.variables) for number in numbers]
        buckets = make_buckets("parameters", items, layout.packed)
        at_home: Values = {f"variable/{number}": variable.handle for number, variable in enumerate(variables)}
        flat: Values = {}
        for bucket in buckets:
            with tf.device(bucket.home):
                values = [variables[number_in(name)].read_value() for name in bucket.names]
                at_home.update(zip(bucket.names, values, strict=True))
                flat[bucket.name] = bucket.pack(*values)
        each = [dict(flat) for _ in self.devices]
        for bucket in buckets if current_workers() else ():  # The host's link is busy with the other workers.
            if self._is_on_the_host(bucket) and is_worth_slicing(bucket.spec, self.devices):
                for own, value in zip(each, from_host(flat[bucket.name], self.devices), strict=True):
                    own[bucket.name] = value
        return [at_home | self._received(device, buckets, own) for device, own in zip(self.devices, each, strict=True)]

    def _crosses_in_slices(self, bucket: Bucket) -> bool:
        """On its way to the other workers. A sum whose home is a card goes to the host from there."""
        return self._is_on_the_host(bucket) and is_worth_slicing(bucket.spec, self.devices)

    @staticmethod
    def _is_on_the_host(bucket: Bucket) -> bool:
        return parse_device(bucket.home).kind != "GPU"

    def _received(self, device: str, buckets: Sequence[Bucket], flat: Values) -> Values:
        sent = [bucket for bucket in buckets if not same_device(bucket.home, device)]
        with tf.device(device):
            if self.options.parts > 1:  # Or their loop would fetch a bucket of one again in every round.
                flat = {bucket.name: tf.identity(flat[bucket.name]) for bucket in sent}
            return unpack_all(sent, flat, at_home=False)

    def _reduced_at_home(
        self, layout: Layout, buckets: Sequence[Bucket], towers: Mapping[int, Values], others: OtherWorkers | None
    ) -> Reduced:
        """Sums these buckets, and joins all rows."""

        def merged(kind: str, name: str, device: str) -> tf.Tensor:
            with tf.device(device):
                return combine(kind, [tower[name] for tower in towers.values() if name in tower])

        def summed(bucket: Bucket) -> tf.Tensor:
            if not (others and self._crosses_in_slices(bucket)):
                return merged(SUM, bucket.name, bucket.home)
            parts = {index: tower[bucket.name] for index, tower in towers.items() if bucket.name in tower}
            return to_host(parts, self.devices, self.options.all_reduce == "nccl")

        sums = {bucket.name: summed(bucket) for bucket in buckets}
        rows = merge_joined(layout, {name: merged(GATHER, name, device) for name, device in layout.rows.items()})
        if others:
            sums, rows = others.sum(buckets, sums), merge_joined(layout, others.join(rows))
        outputs = {name: rows.pop(name) for name in layout.rows if name.startswith("output/")}
        dense = {bucket.name: sums[bucket.name] for bucket in layout.gradients if bucket.name in sums}
        return Reduced(unpack_all(layout.totals, sums) | outputs, rows | dense, {})
