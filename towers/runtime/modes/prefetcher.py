"""Weight prefetch, as in FSDP: a layer group's weights reach the towers just before they are needed."""

import collections
from collections.abc import Mapping, Sequence

import tensorflow as tf

from towers.devices.names import same_device


class Prefetcher:
    """Builds the ops of a program's `Prefetch` nodes, in their order.

    TensorFlow sends a tensor as soon as it exists, so each weight is made anew at its home once the towers are near it.
    While they compute one layer group, the weights of the next arrive and the gradients of the last leave. Nothing
    else is in flight, since a fetch also waits for the reductions before those.
    """

    def __init__(self) -> None:
        self._done: collections.deque[list[tf.Tensor]] = collections.deque([[], []], maxlen=2)
        self._summed: collections.deque[list[tf.Tensor]] = collections.deque([[], [], []], maxlen=3)

    def advance(self, made: Sequence[tf.Tensor]) -> None:
        """Notes that the towers have finished a layer group, in which they `made` these tensors."""
        self._done.append(list(made) or self._done[-1])
        self._summed.append([])

    def reduce(self, operands: Mapping[int, tf.Tensor], devices: Sequence[str], home: str) -> tf.Tensor:
        """Sums the towers' `operands` along a ring that ends at `home`, so that no device holds more than two."""
        last = next((index for index, device in enumerate(devices) if same_device(device, home)), -1)
        first, *others = sorted(operands, key=lambda index: (index - last - 1) % len(devices))
        total = operands[first]
        for index in others:
            with tf.device(devices[index]):
                total = tf.add(total, operands[index])
        with tf.device(home):
            self._summed[-1].append(total := tf.identity(total))
        return total

    def fetch(self, values: Sequence[tf.Tensor], homes: Sequence[str], devices: Sequence[str]) -> list[list[tf.Tensor]]:
        """Broadcasts the values from their homes, and returns a list of them for each device."""
        with tf.device(devices[0]):
            is_near = tf.group(*self._done[0], *self._summed[0])
        sent = []
        for value, home in zip(values, homes, strict=True):
            with tf.device(home), tf.control_dependencies([is_near]):
                sent.append(tf.identity(value))
        fetched = []
        for device in devices:
            with tf.device(device):  # Or each stage that reads one would fetch it for itself.
                fetched.append(list(map(tf.identity, sent)))
        return fetched
