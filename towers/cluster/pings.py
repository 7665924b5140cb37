"""Whether a task's server is there. Needs no TensorFlow, whose own check blocks Python while it waits."""

import concurrent.futures
import enum
import socket
import time
from collections.abc import Callable, Sequence

from towers.cluster.interfaces import SETTING
from towers.cluster.layout import Task, named
from towers.errors import RESUMABLE, RunFailedError

# The kernel accepts connections for a frozen process too, but only a live gRPC server answers HTTP/2's greeting.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_RETRY_S, _PATIENCE_S = 0.1, 2.0


class Reply(enum.Enum):
    ANSWERED = enum.auto()
    REFUSED = enum.auto()
    SILENT = enum.auto()


def ping(task: Task, seconds: float) -> Reply:
    try:
        with socket.create_connection(task.endpoint, seconds) as connection:
            connection.sendall(_GREETING)
            return Reply.ANSWERED if connection.recv(4096) else Reply.SILENT
    except ConnectionRefusedError:
        return Reply.REFUSED
    except OSError:
        return Reply.SILENT


def wait_for(tasks: Sequence[Task], timeout: float, wants_to_stop: Callable[[], bool]) -> None:
    """Returns once each task has answered."""
    deadline, missing = time.monotonic() + timeout, list(tasks)
    with concurrent.futures.ThreadPoolExecutor(64) as pool:
        while missing and (left := deadline - time.monotonic()) > 0:
            replies = list(pool.map(ping, missing, [min(left, _PATIENCE_S)] * len(missing)))
            missing = [task for task, reply in zip(missing, replies, strict=True) if reply is not Reply.ANSWERED]
            if missing and wants_to_stop():
                raise SystemExit(RESUMABLE)
            time.sleep(_RETRY_S if missing else 0)
    if missing:
        raise RunFailedError(
            f"{named(missing)} did not start within {timeout:g} s. Start every task, check that the hosts can reach "
            f"each other's ports on the interfaces that their logs name ({SETTING} sets another), or raise timeout_s."
        )
