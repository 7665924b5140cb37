"""All-reduce by NCCL, as TensorFlow's `CollectiveReduceV2` on the towers' own GPUs, in one process or in several."""

import dataclasses
import functools
import itertools
import threading
import zlib
from collections.abc import Iterator, Sequence

import tensorflow as tf

from towers.cluster.collectives import instance_key, summed
from towers.cluster.joining import worker_index
from towers.compat.tensorflow.variables import hidden_variable
from towers.devices.names import canonical, parse_device
from towers.errors import TowersError

IMPLEMENTATION = "nccl"
"""On devices that are not GPUs, TensorFlow takes its own ring instead."""
ONE_CALL = threading.RLock()
"""Two threads could start their collectives in opposite orders on two GPUs, and wait for each other for ever."""
_groups = itertools.count()


@dataclasses.dataclass(frozen=True, eq=False)
class NcclGroup:
    """One step's all-reduce group: these local `devices`, in each of `worker_count` processes.

    All devices must start their collectives in one order. So each has a variable among the `ordering_tokens`, which a
    collective counts as writing. That orders the steps within one graph; threads must take turns by `ONE_CALL`.
    A collective is matched with those of the same name and size, in the group of the same `key`.
    """

    devices: Sequence[str]
    worker_count: int
    key: int
    ordering_tokens: Sequence[tf.Variable]
    names: Iterator[str]

    @classmethod
    def of(cls, devices: Sequence[str], worker_count: int) -> "NcclGroup":
        """One task resolves all groups of a cluster. Workers may name other GPUs, and each has its own local groups."""
        require_nccl(devices)
        members = (worker_count, len(devices)) if worker_count > 1 else (worker_index(), *map(canonical, devices))
        token = _shared_token if tf.compat.v1.executing_eagerly_outside_functions() else _new_token
        prefix = next(_groups) if worker_count == 1 else "step"  # Workers may build their steps in different orders.
        names = (f"{prefix}/{number}" for number in itertools.count())
        key = zlib.crc32(repr(members).encode()) >> 1
        return cls(devices, worker_count, key, [token(canonical(device)) for device in devices], names)

    def all_reduce(self, name: str, value: tf.Tensor, ordering_token: tf.Variable | None = None) -> tf.Tensor:
        """The current device's op. XLA can compile it without a token, and the caller must then order it."""
        group = {
            "group_size": self.worker_count * len(self.devices),
            "group_key": self.key,
            "ordering_token": [] if ordering_token is None else [ordering_token.handle],
            "communication_hint": IMPLEMENTATION,
        }

        def reduce(flat: tf.Tensor) -> tf.Tensor:
            key = instance_key(name, flat)
            return tf.raw_ops.CollectiveReduceV2(input=flat, instance_key=key, merge_op="Add", final_op="Id", **group)

        return summed(value, reduce)

    def ordering_point(self, tower: int, *after: tf.Tensor | tf.Operation) -> tf.Tensor:
        """A tensor that comes `after` these, and after the tower's earlier collectives. Its later ones wait for it."""
        with tf.device(self.devices[tower]):
            with tf.control_dependencies(after):
                written = tf.raw_ops.AssignVariableOp(resource=self.ordering_tokens[tower].handle, value=0.0)
            with tf.control_dependencies([written]):
                return tf.identity(0.0)


def require_nccl(devices: Sequence[str]) -> None:
    names, gpus = [parse_device(device) for device in devices], tf.config.list_physical_devices("GPU")
    if not (
        len(set(names)) == len(names)
        and all(name.kind == "GPU" and name.job in (None, "localhost") for name in names)
        and not any(len(tf.config.get_logical_device_configuration(gpu) or ()) > 1 for gpu in gpus)
        and (tf.test.is_built_with_cuda() or not gpus)
    ):
        raise TowersError(
            "all_reduce='nccl' needs each tower on a physical NVIDIA GPU of its own, in this process, but the towers "
            f"are on {', '.join(devices)}. Use all_reduce='copies'."
        )


def _new_token(device: str) -> tf.Variable:
    return hidden_variable(lambda: tf.constant(0.0), "nccl_order", device)


_shared_token = functools.cache(_new_token)
