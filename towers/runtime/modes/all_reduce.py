"""Sums a bucket over the towers, and leaves the sum on all of them. Each gets the same bits."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from towers.cluster.nccl import NcclGroup
from towers.core.splitting import Span
from towers.devices.names import host_of, parse_device

_LEAST_SLICE_BYTES = 64 << 10
"""A smaller copy takes as long to start as to make."""
_ALIGNMENT = 64
"""In elements. TensorFlow then slices a bucket without copying it."""

Operands = Mapping[int, tf.Tensor]
"""A bucket from each tower that had work, by the tower's index."""


def by_copies(operands: Operands, devices: Sequence[str]) -> list[tf.Tensor]:
    """A reduce-scatter and an all-gather, so that no tower receives more than twice the bucket's bytes.

    If one tower fails, TensorFlow cancels the others' copies.
    """
    first = next(iter(operands.values()))
    count = first.shape.num_elements()
    if len(operands) == 1 or count * first.dtype.size < len(devices) * _LEAST_SLICE_BYTES or count > tf.int32.max:
        return _along_a_chain(operands, devices)
    sums = _reduce_scatter(operands, devices)
    return [on_device(device, _concatenated, sums, first.shape) for device in devices]


def added(operands: Sequence[tf.Tensor]) -> tf.Tensor:
    return operands[0] if len(operands) == 1 else tf.add_n(list(operands))


def is_worth_slicing(spec: tf.TensorSpec, devices: Sequence[str]) -> bool:
    """Whether a bucket should cross between the host and these towers in slices, one through each GPU."""
    are_gpus = len(set(devices)) > 1 and all(parse_device(device).kind == "GPU" for device in devices)
    count = spec.shape.num_elements() or 0
    return are_gpus and spec.dtype.is_floating and len(devices) * _ALIGNMENT <= count <= tf.int32.max


def to_host(operands: Operands, devices: Sequence[str], nccl: NcclGroup | None) -> tf.Tensor:
    """Returns the sum on the host. The GPUs reduce-scatter among themselves, and each gives the host one slice."""
    first = next(iter(operands.values()))
    if nccl:
        totals = enumerate(zip(devices, by_nccl(operands, nccl, next(nccl.names)), strict=True))
        sums = [on_device(device, _slices, total, len(devices))[index] for index, (device, total) in totals]
    else:
        sums = _reduce_scatter(operands, devices)
    return on_device(host_of(devices[0]), _concatenated, sums, first.shape)


def from_host(value: tf.Tensor, devices: Sequence[str]) -> list[tf.Tensor]:
    """A broadcast, in which each GPU takes one slice from the host, and the rest from the other GPUs."""
    slices = on_device(host_of(devices[0]), _slices, value, len(devices))
    # Grappler would take an identity away, and have every GPU read the host.
    arrived = [on_device(devices[index], lambda x: tf.raw_ops.Snapshot(input=x), x) for index, x in enumerate(slices)]
    return [on_device(device, _concatenated, arrived, value.shape) for device in devices]


def _reduce_scatter(operands: Operands, devices: Sequence[str]) -> list[tf.Tensor]:
    slices = [on_device(devices[index], _slices, operand, len(devices)) for index, operand in operands.items()]
    return [on_device(device, added, own) for device, own in zip(devices, zip(*slices, strict=True), strict=True)]


def _slices(value: tf.Tensor, count: int) -> list[tf.Tensor]:
    size = value.shape.num_elements()
    starts = [span.offset * _ALIGNMENT for span in Span(0, size // _ALIGNMENT).shards(count)]
    return tf.split(tf.reshape(value, [-1]), [stop - start for start, stop in itertools.pairwise([*starts, size])])


def _concatenated(slices: Sequence[tf.Tensor], shape: tf.TensorShape) -> tf.Tensor:
    return tf.reshape(tf.concat(slices, 0), shape)


def _along_a_chain(operands: Operands, devices: Sequence[str]) -> list[tf.Tensor]:
    """Each tower adds its operand to the sum so far. The first is the last to do so."""
    *others, (_, total) = operands.items()
    for index, operand in reversed(others):
        total = on_device(devices[index], tf.add, total, operand)
    return [on_device(device, tf.identity, total) for device in devices]


def by_nccl(operands: Operands, group: NcclGroup, name: str, after: Sequence[tf.Operation] = ()) -> list[tf.Tensor]:
    """Every device of the group takes part, so a tower that had no work gives zeros."""
    first, sums = next(iter(operands.values())), []
    for index, (device, token) in enumerate(zip(group.devices, group.ordering_tokens, strict=True)):
        with tf.device(device), tf.control_dependencies(after):
            operand = operands[index] if index in operands else tf.zeros(first.shape, first.dtype)
            sums.append(group.all_reduce(name, operand, token))
    if tf.compat.v1.executing_eagerly_outside_functions():
        return sums
    with tf.control_dependencies(sums):  # So that a Session that fetches one of them runs all.
        return [on_device(device, tf.identity, total) for device, total in zip(group.devices, sums, strict=True)]


def on_device(device: str, make: Callable[..., Any], *inputs: Any) -> Any:
    with tf.device(device):
        return make(*inputs)
