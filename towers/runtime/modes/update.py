"""The optimizer's update: traced once, and run on the variables or on any stand-ins for them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.keras.variables import backend_variable, is_split
from towers.compat.ledger import Ledger
from towers.compat.optimizers import Optimizer
from towers.compat.tensorflow import small_updates
from towers.compat.tensorflow.graphs import call, written_inputs
from towers.compat.tensorflow.handles import is_for_eager_calls_only
from towers.compiler.ir.nodes import Node, Values, argument_names, emit, prune, read_function
from towers.compiler.scheduling.branchless import are_on_one_card, can_idle, only_if
from towers.compiler.scheduling.colocation import at_their_homes
from towers.compiler.scheduling.split_tables import by_rows
from towers.compiler.scheduling.tower_program import Layout, home_of
from towers.devices.hardware import are_cpus
from towers.devices.names import same_device
from towers.errors import TowersError
from towers.runtime.modes.gradients import Summed, gradient_specs


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    """`function` takes a factor for the gradients, which it also returns, and the layout's summed gradients.

    `variables` are the weights, slots and settings that it uses, by the `id` of their handle.
    """

    function: Any
    variables: dict[int, Any]
    optimizer: Optimizer
    layout: Layout
    uses_factor: bool

    @classmethod
    def trace(cls, optimizer: Optimizer, layout: Layout, uses_factor: bool) -> "Update":
        """Where the factor is known to be 1, leaving it out saves a pass over all gradients."""
        specs, ledger = gradient_specs(layout), Ledger()
        is_spread = len({home_of(layout.variables[number]) for number in layout.trained}) > 1

        def update(factor: tf.Tensor, *tensors: tf.Tensor) -> tf.Tensor:
            summed = Summed(dict(zip(specs, tensors, strict=True)), factor if uses_factor else None)
            numbers, gradients = zip(*sorted(summed.unpacked(layout, is_spread).items()), strict=True)
            with ledger.recording():
                optimizer.apply(gradients, [layout.variables[number] for number in numbers], is_spread)
            return factor

        ledger.note(layout.variables)
        with tf.device(None):
            arguments = tf.TensorSpec([], tf.float64), *specs.values()
            function = tf.function(update, autograph=False).get_concrete_function(*arguments)
        return cls(function, ledger.owners(function.graph), optimizer, layout, uses_factor)

    @property
    def is_portable(self) -> bool:
        """Whether replicas can make the update, although they get no sparse gradients."""
        return not (self.layout.sparse and self.optimizer.clips_globally)

    def portable(self) -> "Update":
        """The update of the dense gradients alone, with no op tied to a device."""
        if not self.is_portable:
            raise TowersError(
                "The optimizer's global_clipnorm needs the sparse gradients, which replicated towers do not get. "
                "Pass global_clip_norm to tower_fn instead."
            )
        if self._is_at_home and self.layout.trained == self.layout.dense:
            return self
        return Update.trace(self.optimizer, dataclasses.replace(self.layout, rows={}), self.uses_factor)

    @functools.cached_property
    def written(self) -> list[Any]:
        graph = self.function.graph
        written = {id(op.inputs[position]) for op in graph.get_operations() for position in written_inputs(op)}
        handles = (id(outer) for outer, inner in graph.captures if id(inner) in written)
        return [self.variables[handle] for handle in handles if handle in self.variables]

    @property
    def read_only(self) -> list[Any]:
        """The variables that steer the update, such as the learning rate."""
        written = set(map(id, self.written))
        return [variable for variable in self.variables.values() if id(variable) not in written]

    def run_unless(self, skipped: tf.Tensor, factor: tf.Tensor, gradients: Values) -> tf.Tensor:
        """On the variables themselves. Returns whether it was skipped."""
        if any(map(is_split, self.variables.values())):
            self.run_at_their_homes(skipped, factor, gradients)
            return skipped
        if is_for_eager_calls_only() and self._is_small_work_for_a_cpu and small_updates.PROBE.allows():
            with tf.device(self.home):
                return small_updates.call_unless(skipped, self.function, self._arguments(factor, gradients))
        self.run_on(self.home, backend_variable, skipped, factor, gradients)
        return skipped

    def run_at_their_homes(self, skipped: tf.Tensor, factor: tf.Tensor, gradients: Values) -> None:
        """As `run_unless`, with all arithmetic on a large weight at that weight's home."""
        (traced, handles), values = self._read, self._values(self._arguments(factor, gradients))
        nodes = by_rows(at_their_homes(traced, handles), handles, ())
        tf.cond(skipped, lambda: None, lambda: emit(nodes, values))

    def run_on(
        self, device: str, stand_in: Callable[[Any], Any], skipped: tf.Tensor, factor: tf.Tensor, gradients: Values
    ) -> None:
        """As `run_unless`, on `stand_in(variable)` for each variable."""

        def run(function: Any, *first: tf.Tensor) -> None:
            captures = [
                stand_in(self.variables[id(item)]).handle if id(item) in self.variables else item
                for item in function.captured_inputs
            ]
            with tf.device(device):
                call(function, [*first, *self._arguments(factor, gradients)], captures)

        if self._idling is None:
            tf.cond(skipped, lambda: None, lambda: run(self.function))
        else:
            run(self._idling, skipped)

    @functools.cached_property
    def _idling(self) -> Any:
        """The function with `skipped` as one more argument, in front, if that can take the place of a branch."""
        if not (self._is_at_home and are_on_one_card(self.written)):
            return None
        nodes, handles = self._read
        if not can_idle(nodes, handles):
            return None

        def update(skipped: tf.Tensor, *arguments: tf.Tensor) -> tf.Tensor:
            values = {"is_due": ~skipped, **self._values(arguments)}
            emit([dataclasses.replace(node, place=None) for node in only_if("is_due", nodes)], values)
            return skipped

        specs = tf.TensorSpec([], tf.bool), tf.TensorSpec([], tf.float64), *gradient_specs(self.layout).values()
        with tf.device(None):
            return tf.function(update, autograph=False).get_concrete_function(*specs)

    @functools.cached_property
    def _read(self) -> tuple[list[Node], dict[str, Any]]:
        """The function's nodes, and the variables by the names of their handles among them."""
        names = argument_names(self.function.graph)
        captured = zip(reversed(names), reversed(self.function.captured_inputs), strict=False)
        handles = {name: self.variables[id(outer)] for name, outer in captured if id(outer) in self.variables}
        return prune(read_function(self.function.graph, names)[0], ()), handles

    def _values(self, arguments: Sequence[tf.Tensor]) -> Values:
        names = argument_names(self.function.graph)
        return dict(zip(names, [*arguments, *self.function.captured_inputs], strict=True))

    def _arguments(self, factor: tf.Tensor, gradients: Values) -> list[tf.Tensor]:
        return [factor, *(gradients[name] for name in gradient_specs(self.layout))]

    @property
    def home(self) -> str:
        return home_of(self.layout.variables[(self.layout.dense or self.layout.trained)[0]])

    @property
    def _is_at_home(self) -> bool:
        home = self.home
        return all(same_device(home_of(variable), home) for variable in self.variables.values())

    @property
    def _is_small_work_for_a_cpu(self) -> bool:
        resources = [item for item in self.function.captured_inputs if item.dtype == tf.resource]
        return (
            are_cpus([self.home])
            and self._is_at_home
            and len(self.variables) == len(resources)
            and small_updates.are_small(self.variables.values())
        )
