"""Flattens a traced step into one list of actions on devices, with its calls, branches and loops inlined."""

import dataclasses
import functools
from collections.abc import Sequence

import tensorflow as tf

from towers.compat.tensorflow.graphs import OpRecord
from towers.compiler.ir.inlining import FUNCTION_ATTRIBUTES, argument_positions, functions_of, inline
from towers.compiler.ir.nodes import CALLS, LOOPS, READS, SHAPE_OPS
from towers.devices.names import parse_device

_HOST = "/device:CPU:0"
_COPIES_VARIABLES = frozenset({"AssignVariableOp", "Const", "Identity", "NoOp", "Placeholder", "ReadVariableOp"})
_LIST_WRITES = {"TensorListPushBack": 1, "TensorListSetItem": 2}
_SHARED = frozenset({"ReadVariableOp", "TensorListGetItem"})


@dataclasses.dataclass(eq=False)
class Array:
    """A tensor on one device. `maker` is `None` for what is there from the start.

    `number` is an integer's value or a list's length, where that is known.
    """

    device: str
    dtype: tf.DType
    shape: tuple[int, ...]
    bytes: int
    maker: "Action | None" = None
    number: int | None = None


@dataclasses.dataclass(eq=False)
class Action:
    """An op, or a `Copy` to another device. It runs once its inputs are there, and the actions that it is `after`."""

    type: str
    device: str
    inputs: list[Array]
    after: list["Action"]
    outputs: list[Array] = dataclasses.field(default_factory=list)
    has_effect: bool = False


def flatten(graph: tf.Graph) -> list[Action]:
    """The actions that a function's results or effects need. A loop counts once, but for the lists that it fills."""
    devices = {inner.name: outer.device for outer, inner in graph.captures}
    arguments = [_array(tensor, _full_name(devices.get(tensor.name, ""), _HOST)) for tensor in graph.inputs]
    flattener = _Flattener()
    results = flattener.add(graph, arguments, _HOST, [], 1)
    needed = {value.maker for value in results}
    for action in reversed(flattener.actions):
        if action.has_effect or action in needed:
            needed.update([action], action.after, (value.maker for value in action.inputs))
    return [action for action in flattener.actions if action in needed]


class _Flattener:
    def __init__(self) -> None:
        self.actions: list[Action] = []
        self._known: dict[object, Action] = {}

    def add(self, graph: tf.Graph, given: list[Array], device: str, after: list[Action], times: int) -> list[Array]:
        """Inlines a function that runs so many `times` on `device`, `after` those actions. Returns its results."""
        ends: dict[tf.Operation, list[Action]] = {}

        def visit(op: tf.Operation, inputs: list[Array]) -> list[Array]:
            waits = [action for each in op.control_inputs for action in ends.get(each, ())] + ([] if inputs else after)
            start, own = len(self.actions), _full_name(op.device, device)
            if (inner := _inner_graph(op)) is None:
                outputs = self._run(op, inputs, own, waits, times)
            else:
                passed = [inputs[at] for at in argument_positions(op.type, len(inputs))]
                waits += [inputs[0].maker] if len(passed) < len(inputs) and inputs[0].maker else []
                passed = [self._after(waits, value) for value in passed]
                outputs = self.add(inner, passed, own, waits, times * _iterations(op, inputs))
                outputs = self._together(outputs, own) if op.type in LOOPS else outputs
            ends[op] = [action for action in self.actions[start:] if inner is None or action.has_effect]
            return outputs

        return inline(graph, given, visit)

    def _run(self, op: tf.Operation, inputs: list[Array], device: str, waits: list[Action], times: int) -> list[Array]:
        if op.type in SHAPE_OPS and all(tensor.shape.is_fully_defined() for tensor in op.inputs):
            inputs = []
        device = next((value.device for value in inputs if value.dtype == tf.resource), device)
        is_stateful = op.op_def.is_stateful
        key = (op.type, device, *inputs, *waits, *_attributes(op))
        if not is_stateful and key in self._known:  # TensorFlow computes the same thing once.
            return self._known[key].outputs
        action = Action(op.type, device, [self._on(device, value) for value in inputs], waits)
        action.has_effect = is_stateful and op.type not in READS
        action.outputs = [_array(tensor, device, action) for tensor in op.outputs]
        if op.type == "Const" and op.outputs[0].dtype.is_integer and op.outputs[0].shape.rank == 0:
            action.outputs[0].number = int(tf.get_static_value(op.outputs[0]))
        elif op.type == "Identity":
            action.outputs[0].number = inputs[0].number
        elif op.type == "TensorListFromTensor":
            action.outputs[0].number = next(iter(inputs[0].shape), None)
        elif op.type in _LIST_WRITES and (item := inputs[_LIST_WRITES[op.type]]).maker:
            action.outputs[0].bytes = 0 if item.maker.type in _SHARED else item.bytes * (times - 1)
        self.actions.append(self._known.setdefault(key, action) if not is_stateful else action)
        return action.outputs

    def _on(self, device: str, value: Array) -> Array:
        if value.device == device or not value.bytes:
            return value
        if (key := ("Copy", device, value)) not in self._known:
            self._known[key] = self._passing("Copy", device, value, [])
        return self._known[key].outputs[0]

    def _together(self, values: list[Array], device: str) -> list[Array]:
        """No result of a loop is available before its last iteration."""
        self.actions.append(end := Action("NoOp", device, [], [value.maker for value in values if value.maker]))
        return [self._after([end], value) for value in values]

    def _after(self, waits: list[Action], value: Array) -> Array:
        return self._passing("Identity", value.device, value, waits).outputs[0] if waits else value

    def _passing(self, kind: str, device: str, value: Array, waits: list[Action]) -> Action:
        self.actions.append(action := Action(kind, device, [value], waits))
        action.outputs = [dataclasses.replace(value, device=device, maker=action)]
        return action


def _inner_graph(op: tf.Operation) -> tf.Graph | None:
    """A call's function, a loop's body or a branch's longer side. A side that only copies variables seldom runs."""
    graphs = functions_of(OpRecord.of(op)) if op.type in FUNCTION_ATTRIBUTES else []
    if not graphs or op.type in CALLS | LOOPS:
        return next(iter(graphs), None)

    def length(side: tf.Graph) -> int:
        return sum(each.type not in _COPIES_VARIABLES for each in side.get_operations()) or -len(side.get_operations())

    return max(graphs, key=length)


def _iterations(op: tf.Operation, inputs: Sequence[Array]) -> int:
    """A loop's second input is its `maximum_iterations`. Where that is computed, its longest list is taken."""
    if op.type not in LOOPS:
        return 1
    lengths = (value.number or 1 for value in inputs if value.dtype == tf.variant)
    return limit if (limit := inputs[1].number or 0) > 0 else max(lengths, default=1)


def _attributes(op: tf.Operation) -> list[bytes]:
    attributes = op.node_def.attr
    return [attributes[name].SerializeToString() for name in sorted(attributes) if not name.startswith("_")]


def _array(tensor: tf.Tensor, device: str, maker: Action | None = None) -> Array:
    """A dynamic length counts as 1."""
    shape = tuple(1 if length is None else length for length in (tensor.shape.as_list() if tensor.shape.rank else ()))
    size = tensor.dtype.size if tensor.dtype.is_numeric or tensor.dtype.is_bool else 0
    return Array(device, tensor.dtype, shape, tf.TensorShape(shape).num_elements() * size, maker)


@functools.lru_cache(1024)
def _full_name(device: str, around: str) -> str:
    return short_name(device) if parse_device(device).kind else around


def short_name(device: str) -> str:
    """The device's name in a prediction."""
    name = parse_device(device)
    return f"/device:{name.kind}:{name.index or 0}"
