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
from towers.compiler.ir.nodes import TOWER, Node, alias, compute, emit, evaluate, free_values, prune, trace_function
from towers.compiler.ir.values import Value, Values, VariableHandle
from towers.compiler.xla import origins
from towers.compiler.xla.kernels import MaybeCompilable, for_xla
from towers.compiler.xla.lowering import StageTrial
from towers.compiler.xla.rematerialization import with_recomputed, worth_recomputing

_Builder = Callable[[Sequence[tf.Tensor]], list[tf.Tensor]]
_Divide = Callable[[Mapping[Node, str]], list[Node]]


@dataclasses.dataclass(frozen=True, eq=False)
class Barrier(Node):
    """A node that no other is moved past. The runtime executes it for all towers together."""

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
    others = (node for node in nodes if node is END_OF_STAGE or not node.is_constant)
    groups = itertools.groupby(others, lambda node: isinstance(node, Barrier))
    needed, runs = set(results), [run for _, group in groups for run in _runs(list(group))]
    makers = worth_recomputing(runs, results) if xla and len(runs) > 1 else {}
    for at, run in reversed(list(enumerate(runs))):
        if run[0].place is None:
            outputs = tuple(dict.fromkeys(value for node in run for value in node.outputs if value in needed))
            run = prune(with_recomputed(run, makers), outputs)
            body = constants_of(run, constants, None) + run
            divide = functools.partial(_staged_without, body, outputs, xla)
            runs[at] = [stage(body, outputs, xla, divide)] if body else []
        else:
            runs[at] = [step for node in run for step in (*constants_of([node], constants, node.place), node)]
        needed.update(value for node in runs[at] for value in node.inputs)
    staged = [node for run in runs for node in run]
    fixed = [Node(constants[value].build, (), (value,), place=TOWER) for value in results if value in constants]
    # Each call would fetch its own copy of a value from outside, so one that several stages read is fetched first.
    uses = collections.Counter(value for node in staged if node.place == TOWER for value in node.inputs)
    made = {value for node in staged for value in node.outputs}
    return [arrival(value) for value, count in uses.items() if count > 1 and value not in made] + staged + fixed


def _staged_without(
    nodes: Sequence[Node], results: Sequence[Value], xla: str | None, places: Mapping[Node, str]
) -> list[Node]:
    placed = [node.converted(Node, place=places[node]) if node in places else node for node in nodes]
    return _staged(placed, results, xla)


def _runs(nodes: Sequence[Node]) -> list[list[Node]]:
    """Divides the nodes into runs: stages, numbered odd, and between them the nodes that have a place.

    A node with a place runs as early as it can, and ends a stage only if the arithmetic after it reads its result.
    """
    runs, made_in, stage, last_in_order = collections.defaultdict(list), dict[Value, int](), 1, 0
    may_end_stage = not any(isinstance(node, MaybeCompilable) for node in nodes)  # No list can leave XLA.
    for node in nodes:
        after = max((made_in.get(value, 0) for value in node.inputs), default=0)
        if node is END_OF_STAGE:
            stage += 2 * may_end_stage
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
    if isinstance(node, Barrier) or any(isinstance(value, VariableHandle) for value in node.inputs):
        return True
    return bool(node.handles) or (node.has_effect and not is_check(node))


def arrival(value: Value) -> Node:
    """A node that copies a value to the tower, and keeps its id."""

    def arrive(tensor: tf.Tensor) -> tf.Tensor:
        return tensor if tensor.dtype in (tf.resource, tf.string) else tf.identity(tensor)

    return compute(value, arrive, value, place=TOWER, label="arrival")


def _without_aliases(nodes: Sequence[Node], results: Sequence[Value]) -> list[Node]:
    """Makes every node read an alias's source, so that nothing passes through a stage only to be renamed."""
    sources, kept = dict[Value, Value](), []
    for node in nodes:
        inputs = tuple(sources.get(value, value) for value in node.inputs)
        if node.is_alias:
            sources[node.outputs[0]] = inputs[0]
        else:
            kept.append(node if inputs == node.inputs else dataclasses.replace(node, inputs=inputs))
    aliases = (alias(value, sources[value]) for value in results if value in sources)
    return kept + [dataclasses.replace(node, place=TOWER) for node in aliases]


def constants_of(nodes: Sequence[Node], constants: Mapping[Value, Node], place: str | None) -> list[Node]:
    used = dict.fromkeys(value for node in nodes for value in node.inputs if value in constants)
    return [Node(constants[value].build, (), (value,), place=place) for value in used]


def stage(body: list[Node], outputs: tuple[Value, ...], xla: str | None, divide: _Divide) -> Node:
    """A call of `body`, traced once for each kind of argument. If XLA refuses some nodes, `divide` replaces it."""
    inputs, builders = tuple(free_values(body)), dict[Hashable, _Builder]()

    def new_builder(specs: Sequence[tf.TensorSpec], given: Sequence[tf.Tensor]) -> _Builder:
        values: Values = {}

        def stage(*arguments: tf.Tensor) -> list[tf.Tensor]:
            values.update(zip(inputs, arguments, strict=True))
            with standing_in(philox.UNDER_XLA) if xla else contextlib.nullcontext():
                emit(body, values)
            return [values[value] for value in outputs]

        traced = trace_function(stage, specs, jit_compile=bool(xla))
        if not xla:
            return functools.partial(call, traced)
        trial = StageTrial(traced, body, values, given, xla)
        if not (places := trial.left_out()):
            return trial.caller()
        pieces = divide(places)
        return lambda arguments: evaluate(pieces, dict(zip(inputs, arguments, strict=True)), outputs)

    def build(*arguments: tf.Tensor) -> list[tf.Tensor]:
        specs = tuple(tf.TensorSpec(argument.shape, argument.dtype) for argument in arguments)
        key = specs, xla and tuple(map(origins.at_boundary, arguments))
        if key not in builders:
            builders[key] = new_builder(specs, arguments)
        return builders[key](arguments)

    return Node(build, inputs, outputs, place=TOWER, label="stage")
