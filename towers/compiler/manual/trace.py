"""Traces one tower's forward and backward pass, whatever library the model is written in."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.batch_norm import synced_batch_norm
from towers.compat.keras.layer_norm import short_layer_norm
from towers.compat.keras.variables import backend_variable, is_random_state, name_of
from towers.compat.ledger import Ledger
from towers.compat.slim.variable_store import VariableStore
from towers.compat.tensorflow.graphs import OpRecord, with_autograph
from towers.compiler.ir.effects import python_after_writes, reads_after_python, written_handles
from towers.compiler.ir.inlining import read_graph
from towers.compiler.ir.lines import line_of_op
from towers.compiler.ir.nodes import Node, prune
from towers.compiler.ir.spmd import Collective
from towers.compiler.ir.values import BATCH_SIZE, SHARD_OFFSET, SHARD_SIZE, TOWER_INDEX, Value
from towers.compiler.manual.backward import backward_pass
from towers.compiler.manual.collectives import ManualTower, as_collective
from towers.compiler.manual.returns import Key, Kind, ResultKey, Returned, read_returned
from towers.compiler.manual.signature import Signature
from towers.core.context import inside
from towers.core.pinning import Pin
from towers.errors import TowersError

LOSS_SCALE, TOTAL_WEIGHT = Value(label="loss_scale"), Value(label="total_weight")
_NUMBERS = (TOWER_INDEX, SHARD_SIZE, SHARD_OFFSET, BATCH_SIZE)
_GIVEN = dict.fromkeys(_NUMBERS, tf.int32) | dict.fromkeys((LOSS_SCALE, TOTAL_WEIGHT), tf.float64)


@dataclasses.dataclass(frozen=True, eq=False)
class UserFunction:
    """The user's function, with what all of its traces share."""

    fn: Callable[..., Any]
    pin: Pin
    sync_batch_norm: bool = False
    store: VariableStore = dataclasses.field(default_factory=VariableStore)


@dataclasses.dataclass(frozen=True)
class StaticShard:
    """What a trace fixes of a tower's shard; `None` is known only at run time."""

    towers: int
    size: int | None
    batch_size: int | None
    equal_shards: int | None


@dataclasses.dataclass(frozen=True)
class Marks:
    """The values by which the shard enters the user's code.

    `batch` are the split arguments. A ragged or sparse one has its elements in `entries`, and their places in
    `partitions`. `size` is what `current_tower()` says.
    """

    batch: list[Value]
    entries: list[Value]
    partitions: list[Value]
    size: Value


@dataclasses.dataclass(frozen=True, eq=False)
class ShardTrace:
    """One tower's forward pass, and perhaps its backward pass, as nodes.

    Attributes:
        nodes: They also read the tower's numbers, `LOSS_SCALE` and `TOTAL_WEIGHT`.
        arguments: The function's dense tensors.
        variables: By handle, in the order of their first use.
        captures: All other tensors from outside.
        input_specs: Those of all that the nodes read from outside, and of the `marks`.
        sums: The results to all-reduce.
        gathers: The results to all-gather.
        result_specs: Those of both.
        operand_specs: Those of what the collectives among the nodes are given, by their output.
        read_ops: For each variable that is written or is a random generator's state, an op that reads it.
        returned: What the function itself has returned.
        trained: The variables that the backward pass is for.
        switches: The variables and layers whose `trainable` decided that.
        marks: For the analysis.
    """

    nodes: list[Node]
    arguments: list[Value]
    variables: dict[Value, Any]
    captures: dict[Value, tf.Tensor]
    input_specs: dict[Value, tf.TensorSpec]
    sums: dict[ResultKey, Value]
    gathers: dict[ResultKey, Value]
    result_specs: Mapping[ResultKey, tf.TensorSpec]
    operand_specs: dict[Value, tf.TensorSpec]
    read_ops: dict[Value, OpRecord]
    returned: Returned
    trained: list[Any]
    switches: list[Any]
    marks: Marks

    @property
    def written(self) -> set[Value]:
        return {handle for node in self.nodes for handle in written_handles(node) if handle in self.variables}


def trace_shard(
    function: UserFunction, signature: Signature, shard: StaticShard, gradients: bool, asked: Sequence[Any] | None
) -> ShardTrace:
    """With `gradients`, the backward pass is for the variables `asked`, or else for all that the function uses."""
    ledger, traces = Ledger(), list[tuple[ManualTower, Returned, list[Any]]]()
    ledger.note(asked or ())

    def forward(inputs: list[tf.Tensor], given: list[tf.Tensor]) -> None:
        static = (None, shard.size, None, shard.batch_size)
        index, size, offset, batch_size = (
            x if n is None else tf.constant(n) for x, n in zip(given, static, strict=False)
        )
        tower = ManualTower(shard.towers, index, size, offset, batch_size, shard.equal_shards)
        args, kwargs = signature.arguments(inputs)
        positional = tf.nest.flatten(args)
        refusing = tf.variable_creator_scope(_refuse) if traces else contextlib.nullcontext()
        with _as_tower(function, tower, ledger), refusing:
            returned = read_returned(with_autograph(function.fn)(*args, **kwargs), tower.size)
        traces.append((tower, returned, positional))

    specs, scalars = signature.shard_specs(shard.size), [tf.TensorSpec([], dtype) for dtype in _GIVEN.values()]
    graph = tf.function(forward, autograph=False).get_concrete_function(specs, scalars).graph
    tower, returned, positional = traces[-1]  # A function that makes variables is traced twice.
    arguments = [Value() for _ in specs]
    given = dict(zip([*arguments, *_GIVEN], graph.inputs, strict=False))

    handles, trained = _handles(graph, ledger), []
    sums, gathers = dict[Any, tf.Tensor](returned.sums), dict[Any, tf.Tensor](returned.gathers)
    _refuse_python_between_uses(graph, handles)
    if gradients:
        trained = _trained(list(handles.values()), asked, ledger)
        with graph.as_default(), _as_tower(function, tower, ledger):
            to_sum, to_gather = backward_pass(
                returned, {value.label: x for value, x in given.items()}, handles, trained
            )
        handles, sums, gathers = _handles(graph, ledger), sums | to_sum, gathers | to_gather

    captured = {Value(): pair for pair in graph.captures if pair[1].op.type != "Const"}
    given |= {value: inner for value, (_, inner) in captured.items()}
    nodes, values = read_graph(graph, {tensor.name: value for value, tensor in given.items()})
    variables = {values[handle.deref().name]: variable for handle, variable in handles.items()}
    nodes = prune(list(map(as_collective, nodes)), (values[x.name] for x in (sums | gathers).values()))
    written = {handle for node in nodes for handle in written_handles(node)}
    entries, partitions = _composite_parts(positional)
    given |= {values[tensor.name]: tensor for tensor in (*entries, *partitions, tower.size, tower.batch_size)}
    batch = list(itertools.compress(arguments, signature.is_split))
    numbered = list(variables.values())
    return ShardTrace(
        nodes=nodes,
        arguments=arguments,
        variables=variables,
        captures={value: outer for value, (outer, _) in captured.items() if value not in variables},
        input_specs={value: _spec(tensor) for value, tensor in given.items()},
        sums={key: values[tensor.name] for key, tensor in sums.items()},
        gathers={key: values[tensor.name] for key, tensor in gathers.items()},
        result_specs={key: _result_spec(key, tensor, numbered) for key, tensor in (sums | gathers).items()},
        operand_specs={n.outputs[0]: _spec(n.op.source.inputs[0]) for n in nodes if n.op and isinstance(n, Collective)},
        read_ops={
            h: _read_op(given[h], item) for h, item in variables.items() if h in written or is_random_state(item)
        },
        returned=returned,
        trained=trained,
        switches=[*numbered, *ledger.layers],
        marks=Marks(
            batch, [values[x.name] for x in entries], [values[x.name] for x in partitions], values[tower.size.name]
        ),
    )


def _composite_parts(positional: list[Any]) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    """The elements of the ragged and sparse arguments, and the tensors that say where those belong."""
    ragged = [leaf for leaf in positional if isinstance(leaf, tf.RaggedTensor)]
    sparse = [leaf for leaf in positional if isinstance(leaf, tf.SparseTensor)]
    entries = [*(leaf.flat_values for leaf in ragged), *(leaf.values for leaf in sparse)]
    return entries, [
        *(splits for leaf in ragged for splits in leaf.nested_row_splits),
        *(leaf.indices for leaf in sparse),
    ]


def _spec(tensor: tf.Tensor) -> tf.TensorSpec:
    return tf.TensorSpec(tensor.shape, tensor.dtype)


def _result_spec(key: ResultKey, tensor: tf.Tensor, variables: Sequence[Any]) -> tf.TensorSpec:
    """TensorFlow does not always work out that a gradient has its variable's shape."""
    shape = tf.TensorShape(variables[key.number].shape) if isinstance(key, Key) else tensor.shape
    if isinstance(key, Key) and key.kind != Kind.GRADIENT:
        shape = {Kind.SPARSE_VALUES: [None, *shape[1:]], Kind.SPARSE_INDICES: [None]}.get(key.kind, [None, *shape])
    return tf.TensorSpec(shape, tensor.dtype)


def _read_op(handle: tf.Tensor, variable: Any) -> OpRecord:
    with handle.graph.as_default():
        read = tf.raw_ops.ReadVariableOp(resource=handle, dtype=variable.dtype)
    read.set_shape(variable.shape)
    return OpRecord.of(read.op)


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


@contextlib.contextmanager
def _as_tower(function: UserFunction, tower: ManualTower, ledger: Ledger) -> Iterator[None]:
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
