"""A variable mode owns where variables live, how their values reach the towers, and how gradients get back.

To add a mode `name`, put a class `NameMode` in a file `name.py` here, and the name among the choices in `StepOptions`.
"""

import abc
import dataclasses
import importlib
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

import tensorflow as tf

from towers.compiler.ir.values import Values
from towers.compiler.scheduling.global_ops import GlobalOps
from towers.compiler.scheduling.replicated_update import ReplicatedUpdate
from towers.compiler.scheduling.tower_program import TowerIO
from towers.core.options import StepOptions
from towers.runtime.workers import CrossWorker


class Prefetcher(Protocol):
    """Does the work of a program's `Prefetch` nodes, in their order."""

    def advance(self, made: Sequence[tf.Tensor]) -> None:
        """The towers have come to the next prefetch, and have `made` these tensors since the last."""

    def reduce(self, operands: Mapping[int, tf.Tensor], devices: Sequence[str], home: str) -> tf.Tensor:
        """The sum, at `home`, of the `operands`, which are given by the index of their tower."""

    def fetch(self, values: Sequence[tf.Tensor], homes: Sequence[str], devices: Sequence[str]) -> list[list[tf.Tensor]]:
        """The values on each of the devices."""


@dataclasses.dataclass(eq=False)
class VariableMode(abc.ABC):
    """The variables of one step. In each phase, the step calls `read`, `reduce` and `run`, which add ops to its graph.

    Attributes:
        devices: The towers'.
        options: The step's.
        read_by_towers: The variables whose values `read` is asked for.
        frozen: Those of them that the step never writes.
        calls_sync: Whether the caller promises to call `sync` after an assignment. Else the mode must notice one.
        update: What each tower could repeat on copies of its own, if anything.
    """

    devices: Sequence[str]
    options: StepOptions
    read_by_towers: Sequence[Any]
    frozen: Sequence[Any]
    calls_sync: bool
    update: ReplicatedUpdate | None

    has_copies: ClassVar[bool] = False
    """Whether towers keep weights and optimizer slots between steps."""
    streams_weights: ClassVar[bool] = False
    """Whether `read` leaves large values at home, for a `prefetcher` to fetch."""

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
        """Call it after ops outside `run` have written these variables."""

    @abc.abstractmethod
    def read(self, io: TowerIO) -> list[Values]:
        """For each tower, the values in `io.reads`."""

    def prefetcher(self) -> Prefetcher | None:
        """A new one, for a graph or a loop's body, if the mode `streams_weights`."""
        return None

    @abc.abstractmethod
    def reduce(
        self,
        io: TowerIO,
        towers: Mapping[int, Values],
        workers: CrossWorker | None,
        values: Values,
        replicas: dict[str, Values],
    ) -> None:
        """Makes the collectives of `io` over the results of the active `towers`, which are given by their index.

        It adds the buckets and the gathered tensors to `values`, and what a replica needs to `replicas`, by device.
        A bucket that a prefetcher has reduced is among the first tower's results alone.
        """

    @abc.abstractmethod
    def run(self, ops: GlobalOps, values: Values, replicas: dict[str, Values]) -> None:
        """Runs global ops, and adds their results to `values`."""


def mode_of(options: StepOptions, devices: Sequence[str]) -> type[VariableMode]:
    name = options.mode_on(devices)
    return getattr(importlib.import_module(f"{__package__}.{name}"), f"{name.title()}Mode")


def variable_home(options: StepOptions, devices: Sequence[str]) -> str | list[str]:
    return mode_of(options, devices).home(options, devices)
