"""Sums a bucket over the towers, and leaves the sum on all of them. Each gets the same bits."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from towers.core.splitting import Span
from towers.devices.names import parse_device
from towers.errors import TowersError
from towers.step.tracing.exchange import SUM, combine

_NCCL_DTYPES = (tf.float16, tf.float32, tf.float64)
_nccl_groups = itertools.count()
_LEAST_SLICE_BYTES = 64 << 10
"""A smaller copy takes as long to start as to make."""
_ALIGNMENT = 64
"""In elements. TensorFlow then slices a bucket without copying it."""

Parts = Mapping[int, tf.Tensor]
"""A bucket from each tower that had work, by the tower's index."""


def by_copies(parts: Parts, devices: Sequence[str]) -> list[tf.Tensor]:
    """No tower receives more than twice the bucket's bytes. If one fails, TensorFlow cancels the others' copies."""
    first = next(iter(parts.values()))
    count = first.shape.num_elements()
    if len(parts) == 1 or count * first.dtype.size < len(devices) * _LEAST_SLICE_BYTES or count > tf.int32.max:
        return _along_a_chain(parts, devices)
    starts = [span.offset * _ALIGNMENT for span in Span(0, count // _ALIGNMENT).parts(len(devices))]
    sizes = [stop - start for start, stop in itertools.pairwise([*starts, count])]
    slices = [_on(devices[index], lambda x: tf.split(tf.reshape(x, [-1]), sizes), x) for index, x in parts.items()]
    sums = [_on(device, combine, SUM, own) for device, own in zip(devices, zip(*slices, strict=True), strict=True)]
    return [_on(device, lambda: tf.reshape(tf.concat(sums, 0), first.shape)) for device in devices]


def _along_a_chain(parts: Parts, devices: Sequence[str]) -> list[tf.Tensor]:
    """Each tower adds its part to the sum so far. The first is the last to do so."""
    *others, (_, total) = parts.items()
    for index, part in reversed(others):
        total = _on(devices[index], tf.add, total, part)
    return [_on(device, tf.identity, total) for device in devices]


def by_nccl(parts: Parts, devices: Sequence[str]) -> list[tf.Tensor]:
    """NCCL's kernel cannot be cancelled: if one tower fails, the others wait for it for ever."""
    first = next(iter(parts.values()))
    if first.dtype not in _NCCL_DTYPES:
        return by_copies(parts, devices)
    group, sums = f"towers_{next(_nccl_groups)}", []
    for index, device in enumerate(devices):
        with tf.device(device):
            part = parts[index] if index in parts else tf.zeros(first.shape, first.dtype)
            sums.append(
                tf.raw_ops.NcclAllReduce(input=part, reduction="sum", num_devices=len(devices), shared_name=group)
            )
    with tf.control_dependencies(sums):  # So that a Session that fetches one of them runs all.
        return [_on(device, tf.identity, total) for device, total in zip(devices, sums, strict=True)]


def require_nccl(devices: Sequence[str]) -> None:
    names, cards = [parse_device(device) for device in devices], tf.config.list_physical_devices("GPU")
    if not (
        len(set(names)) == len(names)
        and all(name.kind == "GPU" and name.job in (None, "localhost") for name in names)
        and not any(len(tf.config.get_logical_device_configuration(card) or ()) > 1 for card in cards)
        and (tf.test.is_built_with_cuda() or not cards)
    ):
        raise TowersError(
            "all_reduce='nccl' needs each tower on a whole NVIDIA card of its own, in this process, but the towers "
            f"are on {', '.join(devices)}. Use all_reduce='copies'."
        )


def _on(device: str, make: Callable[..., Any], *inputs: Any) -> Any:
    with tf.device(device):
        return make(*inputs)
