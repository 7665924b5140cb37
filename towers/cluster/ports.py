"""Restricts a task's port to one interface. Needs no TensorFlow.

TensorFlow's server listens on every interface whatever host it is given, and runs code for whoever connects. So its
sockets are found through /proc, and bound to the interface with SO_BINDTODEVICE, which needs no privilege.
"""

import contextlib
import ctypes
import os
import socket
import struct
from collections.abc import Iterator
from pathlib import Path

from towers.cluster.interfaces import LOOPBACK, WAY_OUT
from towers.cluster.layout import Task
from towers.errors import TowersError

_SHARE_PORT = "TF_GRPC_REUSE_PORT"
_SO_ATTACH_REUSEPORT_CBPF, _SYS_PIDFD_GETFD = 51, 438
_CHOOSE_FIRST_SOCKET = struct.pack("HBBI", 0x06, 0, 0, 0)  # A whole BPF program: return 0.
_LISTENING = "0A"


def require_free_port(task: Task) -> None:
    """TensorFlow's own error for a port in use does not name the port or the cause."""
    with _naming_the_port(task):
        _bound(socket.AF_INET, "", task.endpoint[1]).close()


@contextlib.contextmanager
def restricted(task: Task, interface: str | None) -> Iterator[None]:
    """For the block that starts the task's server, which no connection from another interface ever reaches.

    The server takes requests before the block ends. Until then it shares its port with sockets of ours, which the
    kernel is told to give every connection, and which never answer.
    """
    if interface is None:
        yield
        return
    with contextlib.ExitStack() as stack:
        with _naming_the_port(task), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as claim:
            claim.bind(_claim_name(task))
            families = [socket.AF_INET, *[socket.AF_INET6] * Path("/proc/self/net/tcp6").exists()]
            blockers = [stack.enter_context(_bound(family, "", task.endpoint[1])) for family in families]
            claim.detach()  # It is held until the process ends.
        try:
            with socket.socket() as trial:
                _bind_to(trial, interface)
            for blocker in blockers:
                _take_all_connections(blocker)
            ours = _listeners(task)
        except OSError as error:
            raise TowersError(
                f"Cannot restrict the port of {task} to {interface}: {error.strerror}. That needs Linux 5.7 or "
                f"later, or CAP_NET_RAW. {WAY_OUT}"
            ) from None
        stack.enter_context(_environment(_SHARE_PORT, "true"))
        try:
            yield
        finally:  # A start that fails may leave its server behind.
            servers = _descriptors(os.getpid(), _listeners(task) - ours)
            for descriptor in servers.values():
                with socket.socket(fileno=os.dup(descriptor)) as listener:
                    _bind_to(listener, interface)
        if not servers:
            raise TowersError(f"Cannot restrict the port of {task}: TensorFlow's socket was not found. {WAY_OUT}")


def restrict_from_outside(task: Task, session: int) -> bool:
    """For a launched program that starts a server of its own. Returns False while nothing listens on the task's port.

    `session` is the process session in which the program runs.
    """
    if not _is_taken(task):
        return False
    if _is_claimed(task):
        return True
    open_ones = _listeners(task)
    try:
        for process in _processes_in(session):
            for inode, descriptor in _descriptors(process, open_ones).items():
                with _borrowed(process, descriptor) as listener:
                    if not listener.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16):
                        _bind_to(listener, LOOPBACK)
                open_ones.remove(inode)
        cause = "the process that has it was not found"
    except OSError as error:
        cause = str(error.strerror)
    if open_ones & _listeners(task):
        raise TowersError(
            f"{task} listens on every interface, and the launcher cannot restrict it ({cause}). Call "
            f"towers.join_cluster() in the program, or listen on 127.0.0.1. {WAY_OUT}"
        )
    return True


def _claim_name(task: Task) -> str:
    """A Unix socket of this name tells the launcher that the task restricts its port, and keeps other jobs off it."""
    return f"\0towers-port-{task.endpoint[1]}"


def _is_claimed(task: Task) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(_claim_name(task)) == 0


def _is_taken(task: Task) -> bool:
    """Whether something listens on the port. Far cheaper than `_listeners`, which walks the table of connections."""
    try:
        _bound(socket.AF_INET, *task.endpoint).close()
    except OSError:
        return True
    return False


@contextlib.contextmanager
def _naming_the_port(task: Task) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TowersError(
            f"Cannot start {task}: port {task.endpoint[1]} cannot be opened ({error.strerror}). End the process that "
            "has it, or choose another port in TF_CONFIG (under Slurm, with TOWERS_PORT)."
        ) from None


def _bound(family: socket.AddressFamily, host: str, port: int) -> socket.socket:
    """Fails if a socket listens on the port."""
    with contextlib.ExitStack() as stack:
        made = stack.enter_context(socket.socket(family))
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if family == socket.AF_INET6:
            made.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)  # As gRPC's is, or they would not be a group.
        made.bind((host, port))
        stack.pop_all()
    return made


def _take_all_connections(first: socket.socket) -> None:
    """Starts a group of sockets that share a port, in which later ones get nothing while this one is open."""
    first.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    first.listen()
    program = ctypes.create_string_buffer(_CHOOSE_FIRST_SOCKET)
    first.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, struct.pack("HP", 1, ctypes.addressof(program)))


def _bind_to(listener: socket.socket, interface: str) -> None:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, os.fsencode(interface))


@contextlib.contextmanager
def _environment(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


def _listeners(task: Task) -> set[int]:
    """The inodes of the sockets that listen on the task's port at the wildcard address."""
    tables = [Path("/proc/self/net/tcp"), *Path("/proc/self/net").glob("tcp6")]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    wildcard = f":{task.endpoint[1]:04X}"
    return {int(row[9]) for row in rows if row[3] == _LISTENING and row[1].lstrip("0") == wildcard}


def _descriptors(process: int, inodes: set[int]) -> dict[int, int]:
    """The process's descriptor for each of these sockets that it has."""
    wanted, found = {f"socket:[{inode}]": inode for inode in inodes}, {}
    for link in Path(f"/proc/{process}/fd").glob("*"):
        with contextlib.suppress(FileNotFoundError):  # It was closed meanwhile.
            if (target := str(link.readlink())) in wanted:
                found[wanted[target]] = int(link.name)
    return found


def _processes_in(session: int) -> list[int]:
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(ProcessLookupError):  # It ended meanwhile.
            if os.getsid(int(folder.name)) == session:
                found.append(int(folder.name))
    return found


def _borrowed(process: int, descriptor: int) -> socket.socket:
    """Another process's socket. It takes the permission to debug that process, which a container may withhold."""
    handle = os.pidfd_open(process)
    try:
        copy = ctypes.CDLL(None, use_errno=True).syscall(_SYS_PIDFD_GETFD, handle, descriptor, 0)
    finally:
        os.close(handle)
    if copy < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return socket.socket(fileno=copy)
