"""Stopping on SIGTERM or Ctrl-C. Needs no TensorFlow."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from towers.errors import RESUMABLE


class Stopped(SystemExit):
    """A signal ended the run, which can be resumed. Left alone, it ends the process with status 75."""

    def __init__(self) -> None:
        super().__init__(RESUMABLE)


@contextlib.contextmanager
def stopping_at_once() -> Iterator[None]:
    """For the time before and after the steps, when there is nothing to save."""

    def stop(number: int, frame: Any) -> None:
        raise Stopped

    with _handled(stop):
        yield


@contextlib.contextmanager
def stopping_when_asked() -> Iterator[Callable[[], None]]:
    """Yields a function that raises `Stopped` once a signal has come."""

    def check() -> None:
        if has_signal():
            raise Stopped

    with noting_signals() as has_signal:
        yield check


@contextlib.contextmanager
def noting_signals() -> Iterator[Callable[[], bool]]:
    """Yields a function that says whether a signal has come. A second Ctrl-C does not wait to be asked about."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with _handled(note):
        yield lambda: bool(received)


@contextlib.contextmanager
def _handled(handler: Callable[[int, Any], None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
        yield
