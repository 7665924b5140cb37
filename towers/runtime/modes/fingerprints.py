"""Notices that weights were assigned or restored since their copies were set."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.keras.variables import backend_variable
from towers.compiler.ir.values import Values, VariableValue
from towers.compiler.scheduling.buckets import Bucket, make_buckets
from towers.core.pinning import home_of
from towers.devices.kernels import can_hold_variable
from towers.devices.names import host_of, parse_device
from towers.runtime.modes.central import item_of
from towers.runtime.modes.copies import copy_on, devices_with_copies, refresh

_WATCHED = (tf.bfloat16, tf.float16, tf.float32, tf.float64, tf.int8, tf.int64, tf.uint8)
_COLUMNS = 1021
"""Odd, so that a change of every sign bit or exponent does not cancel in a row's sum."""
_ODD = 0x5851F42D4C957F2D


def can_be_watched(variable: Any, devices: Iterable[str] = ()) -> bool:
    own, kinds = backend_variable(variable), {parse_device(device).kind or "CPU" for device in devices}
    is_plain = own.dtype in _WATCHED and own.shape.is_fully_defined()
    return is_plain and all(can_hold_variable(own.dtype, kind) for kind in kinds)


def are_current(watched: Sequence[Any]) -> tf.Tensor | None:
    """Whether the copies of these variables equal them, or `None` if they have none. One number leaves each device."""
    groups = collections.defaultdict(list)
    for variable in watched:
        groups[home_of(variable), devices_with_copies(variable)].append(variable)
    checks = [_are_equal(group, home, devices) for (home, devices), group in groups.items() if devices]
    if not checks:
        return None
    with tf.device(checks[0].device):
        return tf.reduce_all(checks)


def refresh_if_assigned(watched: Sequence[Any], variables: Sequence[Any]) -> None:
    """Sets the copies of all `variables` if those of the `watched` ones differ.

    A slot that was assigned by itself shows in the weights after one update, before any tower has read them.
    """
    if (is_current := are_current(watched)) is not None:
        with tf.device(is_current.device):
            tf.cond(is_current, tf.no_op, lambda: refresh(variables))


def refresh_what_differs(variables: Sequence[Any]) -> tf.Operation | None:
    """As `refresh`, but if all copies are still current, only scalars travel."""
    watched = {id(item): item for item in variables if can_be_watched(item) and backend_variable(item).shape.rank}
    refresh_if_assigned(list(watched.values()), list(watched.values()))
    return refresh([item for item in variables if id(item) not in watched])


def _are_equal(variables: Sequence[Any], home: str, devices: Sequence[str]) -> tf.Tensor:
    values = list(map(VariableValue, variables))
    buckets = make_buckets(list(map(item_of, values)), pack_large=True)
    own = _fingerprint(buckets, {value: backend_variable(value.variable) for value in values}, home)
    others = [_fingerprint(buckets, {v: copy_on(v.variable, device) for v in values}, device) for device in devices]
    with tf.device(host_of(home)):
        return tf.reduce_all(tf.equal(others, own))


def _fingerprint(buckets: Sequence[Bucket], variables: Values, device: str) -> tf.Tensor:
    """The bits are laid out as a table, of which only the sums of the rows and of the columns are mixed."""
    with tf.device(device):
        sums: list[tf.Tensor] = []
        for bucket in buckets:
            with tf.control_dependencies(sums[-2:]):  # One bucket's words are held at a time.
                table = _table([variables[value].read_value() for value in bucket.values])
                sums += [tf.reduce_sum(table, 0), tf.reduce_sum(table, 1)]
        words = tf.concat(sums, 0)
        words = (words + tf.range(words.shape[0], dtype=tf.int64) * _ODD) * _ODD
        return tf.reduce_sum(tf.bitwise.bitwise_xor(words, tf.bitwise.right_shift(words, 29)) * words)


def _table(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    dtype, count = tensors[0].dtype, sum(tensor.shape.num_elements() for tensor in tensors)
    per_word = 8 // dtype.size
    padding = tf.zeros([-count % (per_word * _COLUMNS)], dtype)
    flat = tf.concat([*(tf.reshape(tensor, [-1]) for tensor in tensors), padding], 0)
    return tf.bitcast(tf.reshape(flat, [-1, _COLUMNS, *[per_word] * (per_word > 1)]), tf.int64)
