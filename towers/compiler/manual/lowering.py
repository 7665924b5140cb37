"""Lowers a manual region, and the update after it, into the same kind of program that `function` makes of a trace."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.keras.variables import backend_variable
from towers.compiler.assertions import gate, with_tokens
from towers.compiler.ir.inlining import read_function
from towers.compiler.ir.nodes import TOWER, Node, alias, ancestors, compute, output_specs, prune
from towers.compiler.ir.spmd import (
    AllGather,
    Collective,
    ManualNode,
    SingleDeviceNode,
    SpmdProgram,
    all_gather,
    all_reduce,
)
from towers.compiler.ir.values import BATCH_SIZE, InputShard, Value
from towers.compiler.manual.returns import Key, Kind, ResultKey
from towers.compiler.manual.signature import Signature
from towers.compiler.manual.trace import LOSS_SCALE, TOTAL_WEIGHT, ShardTrace
from towers.compiler.manual.update import FIRST_WEIGHT, Update
from towers.compiler.tracing.global_trace import StepInterface
from towers.core.pinning import home_of
from towers.errors import TowersError

_STATE = (Kind.AVERAGED_VALUE, Kind.AVERAGED_CHANGE, Kind.SUMMED_CHANGE)


@dataclasses.dataclass(frozen=True, eq=False)
class ManualProgram:
    """`results` has the towers' local value for each key. The `program` returns an `Outcome`."""

    interface: StepInterface
    program: SpmdProgram
    results: dict[ResultKey, Value]


def with_total_weight(trace: ShardTrace, weight_per_example: int | None, has_micro_batches: bool) -> ShardTrace:
    """Gives the backward pass `TOTAL_WEIGHT`, the divisor of the global loss. Unless it is known, it is all-reduced."""
    nodes = trace.nodes
    first_use = next((at for at, node in enumerate(nodes) if TOTAL_WEIGHT in node.inputs), None)
    if first_use is None:
        return trace
    if weight_per_example is not None:
        known = compute(TOTAL_WEIGHT, lambda size: tf.cast(size, tf.float64) * weight_per_example, BATCH_SIZE)
        return dataclasses.replace(trace, nodes=[known, *nodes])
    weight, total = trace.sums["weight"], Value(label=FIRST_WEIGHT if has_micro_batches else "")
    first = ancestors(nodes, [weight])
    if has_micro_batches:  # A pass of its own over all micro-batches, which cannot wait for each other half way.
        copies = {value: Value() for node in first for value in node.outputs}
        first, weight = [node.renamed(copies) for node in first], copies.get(weight, weight)
    elif any(node.place is not None for node in first) or any(isinstance(node, Collective) for node in nodes):
        # The all-reduce divides the tower's arithmetic in two, so a weight such as a mask is summed before the rest.
        # That must not change the order of effects, nor that of the collectives, on which all workers agree.
        needed = {*first, *nodes[:first_use]}
        first = [node for node in nodes if node in needed]
    summed = [all_reduce(total, weight), compute(TOTAL_WEIGHT, lambda tensor: tf.cast(tensor, tf.float64), total)]
    done = set(first)
    return dataclasses.replace(trace, nodes=[*first, *summed, *(node for node in nodes if node not in done)])


def lower(traces: Mapping[int | None, ShardTrace], signature: Signature, update: Update) -> ManualProgram:
    """`traces` are by size of shard, and write no variable. The program has the ops of all, between shared collectives."""
    if len({repr(_outline(trace)) for trace in traces.values()}) > 1:
        sizes = " and of ".join(map(str, traces))
        raise TowersError(
            f"The function uses other variables or returns other things for shards of {sizes} examples, so the "
            "towers cannot be merged. Branch on current_tower().size rather than on a static shape."
        )
    return _Lowering(traces, signature, update).program()


def _outline(trace: ShardTrace) -> object:
    sums = [(key, trace.result_specs[key]) for key in trace.sums]
    collectives = [type(node) for node in trace.nodes if isinstance(node, Collective)]
    return list(map(id, trace.variables.values())), sums, list(trace.gathers), collectives


class _Lowering:
    def __init__(self, traces: Mapping[int | None, ShardTrace], signature: Signature, update: Update) -> None:
        self._traces, self._signature, self._update = traces, signature, update
        self._arguments = [Value() for _ in signature.specs]
        self._captured: dict[int, Value] = {}
        self._variables: dict[Value, Any] = {}
        self._captures: dict[Value, tf.Tensor] = {}
        self._specs: dict[Value, tf.TensorSpec] = {}
        self._totals: dict[ResultKey, Value] = {}
        self._results: dict[ResultKey, Value] = {}
        self._has_checks = False

    def program(self) -> ManualProgram:
        region = [*self._region(), *self._result_collectives()]
        function, owners = self._update.traced({key: self._specs[value] for key, value in self._totals.items()})
        captured = [self._capture(tensor, owners.get(id(tensor))) for tensor in function.captured_inputs]
        nodes, outputs = read_function(function.graph, [BATCH_SIZE, *self._totals.values(), *captured])
        nodes = list(_after_gathers(prune(nodes, outputs), {n.outputs[0] for n in region if isinstance(n, AllGather)}))

        before = ancestors(nodes, outputs[:1])
        region = [node.renamed({LOSS_SCALE: outputs[0]}) for node in region]
        program = prune([*before, *region, *(node for node in nodes if node not in before)], outputs)
        signature, size = self._signature, self._signature.batch_size or None
        interface = StepInterface(
            arguments=self._arguments,
            specs=list(signature.specs),
            is_split=list(signature.is_split),
            must_agree=[False] * len(signature.specs),
            batch_size=None,
            local_batch_size=size,
            is_given_global_batch=False,
            variables=self._variables,
            unmanaged=[],
            captures=self._captures,
            function=function,
        )
        specs = self._specs | output_specs(nodes)
        return ManualProgram(interface, SpmdProgram(program, self._arguments, outputs, specs), self._results)

    def _capture(self, tensor: tf.Tensor, variable: Any = None) -> Value:
        """The one value that all traces have for a tensor from outside."""
        if id(tensor) not in self._captured:
            value = self._captured[id(tensor)] = Value()
            (self._captures if variable is None else self._variables)[value] = tensor if variable is None else variable
        return self._captured[id(tensor)]

    def _region(self) -> Iterator[Node]:
        """The traces take turns, each as far as the next collective. The last segments end in the region's results."""
        first = next(iter(self._traces.values()))
        self._results = {key: Value(is_local=True) for key in (*first.sums, *first.gathers)}
        ids = {size: self._ids_in(trace) for size, trace in self._traces.items()}
        for segments in zip(*map(self._segments, self._traces.values()), strict=True):
            collective, operand = segments[0][1], Value(is_local=True)
            total = Value()
            for size, (nodes, own) in zip(self._traces, segments, strict=True):
                ids[size] |= {
                    value: Value(is_local=True) for node in nodes for value in node.outputs if not value.is_local
                }
                ends = [alias(operand, own.inputs[0])] if own else []
                yield from (node.renamed(ids[size]).converted(ManualNode, shard_size=size) for node in (*nodes, *ends))
                ids[size] |= dict.fromkeys(own.outputs, total) if own else {}
            if collective is None:
                continue
            specs = [_operand_spec(own, first) for _, own in segments if own]
            if isinstance(collective, AllGather):
                self._note_spec(operand, total, specs, is_gathered=True)
                yield all_gather(total, operand)
            else:
                self._note_spec(operand, total, specs, is_gathered=False)
                yield all_reduce(total, operand)
            if collective.outputs[0].label == FIRST_WEIGHT:
                self._totals[FIRST_WEIGHT] = total

    def _ids_in(self, trace: ShardTrace) -> dict[Value, Value]:
        """The program's values for a trace's inputs."""
        arguments = zip(trace.arguments, self._arguments, self._signature.is_split, strict=True)
        ids = {own: InputShard(at) if is_split else whole for at, (own, whole, is_split) in enumerate(arguments)}
        ids |= {own: self._capture(backend_variable(item).handle, item) for own, item in trace.variables.items()}
        return ids | {own: self._capture(tensor) for own, tensor in trace.captures.items()}

    def _segments(self, trace: ShardTrace) -> Iterator[tuple[Sequence[Node], Collective | None]]:
        """The runs of nodes between collectives, each with the one that ends it."""
        nodes, tokens = with_tokens(prune(trace.nodes, (trace.sums | trace.gathers).values()))
        for at, (key, value) in enumerate((trace.sums | trace.gathers).items()):
            # Only the first result waits for the assertions. Every write then waits for its all-reduce.
            is_gated = bool(tokens) and at == 0
            self._has_checks |= is_gated
            nodes.append(
                gate(self._results[key], value, tokens, TOWER) if is_gated else alias(self._results[key], value)
            )
        ends = [at for at, node in enumerate(nodes) if isinstance(node, Collective)]
        for start, end in itertools.pairwise([-1, *ends, len(nodes)]):
            yield (
                nodes[start + 1 : end],
                next((node for node in nodes[end : end + 1] if isinstance(node, Collective)), None),
            )

    def _result_collectives(self) -> Iterator[Node]:
        first = next(iter(self._traces.values()))
        variables = list(first.variables.values())
        for at, (key, operand) in enumerate(self._results.items()):
            total = self._totals[key] = Value()
            self._note_spec(
                operand, total, [each.result_specs[key] for each in self._traces.values()], key in first.gathers
            )
            is_gradient = isinstance(key, Key) and key.kind not in _STATE
            home = home_of(variables[key.number]) if isinstance(key, Key) else None
            if key in first.gathers:
                yield all_gather(total, operand, place=home)
            else:
                yield all_reduce(
                    total, operand, place=home, is_gradient=is_gradient, is_checked=self._has_checks and at == 0
                )

    def _note_spec(self, operand: Value, total: Value, specs: Sequence[tf.TensorSpec], is_gathered: bool) -> None:
        shape = specs[0].shape.most_specific_compatible_shape(specs[-1].shape)
        spec = tf.TensorSpec([None, *shape[1:]] if is_gathered else shape, specs[0].dtype)
        self._specs |= dict.fromkeys((operand, total), spec)


def _operand_spec(collective: Collective, trace: ShardTrace) -> tf.TensorSpec:
    """The only collective that was not traced is that of the weight."""
    if collective.op is None:
        return trace.result_specs["weight"]
    return tf.TensorSpec(collective.op.source.inputs[0].shape, collective.op.source.inputs[0].dtype)


def _after_gathers(nodes: Sequence[Node], gathered: set[Value]) -> Iterator[Node]:
    """Ops on all-gathered values, such as a sparse gradient, run on one device even where the update is replicated."""
    for node in nodes:
        if gathered.isdisjoint(node.inputs):
            yield node
        else:
            gathered.update(value for value, spec in output_specs([node]).items() if spec.shape.rank != 0)
            yield node.converted(SingleDeviceNode)
