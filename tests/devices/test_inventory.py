"""The inventory, against a stand-in for the driver whose CUDA order is not nvidia-smi's."""

import ctypes
import subprocess
import sys
import types
import uuid

import pynvml
import pytest

from towers import TowersError
from towers.devices.diagnosis import cuda_numbering, why_no_gpu
from towers.devices.inventory import Inventory, PhysicalGpu, take_inventory
from towers.devices.memory import memory_limits

UUIDS = [uuid.UUID(int=index + 1) for index in range(3)]


def gpu(smi=0, cuda=None, free_mb=9024, mig=False):
    return PhysicalGpu(smi, cuda, "T4", f"GPU-{UUIDS[smi]}", 16000, free_mb, mig)


def test_gpus_are_matched_to_cuda_numbers_by_identity(monkeypatch):
    def no_mig(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    def store(pointer, value):
        pointer._obj.value = value

    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "580.1",
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": lambda index: f"GPU-{UUIDS[index]}",
        "nvmlDeviceGetName": lambda _: "T4",
        "nvmlDeviceGetMemoryInfo": lambda _: types.SimpleNamespace(total=16000 << 20, free=9024 << 20),
        "nvmlDeviceGetMigMode": no_mig,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    cuda = types.SimpleNamespace(
        cuInit=lambda _: 0,
        cuDeviceGetCount=lambda count: store(count, 2),
        cuDeviceGet=store,
        cuDeviceGetUuid=lambda raw, device: ctypes.memmove(raw, UUIDS[(2, 0)[device.value]].bytes, 16),
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda _: cuda)
    assert take_inventory() == Inventory((gpu(0, 1), gpu(1, None), gpu(2, 0)), "580.1")


def test_the_inventory_needs_no_tensorflow():
    code = (
        "import sys, towers.devices.inventory as c, towers.devices.diagnosis; c.take_inventory(); print(*sys.modules)"
    )
    assert "tensorflow" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


@pytest.mark.parametrize(
    ("setting", "inventory", "cuda_build", "reason"),
    [
        ("", Inventory((gpu(),)), True, "hides every GPU"),
        ("-1,0", Inventory((gpu(),)), True, "hides every GPU"),
        (None, Inventory(driver_error="Driver Not Loaded"), True, "No NVIDIA driver answers (Driver Not Loaded)"),
        (None, Inventory(driver="580.1"), True, "finds no GPU"),
        ("5,6", Inventory((gpu(),), cuda_error="CUDA_ERROR_NO_DEVICE"), True, "GPUs, which are 0"),
        (None, Inventory((gpu(mig=True),), cuda_error="CUDA_ERROR_NO_DEVICE"), True, "MIG mode"),
        (None, Inventory((gpu(),), cuda_error="CUDA_ERROR_UNKNOWN"), True, "does not start (CUDA_ERROR_UNKNOWN)"),
        (None, Inventory((gpu(cuda=0),)), False, "built without CUDA"),
        ("0", Inventory((gpu(cuda=0),)), True, "cuDNN libraries are missing"),
    ],
)
def test_why_there_is_no_gpu(setting, inventory, cuda_build, reason, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if setting is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert reason in why_no_gpu(inventory, cuda_build=cuda_build)


def test_the_numbering_stops_where_cuda_stops(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2, GPU-8f6b,-1,1")
    assert cuda_numbering().endswith("physical GPU 2 is GPU:0, physical GPU GPU-8f6b is GPU:1.")


def test_each_physical_gpu_divides_its_own_free_memory():
    present = [gpu(0, cuda=1), gpu(1, cuda=0, free_mb=4024)]
    assert memory_limits({0: 1, 1: 1}, None, present) == {}
    assert memory_limits({0: 2, 1: 1}, None, present) == {0: 1500, 1: 8000}
    assert memory_limits({0: 2}, 100, []) == {0: 100}
    with pytest.raises(TowersError, match="GPU 0 has 4024 MB free, too little for 2 devices of 3000 MB"):
        memory_limits({0: 2}, 3000, present)
    with pytest.raises(TowersError, match="Set memory_limit_mb"):
        memory_limits({0: 2}, None, [])
