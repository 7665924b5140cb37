"""The last pass: each run of pure nodes becomes a stage, one function that every tower calls and XLA may compile."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence

import tensorflow as tf

from towers.compat.tensorflow import philox
from towers.compat.tensorflow.graphs import call, standing_in
from towers.compiler.ir.effects import is_check
from towers.compiler.ir.nodes import TOWER, Node, alias, compute, emit
from towers.compiler.ir.values import Value, Values, VariableHandle
from towers.compiler.xla import origins
from towers.compiler.xla.kernels import MaybeCompilable, for_xla
from towers.compiler.xla.lowering import StageTrial

_Builder = Callable[[Sequence[tf.Tensor]], list[tf.Tensor]]


@dataclasses.dataclass(frozen=True, eq=False)
class Barrier(Node):
    """No node is moved past it. The runtime does its work, for all towers together."""

    @property
    def is_constant(self) -> bool:
        return False


END_OF_STAGE = Node(list, (), (), place=TOWER)
"""Ends a stage, so that what it has made can leave the tower before the rest is computed."""


def into_stages(nodes: Sequence[Node], results: Sequence[Value], xla: str | None) -> list[Node]:
    """Replaces the runs of pure nodes by calls. `xla` is the type of device to compile them for, if any."""
    nodes = _without_aliases(nodes, results)
    return _staged(for_xla(nodes, xla) if xla else nodes, results, xla)


def _staged(nodes: Sequence[Node], results: Sequence[Value], xla: str | None) -> list[Node]:
    """Constants are made again wherever they are used, since XLA needs to see them."""
    constants = {node.outputs[0]: node for node in nodes if node is not END_OF_STAGE and node.is_constant}
    groups = itertools.groupby((node for node in nodes if node is END_OF_STAGE or not node.is_constant), _is_barrier)
    needed, runs = set(results), [run for _, group in groups for run in _runs(list(group))]
    for at, run in reversed(list(enumerate(runs))):
        if run[0].place is None:
            runs[at] = [_Stage.of(run, constants, needed, xla).node]
        else:
            runs[at] = [step for node in run for step in (*_constants_of([node], constants, node.place), node)]
        needed.update(value for node in runs[at] for value in node.inputs)
    staged = [node for run in runs for node in run]
    fixed = [Node(constants[value].build, (), (value,), place=TOWER) for value in results if value in constants]
    return _arrivals(staged) + staged + fixed


def _is_barrier(node: Node) -> bool:
    return isinstance(node, Barrier)


def _runs(nodes: Sequence[Node]) -> list[list[Node]]:
    """Stages have the odd numbers. A node with a place runs as early as it can, and ends a stage only if it is read."""
    runs, made_in, stage, last_in_order = collections.defaultdict(list), dict[Value, int](), 1, 0
    may_cut = not any(isinstance(node, MaybeCompilable) for node in nodes)  # No list can leave XLA.
    for node in nodes:
        after = max((made_in.get(value, 0) for value in node.inputs), default=0)
        if node is END_OF_STAGE:
            stage += 2 * may_cut
            continue
        if node.place is None:
            number = stage = max(stage, after | 1)
        else:
            number = after + after % 2
            if _keeps_its_order(node):
                number = last_in_order = max(number, last_in_order)
        runs[number].append(node)
        made_in |= dict.fromkeys(node.outputs, number)
    return [runs[number] for number in sorted(runs)]


def _keeps_its_order(node: Node) -> bool:
    uses_a_handle = any(isinstance(value, VariableHandle) for value in node.inputs) or (
        node.op is not None and any(tensor.dtype == tf.resource for tensor in node.op.source.inputs)
    )
    return isinstance(node, Barrier) or uses_a_handle or (node.has_effect and not is_check(node))


def _arrivals(staged: Sequence[Node]) -> list[Node]:
    """Brings what several stages take from outside to the tower once. Each call would fetch it for itself."""
    made = {value for node in staged for value in node.outputs}
    uses = collections.Counter(value for node in staged if node.place == TOWER for value in node.inputs)
    return [arrival(value) for value, count in uses.items() if count > 1 and value not in made]


def arrival(value: Value) -> Node:
    def arrive(value: tf.Tensor) -> tf.Tensor:
        return value if value.dtype in (tf.resource, tf.string) else tf.identity(value)

    return compute(value, arrive, value, place=TOWER, label="arrival")


def _without_aliases(nodes: Sequence[Node], results: Sequence[Value]) -> list[Node]:
    """Has every node read the value itself, so that nothing passes through a stage only to be renamed."""
    sources: dict[Value, Value] = {}
    kept = []
    for node in nodes:
        inputs = tuple(sources.get(value, value) for value in node.inputs)
        if node.is_alias:
            sources[node.outputs[0]] = inputs[0]
        else:
            kept.append(node if inputs == node.inputs else dataclasses.replace(node, inputs=inputs))
    return kept + [
        dataclasses.replace(alias(value, sources[value]), place=TOWER) for value in results if value in sources
    ]


def _constants_of(nodes: Sequence[Node], constants: Mapping[Value, Node], place: str | None) -> list[Node]:
    used = dict.fromkeys(value for node in nodes for value in node.inputs if value in constants)
    return [Node(constants[value].build, (), (value,), place=place) for value in used]


@dataclasses.dataclass(frozen=True, eq=False)
class _Stage:
    """Traced once for each kind of argument. Where XLA cannot take all of it, it is cut into smaller stages."""

    body: list[Node]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    xla: str | None
    builders: dict[Hashable, _Builder] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, run: list[Node], constants: Mapping[Value, Node], needed: set[Value], xla: str | None) -> "_Stage":
        body = _constants_of(run, constants, None) + run
        made = dict.fromkeys(value for node in body for value in node.outputs)
        inputs = tuple(dict.fromkeys(value for node in body for value in node.inputs if value not in made))
        return cls(body, inputs, tuple(value for value in made if value in needed and value not in constants), xla)

    @property
    def node(self) -> Node:
        return Node(self._call, self.inputs, self.outputs, place=TOWER, label="stage")

    def _call(self, *arguments: tf.Tensor) -> list[tf.Tensor]:
        specs = tuple(tf.TensorSpec(argument.shape, argument.dtype) for argument in arguments)
        key = specs, self.xla and tuple(map(origins.at_boundary, arguments))
        if key not in self.builders:
            self.builders[key] = self._builder(specs, arguments)
        return self.builders[key](arguments)

    def _emit(self, nodes: Sequence[Node], arguments: Sequence[tf.Tensor], values: Values) -> list[tf.Tensor]:
        values.update(zip(self.inputs, arguments, strict=True))
        emit(nodes, values)
        return [values[value] for value in self.outputs]

    def _builder(self, specs: Sequence[tf.TensorSpec], given: Sequence[tf.Tensor]) -> _Builder:
        values: Values = {}

        def stage(*arguments: tf.Tensor) -> list[tf.Tensor]:
            with standing_in(philox.UNDER_XLA) if self.xla else contextlib.nullcontext():
                return self._emit(self.body, arguments, values)

        with tf.device(None):
            traced = tf.function(stage, autograph=False, jit_compile=bool(self.xla)).get_concrete_function(*specs)
        if not self.xla:
            return functools.partial(call, traced)
        trial = StageTrial(traced, self.body, values, given, self.xla)
        if not (places := trial.left_out()):
            return trial.caller()
        nodes = [node.converted(Node, place=places[node]) if node in places else node for node in self.body]
        pieces = _staged(nodes, self.outputs, self.xla)
        return lambda arguments: self._emit(pieces, arguments, {})
