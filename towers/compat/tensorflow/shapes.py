"""Notices code that reads an open length from a static shape, and gets `None` where it would have had a number."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from towers.compat import hooks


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

    def every(read: Any, shape: tf.TensorShape) -> Any:
        note(not shape.is_fully_defined())
        return read(shape)

    with (
        hooks.hooked(tf.TensorShape, "__getitem__", one),
        hooks.hooked(tf.TensorShape, "__iter__", every),
        hooks.hooked(tf.TensorShape, "as_list", every),
    ):
        yield files
