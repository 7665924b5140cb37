"""The optimizer's update: traced once, and run on the variables and on each tower's copies of them."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from towers.compat.optimizers import Optimizer
from towers.compat.tensorflow.graphs import call, written_inputs
from towers.compat.tensorflow.handles import is_for_eager_calls_only
from towers.compat.tensorflow.small_updates import call_unless
from towers.compat.tensorflow.variables import hidden_variable, owners
from towers.devices.names import parse_device
from towers.errors import TowersError
from towers.step.modes.gradients import Summed
from towers.step.modes.replicated import copy_on, refresh, same_device
from towers.step.passes.order import Layout, home_of

_SMALL = 1 << 18


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    """`function` takes a factor, which it also returns, and the tensors called `names`."""

    function: Any
    names: tuple[str, ...]

    @classmethod
    def trace(cls, optimizer: Optimizer, layout: Layout, scales: bool, *, for_copies: bool = False) -> "Update":
        """Unless it `scales`, it takes the factor for 1, and saves a pass over all gradients.

        With `for_copies`, the update leaves out sparse gradients, whose tables are not copied.
        """
        if for_copies and layout.sparse and optimizer.clips_globally:
            raise TowersError(
                "The optimizer's global_clipnorm needs the sparse gradients, which replicated towers do not get. "
                "Pass global_clip_norm to tower_fn instead."
            )
        specs = {bucket.name: bucket.spec for bucket in layout.gradients}
        for number in () if for_copies else layout.sparse:
            table = layout.variables[number]
            specs[f"gradient/{number}/values"] = tf.TensorSpec([None, *table.shape[1:]], table.dtype)
            specs[f"gradient/{number}/indices"] = tf.TensorSpec([None], tf.int64)
        is_spread = not for_copies and len({home_of(layout.variables[n]) for n in layout.dense + layout.sparse}) > 1

        def update(factor: tf.Tensor, *tensors: tf.Tensor) -> tf.Tensor:
            summed = Summed(dict(zip(specs, tensors, strict=True)), factor if scales else None)
            numbers, gradients = zip(*sorted(summed.unpacked(layout, is_spread).items()), strict=True)
            optimizer.apply(gradients, [layout.variables[number] for number in numbers], is_spread)
            return factor

        function = tf.function(update, autograph=False)
        concrete = function.get_concrete_function(tf.TensorSpec([], tf.float64), *specs.values())
        return cls(concrete, tuple(specs))

    @functools.cached_property
    def variables(self) -> dict[int, Any]:
        """The weights, slots and settings that it uses, by the `id` of their handle."""
        return owners(item for item in self.function.captured_inputs if item.dtype == tf.resource)

    def is_on(self, device: str) -> bool:
        return all(same_device(home_of(variable), device) for variable in self.variables.values())

    def is_small_work_for(self, device: str) -> bool:
        """Whether all of it is on this CPU, and no variable is large enough to be worth several threads."""
        resources = [item for item in self.function.captured_inputs if item.dtype == tf.resource]
        sizes = [tf.TensorShape(variable.shape).num_elements() for variable in self.variables.values()]
        return (
            parse_device(device).kind == "CPU"
            and self.is_on(device)
            and len(sizes) == len(resources)
            and all(size is not None and size <= _SMALL for size in sizes)
        )

    def read_only(self) -> list[Any]:
        """The variables that steer the update, such as the learning rate."""
        graph = self.function.graph
        written = {id(op.inputs[position]) for op in graph.get_operations() for position in written_inputs(op)}
        return [
            self.variables[id(outer)]
            for outer, inner in graph.captures
            if id(outer) in self.variables and id(inner) not in written
        ]

    def arguments(self, summed: Summed) -> list[tf.Tensor]:
        return [summed.factor, *(summed.tensors[name] for name in self.names)]

    def run(self, summed: Summed, device: str, on_copies: bool = False) -> None:
        captures = [
            copy_on(self.variables[id(item)], device).handle if on_copies and id(item) in self.variables else item
            for item in self.function.captured_inputs
        ]
        with tf.device(device):
            call(self.function, self.arguments(summed), captures)


@dataclasses.dataclass(frozen=True, eq=False)
class Updates:
    """The update of the variables on `home`, and of their copies on the `replicas`' devices."""

    own: Update
    home: str
    copied: Update | None
    replicas: Sequence[str]
    steering: Sequence[Any]

    @classmethod
    def trace(cls, optimizer: Optimizer, layout: Layout, scales: bool, towers: Sequence[str]) -> "Updates":
        """`towers` are the devices that keep copies; none in central mode."""
        own = Update.trace(optimizer, layout, scales)
        weights = [layout.variables[number] for number in layout.dense]
        replicas = [
            device
            for device in dict.fromkeys(towers)
            if not all(same_device(home_of(weight), device) for weight in weights)
        ]
        home = home_of(layout.variables[(layout.dense + layout.sparse)[0]])
        if not replicas:
            return cls(own, home, None, (), ())
        if len({home_of(weight) for weight in weights}) > 1:
            raise TowersError(
                "variable_mode='replicated' needs the trained variables on one device, but they are spread over "
                f"several. Create them under towers.pin_variables('{towers[0]}'), or use variable_mode='central'."
            )
        is_portable = own.is_on(home) and not layout.sparse
        copied = own if is_portable else Update.trace(optimizer, layout, scales, for_copies=True)
        for variable, device in itertools.product(copied.variables.values(), replicas):
            copy_on(variable, device)
        return cls(own, home, copied, replicas, copied.read_only())

    def fill_new_copies(self) -> None:
        """In a `tf.Graph`, no initializer that the user knows of sets the copies, so the first step does."""
        if self.replicas and not tf.compat.v1.executing_eagerly_outside_functions():
            done = hidden_variable(lambda: tf.constant(True), "copies_are_set", str(parse_device(self.home).host))
            tf.cond(done.is_initialized(), tf.no_op, lambda: tf.group(refresh(self.mirrored), done.assign(True)))

    @property
    def mirrored(self) -> list[Any]:
        return list(self.copied.variables.values()) if self.copied else []

    def run_unless(self, skipped: tf.Tensor, summed: Summed, copies: dict[str, dict[str, tf.Tensor]]) -> None:
        """`copies` has the summed buckets on each replica's device."""
        if is_for_eager_calls_only() and not self.replicas and self.own.is_small_work_for(self.home):
            with tf.device(self.home):
                call_unless(skipped, self.own.function, self.own.arguments(summed))
        else:
            tf.cond(skipped, lambda: None, lambda: self._run(summed, copies))

    def _run(self, summed: Summed, copies: dict[str, dict[str, tf.Tensor]]) -> None:
        refresh(self.steering)
        self.own.run(summed, self.home)
        for device in self.replicas:
            assert self.copied is not None
            self.copied.run(Summed(copies[device], summed.factor), device, on_copies=True)
