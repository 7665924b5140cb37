"""Predicts each GPU's peak memory by simulating TensorFlow's executor, which runs each op as soon as it can."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.tensorflow.variables import held_by
from towers.compiler.ir.nodes import trace_function
from towers.compiler.memory.flat import Action, Array, flatten, short_name
from towers.compiler.rules.elementwise import ELEMENTWISE

_IDENTITIES = frozenset({"Identity", "IdentityN", "PlaceholderWithDefault", "PreventGradient", "StopGradient"})
_VIEWS = _IDENTITIES | {"Bitcast", "EnsureShape", "ExpandDims", "Reshape", "Squeeze"}
_SLICES = frozenset({"Slice", "Split", "SplitV", "StridedSlice"})
_IN_PLACE = frozenset({*ELEMENTWISE, "AddN", "BiasAdd", "LogSoftmax", "Select", "Softmax"}) - {"Cast"}
_BY_ROWS = ("ResourceGather", "ResourceScatter", "ResourceSparseApply")
"""After one of these, TensorFlow copies the variable whenever it is read in full."""
_MAX_SLACK = 128 << 20


@dataclasses.dataclass(frozen=True)
class Peak:
    """The bytes on a GPU when it is fullest. `variables` include slots, and `gradients` the weights in transit.

    `slack` is what the allocator is expected to hand out beyond what is asked of it.
    """

    device: str
    variables: int
    gradients: int
    activations: int
    slack: int = 0

    @property
    def total(self) -> int:
        return self.variables + self.gradients + self.activations + self.slack

    @property
    def largest(self) -> tuple[str, int]:
        sizes = {"variables and slots": self.variables, "gradients": self.gradients, "activations": self.activations}
        return max(sizes.items(), key=lambda item: item[1])


def predict_peaks(run: Callable[..., Any], specs: Sequence[Any], devices: Sequence[str]) -> list[Peak]:
    """`run` builds a step's ops from tensors of these specs. It is traced, and never run."""

    def step(*tensors: Any) -> None:
        run(*tensors)

    graph = trace_function(step, specs).graph
    variables, shapes = collections.Counter[str](), set[tuple[int, ...]]()
    for handle, _ in graph.captures:
        if spec := held_by(handle):
            variables[short_name(handle.device or "/cpu:0")] += (spec.shape.num_elements() or 0) * spec.dtype.size
            shapes.add(tuple(spec.shape.as_list()))
    peaks = _Allocator(flatten(graph), shapes).peaks()
    return [Peak(name, variables[name], *peaks[name]) for name in dict.fromkeys(map(short_name, devices))]


@dataclasses.dataclass(eq=False)
class _Buffer:
    """Memory that is freed when its arrays have no reader left. `usage` counts it as gradients, activations, slack."""

    device: str
    bytes: int
    usage: tuple[int, int, int]
    readers: int = 0
    holds: Sequence["_Buffer"] = ()


class _Allocator:
    def __init__(self, actions: Sequence[Action], weights: set[tuple[int, ...]]) -> None:
        self._actions, self._weights = actions, weights
        self._readers = collections.Counter(value for action in actions for value in action.inputs)
        self._copied_on_read = {_handle(action) for action in actions if action.type.startswith(_BY_ROWS)}
        self._buffers: dict[Array, _Buffer] = {}
        self._held: dict[str, list[int]] = collections.defaultdict(lambda: [0, 0, 0])

    def peaks(self) -> dict[str, list[int]]:
        """Each device's bytes of gradients, activations and slack when it is fullest."""
        peaks: dict[str, list[int]] = collections.defaultdict(lambda: [0, 0, 0])
        for action in _as_soon_as_possible(self._actions):
            for value in action.outputs:
                self._buffers[value] = buffer = self._buffer_for(action, value)
                buffer.readers += self._readers[value] + 1
            if sum(self._held[action.device]) > sum(peaks[action.device]):
                peaks[action.device] = list(self._held[action.device])
            for value in (*action.inputs, *action.outputs):
                self._release(self._buffers.get(value))
        return peaks

    def _buffer_for(self, action: Action, value: Array) -> _Buffer:
        nothing = _Buffer(value.device, 0, (0, 0, 0))
        if action.type == "ReadVariableOp" and _handle(action) not in self._copied_on_read:
            return nothing
        if source := _viewed(action, value):
            return self._buffers.get(source, nothing)
        inputs = [self._buffers[each] for each in action.inputs if each in self._buffers]
        for buffer in inputs if action.type in _IN_PLACE else ():
            if buffer.readers == 1 and buffer.bytes == value.bytes and buffer.device == value.device:
                return buffer
        holds = inputs if value.dtype == tf.variant else []  # A list refers to its items.
        for buffer in holds:
            buffer.readers += 1
        self._count(made := _Buffer(value.device, value.bytes, self._usage(value), holds=holds), 1)
        return made

    def _usage(self, value: Array) -> tuple[int, int, int]:
        """TensorFlow's allocator hands out a free chunk of up to twice the size asked for, rather than split it.

        Activations repeat their sizes, and fill each other's chunks. Buckets do not, and take a third more on average.
        """
        if len(value.shape) == 1:
            return value.bytes, 0, min(value.bytes, _MAX_SLACK) // 3
        is_weight = value.shape in self._weights and value.dtype != tf.variant
        return (value.bytes, 0, 0) if is_weight else (0, value.bytes, 0)

    def _count(self, buffer: _Buffer, sign: int) -> None:
        for index, size in enumerate(buffer.usage):
            self._held[buffer.device][index] += sign * size

    def _release(self, buffer: _Buffer | None) -> None:
        pending = [buffer] if buffer else []
        while pending:
            (buffer := pending.pop()).readers -= 1
            if not buffer.readers:
                self._count(buffer, -1)
                pending += buffer.holds


def _handle(action: Action) -> Array:
    value = action.inputs[0]
    while value.maker and value.maker.type == "Identity":
        value = value.maker.inputs[0]
    return value


def _viewed(action: Action, value: Array) -> Array | None:
    """The input in whose memory an output lies. A slice along the first axis is such a view."""
    if action.type in _VIEWS:
        return action.inputs[action.outputs.index(value)]
    if action.type in _SLICES and (source := action.inputs[action.type == "Split"]).shape[1:] == value.shape[1:]:
        return source
    return None


def _as_soon_as_possible(actions: Sequence[Action]) -> Iterator[Action]:
    followers, missing = collections.defaultdict(list), {}
    for action in actions:
        sources = {*action.after, *(value.maker for value in action.inputs if value.maker)}
        missing[action] = len(sources)
        for source in sources:
            followers[source].append(action)
    ready = collections.deque(action for action in actions if not missing[action])
    while ready:
        yield (action := ready.popleft())
        for follower in followers[action]:
            missing[follower] -= 1
            if not missing[follower]:
                ready.append(follower)
