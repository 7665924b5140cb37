"""The NVIDIA GPUs of this machine, as the driver and CUDA see them. Needs no TensorFlow."""

import ctypes
import dataclasses
import sys
import uuid

import pynvml

_CUDA_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_MB = 1 << 20


@dataclasses.dataclass(frozen=True)
class PhysicalGpu:
    """`smi` is its number in nvidia-smi; `cuda` is its number in this process, None when it is hidden."""

    smi: int
    cuda: int | None
    name: str
    uuid: str
    memory_mb: int | None
    free_mb: int | None
    mig: bool = False


@dataclasses.dataclass(frozen=True)
class Inventory:
    """The GPUs, the driver's version, and what NVML or CUDA answered if it failed."""

    gpus: tuple[PhysicalGpu, ...] = ()
    driver: str | None = None
    driver_error: str | None = None
    cuda_error: str | None = None


def take_inventory() -> Inventory:
    """Asks NVML for the GPUs, and CUDA for its numbers. Takes no memory on any GPU."""
    try:
        pynvml.nvmlInit()
        try:
            uuids, cuda_error = _cuda_uuids()
            gpus = tuple(_gpu(index, uuids) for index in range(pynvml.nvmlDeviceGetCount()))
            return Inventory(gpus, pynvml.nvmlSystemGetDriverVersion(), cuda_error=cuda_error)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        return Inventory(driver_error=str(error))


def count_cuda_gpus() -> int:
    """How many GPUs a process started from this one would see. It asks only CUDA, so a failure of NVML hides none."""
    return len(_cuda_uuids()[0])


def _gpu(index: int, cuda_uuids: list[str]) -> PhysicalGpu:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    identity = pynvml.nvmlDeviceGetUUID(handle)
    bare = identity.removeprefix("GPU-")
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        total, free = memory.total // _MB, memory.free // _MB
    except pynvml.NVMLError:  # GPUs that share the host's memory, and GPUs in MIG mode, do not say.
        total = free = None
    try:
        mig = pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    except pynvml.NVMLError:
        mig = False
    cuda = cuda_uuids.index(bare) if bare in cuda_uuids else None
    return PhysicalGpu(index, cuda, pynvml.nvmlDeviceGetName(handle), identity, total, free, mig)


def _cuda_uuids() -> tuple[list[str], str | None]:
    """The GPUs in CUDA's order, and CUDA's error. Only CUDA knows that order: by default it is fastest first."""
    try:
        cuda = ctypes.CDLL(_CUDA_LIBRARY)
    except OSError:
        return [], f"{_CUDA_LIBRARY} cannot be loaded"
    count = ctypes.c_int()
    if status := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        name = ctypes.c_char_p()
        cuda.cuGetErrorName(status, ctypes.byref(name))
        return [], name.value.decode() if name.value else f"CUDA error {status}"
    uuids = []
    for ordinal in range(count.value):
        device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
        cuda.cuDeviceGet(ctypes.byref(device), ordinal)
        cuda.cuDeviceGetUuid(raw, device)  # Unlike its _v2, this names the GPU, not a MIG slice of it.
        uuids.append(str(uuid.UUID(bytes=raw.raw)))
    return uuids, None
