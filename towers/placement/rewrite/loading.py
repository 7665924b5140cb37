"""Loads a SavedModel onto one device, whatever devices it was saved with."""

import dataclasses
import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

import tensorflow as tf

from towers.compat.tensorflow.registry import MetaGraphDef
from towers.devices.local import require_devices
from towers.errors import TowersError, did_you_mean
from towers.placement.read.model_file import read_model
from towers.placement.read.serving import node_name, served_graph
from towers.placement.read.stored import REF, argument_types, signature
from towers.placement.rewrite.moves import Moves, one_device
from towers.placement.rewrite.output import companions
from towers.placement.rewrite.placing import rewrite_model


@dataclasses.dataclass(frozen=True)
class LoadedSignature:
    """Called like a signature of `tf.saved_model.load`: inputs by name, and a dict of tensors back."""

    device: str
    _function: Any = dataclasses.field(repr=False)
    _model: Any = dataclasses.field(repr=False)  # A function does not keep its variables alive.

    @property
    def structured_input_signature(self) -> Any:
        return self._function.structured_input_signature

    @property
    def structured_outputs(self) -> Any:
        return self._function.structured_outputs

    def __call__(self, *inputs: Any, **named: Any) -> dict[str, tf.Tensor]:
        specs = self.structured_input_signature[1]
        if len(inputs) == len(specs) == 1 and not named:
            named, inputs = dict(zip(specs, inputs, strict=True)), ()
        for name in named.keys() - specs.keys():
            raise TowersError(f"There is no input '{name}'.{did_you_mean(name, specs)} The inputs are {sorted(specs)}.")
        with tf.device(self.device):
            return self._function(*inputs, **{name: _tensor(value, specs[name]) for name, value in named.items()})


def load_on(path: str | os.PathLike[str], device: Any) -> dict[str, LoadedSignature]:
    """A SavedModel's signatures by name, with its variables and ops on `device`, or on the CPU if they must be."""
    target = one_device(device)
    require_devices([target])
    model = read_model(path)
    meta = served_graph(model)
    _read_references(meta)
    unknown = rewrite_model(model, Moves(everything=target)).unknown_ops
    if unknown:
        raise TowersError(f"{path} uses ops that are not loaded: {', '.join(unknown)}. Import their library first.")
    folder = Path(tempfile.mkdtemp(prefix="towers-"))
    try:
        for child in companions(model.path.parent):
            (folder / child.name).symlink_to(child.absolute())
        (folder / "saved_model.pb").write_bytes(model.proto.SerializeToString())
        with tf.device(str(target)):
            loaded = tf.saved_model.load(str(folder), list(meta.meta_info_def.tags))
    except BaseException as error:
        shutil.rmtree(folder)
        if isinstance(error, tf.errors.OpError | OSError):
            cause = str(error).replace(str(folder), str(model.folder))
            raise TowersError(f"Cannot load {path}. Are its variables and assets whole? {cause}") from error
        raise
    weakref.finalize(loaded, shutil.rmtree, folder)  # The model reads its assets through this folder.
    return {name: LoadedSignature(str(target), function, loaded) for name, function in loaded.signatures.items()}


def _read_references(meta: MetaGraphDef) -> None:
    """A Session can fetch a TensorFlow 1 variable itself, but a function can only return its value."""
    nodes = {node.name: node for node in meta.graph_def.node}
    outputs = [info for served in meta.signature_def.values() for info in served.outputs.values()]
    for index, info in enumerate(outputs):
        node = nodes.get(node_name(info.name))
        types = argument_types(node, signature(node.op, {}).output_arg) if node else ()
        if len(types) == 1 and types[0] > REF:
            read = meta.graph_def.node.add(name=f"towers/output_{index}", op="Identity", input=[info.name])
            info.name, info.dtype = f"{read.name}:0", types[0] - REF
            read.attr["T"].type = info.dtype


def _tensor(value: Any, spec: Any) -> Any:
    return value if tf.is_tensor(value) else tf.convert_to_tensor(value, spec.dtype)
