"""Chooses the towers' devices, and creates the logical ones."""

from collections.abc import Sequence

import tensorflow as tf

from towers.compat.tensorflow.runtime import has_started, runtime_config
from towers.devices.diagnosis import cuda_numbering
from towers.devices.inventory import take_inventory
from towers.devices.local import explain_no_gpu, logical_devices, require_devices
from towers.devices.memory import memory_limits
from towers.devices.request import DeviceRequest
from towers.errors import TowersError

__all__ = ["configure_devices", "default_devices", "is_configured", "require_devices", "session_config"]

_configured: list[str] = []


def configure_devices(
    count: int | None = None,
    *,
    kind: str = "auto",
    ids: Sequence[int] | None = None,
    virtual: bool = False,
    memory_limit_mb: float | None = None,
    memory_growth: bool = True,
) -> list[str]:
    """Returns the names of `count` devices for the towers. Call it before TensorFlow runs its first op.

    A later request is harmless if the devices that exist satisfy it, and raises `TowersError` if they do not.

    Args:
        count: How many. By default every GPU, or else every logical CPU.
        kind: `gpu`, `cpu`, or `auto` for GPUs where there are any. `gpu` never falls back to the CPU.
        ids: The GPUs to use, by their CUDA numbers. TensorFlow numbers the chosen ones again from 0.
        virtual: Allows more towers than physical GPUs, by splitting those into virtual ones.
        memory_limit_mb: The memory of each GPU device. By default, virtual GPUs share the free memory equally.
        memory_growth: Takes GPU memory as it is needed. A device with a limit takes all of it at once.
    """
    request = DeviceRequest(count, str(kind).lower(), ids, virtual, memory_limit_mb, memory_growth)
    on_gpus = request.kind == "gpu" or ids is not None or (request.kind == "auto" and logical_devices("GPU"))
    _configured[:] = _gpus(request) if on_gpus else _cpus(request)
    return list(_configured)


def default_devices() -> list[str]:
    """The devices last configured, else every GPU of this process, else every CPU."""
    return list(_configured or logical_devices("GPU") or logical_devices("CPU"))


def is_configured() -> bool:
    return bool(_configured)


def session_config(base: tf.compat.v1.ConfigProto | None = None) -> tf.compat.v1.ConfigProto:
    """A copy of `base` with this process's devices. A `Session` given any other config does not have them."""
    config, runtime = tf.compat.v1.ConfigProto(), runtime_config()
    if base is not None and not isinstance(base, tf.compat.v1.ConfigProto):
        raise TowersError(f"session_config takes a tf.compat.v1.ConfigProto, not a {type(base).__name__}.")
    if base is not None:
        config.CopyFrom(base)
    listed, visible = config.gpu_options.visible_device_list, runtime.gpu_options.visible_device_list
    if listed and listed.replace(" ", "") != visible:
        raise TowersError(
            f"The config's visible_device_list is {listed!r}, but this process uses the GPUs {visible!r}, and all "
            "its sessions must agree. Choose GPUs with towers.configure_devices(ids=...), and devices by name."
        )
    config.device_count.update(runtime.device_count)
    config.gpu_options.experimental.ClearField("virtual_devices")
    config.gpu_options.MergeFrom(runtime.gpu_options)
    config.pluggable_device_options.MergeFrom(runtime.pluggable_device_options)
    return config


def _is_settled(kind: str) -> bool:
    """Whether the devices were already decided: by the runtime's start, an earlier call, or `tf.config`."""
    split = any(tf.config.get_logical_device_configuration(device) for device in tf.config.get_visible_devices(kind))
    return has_started() or bool(_configured) or split


def _cpus(request: DeviceRequest) -> list[str]:
    if not _is_settled("CPU"):
        tf.config.set_visible_devices([], "GPU")  # Or every op without a device would still run there.
        if request.count:
            logical = [tf.config.LogicalDeviceConfiguration()] * request.count
            tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], logical)
    names = list(logical_devices("CPU"))
    if (request.count or 1) > len(names):
        raise _too_late(f"{request.count} logical CPUs", f"it has {len(names)}")
    return names[: request.count]


def _gpus(request: DeviceRequest) -> list[str]:
    physical = tf.config.list_physical_devices("GPU")
    if not logical_devices("GPU"):
        raise TowersError(f"A GPU was asked for, but TensorFlow has none.{cuda_numbering()} {explain_no_gpu()}")
    if missing := [index for index in request.ids or () if index >= len(physical)]:
        present = ", ".join(map(str, range(len(physical))))
        raise TowersError(f"There is no GPU {missing[0]}: ids takes CUDA's numbers, {present}.{cuda_numbering()}")
    if not _is_settled("GPU"):
        _create_gpus(request, physical)
    return _existing_gpus(request, physical)


def _create_gpus(request: DeviceRequest, physical: list[tf.config.PhysicalDevice]) -> None:
    shares = request.towers_per_gpu([physical.index(gpu) for gpu in tf.config.get_visible_devices("GPU")])
    limits = memory_limits(shares, request.memory_limit_mb, take_inventory().gpus)
    tf.config.set_visible_devices([physical[index] for index in shares], "GPU")
    for index, count in shares.items():
        if limits:
            logical = [tf.config.LogicalDeviceConfiguration(limits[index])] * count
            tf.config.set_logical_device_configuration(physical[index], logical)
        else:
            tf.config.experimental.set_memory_growth(physical[index], request.memory_growth)


def _existing_gpus(request: DeviceRequest, physical: list[tf.config.PhysicalDevice]) -> list[str]:
    """The logical devices that satisfy the request, grouped by physical GPU in the order of `ids`."""
    cuda_number = {name: physical.index(gpu) for name, gpu in logical_devices("GPU").items()}
    names = []
    for index in request.ids or dict.fromkeys(cuda_number.values()):
        if index not in cuda_number.values():
            raise _too_late(f"physical GPU {index}", "that GPU is hidden")
        limits = {each.memory_limit for each in tf.config.get_logical_device_configuration(physical[index]) or ()}
        if request.memory_limit_mb is not None and limits != {request.memory_limit_mb}:
            raise _too_late(f"a limit of {request.memory_limit_mb:g} MB", f"physical GPU {index} has another, or none")
        if not limits and tf.config.experimental.get_memory_growth(physical[index]) == (not request.memory_growth):
            raise _too_late(f"memory_growth={request.memory_growth}", "it has the opposite")
        names += [name for name in cuda_number if cuda_number[name] == index]
    if (request.count or 1) > len(names):
        request.towers_per_gpu(range(len(physical)))  # Raises the better error if no restart would help.
        raise _too_late(f"{request.count} GPUs", f"it has {len(names)}")
    return names[: request.count]


def _too_late(wanted: str, found: str) -> TowersError:
    cause = "TensorFlow has already started" if has_started() else "the devices have already been configured"
    return TowersError(
        f"Cannot give this process {wanted}: {cause}, and {found}. Call towers.configure_devices once, before "
        "any tensor, variable or model is made. In a notebook, restart the kernel first."
    )
