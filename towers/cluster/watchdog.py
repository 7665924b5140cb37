"""Notices a task that has died, frozen or fallen behind, so that no other waits for it for ever.

TensorFlow's own timeouts start a thread for each collective, which sleeps for the whole timeout.
"""

import contextlib
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

import tensorflow as tf

from towers.cluster.layout import ClusterLayout, Task, named
from towers.cluster.pings import Reply, ping
from towers.errors import RunFailedError

_TICK_S = 0.25
_GRACE_S = 2.0
"""A worker that has finished normally also refuses connections. The others get this long to finish its last step."""
_IDLE_LOAD = 0.1
_PINGS_PER_SECOND = 16
_PEER_FAILURE = re.compile(r"(Gave up waiting for )?/job:.*\(timeout_s is .*")
_NETWORK_ERRORS = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.FailedPreconditionError,
    tf.errors.InternalError,
    tf.errors.UnavailableError,
    tf.errors.UnknownError,
)


class Watchdog:
    """Pings every peer from a thread, and calls `interrupt` once, with the reason, when the job cannot go on.

    Time is counted in ticks, not by the clock, so that no task is blamed when a suspended job resumes.
    """

    def __init__(self, layout: ClusterLayout, timeout: float, interrupt: Callable[[str], None]) -> None:
        self.failure: str | None = None
        self._layout, self._timeout, self._interrupt = layout, timeout, interrupt
        self._patience = max(timeout - 3 * _GRACE_S, timeout * 0.6)  # Leaves time to stop within the timeout.
        self._pause = max(2 * _TICK_S, len(layout.peers) / _PINGS_PER_SECOND)
        self._silent_for = dict.fromkeys(layout.peers, 0.0)
        self._gone_for: dict[Task, float] = {}
        self._idle_for: float | None = None
        self._ended = threading.Event()
        for task in layout.peers:
            threading.Thread(target=self._ping_until_gone, args=(task,), daemon=True).start()
        threading.Thread(target=self._check_for_faults, daemon=True).start()

    def end(self) -> None:
        self._ended.set()

    def has_gone(self, task: Task) -> bool:
        return task in self._gone_for

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Wraps a call that needs the other tasks. If it fails because one is lost, the error names that task."""
        self._idle_for = 0.0
        try:
            yield
        except _NETWORK_ERRORS as error:
            self._idle_for = None
            time.sleep(self._pause + _GRACE_S)  # Lets the others, too, see which task was lost first.
            if self.failure:
                raise RunFailedError(self.failure) from None
            if found := _PEER_FAILURE.search(error.message):
                raise RunFailedError(f"Another task has stopped the job: {found[0]}") from None
            raise
        finally:
            self._idle_for = None

    def _ping_until_gone(self, task: Task) -> None:
        while not self._ended.is_set():
            reply = ping(task, self._patience / 3)
            if reply is Reply.REFUSED:
                self._gone_for[task] = 0.0
                return
            self._ended.wait(self._pause if reply is Reply.ANSWERED else _TICK_S)
            if reply is Reply.ANSWERED:
                self._silent_for[task] = 0.0

    def _check_for_faults(self) -> None:
        used = time.process_time()
        while not self._ended.wait(_TICK_S):
            for clock in (self._silent_for, self._gone_for):
                for task in list(clock):
                    clock[task] += _TICK_S
            before, used = used, time.process_time()
            if self._idle_for is not None:  # A call that computes or compiles is not waiting, however long it takes.
                self._idle_for = self._idle_for + _TICK_S if used - before < _IDLE_LOAD * _TICK_S else 0.0
            self.failure = self.failure or self._fault()
            if self.failure and not self._is_in_grace_period():
                return self._interrupt(self.failure)

    def _is_in_grace_period(self) -> bool:
        return bool(self._gone_for) and max(self._gone_for.values()) < _GRACE_S

    def _fault(self) -> str | None:
        is_stalled = (self._idle_for or 0) >= self._patience
        # Another task may give up on a frozen one first, and is then gone but not the cause.
        limit = self._patience / 2 + self._pause if self._gone_for or is_stalled else self._patience
        if silent := [task for task, seconds in self._silent_for.items() if seconds >= limit]:
            return (
                f"{named(silent)} {'have' if silent[1:] else 'has'} stopped answering (timeout_s is "
                f"{self._timeout:g}): frozen, or cut off. Check the host and its link, and start the job again."
            )
        if gone := dict(self._gone_for):
            return f"{named(gone)} has ended before the others. See its log for the cause, and start the job again."
        if is_stalled:
            return (
                f"Gave up waiting for {named(self._layout.peers)} (timeout_s is {self._timeout:g}). All tasks answer, "
                "so one is stuck in its own code or makes other calls. If it is only slow, raise timeout_s."
            )
        return None


def exit_now(status: int, failure: str | None = None) -> NoReturn:
    """For a process that cannot be unblocked, or whose runtime would wait for a lost task as it shuts down."""
    if failure:
        print(f"error: {failure}", file=sys.stderr)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)
