"""Whether copies of a signature can share a request between them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from towers.compat.tensorflow.registry import MetaGraphDef, NodeDef, find_op
from towers.errors import TowersError, did_you_mean
from towers.placement.predict.op_traits import RESOURCE
from towers.placement.read.serving import is_batched, needed, tensor_name
from towers.placement.read.stored import REF, Library, argument_types
from towers.placement.rewrite.made_up import Scope
from towers.placement.rewrite.ties import functions_reached, is_call, library_of
from towers.placement.rewrite.trying import Findings, try_signatures

# Any other op that takes a variable, a table or a queue is taken to change it.
_READERS = (
    *("ReadVariableOp", "ResourceGather", "VariableShape", "VarIsInitializedOp", "IsVariableInitialized"),
    *("LookupTableFind", "LookupTableSize", "LookupTableExport", "DisableCopyOnRead"),
    *("BoostedTreesPredict", "BoostedTreesQuantileStreamResourceGetBucketBoundaries"),
    *("Identity", "Switch", "Merge", "Enter", "Exit", "NextIteration"),
    *("TensorArray", "Stack"),  # These last for one request only.
)
_FILE_WRITERS = ("WriteFile", "Save", "SaveV2", "SaveSlices", "MergeV2Checkpoints")


def choose_signatures(meta: MetaGraphDef, wanted: Sequence[str] | None) -> list[str]:
    """The wanted signatures, or all that can be served."""
    present = sorted(key for key in meta.signature_def if not key.startswith("__saved_model_"))
    keys = sorted({wanted} if isinstance(wanted, str) else set(wanted or present))
    if not present:
        raise TowersError("This model has no signature to serve. Save it with tf.saved_model.save(signatures=...).")
    if unknown := [key for key in keys if key not in present]:
        raise TowersError(f"There is no signature '{unknown[0]}'.{did_you_mean(unknown[0], present)} It has {present}.")
    return keys


def check_signatures(folder: Path, meta: MetaGraphDef, keys: list[str]) -> dict[str, str]:
    """Refuses every signature that cannot be split. Returns those that could not be tried, each with the reason."""
    nodes, library = {node.name: node for node in meta.graph_def.node}, library_of(meta.graph_def)
    reasons = {key: _why_unsplittable(meta.signature_def[key], nodes, library) for key in keys}
    candidates = {key: _scopes(meta.signature_def[key], nodes, library) for key in keys if not reasons[key]}
    findings = try_signatures(folder, meta, candidates) if candidates else Findings({}, {})
    reasons |= findings.mixing
    if any(reasons.values()):
        lines = [f"  '{key}' {reason}." for key, reason in reasons.items() if reason]
        others = ",".join(key for key in keys if not reasons[key])
        advice = f"Keep the others with --signatures {others}" if others else "Put it on one device with towers place"
        raise TowersError("\n".join(["Cannot replicate these signatures:", *lines, f"{advice}, or export it anew."]))
    return findings.untried


def _why_unsplittable(signature: Any, nodes: Mapping[str, NodeDef], library: Library) -> str | None:
    for key, info in (*signature.inputs.items(), *signature.outputs.items()):
        if not info.name:
            return f"has the sparse or ragged tensor '{key}', which cannot be split into shards"
    fed = {tensor_name(info.name) for info in signature.inputs.values()}
    run = (node for scope in _scopes(signature, nodes, library) for node in scope.values())
    if writer := next((node for node in run if _writes(node, library)), None):
        return f"writes state, in {writer.op} '{writer.name}', so the copies would drift apart"
    if not any(map(is_batched, signature.inputs.values())):
        shapes = ", ".join(f"'{key}' has shape {_shape(info)}" for key, info in sorted(signature.inputs.items()))
        return f"has no batch axis: {shapes or 'it has no input'}, and a first axis of any length (None) is needed"
    for key, info in sorted(signature.inputs.items()):
        if info.tensor_shape.unknown_rank and len(fed) > 1:
            return f"has no shape for its input '{key}', which could be a batch to split or a value to share"
    for key, info in sorted(signature.outputs.items()):
        if not is_batched(info):
            return (
                f"has no batch axis in its output '{key}' of shape {_shape(info)}, so the shards cannot be concatenated"
            )
    return None


def _scopes(signature: Any, nodes: Mapping[str, NodeDef], library: Library) -> list[Scope]:
    """What a signature runs: its part of the main graph, and each function that this may call."""
    fed = {tensor_name(info.name) for info in signature.inputs.values()}
    run = needed(nodes, [info.name for info in signature.outputs.values()], fed)
    called = (library[name].node_def for name in sorted(functions_reached(run, library)))
    return [{node.name: node for node in body} for body in (run, *called)]


def _writes(node: NodeDef, library: Library) -> bool:
    op = find_op(node.op)
    if op is None or is_call(node, library) or node.op.removeprefix("Ref").startswith(_READERS):
        return False
    types = argument_types(node, op.input_arg)
    return node.op in _FILE_WRITERS or any(dtype > REF or dtype == RESOURCE for dtype in types)


def _shape(info: Any) -> list[int | None]:
    return tf.TensorShape(info.tensor_shape).as_list()
