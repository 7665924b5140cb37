"""All-reduce by NCCL, as TensorFlow's `CollectiveReduceV2` on the towers' own GPUs, in one process or in several."""

import dataclasses
import functools
import itertools
import zlib
from collections.abc import Iterator, Sequence

import tensorflow as tf

from towers.cluster.collectives import instance_key, summed
from towers.compat.tensorflow.variables import hidden_variable
from towers.devices.names import canonical, parse_device
from towers.errors import TowersError

IMPLEMENTATION = "nccl"
"""On devices that are not GPUs, TensorFlow takes its own ring instead."""
_groups = itertools.count()


@dataclasses.dataclass(frozen=True, eq=False)
class NcclGroup:
    """The `devices` of so many `workers`, for the collectives of one step.

    All devices must start their collectives in one order. So each has a variable among the `lanes`, which a collective
    counts as writing, and which all steps share. A collective is matched with those of the same name and size.
    """

    devices: Sequence[str]
    workers: int
    lanes: Sequence[tf.Variable]
    names: Iterator[str]

    @classmethod
    def of(cls, devices: Sequence[str], workers: int) -> "NcclGroup":
        """Threads may run several steps at once, so each has names of its own. Workers run one at a time."""
        require_nccl(devices)
        lane = _shared_lane if tf.compat.v1.executing_eagerly_outside_functions() else _new_lane
        prefix = next(_groups) if workers == 1 else "step"
        names = (f"{prefix}/{number}" for number in itertools.count())
        return cls(devices, workers, [lane(canonical(device)) for device in devices], names)

    def all_reduce(self, name: str, value: tf.Tensor, lane: tf.Variable | None = None) -> tf.Tensor:
        """The current device's op. XLA can compile it without a `lane`, and the caller must then order it."""
        group = {
            "group_size": self.workers * len(self.devices),
            "group_key": zlib.crc32(repr((self.workers, *map(canonical, self.devices))).encode()) >> 1,
            "ordering_token": [] if lane is None else [lane.handle],
            "communication_hint": IMPLEMENTATION,
        }

        def reduce(flat: tf.Tensor) -> tf.Tensor:
            key = instance_key(name, flat)
            return tf.raw_ops.CollectiveReduceV2(input=flat, instance_key=key, merge_op="Add", final_op="Id", **group)

        return summed(value, reduce)

    def in_turn(self, tower: int, *after: tf.Tensor | tf.Operation) -> tf.Tensor:
        """A token that comes `after` these, and after the tower's earlier collectives. Its later ones wait for it."""
        with tf.device(self.devices[tower]):
            with tf.control_dependencies(after):
                written = tf.raw_ops.AssignVariableOp(resource=self.lanes[tower].handle, value=0.0)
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


def _new_lane(device: str) -> tf.Variable:
    return hidden_variable(lambda: tf.constant(0.0), "lane", device)


_shared_lane = functools.cache(_new_lane)
