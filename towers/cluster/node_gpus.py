"""Shares a node's GPUs among the tasks that Slurm has started on it, as `towers launch` does for its own."""

import logging
import os
from collections.abc import Mapping

import tensorflow as tf

from towers.cluster.layout import ClusterLayout, share_of
from towers.compat.tensorflow.runtime import has_started
from towers.devices.configure import is_configured

_log = logging.getLogger("towers")


def own_gpus(layout: ClusterLayout, count: int, environ: Mapping[str, str] = os.environ) -> list[int]:
    """Which of the `count` GPUs that this task sees are for it.

    A task that Slurm has bound to some GPUs sees fewer than its step has on the node. Its CUDA_VISIBLE_DEVICES cannot
    tell: where cgroups hide the other GPUs, every task has the same one.
    """
    neighbours = [task for task in layout.tasks if task.endpoint[0] == layout.own.endpoint[0]]
    on_node = environ.get("SLURM_GPUS_ON_NODE")
    sees_all = on_node == str(count) if on_node else "CUDA_VISIBLE_DEVICES" not in environ
    if layout.source != "Slurm" or not sees_all:
        return list(range(count))
    return share_of(range(count), neighbours.index(layout.own), len(neighbours))


def hide_other_tasks_gpus(layout: ClusterLayout) -> None:
    """Leaves this task only its own GPUs. If the program has already chosen others, it warns and changes nothing."""
    if has_started():
        return
    gpus = tf.config.list_physical_devices("GPU")
    own, chosen = own_gpus(layout, len(gpus)), [gpus.index(gpu) for gpu in tf.config.get_visible_devices("GPU")]
    if set(chosen) <= set(own):
        return
    if len(chosen) == len(gpus) and not is_configured():
        tf.config.set_visible_devices([gpus[number] for number in own], "GPU")
    else:
        message = (
            "%s has chosen the GPUs %s, but its share of the node's is %s, so tasks may compete for a GPU. "
            "Call towers.join_cluster() before configure_devices(), and leave ids out."
        )
        _log.warning(message, layout.own, chosen, own)
