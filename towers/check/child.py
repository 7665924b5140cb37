"""Calls functions in another process, so that a crash or a hang there costs one result. Needs no TensorFlow."""

import contextlib
import faulthandler
import math
import multiprocessing
import os
import pkgutil
import signal
import tempfile
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_GRACE_S = 10
_LOG_LINES = 30


class ChildError(Exception):
    """`status` is `failed`, `crashed` or `hung`."""

    def __init__(self, status: str, detail: str) -> None:
        super().__init__(detail)
        self.status = status


class Child:
    """A process that starts with the first call. After a failure the next call gets a new one: CUDA's errors stick."""

    def __init__(self, timeout_s: float, verbose: bool = False) -> None:
        self._timeout_s, self._verbose = timeout_s, verbose
        self._running: contextlib.ExitStack | None = None

    def call(self, target: str, **arguments: Any) -> Any:
        """What the function `MODULE:NAME` returns. Its import counts towards the time limit."""
        if self._running is None:
            self._start()
        try:
            self._pipe.send((target, arguments))
            status, answer = self._pipe.recv() if self._pipe.poll(self._timeout_s) else ("hung", None)
        except (EOFError, OSError):
            self._process.join(_GRACE_S)
            status, answer = "crashed", f"{_describe_exit(self._process.exitcode)}\n{self._log_excerpt()}"
        if status == "ok":
            return answer
        self.close()
        raise ChildError(status, answer or f"No answer in {self._timeout_s:g} s. If it is only slow, raise --timeout.")

    def close(self) -> None:
        if self._running is not None:
            self._running.close()
            self._running = None

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        with contextlib.ExitStack() as stack:
            self._log = Path(stack.enter_context(tempfile.TemporaryDirectory()), "log")
            self._log.touch()
            self._pipe, child_end = context.Pipe()
            stack.enter_context(self._pipe)
            arguments = child_end, self._log, self._verbose, self._timeout_s
            self._process = context.Process(target=_serve, args=arguments, daemon=True)
            with child_end:
                self._process.start()
            stack.callback(self._process.join, _GRACE_S)  # One that is stuck in the driver may never end.
            stack.callback(self._process.kill)
            self._running = stack.pop_all()

    def _log_excerpt(self) -> str:
        """The end of the log, or the lines around the start of Python's own report of the crash."""
        before, mark, stack = self._log.read_text(errors="replace").partition("Fatal Python error")
        return "\n".join(before.splitlines()[-_LOG_LINES // 3 :] + (mark + stack).splitlines()[:_LOG_LINES])


def _describe_exit(code: int | None) -> str:
    if code is not None and code < 0:
        return f"The process was ended by signal {-code} ({signal.strsignal(-code)})."
    return f"The process ended with status {code}."


def _serve(pipe: Connection, log: Path, verbose: bool, timeout_s: float) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    tempfile.tempdir = str(log.parent)  # This process is killed, so AutoGraph cannot remove its own files.
    if not verbose:
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    os.dup2(2, 1)  # The parent's stdout is for the report.
    faulthandler.enable(all_threads=False)
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            target, arguments = pipe.recv()
            signal.alarm(math.ceil(timeout_s) + _GRACE_S)  # Frees the GPUs, should the parent have been killed.
            try:
                answer = "ok", pkgutil.resolve_name(target)(**arguments)
            except Exception as error:
                answer = "failed", "".join(traceback.format_exception(error, limit=-4, chain=False))
            signal.alarm(0)
            pipe.send(answer)
