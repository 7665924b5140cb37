"""What the placer knows about an op: where it has kernels, and which of its inputs tie it to their source."""

import re
from collections.abc import Iterator, Sequence

import tensorflow as tf

from towers.compat.tensorflow.registry import find_op
from towers.devices.kernels import attribute, kernel_priority, kernels_of
from towers.placement.read.graph import Edge, Graph, GraphNode, dtype_of, reachable
from towers.placement.read.stored import REF, argument_types

RESOURCE, VARIANT, STRING = (dtype.as_datatype_enum for dtype in (tf.resource, tf.variant, tf.string))

# These hand their resources on, to a function or a consumer, and so may be on another device.
_PASSES_RESOURCES_ON = re.compile(
    r"IdentityN|(Stateful)?PartitionedCall|DeleteMultiDeviceIterator|RpcServerRegister|(Experimental|Legacy)?(Parallel)?"
    r"(Filter|FlatMap|Generator|GroupByReducer|GroupByWindow|Interleave|Map|MapAndBatch|Reduce|Scan|TakeWhile)"
    r"Dataset(V\d)?"
)
_DATASET = re.compile(r"\w*Dataset(V\d+)?|DatasetFromGraph")
_FORWARDS = frozenset({"Identity", "Switch", "_SwitchN", "Merge", "Enter", "Exit", "NextIteration"})


class Kernels:
    """Maps a node to the device types that can run it, each with its kernel's priority. Looks each case up once."""

    def __init__(self, device_types: Sequence[str]) -> None:
        self._device_types = device_types
        self._deciding: dict[str, list[str]] = {}
        self._known: dict[tuple, dict[str, int]] = {}

    def __call__(self, node: GraphNode) -> dict[str, int]:
        if node.op not in self._deciding:
            kernels = [kernel for kind in ("CPU", "GPU", "DEFAULT") for kernel in kernels_of(node.op, kind)]
            self._deciding[node.op] = ["_kernel", *{rule.name for kernel in kernels for rule in kernel.constraint}]
        attrs = node.proto.attr
        key = (node.op, *(name in attrs and attrs[name].SerializeToString() for name in self._deciding[node.op]))
        if key not in self._known:
            # A function, or an op from a library that is not loaded, is taken to run anywhere.
            found = {kind: kernel_priority(node.proto, kind) if find_op(node.op) else 0 for kind in self._device_types}
            self._known[key] = {kind: priority for kind, priority in found.items() if priority is not None}
        return self._known[key]


def is_source_of_state(node: GraphNode) -> bool:
    """Whether it creates a variable, a table, a queue or the like."""
    return not node.inputs and len(node.outputs) == 1 and (node.outputs[0] == RESOURCE or node.outputs[0] > REF)


def ties(edge: Edge) -> bool:
    """Whether the edge carries something that cannot leave its device, so that both ends must share one."""
    dtype = dtype_of((edge.source, edge.port))
    if dtype == VARIANT:
        return _is_dataset(edge.source) and _is_dataset(edge.target)
    if dtype > REF and (op := find_op(edge.target.op)):
        wanted = argument_types(edge.target.proto, op.input_arg)
        return edge.slot < len(wanted) and wanted[edge.slot] > REF
    return dtype == RESOURCE and not _PASSES_RESOURCES_ON.fullmatch(edge.target.op)


def host_only(graph: Graph) -> Iterator[GraphNode]:
    """The nodes that must stay on the CPU because they take a list of strings or resources, or pass on a dataset."""
    for node in _downstream([node for node in graph.nodes if _element_type(node) in (STRING, RESOURCE)]):
        if any(dtype_of(tensor) == VARIANT for tensor in node.tensors):
            yield node
    for node in _downstream([node for node in graph.nodes if _is_dataset(node)]):
        if node.op in _FORWARDS:
            yield node


def _downstream(nodes: list[GraphNode]) -> list[GraphNode]:
    def carries_it(edge: Edge) -> bool:
        return dtype_of((edge.source, edge.port)) == VARIANT and _element_type(edge.target) in (0, VARIANT)

    return reachable(nodes, lambda node: (edge.target for edge in node.consumers if carries_it(edge)))


def _element_type(node: GraphNode) -> int:
    return attribute(node.proto, "element_dtype").type if "TensorList" in node.op else 0


def _is_dataset(node: GraphNode) -> bool:
    return node.outputs == (VARIANT,) and bool(_DATASET.fullmatch(node.op))
