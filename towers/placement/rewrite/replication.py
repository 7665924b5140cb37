"""Makes one SavedModel that spreads each request over several devices.

Every device gets its own copy of the graph and of the variables, all restored from the unchanged checkpoint.
"""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.tensorflow.registry import MetaGraphDef, NodeDef
from towers.devices.names import DeviceName
from towers.errors import TowersError
from towers.placement.read.model_file import read_model
from towers.placement.read.serving import served_graph, tensor_name
from towers.placement.rewrite.front import build_front
from towers.placement.rewrite.moves import one_device
from towers.placement.rewrite.output import check_output, write_model
from towers.placement.rewrite.replica import Template, in_replica
from towers.placement.rewrite.splittable import check_signatures, choose_signatures

MAX_REPLICAS = 64
_INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op", "table_initializer")


@dataclasses.dataclass(frozen=True)
class Replication:
    """The new model's devices and signatures. `unchecked` says why any were not tested for mixing examples."""

    devices: list[str]
    signatures: list[str]
    unchecked: dict[str, str]


def replicate(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    devices: Sequence[Any],
    *,
    signatures: Sequence[str] | None = None,
    overwrite: bool = False,
) -> Replication:
    """Writes a SavedModel with the same signatures, which shards each request's examples over `devices`.

    It first runs each signature on the CPU, on made-up examples, and refuses one whose examples affect each other.

    Args:
        model: A TensorFlow 1 or 2 SavedModel, or a Serving folder of versions.
        out: The folder to write.
        devices: The serving machine's devices. This machine need not have them.
        signatures: The signatures to keep; all by default.
        overwrite: Replaces an earlier model at `out`.
    """
    targets = _read_devices(devices)
    source = read_model(model)
    meta = served_graph(source)
    target = check_output(source, out, overwrite)
    keys = choose_signatures(meta, signatures)
    unchecked = check_signatures(source.path.parent, meta, keys)
    meta.CopyFrom(_replicated(meta, keys, targets))
    write_model(source, target)
    return Replication([str(device) for device in targets], keys, unchecked)


def _read_devices(devices: Sequence[Any]) -> list[DeviceName]:
    names = [one_device(device) for device in (devices.split(",") if isinstance(devices, str) else devices)]
    if not 1 <= len(names) <= MAX_REPLICAS or any(name.kind is None for name in names):
        raise TowersError(f"Give from 1 to {MAX_REPLICAS} devices, such as /gpu:0,/gpu:1.")
    if twice := [name for name in names if names.count(name) > 1]:
        raise TowersError(f"{twice[0]} is listed twice. To run two copies on one GPU, split it into virtual GPUs.")
    return names


def _replicated(old: MetaGraphDef, keys: list[str], devices: list[DeviceName]) -> MetaGraphDef:
    new, template = MetaGraphDef(meta_info_def=old.meta_info_def), Template(old.graph_def)
    new.meta_info_def.ClearField("function_aliases")
    wirings: dict[str, dict[str, str]] = {f"replica_{index}": {} for index in range(len(devices))}
    answers: dict[str, str] = {}
    with tf.Graph().as_default() as front, tf.device(str(devices[0].host)):
        for index, key in enumerate(keys):
            prefix, signature = f"signature_{index}", old.signature_def[key]
            fed = {tensor_name(info.name): info.dtype for info in signature.inputs.values()}
            rename = template.add_subgraph(prefix, [info.name for info in signature.outputs.values()], fed)
            new.signature_def[key].CopyFrom(signature)
            for replica, ports in zip(wirings, build_front(new.signature_def[key], prefix, len(devices)), strict=True):
                wirings[replica] |= {rename(name): shard for name, shard in ports.shards.items()}
                answers |= {
                    end: in_replica(replica, rename(name), wirings[replica]) for name, end in ports.answers.items()
                }
    for node in front.as_graph_def().node:
        if node.name in answers:
            attr = {"T": node.attr["dtype"]}
            node = NodeDef(name=node.name, op="Identity", input=[answers[node.name]], device=node.device, attr=attr)
        new.graph_def.node.append(node)
    _add_loading(old, new, template, wirings, str(devices[0].host))
    for (replica, wiring), device in zip(wirings.items(), devices, strict=True):
        template.copy_to(new.graph_def, replica, device, wiring)
    new.graph_def.versions.CopyFrom(old.graph_def.versions)
    return new


def _add_loading(
    old: MetaGraphDef, new: MetaGraphDef, template: Template, wirings: dict[str, dict[str, str]], host: str
) -> None:
    """Makes the steps of a load (restore, feed the assets, initialize) reach every replica."""

    def for_all(name: str, op: str, rename: Callable[[str], str]) -> str:
        after = [in_replica(replica, rename(f"^{op}"), wiring) for replica, wiring in wirings.items()]
        return new.graph_def.node.add(name=name, op="NoOp", input=after, device=host).name

    if old.saver_def.restore_op_name:
        saver, string = old.saver_def, tf.string.as_datatype_enum
        wanted = [saver.restore_op_name, saver.save_tensor_name]
        rename = template.add_subgraph("saver", wanted, {saver.filename_tensor_name: string})
        new.graph_def.node.add(name="saver_filename", op="Placeholder", device=host).attr["dtype"].type = string
        for wiring in wirings.values():
            wiring[rename(saver.filename_tensor_name)] = "saver_filename"
        new.saver_def.CopyFrom(saver)
        new.saver_def.filename_tensor_name = "saver_filename:0"
        new.saver_def.save_tensor_name = in_replica("replica_0", rename(saver.save_tensor_name), wirings["replica_0"])
        new.saver_def.restore_op_name = for_all("restore_all", saver.restore_op_name, rename)
    for key, ops in sorted(_initializers(old).items()):
        for index, op in enumerate(ops):
            name = for_all(f"{key}_{index}", op, template.add_subgraph("init", [op], {}))
            new.collection_def[key].node_list.value.append(name)
    for asset in _assets(old):
        name = template.add_subgraph("init", [asset.tensor_info.name], {})(asset.tensor_info.name)
        for replica in wirings:
            new.asset_file_def.append(asset)
            new.asset_file_def[-1].tensor_info.name = in_replica(replica, name, {})


def _initializers(meta: MetaGraphDef) -> dict[str, list[str]]:
    """The init ops as collections, which every loader reads. Python's would take an init signature for one to serve."""
    if _INIT_SIGNATURE in meta.signature_def:
        return {_INIT_COLLECTIONS[0]: [meta.signature_def[_INIT_SIGNATURE].outputs[_INIT_SIGNATURE].name]}
    return {key: list(value.node_list.value) for key, value in meta.collection_def.items() if key in _INIT_COLLECTIONS}


def _assets(meta: MetaGraphDef) -> list[Any]:
    """Early models list their assets in a collection only."""
    if meta.asset_file_def or "saved_model_assets" not in meta.collection_def:
        return list(meta.asset_file_def)
    holder = MetaGraphDef()
    for packed in meta.collection_def["saved_model_assets"].any_list.value:
        packed.Unpack(holder.asset_file_def.add())
    return list(holder.asset_file_def)
