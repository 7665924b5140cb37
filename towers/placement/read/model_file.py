"""Reads a saved model in any of TensorFlow's formats. It parses the file, and never loads or runs it."""

import dataclasses
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf import message, text_format

from towers.compat.tensorflow.registry import GraphDef, MetaGraphDef, NodeDef, SavedModel
from towers.errors import TowersError
from towers.placement.read.not_a_model import refuse

MAX_BYTES = 2**31 - 1  # No protocol buffer is larger.
_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_FORMATS = {"SavedModel": SavedModel, "MetaGraph": MetaGraphDef, "GraphDef": GraphDef}
_FIRST_FIELD = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|#.*)*+(\w+)\s*[:{<]")
_OP_NAME = re.compile(r"[\w>./<-]+")


@dataclasses.dataclass(frozen=True)
class ModelFile:
    """A parsed model. `kind` is SavedModel, MetaGraph or GraphDef, and `path` the very file that holds `proto`."""

    path: Path
    kind: str
    is_text: bool
    proto: Any = dataclasses.field(repr=False)

    @property
    def folder(self) -> Path | None:
        """The folder that holds a SavedModel's variables and assets."""
        return self.path.parent if self.kind == "SavedModel" and self.path.name in _SAVED_MODEL_FILES else None

    @property
    def meta_graphs(self) -> list[MetaGraphDef]:
        """Every meta graph, with the one that TensorFlow Serving loads first. A GraphDef has none."""
        if self.kind == "SavedModel":
            return sorted(self.proto.meta_graphs, key=lambda meta: list(meta.meta_info_def.tags) != ["serve"])
        return [self.proto] if self.kind == "MetaGraph" else []

    @property
    def graphs(self) -> list[GraphDef]:
        """The graphs inside `proto` (not copies), in the order of `meta_graphs`."""
        return [self.proto] if self.kind == "GraphDef" else [meta.graph_def for meta in self.meta_graphs]

    def serialize(self) -> bytes:
        """`proto` as it is now, in the format that it was read from."""
        if self.is_text:
            return text_format.MessageToString(self.proto).encode()
        return self.proto.SerializeToString(deterministic=True)


def read_model(path: str | os.PathLike[str]) -> ModelFile:
    """Reads a SavedModel, the newest version in a Serving folder, a .meta file or a GraphDef, binary or text."""
    try:
        file = _find_file(Path(path).expanduser())
        if file.stat().st_size > MAX_BYTES:
            raise TowersError(f"{file} is over 2 GiB, which no saved graph is. Give the graph, not its weights.")
        data = file.read_bytes()
    except OSError as error:
        raise TowersError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    model = _parse_binary(file, data) or _parse_text(file, data)
    if model is None:
        refuse(file)
    return model


def all_nodes(graph: GraphDef) -> Iterator[tuple[str, NodeDef]]:
    """Every stored node, with the name of the function that holds it, or "" in the main graph."""
    for node in graph.node:
        yield "", node
    for function in graph.library.function:
        for node in function.node_def:
            yield function.signature.name, node


def _find_file(path: Path) -> Path:
    if path.is_file():
        return path
    if path.is_dir():
        versions = [child for child in path.iterdir() if child.name.isdecimal() and child.is_dir()]
        for folder in [path, *sorted(versions, key=lambda version: -int(version.name))]:
            for name in _SAVED_MODEL_FILES:
                if (folder / name).is_file():
                    return folder / name
    refuse(path)


def _parse_binary(file: Path, data: bytes) -> ModelFile | None:
    """A binary message does not say what it is, so it is whichever type gives it well-formed nodes."""
    for kind, proto_type in _FORMATS.items():
        try:
            model = ModelFile(file, kind, False, proto_type.FromString(data))
        except message.DecodeError:
            continue
        if _has_nodes(model):
            return model
    return None


def _parse_text(file: Path, data: bytes) -> ModelFile | None:
    first = _FIRST_FIELD.match(data)
    for kind, proto_type in _FORMATS.items():
        if first and first[1].decode() in proto_type.DESCRIPTOR.fields_by_name:
            try:
                model = ModelFile(file, kind, True, text_format.Parse(data.decode("utf-8-sig"), proto_type()))
            except (text_format.ParseError, UnicodeDecodeError, RecursionError) as error:
                cause = str(error)[:200].rstrip(".")
                raise TowersError(
                    f"{file} is a {kind} in text format, but it is cut short or mistyped: {cause}. "
                    "Correct it, or copy or export it again."
                ) from None
            return model if _has_nodes(model) else None
    return None


def _has_nodes(model: ModelFile) -> bool:
    nodes = [node for graph in model.graphs for node in graph.node]
    return bool(nodes) and all(node.name and _OP_NAME.fullmatch(node.op) for node in nodes)
