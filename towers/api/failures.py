"""Reports a failure of towers' own code as towers' fault, with the user's line that it was working on."""

import contextlib
import traceback
from collections.abc import Iterator
from types import FrameType

import tensorflow as tf

from towers.compat import optimizers
from towers.compiler.ir.lines import is_towers_file, is_users_file, line_of
from towers.compiler.ir.nodes import Node
from towers.errors import InternalError, TowersError


@contextlib.contextmanager
def blaming_towers() -> Iterator[None]:
    """For the work after the user's function has been traced. An optimizer's or a kernel's errors pass."""
    try:
        yield
    except (TowersError, tf.errors.OpError):
        raise
    except Exception as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        files = [frame.f_code.co_filename for frame in frames]
        if optimizers.__file__ in files and not is_towers_file(files[-1]):
            raise
        own = [entry for entry in traceback.extract_tb(error.__traceback__) if is_towers_file(entry.filename)][-1]
        raise InternalError(
            f"towers failed on {_users_code(frames)}. This is towers' fault, not your code's: please report it. "
            f"The failure was {error!r}, at {own.filename}:{own.lineno}."
        ) from error


def _users_code(frames: list[FrameType]) -> str:
    """The op that the innermost of the frames had in hand, or else the call."""
    nodes = (value for frame in reversed(frames) for value in frame.f_locals.values() if isinstance(value, Node))
    for node in nodes:
        file, line = line_of(node)
        if line:
            return f"the {node.type} at {file}:{line}"
    callers = (
        f"{entry.filename}:{entry.lineno}" for entry in traceback.extract_stack() if is_users_file(entry.filename)
    )
    return f"the step that is called at {['<unknown>', *callers][-1]}"
