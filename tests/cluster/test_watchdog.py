"""The watchdog, against stand-ins for servers on loopback."""

import contextlib
import queue
import socketserver
import threading
import time

import pytest

from towers.cluster.layout import ClusterLayout, Task
from towers.cluster.watchdog import Watchdog

TIMEOUT_S = 4


class Answering(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.recv(4096)
        self.request.sendall(b"settings")


@pytest.fixture
def watched():
    """A watchdog for two peers, their servers, and the failures that it reports."""
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socketserver.TCPServer(("127.0.0.1", 0), Answering)) for _ in range(3)]
        for server in servers:
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            stack.callback(server.shutdown)
        tasks = tuple(Task("worker", n, f"127.0.0.1:{server.server_address[1]}") for n, server in enumerate(servers))
        failures = queue.Queue()
        watch = Watchdog(ClusterLayout(tasks, tasks[0]), TIMEOUT_S, failures.put)
        stack.callback(watch.end)
        yield watch, servers, tasks, failures


def test_a_frozen_task_is_named_although_its_port_is_open(watched):
    _, servers, tasks, failures = watched
    servers[2].shutdown()
    assert failures.get(timeout=5 * TIMEOUT_S).startswith(f"{tasks[2]} has stopped answering")


def test_a_task_that_has_ended_is_named(watched):
    _, servers, tasks, failures = watched
    servers[1].shutdown()
    servers[1].server_close()
    assert failures.get(timeout=5 * TIMEOUT_S).startswith(f"{tasks[1]} has ended")


def test_only_a_call_that_waits_in_vain_is_given_up(watched):
    watch, _, tasks, failures = watched
    time.sleep(TIMEOUT_S)
    assert failures.empty()
    with watch.waiting():
        assert failures.get(timeout=10 * TIMEOUT_S).startswith(f"Gave up waiting for {tasks[1]}, {tasks[2]}")
