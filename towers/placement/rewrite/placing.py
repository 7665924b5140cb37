"""Changes the devices stored in a model. It only parses the model, and never runs it."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from towers.compat.tensorflow.registry import GraphDef, MetaGraphDef, NodeDef, find_op
from towers.devices.kernels import attribute, can_hold_variable, has_kernel
from towers.devices.names import DeviceName, host_of
from towers.errors import TowersError
from towers.placement.read.model_file import ModelFile, all_nodes, read_model
from towers.placement.rewrite.moves import Moves, read_moves, readable, selects
from towers.placement.rewrite.output import check_output, write_model
from towers.placement.rewrite.ties import functions_reached, is_call, library_of, tied_groups

_VARIABLE_OPS = ("VarHandleOp", "Variable", "VariableV2")


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """What a rewrite did.

    Attributes:
        changed: How many stored devices differ from before: nodes, function nodes and saved objects.
        kept_on_cpu: Nodes that were sent to a GPU but cannot run there, each with the reason.
        unknown_ops: Op types that this TensorFlow lacks. Their nodes are kept, and moved as asked.
    """

    changed: int
    kept_on_cpu: dict[str, str]
    unknown_ops: list[str]


def place(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    clear: bool = False,
    all: Any = None,
    map: Mapping[Any, Any] | Iterable[tuple[Any, Any]] = (),
    variables: Any = None,
    overwrite: bool = False,
) -> Rewrite:
    """Writes a copy of `model` with other devices, in the same format and with its variables and assets.

    Args:
        model: A SavedModel, a Serving folder of versions, a .meta file or a GraphDef.
        out: Where to write it: a folder for a SavedModel, else a file.
        clear: Removes every device.
        all: Puts every op on this device, apart from those that have no kernel there.
        map: Old devices to new ones. An old name may be partial, such as `/job:ps`; `""` selects ops with none.
        variables: Puts the variables on this device, with the ops that must be beside them.
        overwrite: Replaces an earlier model at `out`.
    """
    moves = read_moves(clear, all, map.items() if isinstance(map, Mapping) else map, variables)
    source = read_model(model)
    target = check_output(source, out, overwrite)
    _check_pairs(source, moves)
    done = rewrite_model(source, moves)
    write_model(source, target)
    return done


def rewrite_model(model: ModelFile, moves: Moves) -> Rewrite:
    """Changes the devices in `model.proto`."""
    holders = _device_holders(model)
    before = [holder.device for holder in holders]
    kept = {name: reason for graph in model.graphs for name, reason in rewrite_graph(graph, moves).items()}
    for meta in model.meta_graphs:
        _rewrite_objects(meta, moves)
    unknown = set()
    for graph in model.graphs:
        ops = {node.op for _, node in all_nodes(graph)} - library_of(graph).keys()
        unknown |= {op for op in ops if find_op(op) is None}
    changed = sum(
        holder.device != old and (readable(old) is None or readable(old) != readable(holder.device))
        for holder, old in zip(holders, before, strict=True)
    )
    return Rewrite(changed, kept, sorted(unknown))


def rewrite_graph(graph: GraphDef, moves: Moves) -> dict[str, str]:
    """Changes the devices in `graph`. Returns the nodes that had to stay on the CPU, each with the reason."""
    library = library_of(graph)
    datasets = [node for _, node in all_nodes(graph) if "Dataset" in node.op and not has_kernel(node, "GPU")]
    input_functions = functions_reached(datasets, library)
    kept = {}
    for group in tied_groups(graph):
        nodes = [node for _, node in group]
        if not _move(nodes, moves) or not any(_on_gpu(node.device) for node in nodes):
            continue
        unfit = [node for node in nodes if find_op(node.op) and not has_kernel(node, "GPU")]
        unfit = [node for node in unfit if not is_call(node, library)]
        if not unfit and input_functions.isdisjoint(function for function, _ in group):
            continue
        reason = _no_kernel(unfit[0]) if unfit else "tf.data runs it"
        for function, node in group:
            if _on_gpu(node.device):
                node.device = host_of(node.device)
                kept[f"{function}/{node.name}" if function else node.name] = reason
    return kept


def _no_kernel(node: NodeDef) -> str:
    dtype = attribute(node, "dtype").type or attribute(node, "T").type
    return f"{node.op} '{node.name}' has no GPU kernel" + (f" for {tf.as_dtype(dtype).name}" if dtype else "")


def _move(group: list[NodeDef], moves: Moves) -> bool:
    """Gives the nodes their new devices, and says whether the moves concern any of them."""
    before = [node.device for node in group]
    for node in group:
        node.device = moves.apply(node.device)
    if moves.variables and any(node.op in _VARIABLE_OPS for node in group):
        for node in group:
            if node.op in _VARIABLE_OPS or not moves.variables.matches(readable(node.device) or DeviceName()):
                node.device = str(moves.variables)
        return True
    return moves.everything is not None or before != [node.device for node in group]


def _rewrite_objects(meta: MetaGraphDef, moves: Moves) -> None:
    for variable in _saved_variables(meta):
        variable.device = str(moves.variables) if moves.variables else moves.apply(variable.device)
        if _on_gpu(variable.device) and not can_hold_variable(variable.dtype, "GPU"):
            variable.device = host_of(variable.device)
    for resource in _saved_resources(meta):
        device = moves.apply(resource.device)
        if device != resource.device:  # These are lookup tables, which live on the host.
            resource.device = host_of(device) if _on_gpu(device) else device


def _check_pairs(model: ModelFile, moves: Moves) -> None:
    stored = sorted({holder.device for holder in _device_holders(model)})
    names = [name for device in stored if (name := readable(device)) is not None]
    if moves.pairs and not any(selects(old, name) for old, _ in moves.pairs for name in names):
        wanted = " or ".join(f"'{old}'" for old, _ in moves.pairs)
        raise TowersError(
            f"Nothing in {model.path} is stored on {wanted}. Its devices are {', '.join(map(repr, stored))}. "
            "To move the ops that have none, use --map =DEVICE; to move every op, --all DEVICE."
        )


def _device_holders(model: ModelFile) -> list[Any]:
    """Every message that has a `device` field."""
    nodes = [node for graph in model.graphs for _, node in all_nodes(graph)]
    return nodes + [saved for meta in model.meta_graphs for saved in _saved_variables(meta) + _saved_resources(meta)]


def _saved_variables(meta: MetaGraphDef) -> list[Any]:
    whole = [node.variable for node in meta.object_graph_def.nodes if node.HasField("variable")]
    return whole + [part for variable in whole for part in variable.experimental_distributed_variable_components]


def _saved_resources(meta: MetaGraphDef) -> list[Any]:
    return [node.resource for node in meta.object_graph_def.nodes if node.HasField("resource")]


def _on_gpu(device: str) -> bool:
    return (readable(device) or DeviceName()).kind == "GPU"
