"""Shape inference over a trace, loops and branches included. It also asks the rules how each op can be sharded.

TensorFlow says `None` for a length that it does not know. Here such a length is a product of symbols, so that two of
them can be known to be equal, or to be a multiple of the batch's size.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from towers.compiler.ir import abstract
from towers.compiler.ir.abstract import BATCH, EMPTY_LIST, AbstractValue, Dim, Number, SymbolicDim, common, unknown
from towers.compiler.ir.inlining import Region, argument_positions, read_bodies
from towers.compiler.ir.nodes import LOOPS, Node
from towers.compiler.ir.values import Value
from towers.compiler.rules import lists
from towers.compiler.rules.op_sharding import OpInfo, OpSharding
from towers.compiler.rules.registry import is_opaque, op_shardings_of
from towers.compiler.shapes.folding import numbers_of
from towers.compiler.shapes.op_shapes import (
    LIST_READS,
    broadcast_shape,
    list_contents,
    refined,
    result_dims,
    shapes_by_rule,
)


def arguments_of(node: Node) -> range:
    """The positions of the inputs that a loop or a branch hands to its functions."""
    return argument_positions(node.type, len(node.inputs))


class ShapeAnalysis:
    """What is known of a `region` whose inputs have these `specs`. Dimension 0 of the `batched` ones is `batch` long.

    Attributes:
        avals: The abstract value of every value, in the region or in any of its bodies.
        op_shardings: The `OpSharding`s that each node's rule offers.
        bodies: Each branch's sides, and each loop's body and condition.
    """

    def __init__(
        self, region: Region, specs: Mapping[Value, tf.TensorSpec], batched: Iterable[Value], batch: Dim
    ) -> None:
        self.region, self.batch = region, batch
        self.dtypes = {value: spec.dtype for value, spec in specs.items()}
        self.avals = {value: refined(value, spec.shape) for value, spec in specs.items()}
        self.avals |= {value: AbstractValue((batch, *(self.avals[value].shape or ())[1:])) for value in batched}
        self.op_shardings: dict[Node, list[OpSharding]] = {}
        self.bodies: dict[Node, list[Region]] = {}
        self._invariant_symbols = set(BATCH.symbols)
        self._loop_variant: dict[Node, dict[int, AbstractValue]] = {}
        self._note_invariant(specs)
        self._visit(region)

    def info(self, node: Node) -> OpInfo:
        assert node.op is not None
        return OpInfo(node.op, *([self.avals[value] for value in values] for values in (node.inputs, node.outputs)))

    def bytes(self, value: Value) -> int:
        dtype = self.dtypes[value]
        return self.avals[value].elements * (8 if dtype in (tf.string, tf.variant, tf.resource) else dtype.size)

    def length(self, value: Value, dim: int) -> Dim | None:
        shape = self.avals[value].shape or ()
        return shape[dim] if dim < len(shape) else None

    def is_batch_multiple(self, length: object) -> bool:
        """Whether each example can have equally many slices of a dimension of this length."""
        return isinstance(length, int | SymbolicDim) and abstract.is_multiple_of(length, self.batch)

    def _visit(self, region: Region) -> None:
        for node in region.nodes:
            assert node.op is not None
            tensors = dict(zip(node.outputs, node.op.source.outputs, strict=False))
            for value, tensor in tensors.items():
                self.dtypes[value] = tensor.dtype
                self.avals[value] = AbstractValue(None) if is_opaque(tensor) else refined(value, tensor.shape)
            found = self._of_control_flow(node) if _has_bodies(node) else self._of_op(node)
            for (value, tensor), aval in zip(tensors.items(), found, strict=False):
                self.avals[value] = aval if is_opaque(tensor) else refined(value, tensor.shape, aval.shape, aval)
            self.op_shardings[node] = op_shardings_of(self.info(node), self.batch)
            if region is self.region and node.type not in LOOPS:
                self._note_invariant(node.outputs)

    def _of_op(self, node: Node) -> Sequence[AbstractValue]:
        info, batch = self.info(node), self.batch
        if arrays := numbers_of(info, batch):
            is_sized = node.type != "BroadcastGradientArgs"
            return [AbstractValue(each.shape if is_sized else (unknown(node.outputs[0], 0),), each) for each in arrays]
        if node.type in lists.RULES or (node.inputs and self.dtypes[node.inputs[0]] == tf.variant):
            held = list_contents(info, node.outputs[0]) if node.outputs else []
            return list(map(self._list_item, node.outputs, held)) if node.type in LIST_READS else held
        if node.type.endswith("SoftmaxCrossEntropyWithLogits"):
            gradient = broadcast_shape(info, batch, [0] if node.type.startswith("Sparse") else [0, 1])
            return [shapes_by_rule(info, batch)[0], AbstractValue(gradient)]
        if (lengths := result_dims(info, batch)) is not None:
            return [refined(node.outputs[0], tf.TensorShape(None), lengths)]
        if all(aval.static_shape.is_fully_defined() for aval in info.outputs):
            return info.outputs
        return shapes_by_rule(info, batch)

    def _list_item(self, value: Value, aval: AbstractValue) -> AbstractValue:
        """Forgets the symbols that may differ between a list's items, such as those from inside a loop."""
        if aval.shape is None or self.dtypes[value] == tf.variant:
            return aval

        def if_invariant(number: Number) -> Number:
            varies = isinstance(number, SymbolicDim) and not self._invariant_symbols.issuperset(number.symbols)
            return None if varies else number

        numbers = None if aval.value is None else np.vectorize(if_invariant, [object])(aval.value)
        lengths = list(map(if_invariant, aval.shape))
        return refined(value, tf.TensorShape(None), lengths, AbstractValue(aval.shape, numbers))

    def _note_invariant(self, values: Iterable[Value]) -> None:
        """These tensors are made once in a step, so each of their symbols stands for one number."""
        for value in values:
            if self.dtypes[value] != tf.variant:
                dims = range(self.avals[value].rank or 0)
                self._invariant_symbols.update(unknown(value, dim).symbols[0] for dim in dims)

    def _of_control_flow(self, node: Node) -> list[AbstractValue]:
        """The abstract values that hold after any side of a branch, or in every iteration of a loop.

        An inner loop is visited again in each pass over the outer one. It starts from what it is already known to
        change, such as its counter, or the number of passes would double with each level.
        """
        if node not in self.bodies:
            self.bodies[node] = read_bodies(node, inlines_xla=True)
        bodies, given = self.bodies[node], [self.avals[node.inputs[at]] for at in arguments_of(node)]
        variant = self._loop_variant.setdefault(node, {})
        for at, aval in variant.items():
            given[at] = common(given[at], aval, node.outputs[at])
        while True:
            results = [self._results(body, given) for body in bodies]
            if node.type not in LOOPS:
                columns = zip(node.outputs, *results, strict=False)
                return [functools.reduce(functools.partial(common, value=value), avals) for value, *avals in columns]
            widened = list(map(common, given, results[0], node.outputs))
            if not (changed := {at: aval for at, aval in enumerate(widened) if not _is_same(aval, given[at])}):
                return given
            variant |= changed
            given = widened

    def _results(self, body: Region, given: Sequence[AbstractValue]) -> list[AbstractValue]:
        assert body.graph is not None
        self.dtypes |= {value: tensor.dtype for value, tensor in zip(body.inputs, body.graph.inputs, strict=True)}
        self.avals |= dict(zip(body.inputs, given, strict=True))
        self._visit(body)
        return [self.avals[value] for value in body.outputs]


def _is_same(one: AbstractValue, other: AbstractValue) -> bool:
    return (one.shape, one.numbers, one is EMPTY_LIST) == (other.shape, other.numbers, other is EMPTY_LIST)


def _has_bodies(node: Node) -> bool:
    """Only traced control flow has this attribute. The loops in `tf.nn.ctc_loss` call TF1 functions, with no graph."""
    is_control_flow = node.type.removeprefix("Stateless") in ("While", "If", "Case")
    return is_control_flow and node.op is not None and "_read_only_resource_inputs" in node.op.attrs
