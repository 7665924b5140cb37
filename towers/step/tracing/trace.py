"""Traces one tower's forward and backward pass, whatever library the model is written in."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.batch_norm import synced_batch_norm
from towers.compat.keras.layer_norm import short_layer_norm
from towers.compat.slim.variable_store import VariableStore
from towers.compat.tensorflow.graphs import with_autograph
from towers.compat.tensorflow.variables import owners
from towers.core.context import inside
from towers.core.pinning import Pin
from towers.errors import TowersError
from towers.step.tracing.backward import backward_pass
from towers.step.tracing.exchange import TracedTower
from towers.step.tracing.nodes import Node, alias, prune, read_graph
from towers.step.tracing.returns import Returned, read_returned
from towers.step.tracing.signature import Signature

_NUMBERS = ("index", "size", "offset", "batch_size")


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """The user's function, with what all of its traces share."""

    fn: Callable[..., Any]
    pin: Pin
    sync_batch_norm: bool = False
    store: VariableStore = dataclasses.field(default_factory=VariableStore)


@dataclasses.dataclass(frozen=True)
class Shard:
    """What is static about a tower's part of the batch; `None` is known only at run time."""

    towers: int
    size: int | None
    batch_size: int | None
    equal_shards: int | None


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """One tower, as nodes.

    They read `input/N`, `variable/N` (a handle), the `captures`, the tower's numbers, and `scale`, which
    multiplies the gradients. They write the names in `sums` and `rows`. Gradients are `gradient/N`, or
    `gradient/N/values` and `/indices`. Those of the regularization are among them, unless it must be divided
    by another total than the loss: then they are `penalty/N`.
    """

    nodes: list[Node]
    variables: list[Any]
    captures: dict[str, tf.Tensor]
    sums: dict[str, tf.TensorSpec]
    rows: dict[str, tf.TensorSpec]
    returned: Returned
    trained: list[Any]


Chooser = Callable[[list[Any]], Sequence[Any]]
"""Picks the variables to differentiate, given those that the function uses."""


def trace_tower(model: Model, signature: Signature, shard: Shard, choose: Chooser | None) -> Trace:
    traces: list[tuple[TracedTower, Returned]] = []

    def forward(inputs: list[tf.Tensor], numbers: list[tf.Tensor], scale: tf.Tensor) -> None:
        known = (None, shard.size, None, shard.batch_size)
        numbers = [
            number if value is None else tf.constant(value) for number, value in zip(numbers, known, strict=True)
        ]
        tower = TracedTower(shard.towers, **dict(zip(_NUMBERS, numbers, strict=True)), equal_shards=shard.equal_shards)
        args, kwargs = signature.arguments(inputs)
        with _as_tower(model, tower), tf.variable_creator_scope(_refuse) if traces else contextlib.nullcontext():
            returned = with_autograph(model.fn)(*args, **kwargs)
        traces.append((tower, read_returned(returned, tower.size)))

    specs = signature.shard_specs(shard.size)
    numbers = [tf.TensorSpec([], tf.int32)] * len(_NUMBERS)
    function = tf.function(forward, autograph=False)
    graph = function.get_concrete_function(specs, numbers, tf.TensorSpec([], tf.float64)).graph
    tower, returned = traces[-1]  # A function that makes variables is traced twice.

    names = [*(f"input/{number}" for number in range(len(specs))), *_NUMBERS, "scale"]
    inputs = {tensor.name: name for tensor, name in zip(graph.inputs, names, strict=False)}
    for outer, _ in graph.captures:
        _refuse_reference_variable(outer)
    used = owners(outer for outer, _ in graph.captures if outer.dtype == tf.resource)
    handles = {inner.ref(): used[id(outer)] for outer, inner in graph.captures if id(outer) in used}
    variables = list(handles.values())
    sums, rows, trained = dict(returned.sums), dict(returned.rows), list(choose(variables)) if choose else []
    if choose:
        with graph.as_default(), _as_tower(model, tower):
            dense, sparse = backward_pass(returned, graph.inputs[len(names) - 1], handles, trained)
        sums, rows = sums | dense, rows | sparse

    inputs |= {handle.deref().name: f"variable/{number}" for number, handle in enumerate(handles)}
    captures = {inner.name: outer for outer, inner in graph.captures if inner.name not in inputs}
    nodes, name_in_nodes = read_graph(graph, inputs | {name: name for name in captures})
    nodes += [alias(name, name_in_nodes(tensor)) for name, tensor in (sums | rows).items()]
    return Trace(prune(nodes, sums | rows), variables, captures, _specs(sums), _specs(rows), returned, trained)


def _refuse(create: Any, name: str | None = None, **kwargs: Any) -> None:
    raise TowersError(
        f"The function makes a new variable, '{name or 'Variable'}', every time that it is traced, so the towers "
        "would not share it. Create the model once, outside the function, or get its variables with get_variable."
    )


def _specs(tensors: dict[str, tf.Tensor]) -> dict[str, tf.TensorSpec]:
    return {name: tf.TensorSpec(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


@contextlib.contextmanager
def _as_tower(model: Model, tower: TracedTower) -> Iterator[None]:
    is_recording = tf.summary.should_record_summaries()
    with (
        inside(tower),
        model.pin.scope(),
        model.store.scope(),
        short_layer_norm(),
        synced_batch_norm(tower.all_sum) if model.sync_batch_norm else contextlib.nullcontext(),
        tf.summary.record_if(tf.logical_and(is_recording, tf.equal(tower.index + tower.offset, 0))),
    ):
        yield


def _refuse_reference_variable(capture: tf.Tensor) -> None:
    """A function captures one as a constant that has no gradient."""
    if tf.is_symbolic_tensor(capture):
        source = capture.op.inputs[0].op if capture.op.type == "Identity" else capture.op
        if source.type in ("Variable", "VariableV2"):
            raise TowersError(
                f"'{source.name}' is a reference variable, which tower_fn cannot train. "
                "Call tf.compat.v1.enable_resource_variables() before making it, or use build_towers."
            )
