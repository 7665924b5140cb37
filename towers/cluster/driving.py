"""A job with parameter servers: the chief runs the program, and every other task only serves its devices."""

import atexit
import dataclasses
import sys
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

import tensorflow as tf

from towers.cluster.interfaces import with_shared_hosts_resolved
from towers.cluster.layout import ClusterLayout, Task
from towers.cluster.pings import wait_for
from towers.cluster.ports import restricted
from towers.cluster.watchdog import Watchdog, exit_now
from towers.compat.tensorflow import servers
from towers.devices.names import parse_device
from towers.errors import TowersError

_POLL_S = 0.1
_UNSET, _STATUS, _STOP = -1, "status", "stop"


@dataclasses.dataclass(eq=False)
class Driver:
    """The chief's side of the job. The other tasks exit with `status` once the chief has ended."""

    layout: ClusterLayout
    watch: Watchdog
    status: int | None = None

    @classmethod
    def start(cls, layout: ClusterLayout, timeout: float, wants_to_stop: Callable[[], bool]) -> "Driver":
        wait_for(layout.peers, timeout, wants_to_stop)
        # Nothing can cancel an op on a lost task, and the variables on it are lost too.
        driver = cls(layout, Watchdog(layout, timeout, lambda failure: exit_now(1, failure)))
        jobs = with_shared_hosts_resolved(layout, timeout).jobs  # The other tasks reach each other by the chief's list.
        with driver.watch.waiting(), restricted(layout.own, layout.interface):
            servers.connect(jobs, layout.own.job, layout.own.index)
        atexit.register(driver._release)
        return driver

    @property
    def variable_devices(self) -> list[str]:
        return [f"/job:ps/task:{task.index}/device:CPU:0" for task in self.layout.servers]

    def spread(self, devices: Sequence[str]) -> list[str]:
        """These devices on every worker. A list that names tasks itself is left as it is."""
        names = [parse_device(device) for device in devices]
        if not any(name.job for name in names):
            names = [name.over(parse_device(task.device)) for task in self.layout.workers for name in names]
        self.require(list(map(str, names)))
        return list(map(str, names))

    def require(self, devices: Sequence[str]) -> None:
        present = [parse_device(device) for device in tf.config.list_logical_devices()]
        for name in map(parse_device, devices):
            if not any(map(name.matches, present)):
                jobs = " and ".join(f"{len(addresses)} {job}" for job, addresses in self.layout.jobs.items())
                raise TowersError(
                    f"There is no {name} in this cluster of {jobs} tasks. Number tasks from 0, and give every "
                    "worker the same devices."
                )

    def is_asked_to_stop(self) -> bool:
        """Whether a signal has come to another task."""
        with self.watch.waiting():
            return any(_read(task, _STOP).numpy() != _UNSET for task in self.layout.peers)

    def _release(self) -> None:
        status = int(hasattr(sys, "last_value")) if self.status is None else self.status
        try:
            for task in self.layout.peers if not self.watch.failure else ():
                _write(task, _STATUS, status)
                _read(task, _STATUS).numpy()  # Remote ops are queued, and only a read waits for them.
        finally:
            if self.watch.failure:
                exit_now(1)


def serve_devices(layout: ClusterLayout, timeout: float, wants_to_stop: Callable[[], bool]) -> NoReturn:
    """Serves until the chief has ended, and ends the process with the chief's status."""
    own, chief = layout.own, layout.tasks[0]
    with restricted(own, layout.interface):
        server = tf.distribute.Server(servers.server_def(layout.jobs, own.job, own.index))
    with tf.Graph().as_default():
        status, ask_to_stop = _read(own, _STATUS), _write(own, _STOP, 1)
        session = tf.compat.v1.Session(server.target, config=tf.compat.v1.ConfigProto(device_filters=[own.device]))
    wait_for(layout.peers, timeout, wants_to_stop)
    faults: list[str] = []
    watch = Watchdog(layout, timeout, faults.append)
    while not (faults or (watch.has_gone(chief) and session.run(status) != _UNSET)):
        time.sleep(_POLL_S)
        if wants_to_stop():
            session.run(ask_to_stop)
    if (code := int(session.run(status))) == _UNSET:
        exit_now(1, faults[0])
    exit_now(code, f"The chief, {chief}, has failed. See its log." if code in (1, 2) else None)


def _signal_variable(name: str) -> tf.Tensor:
    """A variable that a task and the chief share by name, and through which they signal each other."""
    return tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name=f"towers_{name}")


def _write(task: Task, name: str, value: int) -> tf.Operation | None:
    with tf.device(f"{task.device}/device:CPU:0"):
        return tf.raw_ops.AssignVariableOp(resource=_signal_variable(name), value=tf.constant(value, tf.int64))


def _read(task: Task, name: str) -> tf.Tensor:
    with tf.device(f"{task.device}/device:CPU:0"):
        handle = _signal_variable(name)
        return tf.cond(
            tf.raw_ops.VarIsInitializedOp(resource=handle),
            lambda: tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int64),
            lambda: tf.constant(_UNSET, tf.int64),
        )
