"""Notices that weights were assigned or restored since their copies were set."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from towers.compat.keras.variables import backend_variable
from towers.devices.names import parse_device
from towers.step.modes.copies import copy_on, refresh
from towers.step.passes.packing import Bucket, make_buckets
from towers.step.passes.program import home_of, item_of, number_in

_COLUMNS = 1021
"""Odd, so that a change of every sign bit or exponent does not cancel in a row's sum."""
_ODD = 0x5851F42D4C957F2D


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
    """The bits are laid out as a table, of which only the sums of the rows and of the columns are mixed."""
    with tf.device(device):
        total = tf.constant(0, tf.int64)
        for bucket in buckets:
            with tf.control_dependencies([total]):  # One bucket's words are held at a time.
                table = _table([variables[number_in(name)].read_value() for name in bucket.names])
                sums = tf.concat([tf.reduce_sum(table, 0), tf.reduce_sum(table, 1)], 0)
                words = (sums + tf.range(sums.shape[0], dtype=tf.int64) * _ODD + total) * _ODD
                total = tf.reduce_sum(tf.bitwise.bitwise_xor(words, tf.bitwise.right_shift(words, 29)) * words)
        return total


def _table(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    dtype, count = tensors[0].dtype, sum(tensor.shape.num_elements() for tensor in tensors)
    per_word = 8 // dtype.size
    padding = tf.zeros([-count % (per_word * _COLUMNS)], dtype)
    flat = tf.concat([*(tf.reshape(tensor, [-1]) for tensor in tensors), padding], 0)
    return tf.bitcast(tf.reshape(flat, [-1, _COLUMNS, *[per_word] * (per_word > 1)]), tf.int64)
