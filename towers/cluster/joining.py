"""`join_cluster`, and what this process has joined."""

import atexit
import contextlib
import contextvars
import dataclasses
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from towers.cluster.driving import Driver, serve_devices
from towers.cluster.interfaces import with_interface
from towers.cluster.layout import ClusterLayout, read_layout
from towers.cluster.node_gpus import hide_other_tasks_gpus
from towers.cluster.ports import require_free_port
from towers.cluster.workers import Workers
from towers.compat.tensorflow.runtime import has_started
from towers.compat.tensorflow.servers import before_start
from towers.core.splitting import as_input, has_batch_dimension
from towers.devices import configure
from towers.errors import TowersError

DEFAULT_TIMEOUT_S = 300.0
_log = logging.getLogger("towers")
_is_alone = contextvars.ContextVar("is_alone", default=False)


@dataclasses.dataclass(frozen=True)
class Cluster:
    """This process is number `index` of the `count` that each bring a share of every batch."""

    index: int = 0
    count: int = 1
    is_chief: bool = True

    def batches(self, own: Iterable[Any]) -> Iterator[Any]:
        """This worker's batches, and then empty ones for as long as another worker has any."""
        workers, remaining, latest = current_workers(), iter(own), None
        if workers is None:
            yield from remaining
            return
        while True:
            batch = next(remaining, None)
            latest = latest if batch is None else batch
            has_batch, had_one = workers.poll(batch is not None, latest is not None).T
            if not has_batch.any():
                return
            if not had_one.all():
                workers.require_a_batch(latest is not None)
            yield without_examples(latest) if batch is None else batch

    def alone(self) -> contextlib.AbstractContextManager[None]:
        """Inside the block, this worker's calls leave out the others, as when only the chief evaluates."""
        return alone()


@dataclasses.dataclass
class _Membership:
    layout: ClusterLayout | None = None
    role: Workers | Driver | None = None


_joined = _Membership()


def join_cluster(*, timeout_s: float = DEFAULT_TIMEOUT_S) -> Cluster:
    """Joins the job that `TF_CONFIG` or Slurm describes. Call it before TensorFlow runs its first op.

    From then on, `function`, `parallelize` and `tower_fn` share each batch with the other workers, and give the global
    batch's result. In a job with `ps` tasks only the chief goes on with the program: the others serve it, and exit
    when it does. Without a job, or with a job of one task, nothing changes and no port is opened.

    Args:
        timeout_s: How long to wait for a task that does not start, does not answer, or does not make its call.
    """
    if not isinstance(timeout_s, int | float) or not 0 < timeout_s < math.inf:
        raise TowersError(f"timeout_s must be a number of seconds above 0, not {timeout_s!r}.")
    return join(_joined.layout or read_layout(), timeout_s)


def join(layout: ClusterLayout | None, timeout: float, wants_to_stop: Callable[[], bool] = lambda: False) -> Cluster:
    """`join_cluster` for a given layout. A task that only serves its devices tells the chief if it `wants_to_stop`."""
    if layout is None:
        return Cluster()
    if _joined.layout is None:
        if has_started():
            raise TowersError(
                "Cannot join the cluster: TensorFlow has already started. Call towers.join_cluster() before any "
                "tensor, variable or model is made."
            )
        require_free_port(layout.own)
        hide_other_tasks_gpus(layout)
        _joined.layout = layout
        before_start(lambda: _start(layout, timeout, wants_to_stop))
        if configure.is_configured() or layout.own.job == "ps":  # Otherwise configure_devices may still follow.
            tf.config.list_logical_devices()
    if layout.servers:
        return Cluster(is_chief=layout.is_chief)
    return Cluster(layout.tasks.index(layout.own), len(layout.tasks), layout.is_chief)


def _start(layout: ClusterLayout, timeout: float, wants_to_stop: Callable[[], bool]) -> None:
    layout = with_interface(layout, timeout, wants_to_stop)
    _announce(layout)
    if layout.interface:  # NCCL opens ports of its own, on the first interface that it finds.
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={layout.interface}")
    if not layout.servers:
        _joined.role = Workers.start(layout, timeout, wants_to_stop)
        atexit.register(_joined.role.watch.end)
    elif layout.is_chief:
        _joined.role = Driver.start(layout, timeout, wants_to_stop)
    else:
        serve_devices(layout, timeout, wants_to_stop)


def _announce(layout: ClusterLayout) -> None:
    message = (
        "This is %s, one of %d tasks. It listens on %s, without authentication: whoever reaches that port can run "
        "code here."
    )
    _log.warning(message, layout.own, len(layout.tasks), layout.interface or "every interface")


def _role() -> Workers | Driver | None:
    if _joined.layout and not _joined.role:
        tf.config.list_logical_devices()  # Starts the runtime.
        if not _joined.role:
            raise TowersError("This process could not join its cluster, and cannot try again. Start the job anew.")
    return _joined.role


def current_workers() -> Workers | None:
    """The synchronous workers that this process is one of."""
    return role if isinstance(role := _role(), Workers) and not _is_alone.get() else None


def worker_index() -> int:
    """This worker's number, also inside `alone`. It is 0 in any other process."""
    return _joined.role.index if isinstance(_joined.role, Workers) else 0


def current_driver() -> Driver | None:
    """Set on the chief of a job with parameter servers."""
    return role if isinstance(role := _role(), Driver) else None


def spread(devices: Sequence[str]) -> list[str]:
    """The towers that this process builds, given one worker's devices."""
    return driver.spread(devices) if (driver := current_driver()) else list(devices)


def waiting() -> contextlib.AbstractContextManager[None]:
    """Wraps a call that may need other tasks. If it fails because one is lost, the error names that task."""
    return _joined.role.watch.waiting() if _joined.role else contextlib.nullcontext()


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Calls inside the block leave out the other workers."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


def has_workers() -> bool:
    """Whether this process is one of several workers, even while it is `alone`."""
    return isinstance(_role(), Workers)


def without_examples(batch: Any) -> Any:
    """An empty batch with the same structure, dtypes and other dimensions."""
    return tf.nest.map_structure(_leaf_without_examples, batch)


def _leaf_without_examples(leaf: Any) -> Any:
    if isinstance(tensor := as_input(leaf), tf.SparseTensor):
        return tf.sparse.slice(tensor, tf.zeros_like(tensor.dense_shape), tf.concat([[0], tensor.dense_shape[1:]], 0))
    return leaf[:0] if isinstance(tensor, tf.RaggedTensor) or has_batch_dimension(tensor) else leaf
