"""Makes this process's eager runtime a task of a cluster. The public API, a strategy, does much else besides."""

import os
from collections.abc import Callable, Mapping

import tensorflow as tf
from tensorflow.python.distribute.cluster_resolver.slurm_cluster_resolver import expand_hostlist, expand_tasks_per_node
from tensorflow.python.eager import context

__all__ = [
    "abort_collectives",
    "before_start",
    "connect",
    "expand_hostlist",
    "expand_tasks_per_node",
    "serve",
    "server_def",
]


def before_start(callback: Callable[[], None]) -> None:
    """Calls `callback` once, eagerly, when something is about to start the runtime."""
    runtime = context.context()

    def start() -> None:
        del runtime.ensure_initialized
        with context.eager_mode():
            callback()

    runtime.ensure_initialized = start


def serve(jobs: Mapping[str, list[str]], job: str, index: int, leader: str) -> None:
    """Starts the runtime with a server that takes part in collectives. It sees only its own devices.

    There is no coordination service, which blocks without a limit at the start and ends in a crash.
    """
    server = server_def(jobs, job, index)
    server.default_session_config.experimental.collective_group_leader = leader
    context.context().enable_collective_ops(server)
    context.context().ensure_initialized()


def connect(jobs: Mapping[str, list[str]], job: str, index: int) -> None:
    """Starts the runtime as the client of all other tasks, whose devices it can then use."""
    context.context().set_server_def(server_def(jobs, job, index))
    context.context().ensure_initialized()


def abort_collectives(message: str) -> None:
    """Makes the collectives that are waiting, and all later ones, fail with this message."""
    context.context().abort_collective_ops(tf.errors.UNAVAILABLE, message)


def server_def(jobs: Mapping[str, list[str]], job: str, index: int) -> tf.train.ServerDef:
    os.environ.setdefault("TF_GRPC_DEFAULT_OPTIONS", "grpc.enable_http_proxy=0")  # A host's proxy is for the web.
    return tf.train.ServerDef(
        cluster=tf.train.ClusterSpec(dict(jobs)).as_cluster_def(),
        job_name=job,
        task_index=index,
        protocol="grpc",
        default_session_config=context.context().config,
    )
