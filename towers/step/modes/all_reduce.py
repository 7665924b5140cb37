"""Sums a bucket over the towers, and leaves the sum on all of them."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from towers.devices.names import parse_device

_NCCL_DTYPES = (tf.float16, tf.float32, tf.float64)
_nccl_groups = itertools.count()


@dataclasses.dataclass(frozen=True)
class AllReduce:
    devices: tuple[str, ...]

    @property
    def uses_nccl(self) -> bool:
        """NCCL needs each tower on a card of its own, in this process."""
        names = [parse_device(device) for device in self.devices]
        cards = tf.config.list_physical_devices("GPU")
        return (
            len(set(names)) == len(names) > 1
            and all(name.kind == "GPU" and name.job in (None, "localhost") for name in names)
            and not any(len(tf.config.get_logical_device_configuration(card) or ()) > 1 for card in cards)
            and (tf.test.is_built_with_cuda() or not cards)
        )

    def __call__(self, number: int, parts: Mapping[int, tf.Tensor]) -> list[tf.Tensor]:
        """The sum for each tower, of the `number`th bucket. `parts` lacks the towers that had no work."""
        first = next(iter(parts.values()))
        if not (self.uses_nccl and first.dtype in _NCCL_DTYPES):
            # Buckets take turns over the towers, which is a reduce-scatter; reading the sums is the gather.
            with tf.device(self.devices[number % len(self.devices)]):
                return [tf.add_n(list(parts.values()))] * len(self.devices)
        group, sums = f"towers_{next(_nccl_groups)}", []
        for index, device in enumerate(self.devices):
            with tf.device(device):
                part = parts[index] if index in parts else tf.zeros(first.shape, first.dtype)
                sums.append(
                    tf.raw_ops.NcclAllReduce(
                        input=part, reduction="sum", num_devices=len(self.devices), shared_name=group
                    )
                )
        with tf.control_dependencies(sums):  # One that ran without the others would wait for them for ever.
            return [_on(device, tf.identity, total) for device, total in zip(self.devices, sums, strict=True)]


def _on(device: str, make: Callable[..., tf.Tensor], *inputs: Any) -> tf.Tensor:
    with tf.device(device):
        return make(*inputs)
