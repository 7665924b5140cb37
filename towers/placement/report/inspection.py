"""Shows what a model, an events file or a placement log has on which device."""

import collections
import dataclasses
import os
from pathlib import Path

import tensorflow as tf

from towers.compat.tensorflow.registry import GraphDef, find_op
from towers.errors import TowersError
from towers.placement.predict import sizes
from towers.placement.predict.op_traits import ties
from towers.placement.predict.planning import ModelSource, graph_of
from towers.placement.read.events_file import KERAS_SUMMARY, events_files, read_events
from towers.placement.read.graph import Graph, GraphNode, collector_paused, spellings
from towers.placement.read.inlining import inlined
from towers.placement.read.model_file import all_nodes, read_model
from towers.placement.read.placement_log import read_log
from towers.placement.report.page import write_page
from towers.placement.report.tables import DeviceUse, Inspection
from towers.placement.report.tower_scopes import Towers

_LOG = "placement log"


def inspect(model: ModelSource, *, html: str | os.PathLike[str] | None = None, overwrite: bool = False) -> Inspection:
    """What is stored on which device, by device and by tower, and the classic mistakes in that. Runs nothing.

    Args:
        model: The path of a SavedModel, a .meta file, a GraphDef, a TensorBoard events file or a
            `log_device_placement` log; or a `tf.Graph` or `GraphDef`.
        html: Where to write the same report as one self-contained page.
        overwrite: Whether that page may replace a file.
    """
    source, kind, graph_def = _read(model)
    report = (_list_report if kind in (_LOG, KERAS_SUMMARY) else _graph_report)(source, kind, graph_def)
    if html is not None:
        write_page(report, graph_def, Path(html).expanduser(), overwrite)
    return report


def _read(model: ModelSource) -> tuple[str, str, GraphDef]:
    if isinstance(model, GraphDef | tf.Graph):
        return "", "GraphDef", graph_of(model)
    path = Path(model).expanduser()
    try:
        file = read_model(path)
    except TowersError:
        if not os.access(path, os.R_OK):
            raise
        if files := events_files(path):
            found, kind, graph_def = read_events(files)
            return str(found), kind, graph_def
        if path.is_file() and (graph_def := read_log(path)).node:
            return str(path), _LOG, graph_def
        raise
    return str(file.path), file.kind, file.graphs[0]


def _list_report(source: str, kind: str, graph_def: GraphDef) -> Inspection:
    """The report on a plain list of nodes, which have no edges and no shapes."""
    nodes = [GraphNode(proto.name, proto.op, proto, proto.device, ()) for proto in graph_def.node]
    spelled = spellings(proto.device for _, proto in all_nodes(graph_def))
    devices = {node: spelled(node.device) for node in nodes}
    variables = {node: sizes.Variable(node.name, devices[node]) for node in nodes if node.op in sizes.VARIABLE_OPS}
    return _report(source, kind, graph_def, devices, variables)


@collector_paused()
def _graph_report(source: str, kind: str, graph_def: GraphDef) -> Inspection:
    graph, spelled = inlined(graph_def), spellings(proto.device for _, proto in all_nodes(graph_def))
    devices = {node: spelled(node.device) for node in graph.nodes}
    variables = {n: sizes.variable(n.name, n.proto, devices[n]) for n in graph.nodes if n.op in sizes.VARIABLE_OPS}
    ops = {proto.op for _, proto in all_nodes(graph_def)}
    return dataclasses.replace(
        _report(source, kind, graph_def, devices, variables),
        transfers=sizes.transfers(graph, _following_variables(graph, devices)),
        unknown_ops=sorted(op for op in ops if op not in graph.library and not find_op(op)),
    )


def _report(
    source: str,
    kind: str,
    graph_def: GraphDef,
    devices: dict[GraphNode, str],
    variables: dict[GraphNode, sizes.Variable],
) -> Inspection:
    stored = collections.Counter(proto.device for _, proto in all_nodes(graph_def))
    spelled = spellings(stored)
    ops = collections.Counter(spelled(p.device) for _, p in all_nodes(graph_def) if p.op not in sizes.VARIABLE_OPS)
    held = collections.Counter(variable.device for variable in variables.values())
    held_bytes = sizes.bytes_by_device(variables.values())
    towers = Towers(devices, variables)
    return Inspection(
        source=source,
        format=kind,
        nodes=len(graph_def.node),
        function_nodes=stored.total() - len(graph_def.node),
        devices=dict(sorted(stored.items())),
        by_device=[DeviceUse(name, ops[name], held[name], held_bytes.get(name, 0)) for name in sorted(ops | held)],
        variables=list(variables.values()),
        towers=towers.scopes,
        warnings=towers.mistakes(),
    )


def _following_variables(graph: Graph, devices: dict[GraphNode, str]) -> dict[GraphNode, str]:
    """An op that takes a variable or is colocated with one runs with it, whatever device is stored for that op."""
    seen = {node for node in graph.nodes if node.op in sizes.VARIABLE_OPS}
    homes = {node.name: devices[node] for node in seen}
    devices = {node: next(filter(None, map(homes.get, node.colocated)), device) for node, device in devices.items()}
    for node in (queue := [node for node in graph.nodes if node in seen]):
        for edge in node.consumers:
            if edge.target not in seen and ties(edge):
                devices[edge.target] = devices[node]
                seen.add(edge.target)
                queue.append(edge.target)
    return devices
