"""This machine's devices under each of their numbers, with an optional self-test and timing."""

import dataclasses

import tensorflow as tf

from towers.devices.inventory import PhysicalGpu, take_inventory
from towers.devices.local import explain_no_gpu, logical_devices
from towers.devices.report.bench import Timing, time_devices
from towers.devices.report.copies import Copy, check_copies


@dataclasses.dataclass(frozen=True)
class Device:
    """A TensorFlow device. `cuda` and `smi` are its physical GPU's numbers in CUDA and in nvidia-smi."""

    name: str
    hardware: str
    cuda: int | None = None
    smi: int | None = None
    memory_limit_mb: float | None = None


@dataclasses.dataclass(frozen=True)
class Machine:
    """`cards` are the physical GPUs, also those that this process cannot use. `why_no_gpu` is None if it has one."""

    devices: list[Device]
    cards: list[PhysicalGpu]
    driver: str | None
    why_no_gpu: str | None
    copies: list[Copy]
    timings: list[Timing]

    @property
    def ok(self) -> bool:
        """Whether every copy that was tested arrived intact."""
        return not any(copy.error for copy in self.copies)


def list_devices(*, self_test: bool = False, bench: bool = False, max_size: int = 4096) -> Machine:
    """Lists the devices. Listing alone does not start TensorFlow, so `configure_devices` can follow it.

    Args:
        self_test: Also copies data between each pair of devices, and compares it.
        bench: Also times matmul and matrix inverse at growing sizes on each device.
        max_size: The side of the largest matrix to time.
    """
    inventory = take_inventory()
    gpus = _gpus(inventory.gpus)
    devices = [Device(name, "CPU") for name in logical_devices("CPU")] + gpus
    timings = time_devices(_per_hardware(devices, 1), max_size) if bench else []
    copies = check_copies(_per_hardware(devices, 2)) if self_test else []
    return Machine(devices, list(inventory.gpus), inventory.driver, None if gpus else explain_no_gpu(), copies, timings)


def _gpus(installed: tuple[PhysicalGpu, ...]) -> list[Device]:
    by_number, physical = {gpu.cuda: gpu for gpu in installed}, tf.config.list_physical_devices("GPU")
    found: list[Device] = []
    for name, under in logical_devices("GPU").items():
        cuda, virtual = physical.index(under), tf.config.get_logical_device_configuration(under)
        limit = virtual[sum(device.cuda == cuda for device in found)].memory_limit if virtual else None
        gpu = by_number.get(cuda)
        found.append(Device(name, gpu.name if gpu else "GPU", cuda, gpu.smi if gpu else None, limit))
    return found


def _per_hardware(devices: list[Device], most: int) -> list[str]:
    """Logical devices on the same hardware behave alike, so the first few stand for the rest."""
    names: dict[int | None, list[str]] = {}
    for device in devices:
        names.setdefault(device.cuda, []).append(device.name)
    return [name for group in names.values() for name in group[:most]]
