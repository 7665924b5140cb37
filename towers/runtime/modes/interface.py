"""What a variable mode does. No code outside this folder reads or writes a variable of the model's in a step.

To add a mode, put its class in a file of its name here, and the name among the choices in `options.py`.
"""

import abc
import dataclasses
import importlib
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import tensorflow as tf

from towers.compiler.ir.nodes import Values
from towers.compiler.scheduling.buckets import Bucket
from towers.compiler.scheduling.global_ops import Mirrored, Work
from towers.compiler.scheduling.tower_program import Layout
from towers.core.options import StepOptions
from towers.runtime.modes.update import Update


class OtherWorkers(Protocol):
    def sum(self, buckets: Sequence[Bucket], own: Mapping[str, tf.Tensor]) -> Values: ...

    def join(self, own: Mapping[str, tf.Tensor]) -> Values: ...


class Courier(Protocol):
    """Does the work of a run of relays, in their order."""

    def pass_on(self, made: Sequence[tf.Tensor]) -> None:
        """The towers have come to the next relay, and have `made` these since the last."""

    def sum(self, parts: Mapping[int, tf.Tensor], devices: Sequence[str], home: str) -> tf.Tensor:
        """`parts` are given by the index of their tower."""

    def fetch(self, values: Sequence[tf.Tensor], homes: Sequence[str], devices: Sequence[str]) -> list[list[tf.Tensor]]:
        """The values on each of the devices."""


class Reduced(NamedTuple):
    """The whole batch's `totals` and joined outputs, and its `gradients`. `kept` is the mode's own, for its update."""

    totals: Values
    gradients: Values
    kept: Any


@dataclasses.dataclass(eq=False)
class VariableMode(abc.ABC):
    """The variables of one step. Its methods add ops to the current graph, and are called in the order below.

    A step of `tower_fn` has an `update`, and ends with `write` and `apply`. One of `function` has what may be
    `mirrored`, and ends each of its rounds with `run`. Of the variables `read_by_towers`, the step never writes the
    `frozen`. Unless the caller `calls_sync` after an assignment, the mode must notice one by itself.
    """

    devices: Sequence[str]
    options: StepOptions
    read_by_towers: Sequence[Any]
    frozen: Sequence[Any]
    calls_sync: bool
    update: Update | None = None
    mirrored: Mirrored | None = None

    has_copies: ClassVar[bool] = False
    """Whether towers keep weights and slots between steps, and so see an `assign` only after `sync`."""
    streams: ClassVar[bool] = False
    """Whether `read` leaves large values at home, for a `courier` to fetch."""

    @property
    def copied(self) -> list[Any]:
        """The variables of which this step's towers keep copies."""
        return []

    @staticmethod
    @abc.abstractmethod
    def home(options: StepOptions, devices: Sequence[str]) -> str | list[str]:
        """Where new variables go."""

    @staticmethod
    @abc.abstractmethod
    def sync(variables: Sequence[Any]) -> tf.Operation | None:
        """Makes the towers see what was assigned to these variables. In a graph, returns the op that does."""

    @staticmethod
    @abc.abstractmethod
    def follow(variables: Sequence[Any]) -> None:
        """Call it after ops that are no step's have written these variables."""

    @abc.abstractmethod
    def read(self, layout: Layout) -> list[Values]:
        """For each tower, `variable/N` for every variable, and `value/N` for those in the layout's `reads`."""

    def courier(self) -> Courier | None:
        """A new one, for a graph or a loop's body, if the mode `streams`."""
        return None

    @abc.abstractmethod
    def reduce(self, layout: Layout, towers: Mapping[int, Values], others: OtherWorkers | None) -> Reduced:
        """Merges the results of the towers that had work, which are given by their index.

        A sum that a courier has made is among the first tower's results alone.
        """

    @abc.abstractmethod
    def write(self, variable: Any, value: tf.Tensor, *, add: bool, only_if: tf.Tensor | None) -> None:
        """Assigns, or adds, what the towers' forward passes wrote."""

    @abc.abstractmethod
    def apply(self, skipped: tf.Tensor, factor: tf.Tensor, gradients: Values, kept: Any) -> tf.Tensor:
        """Makes the update from the gradients times `factor`, unless it is `skipped`. Returns whether it was."""

    @abc.abstractmethod
    def run(self, work: Work, values: Values, kept: Any) -> None:
        """Runs whole nodes, and adds their results to `values`. `kept` has the mode's own, from all rounds so far."""


def mode_of(options: StepOptions, devices: Sequence[str]) -> type[VariableMode]:
    name = options.mode_on(devices)
    return getattr(importlib.import_module(f"{__package__}.{name}"), name.title())


def variable_home(options: StepOptions, devices: Sequence[str]) -> str | list[str]:
    return mode_of(options, devices).home(options, devices)
