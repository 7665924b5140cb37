"""A ConfigProto for TensorFlow's C API and the bindings built on it, for this machine or another."""

import re

import tensorflow as tf

from towers.devices.diagnosis import cuda_numbering
from towers.devices.inventory import take_inventory
from towers.devices.memory import memory_limits
from towers.devices.request import DeviceRequest
from towers.errors import TowersError

_VIRTUAL = (
    "visible_device_list picks physical GPUs, before they are split, so it cannot pick a virtual GPU. Give every "
    "session in the process the same config, and put each model on its device with towers place --all /gpu:N."
)


def read_visible_device_list(text: str, gpus: int | None = None) -> list[int]:
    """The GPU numbers in `text`. `gpus` is the number of GPUs, for another machine."""
    gpus = _count_gpus(gpus)
    if not re.fullmatch(r"\s*\d{1,9}\s*(,\s*\d{1,9}\s*)*", text):
        raise TowersError(f"The visible device list must be GPU numbers, such as 0,1, not {text!r}. {_VIRTUAL}")
    ids = [int(entry) for entry in text.split(",")]
    if max(ids) >= gpus:
        present = f"the GPUs are {', '.join(map(str, range(gpus)))}" if gpus else "this machine has no GPU"
        elsewhere = "" if gpus else " To write a config for another machine, give its number of GPUs with --cards."
        raise TowersError(f"There is no GPU {max(ids)}: {present}.{cuda_numbering()}{elsewhere} {_VIRTUAL}")
    return ids


def config_proto(request: DeviceRequest, gpus: int | None = None) -> tf.compat.v1.ConfigProto:
    """The config that gives a session the requested devices. `gpus` is the number of GPUs, for another machine."""
    available = _count_gpus(gpus)
    if not available and (request.kind == "gpu" or request.memory_limit_mb):
        raise TowersError("There is no GPU to configure. For another machine, give its number of GPUs with --cards.")
    if request.kind == "cpu" or not available:
        return tf.compat.v1.ConfigProto(device_count={"CPU": request.count or 1, "GPU": 0})
    shares = request.towers_per_gpu(range(available))
    config = tf.compat.v1.ConfigProto()
    config.gpu_options.visible_device_list = ",".join(map(str, shares))
    limits = memory_limits(shares, request.memory_limit_mb, take_inventory().gpus if gpus is None else ())
    config.gpu_options.allow_growth = request.memory_growth and not limits
    for gpu, limit in limits.items():
        config.gpu_options.experimental.virtual_devices.add(memory_limit_mb=[limit] * shares[gpu])
    return config


def devices_of(config: tf.compat.v1.ConfigProto) -> list[str]:
    """The devices that one of these configs gives a session."""
    gpus = config.gpu_options.visible_device_list
    virtual = sum(len(gpu.memory_limit_mb) for gpu in config.gpu_options.experimental.virtual_devices)
    counts = {"CPU": config.device_count.get("CPU", 1), "GPU": virtual or (len(gpus.split(",")) if gpus else 0)}
    return [f"/device:{kind}:{index}" for kind, count in counts.items() for index in range(count)]


def _count_gpus(gpus: int | None) -> int:
    return len(tf.config.list_physical_devices("GPU")) if gpus is None else gpus
