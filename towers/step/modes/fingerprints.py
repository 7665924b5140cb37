"""Notices that weights were assigned or restored since their copies were set."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from towers.compat.keras.variables import backend_variable
from towers.devices.names import parse_device
from towers.step.modes.copies import copy_on, refresh
from towers.step.passes.packing import Bucket, make_buckets
from towers.step.passes.program import home_of, item_of, number_in

_BITS = {2: tf.uint16, 4: tf.uint32, 8: tf.int64}


def refresh_if_assigned(weights: Sequence[Any], variables: Sequence[Any], devices: Sequence[str]) -> None:
    """Sets the copies of all `variables` if those of the `weights` differ from them. One number leaves each device.

    A slot that was assigned by itself shows in the weights after one update, before any tower has read them.
    """
    home = home_of(weights[0])
    buckets = make_buckets("", [item_of(f"value/{at}", tuple(weights)) for at in range(len(weights))], pack_large=True)
    own = _fingerprint(buckets, list(map(backend_variable, weights)), home)
    others = [_fingerprint(buckets, [copy_on(weight, device) for weight in weights], device) for device in devices]
    with tf.device(str(parse_device(home).host)):
        are_equal = tf.reduce_all(tf.equal(others, own))
    tf.cond(are_equal, tf.no_op, lambda: refresh(variables))


def _fingerprint(buckets: Sequence[Bucket], variables: Sequence[tf.Variable], device: str) -> tf.Tensor:
    """A sum of all bits, each word times another odd number, so that a change of order shows too."""
    with tf.device(device):
        total = tf.constant(0, tf.int64)
        for bucket in buckets:
            with tf.control_dependencies([total]):  # One bucket's words are held at a time.
                flat = tf.reshape(
                    bucket.pack(*(variables[number_in(name)].read_value() for name in bucket.names)), [-1]
                )
                words = tf.cast(tf.bitcast(flat, _BITS[flat.dtype.size]), tf.int64)
                start = 2 * tf.bitwise.right_shift(total, 24) + 1  # Not a constant, which would be kept for ever.
                total = 3 * total + tf.reduce_sum(words * tf.range(start, start + 2 * tf.size(words, tf.int64), 2))
        return total
