"""Frees a SavedModel of the devices of the machine that wrote it."""

import logging
from pathlib import Path

from towers.compat.tensorflow.registry import SavedModel
from towers.compat.tensorflow.saved_model_files import write_fingerprint
from towers.devices.kernels import kernels_of
from towers.devices.names import parse_device

_log = logging.getLogger("towers")


def make_portable(folder: Path) -> None:
    """Leaves no pin but to the first CPU, which every machine has. Warns of ops that only a GPU can run."""
    file = folder / "saved_model.pb"
    model = SavedModel.FromString(file.read_bytes())
    graph = model.meta_graphs[0].graph_def
    functions = graph.library.function
    nodes = [*graph.node, *(node for function in functions for node in function.node_def)]
    moves = [(node, device) for node in nodes if node.device and (device := _anywhere(node.device)) != node.device]
    for node, device in moves:
        node.device = device
    if moves:
        file.write_bytes(model.SerializeToString(deterministic=True))
        write_fingerprint(str(folder))
    # tf_keras saves a recurrent layer's cuDNN form beside the plain one, and TensorFlow picks one when it runs.
    needed = {node.op for function in functions if "api_implements" not in function.attr for node in function.node_def}
    if unserved := sorted(filter(_is_only_for_gpus, needed)):
        _log.warning("The export serves only on a GPU, as the model calls %s.", ", ".join(unserved))


def _anywhere(device: str) -> str:
    if device in ("/device:CPU:0", "/device:CPU:*"):
        return device
    return "/device:CPU:0" if parse_device(device).kind == "CPU" else ""


def _is_only_for_gpus(op: str) -> bool:
    return bool(kernels_of(op, "GPU")) and not (kernels_of(op, "CPU") or kernels_of(op, "DEFAULT"))
