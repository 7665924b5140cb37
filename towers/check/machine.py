"""The versions and the GPUs that a report names, and the check of copies between devices."""

import importlib.metadata
import os
import platform
import re
from typing import Any

import tensorflow as tf

from towers.compat.versions import KERAS, TENSORFLOW
from towers.devices.configure import configure_devices
from towers.devices.report.listing import list_devices


def describe() -> dict[str, Any]:
    """Does not initialize the devices, so that the same process can still split a GPU into logical ones."""
    machine, build = list_devices(), tf.sysconfig.get_build_info()
    memory: dict[int | None, tuple[int | None, int | None]] = {
        gpu.smi: (gpu.memory_mb, gpu.free_mb) for gpu in machine.cards
    }
    gpus = []
    for device in machine.devices:
        if device.cuda is not None:
            total, free = memory.get(device.smi, (None, None))
            gpus.append({"device": device.name, "name": device.hardware, "memory_mb": total, "free_mb": free})
    versions = {
        "towers": _installed("tf-towers"),
        "tensorflow": TENSORFLOW.installed,
        "keras": KERAS.installed,
        "python": platform.python_version(),
        "cuda": _installed("nvidia-cuda-runtime") or build.get("cuda_version"),
        "cudnn": _installed("nvidia-cudnn") or build.get("cudnn_version"),
        "nccl": _installed("nvidia-nccl"),
        "driver": machine.driver,
        "system": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
    }
    return {"versions": versions, "cards": gpus, "why_no_gpu": machine.why_no_gpu}


def _installed(name: str) -> str | None:
    """The versions of this package. NVIDIA's may have a suffix such as -cu12."""
    pattern = re.compile(rf"{name}(-cu\d+)?")
    packages = importlib.metadata.distributions()
    versions = {each.version for each in packages if pattern.fullmatch(str(each.name).replace("_", "-"))}
    return ", ".join(sorted(versions)) or None


def check_copies(count: int) -> dict[str, Any]:
    configure_devices(count, virtual=True)
    copies = list_devices(self_test=True).copies
    errors = "\n".join(dict.fromkeys(copy.error for copy in copies if copy.error))
    return {"status": "wrong" if errors else "ok", "figures": {"copies": len(copies)}, "detail": errors or None}
