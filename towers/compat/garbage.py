"""Keeps Python's garbage collector from taking a tenth of the time to build a step."""

import contextlib
import gc
from collections.abc import Iterator

_ALLOCATIONS = 100_000


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """Tracing makes millions of objects that stay alive. By default the collector looks after every 700."""
    first, *others = gc.get_threshold()
    if not 0 < first < _ALLOCATIONS:  # It is off, or the program or another thread has raised it.
        yield
        return
    gc.set_threshold(_ALLOCATIONS, *others)
    try:
        yield
    finally:
        gc.set_threshold(first, *others)
