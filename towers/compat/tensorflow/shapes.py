"""Notices code that reads an open length from a static shape, and gets `None` where it would have had a number."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from towers.compat import hooks

_READERS_OF_ALL_LENGTHS = (
    "__eq__",
    "__iter__",
    "as_list",
    "dims",
    "is_compatible_with",
    "is_fully_defined",
    "num_elements",
)


@contextlib.contextmanager
def watching_open_lengths(is_watched: Callable[[str], bool]) -> Iterator[list[str]]:
    """Yields a list of the watched files in which that has happened."""
    files: list[str] = []

    def note(has_open_length: bool) -> None:
        frame: Any = sys._getframe(2)
        while frame.f_code.co_filename == hooks.__file__ or "autograph" in frame.f_globals.get("__name__", ""):
            frame = frame.f_back
        if has_open_length and is_watched(frame.f_code.co_filename):
            files.append(frame.f_code.co_filename)

    def one(read: Any, shape: tf.TensorShape, key: Any) -> Any:
        note((length := read(shape, key)) is None)
        return length

    def every(read: Any, shape: tf.TensorShape, *others: Any) -> Any:
        note(shape._dims is None or None in shape._dims)
        return read(shape, *others)

    with contextlib.ExitStack() as stack:
        stack.enter_context(hooks.hooked(tf.TensorShape, "__getitem__", one))
        for name in _READERS_OF_ALL_LENGTHS:
            stack.enter_context(hooks.hooked(tf.TensorShape, name, every))
        yield files
