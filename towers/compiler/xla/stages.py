"""The last pass: each run of pure nodes becomes one function, which every tower calls."""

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
from towers.compiler.ir.nodes import TOWER, Node, Values, alias, compute, emit
from towers.compiler.scheduling.layer_groups import Relay
from towers.compiler.xla import origins
from towers.compiler.xla.kernels import Tentative, for_xla
from towers.compiler.xla.lowering import StageTrial

CUT = Node(list, (), (), place=TOWER)
"""Ends a stage, so that what it has made can leave the tower before the rest is computed."""
_Builder = Callable[[Sequence[tf.Tensor]], list[tf.Tensor]]


def into_stages(nodes: Sequence[Node], results: Sequence[str], xla: str | None) -> list[Node]:
    """Replaces the runs of pure nodes by calls. `xla` is the type of device to compile them for, if any."""
    nodes = _without_aliases(nodes, results)
    return _staged(for_xla(nodes, xla) if xla else nodes, results, xla)


def _staged(nodes: Sequence[Node], results: Sequence[str], xla: str | None) -> list[Node]:
    """Constants are made again wherever they are used, since XLA needs to see them."""
    constants = {node.outputs[0]: node for node in nodes if node is not CUT and node.is_constant}
    stretches = itertools.groupby((node for node in nodes if node is CUT or not node.is_constant), _is_relay)
    needed, runs = set(results), [run for _, stretch in stretches for run in _runs(list(stretch))]
    for at, run in reversed(list(enumerate(runs))):
        if run[0].place is None:
            runs[at] = [_Stage.of(run, constants, needed, xla).node]
        else:
            runs[at] = [step for node in run for step in (*_constants_of([node], constants, node.place), node)]
        needed.update(name for node in runs[at] for name in node.inputs)
    staged = [node for run in runs for node in run]
    fixed = [Node(constants[name].build, (), (name,), place=TOWER) for name in results if name in constants]
    return _arrivals(staged) + staged + fixed


def _is_relay(node: Node) -> bool:
    return isinstance(node, Relay)


def _runs(nodes: Sequence[Node]) -> list[list[Node]]:
    """Stages have the odd numbers. A node with a place runs as early as it can, and ends a stage only if it is read."""
    runs, made_in, stage, last_in_order = collections.defaultdict(list), dict[str, int](), 1, 0
    may_cut = not any(isinstance(node, Tentative) for node in nodes)  # No list can leave XLA.
    for node in nodes:
        after = max((made_in.get(name, 0) for name in node.inputs), default=0)
        if node is CUT:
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
    uses_a_handle = any(name.startswith("variable/") for name in node.inputs) or (
        node.op is not None and any(tensor.dtype == tf.resource for tensor in node.op.source.inputs)
    )
    return bool(node.exchange) or uses_a_handle or (node.has_effect and not is_check(node))


def _arrivals(staged: Sequence[Node]) -> list[Node]:
    """Brings what several stages take from outside to the tower once. Each call would fetch it for itself."""
    made = {name for node in staged for name in node.outputs}
    uses = collections.Counter(name for node in staged if node.place == TOWER for name in node.inputs)
    return [arrival(name) for name, count in uses.items() if count > 1 and name not in made]


def arrival(name: str) -> Node:
    def arrive(value: tf.Tensor) -> tf.Tensor:
        return value if value.dtype in (tf.resource, tf.string) else tf.identity(value)

    return compute(name, arrive, name, place=TOWER)


def _without_aliases(nodes: Sequence[Node], results: Sequence[str]) -> list[Node]:
    """Has every node read the value itself, so that nothing passes through a stage only to be renamed."""
    sources: dict[str, str] = {}
    kept = []
    for node in nodes:
        inputs = tuple(sources.get(name, name) for name in node.inputs)
        if node.is_alias:
            sources[node.outputs[0]] = inputs[0]
        else:
            kept.append(node if inputs == node.inputs else dataclasses.replace(node, inputs=inputs))
    return kept + [dataclasses.replace(alias(name, sources[name]), place=TOWER) for name in results if name in sources]


def _constants_of(nodes: Sequence[Node], constants: Mapping[str, Node], place: str | None) -> list[Node]:
    used = dict.fromkeys(name for node in nodes for name in node.inputs if name in constants)
    return [Node(constants[name].build, (), (name,), place=place) for name in used]


@dataclasses.dataclass(frozen=True, eq=False)
class _Stage:
    """Traced once for each kind of argument. Where XLA cannot take all of it, it is cut into smaller stages."""

    body: list[Node]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    xla: str | None
    builders: dict[Hashable, _Builder] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, run: list[Node], constants: Mapping[str, Node], needed: set[str], xla: str | None) -> "_Stage":
        body = _constants_of(run, constants, None) + run
        made = dict.fromkeys(name for node in body for name in node.outputs)
        inputs = tuple(dict.fromkeys(name for node in body for name in node.inputs if name not in made))
        return cls(body, inputs, tuple(name for name in made if name in needed and name not in constants), xla)

    @property
    def node(self) -> Node:
        return Node(self._call, self.inputs, self.outputs, place=TOWER)

    def _call(self, *arguments: tf.Tensor) -> list[tf.Tensor]:
        specs = tuple(tf.TensorSpec(argument.shape, argument.dtype) for argument in arguments)
        key = specs, self.xla and tuple(map(origins.at_boundary, arguments))
        if key not in self.builders:
            self.builders[key] = self._builder(specs, arguments)
        return self.builders[key](arguments)

    def _emit(self, nodes: Sequence[Node], arguments: Sequence[tf.Tensor], values: Values) -> list[tf.Tensor]:
        values.update(zip(self.inputs, arguments, strict=True))
        emit(nodes, values)
        return [values[name] for name in self.outputs]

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
        nodes = [
            Node(node.build, node.inputs, node.outputs, node.op, places[node], node.has_effect)
            if node in places
            else node
            for node in self.body
        ]
        pieces = _staged(nodes, self.outputs, self.xla)
        return lambda arguments: self._emit(pieces, arguments, {})
