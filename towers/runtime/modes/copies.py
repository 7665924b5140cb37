"""The towers' copies of variables. All replicated steps share them, and no checkpoint holds them.

A step's graph is fixed once it is built, and other steps may come later. So the later of two steps does the work of
keeping them in agreement: a step that writes a variable also sets the copies that exist by then, and a copy that is
made after such a step is `behind`, and is set again at the start of every step that uses it.
"""

import dataclasses
import weakref
from collections.abc import Collection, Iterable
from typing import Any

import tensorflow as tf

from towers.compat.keras.variables import backend_variable, name_of
from towers.compat.tensorflow.variables import hidden_variable


@dataclasses.dataclass(eq=False)
class Copies:
    """The copies of one variable, by device. It `has_writer` once a step that writes it has been built."""

    on: dict[str, tf.Variable] = dataclasses.field(default_factory=dict)
    behind: set[str] = dataclasses.field(default_factory=set)
    has_writer: bool = False


_copies: dict[int, Copies] = {}


def copy_on(variable: Any, device: str) -> tf.Variable:
    """The variable's copy on this device, which is made if there is none."""
    copies = _copies_of(variable := backend_variable(variable))
    if device not in copies.on:
        copies.on[device] = hidden_variable(variable.read_value, f"replica/{name_of(variable)}", device)
        if copies.has_writer:
            copies.behind.add(device)
    return copies.on[device]


def devices_with_copies(variable: Any) -> tuple[str, ...]:
    return tuple(_copies_of(variable).on)


def refresh(variables: Iterable[Any]) -> tf.Operation | None:
    """Sets every copy of these variables to the variable's own value."""
    assignments = [op for variable in variables for op in _set(variable, _copies_of(variable).on)]
    return None if tf.executing_eagerly() else tf.group(assignments)


def catch_up(variable: Any, devices: Collection[str]) -> None:
    """Sets the copies on these devices that are `behind`. A step calls it before it uses them."""
    _set(variable, [device for device in devices if device in _copies_of(variable).behind])


def pass_on(variable: Any, apart_from: Collection[str] = ()) -> None:
    """Sets the copies of a variable that a step has just written, `apart_from` those that it has written too."""
    copies = _copies_of(variable)
    copies.has_writer = True
    _set(variable, [device for device in copies.on if device not in apart_from])


def _set(variable: Any, devices: Collection[str]) -> list[tf.Operation]:
    if not devices:
        return []
    with tf.device(backend_variable(variable).device):
        value = backend_variable(variable).read_value()
    assignments = []
    for device in devices:
        with tf.device(device):
            assignments.append(_copies_of(variable).on[device].assign(value, read_value=False))
    return assignments


def _copies_of(variable: Any) -> Copies:
    own = backend_variable(variable)
    if id(own) not in _copies:
        _copies.setdefault(id(own), Copies())
        weakref.finalize(own, _copies.pop, id(own), None)
    return _copies[id(own)]
