"""Everything that keeps TensorFlow from placing a graph, where TensorFlow itself stops at the first."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import tensorflow as tf

from towers.compat.tensorflow.registry import GraphDef, find_op
from towers.devices.kernels import attribute, can_hold_variable, kernels_of
from towers.placement.predict.colocation import Group, Link, request_of
from towers.placement.predict.placer import Placement
from towers.placement.predict.sizes import VARIABLE_OPS, dtype_name
from towers.placement.read.graph import GraphNode, stored_device

_OR_SOFT = "or allow soft placement."


@dataclasses.dataclass(frozen=True)
class Problem:
    """`node` is the op responsible, `nodes` all that share this cause, and `chain` what ties it to its device."""

    kind: str
    node: str
    message: str
    fix: str
    nodes: tuple[str, ...] = ()
    chain: tuple[str, ...] = ()


def find_problems(graph_def: GraphDef, placement: Placement) -> list[Problem]:
    """Empty exactly when TensorFlow would place the graph."""
    groups = dict.fromkeys(placement.colocation.group_of.values())
    unplaced = [group for group in groups if group not in placement.choices]
    return [
        *_unreadable(placement),
        *_dangling(graph_def),
        *_missing_devices(placement, unplaced),
        *(problem for group in unplaced for problem in _missing_kernels(placement, group)),
        *_conflicts(placement),
    ]


def obstacles(placement: Placement, group: Group, kind: str) -> list[GraphNode]:
    """The members that cannot run on this type of device."""
    stay = placement.colocation.host_only if kind != "CPU" else ()
    return [node for node in group.members if kind not in placement.kernels(node) or node in stay]


def why_not(placement: Placement, node: GraphNode, kind: str) -> str:
    """Completes "... because", for one of `obstacles`."""
    if kind in placement.kernels(node):
        return f"this {node.op} handles a dataset or a list of strings, which only the CPU can hold"
    names = sorted({rule.name for kernel in kernels_of(node.op, kind) for rule in kernel.constraint})
    types = [f"{name}={dtype_name(dtype)}" for name in names if (dtype := attribute(node.proto, name).type)]
    return f"TensorFlow has no {kind} kernel for {node.op}{' with ' * bool(types)}{', '.join(types)}"


def _unreadable(placement: Placement) -> Iterator[Problem]:
    graph = placement.graph
    for op, nodes in _by((node.op, node) for node in graph.nodes if node.op not in graph.library):
        if not find_op(op):
            message = (
                f"{_some(nodes)} uses the op {op}, which this TensorFlow does not have. The plan lets it run anywhere."
            )
            fix = "Load its library with tf.load_op_library before the model, and before towers.plan."
            yield _problem("unknown_op", nodes, message, fix)
    for device, nodes in _by((node.device, node) for node in graph.nodes if stored_device(node.device) is None):
        message = f"{_some(nodes)} asks for '{device}', which TensorFlow cannot read as a device name."
        yield _problem("bad_device_name", nodes, message, "Write it like /device:GPU:0.")


def _dangling(graph_def: GraphDef) -> Iterator[Problem]:
    present = {f"loc:@{node.name}".encode() for node in graph_def.node}
    for node in graph_def.node:
        for group in node.attr["_class"].list.s if "_class" in node.attr else ():
            if group.startswith(b"loc:@") and group not in present:
                text = group.decode(errors="replace")
                message = f"'{node.name}' is colocated with '{text[5:]}', which is not in the graph."
                fix = f"Remove '{text}' from its _class attribute. Pruning or freezing a graph can leave one behind."
                yield Problem("dangling_colocation", node.name, message, fix, (node.name,))


def _missing_devices(placement: Placement, groups: Sequence[Group]) -> Iterator[Problem]:
    missing = [group for group in groups if not placement.exists(group.requested)]
    for name, nodes in _by((group.requested, node) for group in missing for node in _pin_first(group)):
        gpus = {0: "no GPU", 1: "GPU:0"}.get(placement.gpus, f"GPU:0 to GPU:{placement.gpus - 1}")
        message = f"{_some(nodes)} asks for {name}, but this machine, /job:localhost, has CPU:0 and {gpus}."
        remote = not placement.exists(dataclasses.replace(name, kind=None, index=None))
        target = "/gpu:0" if name.kind == "GPU" and placement.gpus else "/cpu:0"
        fix = "Remove the cluster's names with `towers place --clear`; soft placement never changes a job or task."
        fix = fix if remote else f"Move the nodes with `towers place --map {name.local}={target}`, {_OR_SOFT}"
        yield _problem("no_such_device", nodes, message, fix)


def _missing_kernels(placement: Placement, group: Group) -> Iterator[Problem]:
    kind = group.requested.kind or ("GPU" if group.requested.index else "CPU")
    if not group.kernels:
        node = group.members[0]
        message = f"No device can run '{node.name}': {why_not(placement, node, 'CPU')}."
        yield _problem("no_kernel", [node], message, "Use another dtype or op, or a machine with the device it is for.")
    elif kind not in group.kernels and kind in placement.device_types and not placement.soft:
        variables = [node for node in group.members if node.op in VARIABLE_OPS and not _can_hold(node, kind)]
        for node in variables:
            dtype = dtype_name(attribute(node.proto, "dtype").type)
            message = f"Cannot place variable '{node.name}' on {group.requested}: "
            message += f"TensorFlow has no {kind} kernel for {dtype} variables."
            fix = f"{'Make it int64, or c' if dtype == 'int32' else 'C'}reate it under towers.pin_variables(), "
            fix += "which keeps it on the CPU."
            yield _problem("no_kernel", [node], message, fix, placement.colocation.chain(node, group.pin))
        for _, nodes in _by((node.op, node) for node in ([] if variables else obstacles(placement, group, kind))):
            yield _no_kernel(placement, group, nodes, kind)


def _no_kernel(placement: Placement, group: Group, nodes: list[GraphNode], kind: str) -> Problem:
    node, other = nodes[0], "/cpu:0" if kind == "GPU" else "/gpu:0"
    message = f"Cannot place '{node.name}' on {group.requested}: {why_not(placement, node, kind)}."
    if node is group.pin:
        return _problem("no_kernel", nodes, message, f"Create it under tf.device('{other}'), {_OR_SOFT}")
    message += f" It must share a device with '{group.pin.name}', which asks for that one."
    fix = f"Put '{group.pin.name}' on {other} too, or untie the two. Soft placement would move their whole group."
    return _problem("colocation", nodes, message, fix, placement.colocation.chain(node, group.pin))


def _conflicts(placement: Placement) -> Iterator[Problem]:
    colocation, seen = placement.colocation, set()
    for link, one, other in colocation.broken:
        mine, theirs = colocation.group_of[link.node], colocation.group_of[link.other]
        if (placement.soft and not link.is_resource) or (one, other) in seen or not (mine.kernels and theirs.kernels):
            continue
        seen.add((one, other))
        if mine.kernels.keys() & theirs.kernels.keys():
            cause = (
                f"'{_asker(one).name}' asks for {request_of(one)} and '{_asker(other).name}' for {request_of(other)}"
            )
            fix = "Give both the same device, " + ("or clear one." if link.is_resource else f"untie them, {_OR_SOFT}")
        else:
            one, other = obstacles(placement, mine, *theirs.kernels)[0], obstacles(placement, theirs, *mine.kernels)[0]
            cause = (
                f"'{one.name}' runs only on a {min(mine.kernels)} and '{other.name}' only on a {min(theirs.kernels)}"
            )
            fix = "Untie them, or replace one of the two ops."
        chain = [*reversed(colocation.chain(link.node, one)), link, *colocation.chain(link.other, other)]
        nodes = list(dict.fromkeys([_asker(one), _asker(other), one, other]))
        yield _problem("colocation", nodes, f"{cause}, but they must share a device.", fix, chain)


def _asker(node: GraphNode) -> GraphNode:
    """The stored node whose device a call's or a loop's glue has copied."""
    while node.is_glue and node.inputs and node.inputs[0].source.device == node.device:
        node = node.inputs[0].source
    return node


def _can_hold(node: GraphNode, kind: str) -> bool:
    return can_hold_variable(tf.as_dtype(attribute(node.proto, "dtype").type or tf.float32), kind)


def _problem(kind: str, nodes: Sequence[GraphNode], message: str, fix: str, chain: Iterable[Link] = ()) -> Problem:
    return Problem(kind, nodes[0].name, message, fix, tuple(node.name for node in nodes), tuple(map(str, chain)))


def _pin_first(group: Group) -> list[GraphNode]:
    return sorted(group.members, key=lambda node: node is not group.pin)


def _some(nodes: Sequence[GraphNode]) -> str:
    return f"'{nodes[0].name}'{f', like {len(nodes) - 1:,} more,' * (len(nodes) > 1)}"


def _by(pairs: Iterable[tuple]) -> Iterable[tuple]:
    grouped = collections.defaultdict(list)
    for key, node in pairs:
        grouped[key].append(node)
    return grouped.items()
