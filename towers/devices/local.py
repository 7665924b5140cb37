"""The devices of this process. Only `memory_of` starts TensorFlow's runtime."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from towers.compat.tensorflow.runtime import gpu_memory
from towers.devices.diagnosis import cuda_numbering, why_no_gpu
from towers.devices.inventory import take_inventory
from towers.devices.names import DeviceName, parse_device
from towers.errors import TowersError


def logical_devices(kind: str) -> dict[str, tf.config.PhysicalDevice]:
    """Each device of this kind that the runtime has or will have, with the hardware under it."""
    visible = tf.config.get_visible_devices(kind)
    hardware = [
        physical
        for physical in tf.config.list_physical_devices(kind)
        if physical in visible
        for _ in tf.config.get_logical_device_configuration(physical) or [None]
    ]
    return {str(DeviceName(kind=kind, index=index)): physical for index, physical in enumerate(hardware)}


def local_devices() -> list[str]:
    """Every device of this process, CPUs first."""
    kinds = dict.fromkeys(physical.device_type for physical in tf.config.list_physical_devices())
    return [name for kind in kinds for name in logical_devices(kind)]


def require_devices(names: Iterable[Any]) -> None:
    """Refuses a local device that this process does not have. Devices of another job are let through."""
    present = [parse_device(name) for name in local_devices()]
    for wanted in map(parse_device, names):
        if wanted.job in (None, "localhost") and not any(wanted.matches(device) for device in present):
            listed = ", ".join(f"{device.kind}:{device.index}" for device in present)
            raise TowersError(f"There is no {wanted}: this process has {listed}.{_remedy(wanted)}")


def memory_of(devices: Iterable[Any]) -> int | None:
    """The bytes that TensorFlow may use on the smallest of these GPUs. `None` unless all are GPUs of this process."""
    names = list(map(parse_device, devices))
    if not all(name.kind == "GPU" and name.job in (None, "localhost") for name in names):
        return None
    return min(gpu_memory()[f"/device:GPU:{name.index or 0}"] for name in names)


def explain_no_gpu() -> str:
    """Why this process has no GPU."""
    hidden = bool(tf.config.list_physical_devices("GPU"))
    return why_no_gpu(take_inventory(), cuda_build=tf.test.is_built_with_cuda(), hidden_by_program=hidden)


def _remedy(wanted: DeviceName) -> str:
    if wanted.kind == "CPU":
        return f" Call towers.configure_devices({(wanted.index or 0) + 1}, kind='cpu') before TensorFlow starts."
    if wanted.kind != "GPU":
        return ""
    gpus = list(logical_devices("GPU").values())
    if not gpus:
        return f"{cuda_numbering()} {explain_no_gpu()}"
    physical = tf.config.list_physical_devices("GPU")
    if gpus == physical:
        return f"{cuda_numbering()} Use one of these, or split a GPU with towers.configure_devices(virtual=True)."
    pairs = ", ".join(f"GPU:{index} is on CUDA's GPU {physical.index(gpu)}" for index, gpu in enumerate(gpus))
    return f" The GPUs were chosen or split, and numbered again from 0: {pairs}.{cuda_numbering()}"
