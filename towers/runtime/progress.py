"""Says that a slow first step has not hung."""

import itertools
import threading
from collections.abc import Callable
from typing import Any

from absl import logging

_SECONDS = 30
_STILL_COMPILING = "The step's first call has run for %d s. XLA compiles during it, once for each shape of the batch."


def with_progress(function: Callable[..., Any], is_compiled: bool) -> Callable[..., Any]:
    """Has the first call of a function log a line every `_SECONDS`. XLA compiles inside it, and reports nothing."""
    done = threading.Event()

    def call(*args: Any) -> Any:
        if done.is_set():
            return function(*args)
        threading.Thread(target=_report_until, args=[done], daemon=True).start()
        try:
            return function(*args)
        finally:
            done.set()

    return call if is_compiled else function


def _report_until(done: threading.Event) -> None:
    for seconds in itertools.count(_SECONDS, _SECONDS):
        if done.wait(_SECONDS):
            return
        logging.warning(_STILL_COMPILING, seconds)
