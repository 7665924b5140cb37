"""A variable mode owns where variables live, how their values reach the towers, and how gradients get back.

A variable's home is the device that it lives on. To add a mode `name`, put a class `NameMode` in a file `name.py` here,
and the name among the choices in `StepOptions`.
"""

import abc
import dataclasses
import importlib
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import tensorflow as tf

from towers.cluster.nccl import NcclGroup
from towers.compiler.ir.values import Values
from towers.compiler.scheduling.global_ops import GlobalOps
from towers.compiler.scheduling.replicated_update import ReplicatedUpdate
from towers.compiler.scheduling.tower_program import TowerIO
from towers.core.options import StepOptions
from towers.runtime.modes.prefetcher import Prefetcher
from towers.runtime.workers import CrossWorker

ByTower = dict[int, Values]
ByDevice = dict[str, Values]
Nest = TypeVar("Nest")


@dataclasses.dataclass(eq=False)
class VariableMode(abc.ABC):
    """The variables of one step. In each phase, the step calls `read`, `reduce` and `run`, which add ops to its graph.

    Attributes:
        read_by_towers: The variables whose values `read` is asked for.
        frozen: Those of them that the step never writes.
        calls_sync: Whether the caller promises to call `sync` after an assignment. Else the mode must notice one.
        update: The weight update, if each tower could repeat it on copies of its own.
        nccl: The group that sums the gradients, under `all_reduce="nccl"`.
    """

    devices: Sequence[str]
    options: StepOptions
    read_by_towers: Sequence[Any]
    frozen: Sequence[Any]
    calls_sync: bool
    update: ReplicatedUpdate | None
    nccl: NcclGroup | None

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
    def sync(variables: Sequence[Any]) -> tf.Operation | None:
        """Makes the towers see what was assigned to these variables. In a graph, returns the op that does."""
        return None if tf.executing_eagerly() else tf.no_op()

    @staticmethod  # noqa: B027 - a mode without copies has nothing to do.
    def follow(variables: Sequence[Any]) -> None:
        """Updates the towers' copies, after ops outside `run` have written these variables."""

    @abc.abstractmethod
    def read(self, io: TowerIO) -> list[Values]:
        """For each tower, the values in `io.reads`."""

    def optimistically(self, run: Callable[["VariableMode"], Nest]) -> Nest:
        """Returns `run(mode)`, which reads the variables and changes nothing, so that a mode may try it and redo it."""
        return run(self)

    def prefetcher(self) -> Prefetcher | None:
        """A new prefetcher, for one graph or loop body."""
        return Prefetcher() if self.streams_weights else None

    @abc.abstractmethod
    def reduce(
        self, io: TowerIO, towers: ByTower, workers: CrossWorker | None, values: Values, replicas: ByDevice
    ) -> None:
        """Makes the collectives of `io` over the results of the active `towers`.

        It adds the summed buckets and the gathered tensors to `values`, and what a replica needs to `replicas`.
        A bucket that a prefetcher has already reduced is only among the first tower's results.
        """

    @abc.abstractmethod
    def run(self, ops: GlobalOps, values: Values, replicas: ByDevice) -> None:
        """Runs global ops, and adds their results to `values`."""


def mode_of(options: StepOptions, devices: Sequence[str]) -> type[VariableMode]:
    name = options.mode_on(devices)
    return getattr(importlib.import_module(f"{__package__}.{name}"), f"{name.title()}Mode")


def variable_home(options: StepOptions, devices: Sequence[str]) -> str | list[str]:
    return mode_of(options, devices).home(options, devices)
