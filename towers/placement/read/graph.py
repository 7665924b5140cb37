"""A graph that can be rewired, which keeps its nodes and edges in the order of their creation."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from towers.compat.tensorflow.registry import AttrValue, NodeDef
from towers.devices.names import DeviceName, parse_device
from towers.placement.read.stored import CONTROL, REF, Library

_STORED_DEVICE = re.compile(
    r"/|(/job:([A-Za-z]\w*|\*)|/(replica|task|cpu|CPU|gpu|GPU):(\d{1,9}|\*)"
    r"|/device:((?P<kind>[A-Za-z]\w*)|\*)(:(\d{1,9}|\*))?)*",
    re.ASCII,
)


@dataclasses.dataclass(eq=False, slots=True)
class GraphNode:
    """`device` is the one that it asks for. Glue is what TensorFlow adds when it inlines a call or a loop."""

    name: str
    op: str
    proto: NodeDef = dataclasses.field(repr=False)
    device: str
    outputs: tuple[int, ...]
    colocated: Sequence[str] = ()
    function: str = ""
    is_glue: bool = False
    inputs: dict[int, "Edge"] = dataclasses.field(default_factory=dict, repr=False)
    controls: dict["Edge", None] = dataclasses.field(default_factory=dict, repr=False)
    consumers: dict["Edge", None] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def tensors(self) -> list["Tensor"]:
        """What it reads, in order."""
        return [(edge.source, edge.port) for _, edge in sorted(self.inputs.items())]


Tensor = tuple[GraphNode, int]


@dataclasses.dataclass(eq=False, slots=True)
class Edge:
    """From output `port` of `source` to input `slot` of `target`. Both are CONTROL in a control edge."""

    source: GraphNode
    port: int
    target: GraphNode
    slot: int
    serial: int = dataclasses.field(default_factory=itertools.count().__next__)


class Graph:
    """`nodes` and `edges` are ordered sets."""

    def __init__(self, library: Library) -> None:
        self.library = library
        self.nodes: dict[GraphNode, None] = {}
        self.edges: dict[Edge, None] = {}
        self._counter = itertools.count()

    def new_name(self, prefix: str) -> str:
        """A name as TensorFlow makes one up, so that a plan reads like its placement log."""
        return f"{prefix}/_{next(self._counter)}"

    def add(self, node: GraphNode, inputs: Sequence[Tensor] = (), after: Iterable[GraphNode] = ()) -> GraphNode:
        self.nodes[node] = None
        for slot, (source, port) in enumerate(inputs):
            self.connect(source, port, node, slot)
        for source in after:
            self.connect(source, CONTROL, node, CONTROL)
        return node

    def add_glue(
        self,
        name: str,
        op: str,
        device: str,
        inputs: Sequence[Tensor] = (),
        after: Iterable[GraphNode] = (),
        ports: int = 1,
    ) -> GraphNode:
        """Adds a NoOp, an IdentityN, or an op that forwards its first input to `ports` outputs."""
        types = tuple(dtype_of(tensor) % REF for tensor in inputs)
        outputs = types if op == "IdentityN" else types[:1] * ports
        return self.add(GraphNode(name, op, _glue_proto(op, outputs), device, outputs, is_glue=True), inputs, after)

    def connect(self, source: GraphNode, port: int, target: GraphNode, slot: int) -> None:
        edge = Edge(source, port, target, slot)
        self.edges[edge] = source.consumers[edge] = None
        if port == CONTROL:
            target.controls[edge] = None
        else:
            target.inputs[slot] = edge

    def replace(self, node: GraphNode, outputs: Sequence[Tensor], done: GraphNode) -> None:
        """Removes `node`. Its readers read `outputs` instead, and whatever waited for it waits for `done`."""
        for edge in [*node.inputs.values(), *node.controls, *node.consumers]:
            del self.edges[edge], edge.source.consumers[edge]
            if edge.source is node:
                edge.target.controls.pop(edge, None)
                source, port = (done, CONTROL) if edge.port == CONTROL else outputs[edge.port]
                self.connect(source, port, edge.target, edge.slot)
        del self.nodes[node]


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Python would walk a growing graph again and again and free nothing, which doubles the time for a large one."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def reachable(start: Iterable[GraphNode], neighbours: Callable[[GraphNode], Iterable[GraphNode]]) -> list[GraphNode]:
    """These nodes and all that they lead to, nearest first."""
    seen = dict.fromkeys(start)
    for node in (queue := list(seen)):
        for neighbour in neighbours(node):
            if neighbour not in seen:
                seen[neighbour] = None
                queue.append(neighbour)
    return queue


def dtype_of(tensor: Tensor) -> int:
    """Its DataType, or 0 for the output of an unknown op."""
    node, port = tensor
    return node.outputs[port] if 0 <= port < len(node.outputs) else 0


@functools.lru_cache(maxsize=4096)
def stored_device(text: str) -> DeviceName | None:
    """A node's device field, or None where TensorFlow's runtime, which is stricter than its Python, cannot read it."""
    if not (match := _STORED_DEVICE.fullmatch(text)):
        return None
    name = parse_device(text)
    return dataclasses.replace(name, kind=match["kind"] or name.kind)  # To the runtime, /device:gpu:0 is no GPU.


@functools.lru_cache(maxsize=4096)
def short_name(device: str) -> str:
    """One spelling for one device, without the job and task when they are the local process's."""
    name = stored_device(device)
    return device if name is None else str(name.local if name.job == "localhost" else name)


def spellings(devices: Iterable[str]) -> Callable[[str], str]:
    """`short_name`, for a graph with these devices. One that is stored with and without `replica:0` is one device."""
    names = set(map(short_name, set(devices)))
    full = {name.replace("/replica:0/", "/"): name for name in names if "/replica:0/" in name}
    return functools.cache(lambda device: full.get(name := short_name(device), name))


@functools.lru_cache(maxsize=4096)
def _glue_proto(op: str, outputs: tuple[int, ...]) -> NodeDef:
    if op == "IdentityN":
        return NodeDef(op=op, attr={"T": AttrValue(list=AttrValue.ListValue(type=outputs))})
    return NodeDef(op=op, attr={"T": AttrValue(type=outputs[0])} if outputs else {})
