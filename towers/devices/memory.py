"""How much of a physical GPU's memory each of its virtual GPUs gets. Needs no TensorFlow."""

from collections.abc import Mapping, Sequence

from towers.devices.inventory import PhysicalGpu
from towers.errors import TowersError

# CUDA's context, cuDNN and cuBLAS take memory outside TensorFlow's allocator.
_RESERVED_MB = 1024


def memory_limits(shares: Mapping[int, int], wanted: float | None, gpus: Sequence[PhysicalGpu]) -> dict[int, float]:
    """The megabytes of each virtual GPU, by physical GPU, given how many each has. Empty if none needs a limit."""
    if wanted is None and max(shares.values()) == 1:
        return {}
    free = {gpu.cuda: gpu.free_mb for gpu in gpus if gpu.free_mb is not None}
    limits = {}
    for index, count in shares.items():
        if wanted is None and index not in free:
            raise TowersError(
                f"The free memory of GPU {index} is unknown, so it cannot be shared. Set memory_limit_mb."
            )
        limits[index] = wanted or (free[index] - _RESERVED_MB) // count
        if index in free and not 0 < limits[index] * count <= free[index]:
            size = f" of {wanted:g} MB" if wanted else ""
            raise TowersError(
                f"GPU {index} has {free[index]} MB free, too little for {count} devices{size}. "
                "Lower memory_limit_mb or count, or stop the programs that nvidia-smi lists on it."
            )
    return limits
