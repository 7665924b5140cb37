"""A SavedModel's signatures: the nodes that each one runs, and whether it can be split over devices."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import tensorflow as tf

from towers.compat.registry import MetaGraphDef, NodeDef, find_op
from towers.errors import TowersError
from towers.placement.model_file import ModelFile
from towers.placement.stored import REF, Library, argument_types
from towers.placement.ties import functions_reached, is_call

# Any other op that takes a variable, a table or a queue is taken to change it.
_READERS = (
    *("ReadVariableOp", "ResourceGather", "VariableShape", "VarIsInitializedOp", "IsVariableInitialized"),
    *("LookupTableFind", "LookupTableSize", "LookupTableExport", "DisableCopyOnRead"),
    *("BoostedTreesPredict", "BoostedTreesQuantileStreamResourceGetBucketBoundaries"),
    *("Identity", "Switch", "Merge", "Enter", "Exit", "NextIteration"),
    *("TensorArray", "Stack"),  # These last for one request only.
)
_FILE_WRITERS = ("WriteFile", "Save", "SaveV2", "SaveSlices", "MergeV2Checkpoints")


def served_graph(model: ModelFile) -> MetaGraphDef:
    """The meta graph that TensorFlow Serving loads."""
    if model.folder is None:
        raise TowersError(
            f"{model.path} is a {model.kind} file on its own. Signatures and variables need a SavedModel folder."
        )
    return model.meta_graphs[0]


def node_name(tensor: str) -> str:
    return tensor.removeprefix("^").partition(":")[0]


def tensor_name(tensor: str) -> str:
    return tensor if ":" in tensor else f"{tensor}:0"


def needed(nodes: Mapping[str, NodeDef], wanted: Iterable[str], fed: Collection[str] = ()) -> list[NodeDef]:
    """The nodes that run to make `wanted`, when the tensors in `fed` are given."""
    found: dict[str, NodeDef] = {}
    pending = list(wanted)
    while pending:
        tensor = pending.pop()
        name = node_name(tensor)
        if name not in nodes:
            raise TowersError(f"The model is damaged: it refers to '{tensor}', which is not in it. Export it again.")
        if name not in found and tensor_name(tensor.removeprefix("^")) not in fed:
            found[name] = nodes[name]
            pending += nodes[name].input
    return list(found.values())


def is_batched(info: Any) -> bool:
    """Whether a signature's tensor may have any number of rows."""
    shape = info.tensor_shape
    return shape.unknown_rank or (len(shape.dim) > 0 and shape.dim[0].size < 0)


def why_unsplittable(signature: Any, nodes: Mapping[str, NodeDef], library: Library) -> str | None:
    """Why copies of this signature could not share a request between them, if they could not."""
    for key, info in (*signature.inputs.items(), *signature.outputs.items()):
        if not info.name:
            return f"has the sparse or ragged tensor '{key}', which cannot be split by rows"
    fed = {tensor_name(info.name) for info in signature.inputs.values()}
    run = needed(nodes, [info.name for info in signature.outputs.values()], fed)
    called = [node for name in sorted(functions_reached(run, library)) for node in library[name].node_def]
    if writer := next((node for node in run + called if _writes(node, library)), None):
        return f"writes state, in {writer.op} '{writer.name}', so the copies would drift apart"
    if not any(map(is_batched, signature.inputs.values())):
        shapes = ", ".join(f"'{key}' has shape {_shape(info)}" for key, info in sorted(signature.inputs.items()))
        return f"has no batch axis: {shapes or 'it has no input'}, and a first axis of any length (None) is needed"
    for key, info in sorted(signature.inputs.items()):
        if info.tensor_shape.unknown_rank and len(fed) > 1:
            return f"has no shape for its input '{key}', which could be a batch to split or a value to share"
    for key, info in sorted(signature.outputs.items()):
        if not is_batched(info):
            return f"has no batch axis in its output '{key}' of shape {_shape(info)}, so the parts cannot be joined"
    return None


def _writes(node: NodeDef, library: Library) -> bool:
    op = find_op(node.op)
    if op is None or is_call(node, library) or node.op.removeprefix("Ref").startswith(_READERS):
        return False
    types = argument_types(node, op.input_arg)
    return node.op in _FILE_WRITERS or any(dtype > REF or dtype == tf.resource.as_datatype_enum for dtype in types)


def _shape(info: Any) -> list[int | None]:
    return tf.TensorShape(info.tensor_shape).as_list()
