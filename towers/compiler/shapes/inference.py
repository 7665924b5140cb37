"""Goes through a trace, into its loops and branches, and notes what is known of each value and how each op can be cut.

The trace is the one that `tf.function` would make. Nothing is traced at a size that the caller did not give.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from towers.compiler.ir.abstract import (
    BATCH,
    NOTHING,
    Fact,
    Length,
    Number,
    Open,
    broadcast,
    common,
    plus,
    product,
    quotient,
    times,
    unknown,
)
from towers.compiler.ir.nodes import LOOPS, Node, prune, read_function
from towers.compiler.rules import lists
from towers.compiler.rules.elementwise import ELEMENTWISE
from towers.compiler.rules.op_sharding import Use, Way
from towers.compiler.rules.reductions import MERGES, reduced_shape
from towers.compiler.rules.registry import is_opaque, ways_of
from towers.compiler.shapes.folding import numbers_of

_BODIES = {
    **dict.fromkeys(LOOPS, ("body", "cond")),
    **dict.fromkeys(["If", "StatelessIf"], ("then_branch", "else_branch")),
    **dict.fromkeys(["Case", "StatelessCase"], ("branches",)),
}
_SHAPE_ARGUMENTS = {
    **dict.fromkeys(["Fill", "StridedSliceGrad", "AvgPoolGrad", "AvgPool3DGrad", "Conv3DBackpropInputV2"], 0),
    **dict.fromkeys(["StatelessRandomUniformV2", "StatelessRandomNormalV2", "StatelessRandomUniformIntV2"], 0),
    **dict.fromkeys(["StatelessTruncatedNormalV2", "Conv2DBackpropInput", "DepthwiseConv2dNativeBackpropInput"], 0),
    **dict.fromkeys(["Reshape", "BroadcastTo"], 1),
    **dict.fromkeys(["Slice", "ScatterNd"], 2),
}
_KEEPING_SHAPE = frozenset(
    "BiasAdd Cumprod Cumsum LogSoftmax MatrixBandPart MatrixSetDiagV3 ReverseSequence ReverseV2 Roll Softmax "  # noqa: SIM905
    "StatelessShuffle TensorScatterAdd TensorScatterUpdate".split()
)
_STORES = {"TensorListSetItem": 2, "TensorListPushBack": 1}
_STACKS = ("TensorListStack", "TensorListGather")
_READS = (*_STACKS, "TensorListGetItem", "TensorListPopBack")


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """A function's nodes, with the names of its arguments and results. `graph` is that of a loop's body or a branch."""

    nodes: Sequence[Node]
    inputs: Sequence[str]
    outputs: Sequence[str]
    graph: tf.Graph | None = None


def arguments_of(node: Node) -> range:
    """The positions of the inputs that a loop or a branch hands to its functions."""
    return range(node.type not in LOOPS, len(node.inputs))


class Survey:
    """Names are unique over all scopes. A loop's `bodies` are its body and its condition."""

    def __init__(self, scope: Region, specs: Mapping[str, tf.TensorSpec], rows: Sequence[str], batch: Length) -> None:
        self.scope, self.batch = scope, batch
        self.dtypes = {name: spec.dtype for name, spec in specs.items()}
        self.facts = {name: _refined(name, spec.shape, None) for name, spec in specs.items()}
        self.facts |= {name: Fact((batch, *(self.facts[name].shape or ())[1:])) for name in rows}
        self.ways: dict[Node, list[Way]] = {}
        self.bodies: dict[Node, list[Region]] = {}
        self._settled = set(BATCH.symbols)
        self._varying: dict[Node, dict[int, Fact]] = {}
        self._settle(specs)
        self._visit(scope)

    def use(self, node: Node) -> Use:
        assert node.op is not None
        inputs, outputs = ([self.facts[name] for name in names] for names in (node.inputs, node.outputs))
        return Use(node.op, inputs, outputs, self.batch)

    def bytes(self, name: str) -> int:
        dtype = self.dtypes[name]
        return self.facts[name].elements * (8 if dtype in (tf.string, tf.variant, tf.resource) else dtype.size)

    def _visit(self, scope: Region) -> None:
        for node in scope.nodes:
            assert node.op is not None
            tensors = dict(zip(node.outputs, node.op.source.outputs, strict=False))
            self.dtypes |= {name: tensor.dtype for name, tensor in tensors.items()}
            self.facts |= {name: _declared(name, tensor) for name, tensor in tensors.items()}
            found = self._through(node) if _has_bodies(node) else self._derived(node)
            for (name, tensor), fact in zip(tensors.items(), found, strict=False):
                self.facts[name] = fact if is_opaque(tensor) else _refined(name, tensor.shape, fact.shape, fact)
            self.ways[node] = ways_of(self.use(node))
            if scope is self.scope and node.type not in LOOPS:
                self._settle(node.outputs)

    def _derived(self, node: Node) -> Sequence[Fact]:
        use = self.use(node)
        if arrays := numbers_of(use):
            is_count_sure = node.type != "BroadcastGradientArgs"
            return [Fact(array.shape if is_count_sure else (unknown(node.outputs[0], 0),), array) for array in arrays]
        if node.type in lists.RULES or (node.inputs and self.dtypes[node.inputs[0]] == tf.variant):
            held = _held(use, node.outputs[0]) if node.outputs else []
            return list(map(self._taken_out, node.outputs, held)) if node.type in _READS else held
        if node.type.endswith("SoftmaxCrossEntropyWithLogits"):
            return [_carried(use)[0], Fact(_stretched(use, [0] if node.type.startswith("Sparse") else [0, 1]))]
        if (lengths := _own_rule(use)) is not None:
            return [_refined(node.outputs[0], tf.TensorShape(None), lengths)]
        if all(fact.static_shape.is_fully_defined() for fact in use.outputs):
            return use.outputs
        return _carried(use)

    def _taken_out(self, name: str, fact: Fact) -> Fact:
        """An unknown from inside a loop, or one that stands for several items' lengths, is another for each item."""
        if fact.shape is None or self.dtypes[name] == tf.variant:
            return fact

        def settled(number: Number) -> Number:
            return None if isinstance(number, Open) and not self._settled.issuperset(number.symbols) else number

        numbers = None if fact.value is None else np.vectorize(settled, [object])(fact.value)
        return _refined(name, tf.TensorShape(None), list(map(settled, fact.shape)), Fact(fact.shape, numbers))

    def _settle(self, names: Iterable[str]) -> None:
        """Notes the unknowns of tensors that are made only once."""
        for name in names:
            if self.dtypes[name] != tf.variant:
                self._settled.update(unknown(name, axis).symbols[0] for axis in range(self.facts[name].rank or 0))

    def _through(self, node: Node) -> list[Fact]:
        """A loop's facts are those that hold in every round.

        An inner loop is visited again in each pass over the outer one. It starts from what it is already known to
        change, such as its counter, or the number of passes would double with each level.
        """
        if node not in self.bodies:
            self.bodies[node] = _read_bodies(node)
        bodies, given = self.bodies[node], [self.facts[node.inputs[at]] for at in arguments_of(node)]
        varying = self._varying.setdefault(node, {})
        for at, fact in varying.items():
            given[at] = common(given[at], fact, node.outputs[at])
        while True:
            results = [self._results(body, given) for body in bodies]
            if node.type not in LOOPS:
                columns = zip(node.outputs, *results, strict=False)
                return [functools.reduce(functools.partial(common, name=name), facts) for name, *facts in columns]
            lasting = list(map(common, given, results[0], node.outputs))
            if not (changed := {at: fact for at, fact in enumerate(lasting) if not _is_same(fact, given[at])}):
                return given
            varying |= changed
            given = lasting

    def _results(self, body: Region, given: Sequence[Fact]) -> list[Fact]:
        assert body.graph is not None
        self.dtypes |= {name: tensor.dtype for name, tensor in zip(body.inputs, body.graph.inputs, strict=True)}
        self.facts |= dict(zip(body.inputs, given, strict=True))
        self._visit(body)
        return [self.facts[name] for name in body.outputs]


def _is_same(one: Fact, other: Fact) -> bool:
    return (one.shape, one.numbers, one is NOTHING) == (other.shape, other.numbers, other is NOTHING)


def _has_bodies(node: Node) -> bool:
    """Only traced control flow has this attribute. The loops in `tf.nn.ctc_loss` call TF1 functions, with no graph."""
    return node.op is not None and node.type in _BODIES and "_read_only_resource_inputs" in node.op.attrs


def _read_bodies(node: Node) -> list[Region]:
    """A handle keeps its name inside, so that its uses there are known as the variable's."""
    assert node.op is not None
    graphs = [graph for attribute in _BODIES[node.type] for graph in node.op.function_graphs(attribute)]
    scopes = []
    for number, graph in enumerate(graphs):
        prefix = f"{node.outputs[0] if node.outputs else id(node)}/{number}/"
        arguments = zip(arguments_of(node), graph.inputs, strict=True)
        inputs = [node.inputs[at] if item.dtype == tf.resource else f"{prefix}argument/{at}" for at, item in arguments]
        nodes, outputs = read_function(graph, inputs, prefix, opens_xla=True)
        scopes.append(Region(prune(nodes, outputs), inputs, outputs, graph))
    return scopes


def _declared(name: str, tensor: tf.Tensor) -> Fact:
    return Fact(None) if is_opaque(tensor) else _refined(name, tensor.shape, None)


def _refined(name: str, static: tf.TensorShape, found: Sequence[Number] | None, fact: Fact | None = None) -> Fact:
    """TensorFlow's own lengths where it has them, else those that were worked out, else new unknowns."""
    if found is None or static.rank not in (None, len(found)):
        if static.rank is None:
            return Fact(None)
        found, fact = [None] * static.rank, None
    known = [None] * len(found) if static.rank is None else static.as_list()
    lengths = (second if first is None else first for first, second in zip(known, found, strict=True))
    shape = tuple(unknown(name, axis) if length in (None, -1) else length for axis, length in enumerate(lengths))
    return Fact(shape, fact and fact.value)  # type: ignore[arg-type]


def _own_rule(use: Use) -> Sequence[Number] | None:
    """The lengths of an op's one result, where they do not simply come from the axes that it keeps."""
    kind = use.op.type
    if kind in _SHAPE_ARGUMENTS and (lengths := use.inputs[_SHAPE_ARGUMENTS[kind]].numbers) is not None:
        if kind == "Slice":
            return [
                kept if size == -1 else size
                for size, kept in zip(lengths, _carried(use)[0].shape or lengths, strict=True)
            ]
        if kind == "Reshape" and -1 in lengths and use.inputs[0].shape is not None:
            lengths[lengths.index(-1)] = quotient(product(use.shape()), product(n for n in lengths if n != -1))
        return lengths
    if kind == "BroadcastTo" and use.outputs[0].shape is not None:  # An open length may be 1, and be stretched.
        return use.result
    if kind == "Range" and (use.inputs[0].numbers, use.inputs[2].numbers) == ([0], [1]):
        return [length if not isinstance(length, int) else max(length, 0) for length in use.inputs[1].numbers or [None]]
    if not use.inputs or any(fact.shape is None for fact in use.inputs):
        return None
    if kind in ELEMENTWISE or kind == "AddN":
        return _stretched(use, range(len(use.inputs)))
    if kind in _KEEPING_SHAPE:
        return use.shape()
    if kind in MERGES or kind == "Mean":
        return reduced_shape(use)
    if kind.startswith("UnsortedSegment") and use.rank(2) == 0:
        return [*(use.inputs[2].numbers or [None]), *use.shape()[use.rank(1) :]]
    if kind == "Tile" and (counts := use.inputs[1].numbers) is not None:
        return list(map(times, use.shape(), counts))
    if kind == "ConcatV2" and (along := use.axes(-1, use.rank())) and (kept := _carried(use)[0].shape):
        total = functools.reduce(plus, (use.shape(at)[along[0]] for at in range(len(use.inputs) - 1)), 0)
        return [total if axis == along[0] else length for axis, length in enumerate(kept)]
    return None


def _stretched(use: Use, positions: Sequence[int]) -> tuple[Length, ...] | None:
    """The shape that these inputs broadcast to."""
    if any(use.inputs[at].shape is None for at in positions):
        return None
    rank = max(map(use.rank, positions))
    columns = zip(*((1,) * (rank - use.rank(at)) + use.shape(at) for at in positions), strict=True)
    return tuple(functools.reduce(functools.partial(broadcast, batch=use.batch), column) for column in columns)


def _carried(use: Use) -> list[Fact]:
    """An axis along which an op can be cut keeps its length."""
    shapes = [None if fact.shape is None else list(fact.shape) for fact in use.outputs]
    for way in ways_of(use):
        lengths = [
            use.shape(at)[axis] for at, axis in way.inputs.items() if isinstance(axis, int) and axis < use.rank(at)
        ]
        for port, (shape, axis) in enumerate(zip(shapes, way.outputs, strict=True)):
            if lengths and shape and isinstance(axis, int) and port not in way.private:
                shape[axis] = functools.reduce(functools.partial(broadcast, batch=use.batch), lengths)
    return [Fact(None if shape is None else tuple(shape)) for shape in shapes]


def _held(use: Use, name: str) -> Sequence[Fact]:
    """The facts of an op on lists or optionals."""
    kind, first = use.op.type, use.inputs[0] if use.inputs else NOTHING
    if kind in ("EmptyTensorList", "TensorListReserve", "OptionalNone"):
        return [NOTHING]
    if kind in _STORES:
        return [common(first, use.inputs[_STORES[kind]], name)]
    if kind == "TensorListFromTensor":
        return [Fact(first.shape and first.shape[1:])]
    if kind == "TensorListScatterIntoExistingList":
        return [common(first, Fact(use.inputs[1].shape and use.shape(1)[1:]), name)]
    if kind in _STACKS:
        return [Fact(None if first.shape is None else (unknown(name, 0), *first.shape))]
    if kind == "AddN":
        return [Fact(functools.reduce(functools.partial(common, name=name), use.inputs).shape)]
    if kind == "ZerosLike":
        return [first if first is NOTHING else Fact(first.shape)]
    if kind == "TensorListGetItem":  # An item that was never set is zeros.
        return [Fact(first.shape)]
    is_single = len(use.inputs) == len(use.outputs) == 1
    if kind in ("TensorListPopBack", "TensorListResize") or (
        kind in ("OptionalFromValue", "OptionalGetValue") and is_single
    ):
        return [first] * len(use.outputs)
    return use.outputs
