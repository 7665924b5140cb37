"""The barrier at which workers check that they are all making the same call.

A step, a trace and the end of an epoch all start with the same all-gather, in which each worker reports its `Activity`.
So workers that have diverged do not hang in different collectives, but fail at once with an error that says how.
"""

import enum
import zlib
from collections.abc import Sequence

import numpy as np

from towers.cluster.layout import Task

NUMBERS = 4
"""How many int32 numbers a worker can send through the barrier, besides its activity."""


class Activity(enum.IntEnum):
    """What a worker is about to do.

    A `STEP` comes with four numbers: the size of the worker's share, the global batch size if the worker knows it, and
    checksums of the program and of the data.
    """

    STEP = enum.auto()
    READING = enum.auto()
    TRACING = enum.auto()
    BEGINNING = enum.auto()
    ENDING = enum.auto()
    OTHER = enum.auto()


_DESCRIPTIONS = {
    Activity.STEP: "is making a step",
    Activity.READING: "is making a step",
    Activity.TRACING: "is tracing a step for a new kind of batch",
    Activity.BEGINNING: "is starting an epoch, an evaluation or a prediction",
    Activity.ENDING: "has come to the end of its batches",
    Activity.OTHER: "is outside any step",
}
_WITH_A_BATCH = {Activity.STEP, Activity.READING, Activity.TRACING}
_SAME_CALLS = "Make the same calls on every worker, and put one that only some make under cluster.alone()."
_SAME_BATCHES = (
    "Every worker must be given the same batches: shuffle and augment with one seed, as after "
    "keras.utils.set_random_seed(0). If each reads only its own share, say so with rows='own'."
)


def digest(facts: object) -> int:
    """A checksum of `repr(facts)` that fits in an int32, so that it can be sent through the barrier."""
    return zlib.crc32(repr(facts).encode()) >> 1


def disagreement(answers: np.ndarray, tasks: Sequence[Task]) -> str | None:
    """The error message if a worker differs from the chief. `answers` has each one's activity and numbers as a row."""
    activities = list(map(Activity, answers[:, 0]))
    for task, activity in zip(tasks, activities, strict=True):
        if activity != activities[0]:
            found = f"the chief {_DESCRIPTIONS[activities[0]]}, but {task} {_DESCRIPTIONS[activity]}"
            if {activity, activities[0]} <= _WITH_A_BATCH:
                return f"The workers' batches differ in shape: {found}. {_SAME_BATCHES}"
            if Activity.ENDING in (pair := {activity, activities[0]}) and pair & _WITH_A_BATCH:
                return f"The workers have different numbers of batches: {found}. {_SAME_BATCHES}"
            return f"The workers are not making the same call: {found}. {_SAME_CALLS}"
    return _step_disagreement(answers[:, 2:], tasks) if activities[0] == Activity.STEP else None


def _step_disagreement(numbers: np.ndarray, tasks: Sequence[Task]) -> str | None:
    size, program, data = numbers[0]
    for task, (its_size, its_program, its_data) in zip(tasks, numbers, strict=True):
        if its_size != size and min(its_size, size) > 0:
            return f"The chief's batch has {size} examples, but that of {task} has {its_size}. {_SAME_BATCHES}"
        if its_program != program:
            return (
                f"The workers are not making the same call: {task} runs another step than the chief, with other "
                f"outputs, options or towers. {_SAME_CALLS}"
            )
        if its_data != data:
            return f"The data that {task} gives to this step differs from the chief's. {_SAME_BATCHES}"
    return None
