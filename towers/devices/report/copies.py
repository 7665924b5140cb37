"""A self-test of copies between devices. Some boards lose data between two GPUs, and report no error."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

_VALUES = 1 << 20
_PEER_ADVICE = (
    "Training on both would be silently wrong. The usual cause is the IOMMU or PCIe ACS: "
    "turn them off in the BIOS, or boot with iommu=pt."
)


@dataclasses.dataclass(frozen=True)
class Copy:
    """`error` is None if the data arrived intact."""

    source: str
    target: str
    error: str | None


def check_copies(devices: Sequence[str]) -> list[Copy]:
    """Copies 4 MB each way between each pair. Each has its own data, so stale memory cannot pass for a copy."""
    pairs = enumerate(itertools.permutations(devices, 2))
    return [Copy(source, target, _check(source, target, seed)) for seed, (source, target) in pairs]


def _check(source: str, target: str, seed: int) -> str | None:
    data = np.random.default_rng(seed).random(_VALUES, np.float32)
    try:
        sent = _copy(data, source)
        arrived = _copy(sent, target)
        wrong_before, wrong = (np.count_nonzero(tensor.numpy() != data) for tensor in (sent, arrived))
    except (tf.errors.OpError, RuntimeError) as error:
        return f"The copy from {source} to {target} failed: {error}"
    if wrong_before:
        return f"{source} does not give back what the host sent it. Check that GPU and its slot."
    if wrong:
        advice = _PEER_ADVICE if "GPU" in source and "GPU" in target else "Check that GPU and its slot."
        return f"The copy from {source} to {target} changed {wrong:,} of {_VALUES:,} values. {advice}"
    return None


def _copy(value: np.ndarray | tf.Tensor, device: str) -> tf.Tensor:
    with tf.device("/device:CPU:0"):
        tensor = tf.convert_to_tensor(value)
    with tf.device(device):
        return tf.identity(tensor)
