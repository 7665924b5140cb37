"""A SavedModel's signatures, and the nodes that each one runs."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from towers.compat.tensorflow.registry import MetaGraphDef, NodeDef
from towers.errors import TowersError
from towers.placement.read.model_file import ModelFile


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
    """Whether a signature's tensor may have any number of examples."""
    shape = info.tensor_shape
    return shape.unknown_rank or (len(shape.dim) > 0 and shape.dim[0].size < 0)
