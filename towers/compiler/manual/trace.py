"""Traces one tower's forward and backward pass, whatever library the model is written in."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.batch_norm import synced_batch_norm
from towers.compat.keras.layer_norm import short_layer_norm
from towers.compat.keras.variables import backend_variable, name_of
from towers.compat.ledger import Ledger
from towers.compat.slim.variable_store import VariableStore
from towers.compat.tensorflow.graphs import with_autograph
from towers.compiler.ir.effects import python_after_writes, reads_after_python
from towers.compiler.ir.lines import line_of_op
from towers.compiler.ir.nodes import Node, alias, prune, read_graph
from towers.compiler.manual.backward import backward_pass
from towers.compiler.manual.collectives import ExchangingContext
from towers.compiler.manual.returns import Returned, read_returned
from towers.compiler.manual.signature import Signature
from towers.core.context import inside
from towers.core.pinning import Pin
from towers.errors import TowersError

_NUMBERS = ("index", "size", "offset", "batch_size")
_GIVEN = dict.fromkeys(_NUMBERS, tf.int32) | dict.fromkeys(("loss_scale", "total_weight"), tf.float64)


@dataclasses.dataclass(frozen=True, eq=False)
class UserFunction:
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


@dataclasses.dataclass(frozen=True)
class Marks:
    """The names under which the shard enters a trace.

    `rows` are the split inputs. A ragged or sparse one has its values in `entries`, and their places in `partitions`.
    """

    rows: list[str]
    entries: list[str]
    partitions: list[str]
    size: str
    batch_size: str


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """One tower, as nodes.

    They read `input/N`, `variable/N` (a handle), the `captures`, the tower's numbers, `loss_scale` and the batch's
    `total_weight`. They write the names in `sums`, which the towers add up, and in `rows`, which they join.
    Variable N's gradient is `gradient/N`, or `gradient/N/values` and `/indices`, or for a float8 range `largest/N`.
    `switches` are the variables and layers whose `trainable` decided what is `trained`. `inputs` has all that is read.
    """

    nodes: list[Node]
    variables: list[Any]
    captures: dict[str, tf.Tensor]
    sums: dict[str, tf.TensorSpec]
    rows: dict[str, tf.TensorSpec]
    returned: Returned
    trained: list[Any]
    switches: list[Any]
    inputs: dict[str, tf.TensorSpec]
    marks: Marks


def trace_tower(
    function: UserFunction, signature: Signature, shard: Shard, gradients: bool, asked: Sequence[Any] | None
) -> Trace:
    """With `gradients`, the backward pass is for the variables `asked`, or else for all that the function uses."""
    ledger, traces = Ledger(), list[tuple[ExchangingContext, Returned, list[Any]]]()
    ledger.note(asked or ())

    def forward(inputs: list[tf.Tensor], given: list[tf.Tensor]) -> None:
        static = (None, shard.size, None, shard.batch_size)
        numbers = [
            number if value is None else tf.constant(value) for number, value in zip(given, static, strict=False)
        ]
        tower = ExchangingContext(
            shard.towers, **dict(zip(_NUMBERS, numbers, strict=True)), equal_shards=shard.equal_shards
        )
        args, kwargs = signature.arguments(inputs)
        positional = tf.nest.flatten(args)
        refusing = tf.variable_creator_scope(_refuse) if traces else contextlib.nullcontext()
        with _as_tower(function, tower, ledger), refusing:
            returned = read_returned(with_autograph(function.fn)(*args, **kwargs), tower.size)
        traces.append((tower, returned, positional))

    specs = signature.shard_specs(shard.size)
    scalars = [tf.TensorSpec([], dtype) for dtype in _GIVEN.values()]
    graph = tf.function(forward, autograph=False).get_concrete_function(specs, scalars).graph
    tower, returned, positional = traces[-1]  # A function that makes variables is traced twice.
    given = dict(zip([*(f"input/{number}" for number in range(len(specs))), *_GIVEN], graph.inputs, strict=False))

    handles, sums, rows, trained = _handles(graph, ledger), dict(returned.sums), dict(returned.rows), []
    _refuse_python_between_uses(graph, handles)
    if gradients:
        trained = _trained(list(handles.values()), asked, ledger)
        with graph.as_default(), _as_tower(function, tower, ledger):
            to_add, to_join = backward_pass(returned, given, handles, trained)
        handles, sums, rows = _handles(graph, ledger), sums | to_add, rows | to_join

    inputs = {tensor.name: name for name, tensor in given.items()}
    inputs |= {handle.deref().name: f"variable/{number}" for number, handle in enumerate(handles)}
    others = [(outer, inner) for outer, inner in graph.captures if inner.name not in inputs]
    inputs |= {inner.name: f"capture/{number}" for number, (_, inner) in enumerate(others)}
    captures = {inputs[inner.name]: outer for outer, inner in others}
    nodes, name_in_nodes = read_graph(graph, inputs)
    nodes += [alias(name, name_in_nodes(tensor)) for name, tensor in (sums | rows).items()]
    variables = list(handles.values())
    switches = [*variables, *ledger.layers]
    read = _specs({name_in_nodes(tensor): tensor for tensor in graph.inputs})
    marks = _marks(signature, positional, tower, name_in_nodes)
    nodes = prune(nodes, sums | rows)
    return Trace(nodes, variables, captures, _specs(sums), _specs(rows), returned, trained, switches, read, marks)


def _marks(signature: Signature, positional: list[Any], tower: ExchangingContext, name: Callable[..., str]) -> Marks:
    ragged = [leaf for leaf in positional if isinstance(leaf, tf.RaggedTensor)]
    sparse = [leaf for leaf in positional if isinstance(leaf, tf.SparseTensor)]
    entries = [*(leaf.flat_values for leaf in ragged), *(leaf.values for leaf in sparse)]
    partitions = [*(splits for leaf in ragged for splits in leaf.nested_row_splits), *(leaf.indices for leaf in sparse)]
    rows = [f"input/{number}" for number, is_split in enumerate(signature.is_split) if is_split]
    return Marks(rows, list(map(name, entries)), list(map(name, partitions)), name(tower.size), name(tower.batch_size))


def _handles(graph: tf.Graph, ledger: Ledger) -> dict[Any, Any]:
    """The graph's variables, in the order of their first use, by a reference to their handle inside it."""
    for outer, _ in graph.captures:
        _refuse_reference_variable(outer)
    owners = ledger.owners(graph)
    return {inner.ref(): owners[id(outer)] for outer, inner in graph.captures if id(outer) in owners}


def _trained(used: list[Any], asked: Sequence[Any] | None, ledger: Ledger) -> list[Any]:
    """The variables to train, each once, and as the model knows them."""
    known = {id(backend_variable(variable)): variable for variable in used}
    own = (known.get(id(backend_variable(item)), item) for item in (used if asked is None else asked))
    trained = ledger.trainable({id(item): item for item in own if not tf.as_dtype(item.dtype).is_integer}.values())
    if asked is None:
        ledger.require_settings_of(trained)
    return trained


def _refuse_python_between_uses(graph: tf.Graph, handles: Mapping[Any, Any]) -> None:
    """Towers read each variable before their work and write it afterwards, so Python cannot come in between."""
    pairs = [*reads_after_python(graph), *((python, write) for write, python in python_after_writes(graph))]
    for python, use in pairs:
        if variables := [handles[tensor.ref()] for tensor in use.inputs if tensor.ref() in handles]:
            file, line = line_of_op(python)
            raise TowersError(
                f"The Python op at {file}:{line} is ordered against a use of '{name_of(variables[0])}' by "
                "control_dependencies. tower_fn reads variables before the shards run and writes them afterwards, so "
                "that order cannot be kept. Pass the value to the op as an argument, or use towers.function."
            )


def _refuse(create: Any, name: str | None = None, **kwargs: Any) -> None:
    raise TowersError(
        f"The function makes a new variable, '{name or 'Variable'}', every time that it is traced, so the towers "
        "would not share it. Create the model once, outside the function, or get its variables with get_variable."
    )


def _specs(tensors: dict[str, tf.Tensor]) -> dict[str, tf.TensorSpec]:
    return {name: tf.TensorSpec(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


@contextlib.contextmanager
def _as_tower(function: UserFunction, tower: ExchangingContext, ledger: Ledger) -> Iterator[None]:
    is_recording = tf.summary.should_record_summaries()
    with (
        inside(tower),
        function.pin.scope(),
        function.store.scope(),
        ledger.recording(),
        short_layer_norm(),
        synced_batch_norm(tower.all_sum) if function.sync_batch_norm else contextlib.nullcontext(),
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
