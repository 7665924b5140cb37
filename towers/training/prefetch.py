"""Sends each tower its shards of the next block, while it trains on this one."""

import concurrent.futures
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from towers.core.splitting import Shards, Span
from towers.data.splits import Block
from towers.devices.names import parse_device

# TensorFlow slices these in the host's memory wherever they are, so a block on a GPU would come back for each batch.
_HOST_TYPES = (tf.string, tf.int32)


def is_worth_it(devices: Sequence[str]) -> bool:
    """Only for this process's GPUs: CPUs share the host's memory, and another task's devices are not ours to fill."""
    names = map(parse_device, devices)
    return all(name.kind == "GPU" and name.job in (None, "localhost") for name in names)


def on_towers(tensors: Any, batch_size: int, devices: Sequence[str]) -> Any:
    """Each leaf's full batches, as a tensor `[batches, shard, ...]` on every tower. The rest stay as they are."""

    def send(leaf: tf.Tensor) -> Any:
        if leaf.dtype in _HOST_TYPES:
            return leaf
        sent, batches = [], leaf.shape[0] // batch_size
        with tf.device("/cpu:0"):
            stacked = tf.reshape(leaf[: batches * batch_size], [batches, batch_size, *leaf.shape[1:]])
            shards = tf.split(stacked, [span.size for span in Span(0, batch_size).shards(len(devices))], 1)
        for shard, device in zip(shards, devices, strict=True):
            with tf.device(device):
                sent.append(tf.identity(shard))
        return sent

    return [send(leaf) for leaf in tf.nest.flatten(tensors)]


def spec_on_towers(spec: Any, batch_size: int, devices: Sequence[str]) -> Any:
    spans = Span(0, batch_size).shards(len(devices))
    return [
        leaf
        if leaf.dtype in _HOST_TYPES
        else [tf.TensorSpec([None, s.size, *leaf.shape[1:]], leaf.dtype) for s in spans]
        for leaf in tf.nest.flatten(spec)
    ]


def batch_of(sent: Sequence[tf.Tensor], number: tf.Tensor, devices: Sequence[str]) -> Shards:
    """One batch of a leaf that is on the towers already. A slice, since GPUs cannot gather small integers."""
    with tf.device("/cpu:0"):
        begin, end = tf.stack([number]), tf.stack([number + 1])
    shards = []
    for batches, device in zip(sent, devices, strict=True):
        with tf.device(device):
            shards.append(tf.strided_slice(batches, begin, end, [1], shrink_axis_mask=1, name="own_batch"))
    return Shards(tuple(shards))


def one_ahead(blocks: Iterator[Block], batch_size: int, devices: Sequence[str]) -> Iterator[Block]:
    """Only the copies are made in another thread. Reading may run the user's code, and stays in this one."""

    def send(block: Block) -> Block:
        return dataclasses.replace(block, on_towers=on_towers(block.tensors, batch_size, devices))

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for ready, _ in itertools.pairwise(pool.submit(send, block) for block in blocks):
            yield ready.result()
