"""Runs the tower program on every device's shard, in micro-batches if asked."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.tensorflow import int32, philox
from towers.compat.tensorflow.graphs import StandIns, in_any_order, standing_in
from towers.compiler.ir.nodes import TOWER, Node, Values, emit
from towers.compiler.manual.collectives import GATHER, SUM, combine, contribution, exchange
from towers.compiler.scheduling.layer_groups import Relay
from towers.compiler.scheduling.tower_program import Program, home_of, number_in
from towers.core.splitting import Count, Shards, Span
from towers.devices.hardware import are_gpus
from towers.runtime.active_tower import WorkingTower
from towers.runtime.micro_batches import MicroBatches
from towers.runtime.modes.interface import Courier
from towers.runtime.workers import Across

Programs = Mapping[int | None, Program]
"""The program for each shard size; `None` serves any size."""


@dataclasses.dataclass(frozen=True, eq=False)
class FanOut:
    """One batch on its way to the towers. Unless it `counts`, it only stands in for a share without rows.

    A `courier` goes on from the programs that ran before these.
    """

    programs: Programs
    devices: Sequence[str]
    tensors: Sequence[tf.Tensor]
    is_split: Sequence[bool]
    batch: Span
    micro_batches: int
    new_courier: Callable[[], Courier | None]
    across: Across | None = None
    counts: bool = True
    courier: Courier | None = None

    @property
    def rows(self) -> Count:
        """Those of the whole batch, other workers' included."""
        return self.across.batch_size if self.across else self.batch.size

    @property
    def working(self) -> list[int]:
        """The towers that get rows, or may."""
        size = self.batch.size
        return list(range(len(self.devices) if tf.is_tensor(size) else min(size, len(self.devices))))

    def total_weight(self, given: Sequence[Values]) -> tf.Tensor | None:
        """A first round over the batch, for programs that have a weighing."""
        weighings = {size: program.weighing for size, program in self.programs.items() if program.weighing}
        if not weighings:
            return None
        with tf.name_scope("weighing"):
            weights = [tower["weight"] for tower in dataclasses.replace(self, programs=weighings).run(given).values()]
            total = self.across.exchange(SUM, weights, ())[0] if self.across else combine(SUM, weights)
            return tf.cast(total, tf.float64)

    def run(self, given: Sequence[Values], total_weight: tf.Tensor | None = None) -> dict[int, Values]:
        """The sums and rows of each tower that has work, by its index. `given` has each tower's parameters."""
        towers = list(self._towers([values | {"total_weight": total_weight} for values in given]))
        with (
            contextlib.nullcontext() if self._program.acts_outside else in_any_order(),
            standing_in(self._stand_ins),
        ):
            if self.micro_batches == 1:
                results = self._run_once(towers, [Span(0, tower.rows.size) for tower in towers], self.courier)
            else:  # Towers that share a courier must keep in step.
                groups = [towers] if self.new_courier() else [[tower] for tower in towers]
                loops = (MicroBatches(group, self.micro_batches, self._program, self._run_once) for group in groups)
                results = [values for loop in loops for values in loop.run()]
        return {tower.index: values for tower, values in zip(towers, results, strict=True)}

    @property
    def _program(self) -> Program:
        return next(iter(self.programs.values()))

    @property
    def _stand_ins(self) -> StandIns:
        """For the ops that would take a card's values to the host."""
        if not are_gpus(self.devices[:1]):
            return {}
        return {**int32.ON_THE_DEVICE, **(philox.ON_THE_DEVICE if philox.PROBE.allows() else {})}

    def _towers(self, given: Sequence[Values]) -> Iterator[WorkingTower]:
        for index, (device, values) in enumerate(zip(self.devices, given, strict=True)):
            span = self.batch.part(index, len(self.devices))
            if tf.is_tensor(span.size):
                yield WorkingTower(index, device, span.or_last_row_of(self.batch), span.size > 0, values)
            elif span.size:
                yield WorkingTower(index, device, span, None if self.counts else tf.constant(False), values)

    def _start(self, tower: WorkingTower, part: Span) -> tuple[list[Node], Values]:
        """The nodes and first values for a part of the tower's shard."""
        program = self.programs[None if tf.is_tensor(part.size) else part.size]
        with tf.device(tower.host):
            rows = Span(tower.rows.offset + part.offset, part.size)

        used = {name for node in program.nodes for name in node.inputs}

        def own(tensor: Any) -> tf.Tensor:
            with tf.device(tower.device if isinstance(tensor, Shards) else tower.host):
                return part.take(tensor.parts[tower.index]) if isinstance(tensor, Shards) else rows.take(tensor)

        inputs = {
            f"input/{number}": own(tensor) if is_split else tensor
            for number, (tensor, is_split) in enumerate(zip(self.tensors, self.is_split, strict=True))
            if f"input/{number}" in used
        }
        numbers = {"index": tower.index, "size": part.size, "offset": rows.offset, "batch_size": self.batch.size}
        numbers = self.across.in_cluster(numbers) if self.across else numbers
        return program.nodes, {**tower.values, **program.captures, **inputs, **numbers}

    def _run_once(
        self, towers: Sequence[WorkingTower], parts: Sequence[Span], courier: Courier | None = None
    ) -> list[Values]:
        return list(map(self._counted, towers, self._in_lockstep(towers, parts, courier or self.new_courier())))

    def _in_lockstep(
        self, towers: Sequence[WorkingTower], parts: Sequence[Span], courier: Courier | None
    ) -> list[Values]:
        """Takes all towers as far as their next exchange, makes that, and goes on."""
        programs, values = zip(*map(self._start, towers, parts), strict=True)
        made: list[tf.Tensor] = []
        for segments in zip(*map(_segments, programs), strict=True):
            for tower, own, (nodes, _) in zip(towers, values, segments, strict=True):
                with tf.name_scope(f"{tf.get_current_name_scope()}/tower_{tower.index}/".lstrip("/")):
                    emit(nodes, own, tower.device)
                    made += _floats_made(nodes, own, tower.device) if courier else []
            markers = [marker for _, marker in segments if marker]
            if courier and markers and isinstance(markers[0], Relay):
                courier.pass_on(made)
                made = []
                with tf.name_scope("relay"):
                    self._relay(courier, towers, values, markers)
            elif markers:
                self._exchange(towers, values, markers)
        return list(values)

    def _exchange(self, towers: Sequence[WorkingTower], values: Sequence[Values], markers: Sequence[Node]) -> None:
        kind, make = str(markers[0].exchange), self.across.exchange if self.across else exchange
        parts = [tower.gives(kind, own[m.inputs[0]]) for tower, own, m in zip(towers, values, markers, strict=True)]
        with tf.name_scope("exchange"), tf.device(towers[0].device):
            results = make(kind, parts, [tower.is_real for tower in towers])
        for own, marker, result in zip(values, markers, results, strict=True):
            own[marker.outputs[0]] = result

    def _relay(
        self, courier: Courier, towers: Sequence[WorkingTower], values: Sequence[Values], relays: Sequence[Any]
    ) -> None:
        """The sums that it makes go among the first tower's values."""
        relay, first, program = relays[0], values[0], self._program
        for at, name in enumerate(relay.leaving):
            each = zip(towers, values, relays, strict=True)
            parts = {tower.index: tower.gives(SUM, own[marker.inputs[at]]) for tower, own, marker in each}
            first[name] = courier.sum(parts, self.devices, program.leaving[name].home)
        homes = [home_of(program.layout.variables[number_in(name)]) for name in relay.fetched]
        fetched = courier.fetch([first[name] for name in relay.fetched], homes, [tower.device for tower in towers])
        for own, tensors in zip(values, fetched, strict=True):
            own.update(zip(relay.outputs, tensors, strict=True))

    def _counted(self, tower: WorkingTower, values: Values) -> Values:
        """A tower's results, with nothing in them if it only stands in."""
        layout, leaving = self._program.layout, self._program.leaving
        counted = {name: values[name] for name in (*layout.carried, *leaving) if name in values}
        for name in (name for name in layout.results if name not in leaving):
            with tf.device(layout.rows.get(name, tower.device)):
                counted[name] = contribution(GATHER if name in layout.rows else SUM, values[name], tower.is_real)
        return counted


def _floats_made(nodes: Sequence[Node], values: Values, device: str) -> list[tf.Tensor]:
    """To wait for a call is not to wait for its results, so each gets an op of its own."""
    with tf.device(device):
        made = (values[name] for node in nodes if node.place == TOWER and not node.is_constant for name in node.outputs)
        return [tf.identity(tensor) for tensor in made if tensor.dtype.is_floating]


def _segments(nodes: Sequence[Node]) -> Iterator[tuple[Sequence[Node], Node | None]]:
    """The stretches between exchanges, each with the exchange that ends it."""
    start = 0
    for position, node in enumerate(nodes):
        if node.exchange:
            yield nodes[start:position], node
            start = position + 1
    yield nodes[start:], None
