"""Runs the tower program on every device's shard, in micro-batches if asked."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.tensorflow import int32, philox
from towers.compat.tensorflow.graphs import StandIns, in_any_order, standing_in
from towers.core.splitting import Count, Shards, Span
from towers.devices.names import parse_device
from towers.step.graph.workers import Across
from towers.step.passes.program import Program
from towers.step.tracing.exchange import GATHER, SUM, combine, contribution, exchange
from towers.step.tracing.nodes import Node, Values, emit

Programs = Mapping[int | None, Program]
"""The program for each shard size; `None` serves any size."""


def shard_sizes(batch_size: int | None, towers: int, micro_batches: int) -> Sequence[int | None]:
    """The sizes that need a trace: at most two, whatever the number of towers."""
    if not batch_size:
        return [None]
    shards = [span for span in Span(0, batch_size).parts(towers) if span.size]
    return sorted({size for shard in shards for _, size in _runs(shard.size, micro_batches)}, reverse=True)


def _runs(size: int, micro_batches: int) -> list[tuple[range, int]]:
    """The micro-batches of a shard that have rows, grouped by size."""
    count = min(size, micro_batches)
    runs = [range(size % count), range(size % count, count)]
    return [(numbers, Span(0, size).part(numbers[0], count).size) for numbers in runs if numbers]


@dataclasses.dataclass(frozen=True, eq=False)
class _Tower:
    """A tower with work to do. Where its shard may turn out empty, `is_real` says whether its results count."""

    index: int
    device: str
    rows: Span
    is_real: tf.Tensor | None
    values: Values

    @property
    def host(self) -> str:
        return str(parse_device(self.device).host)


@dataclasses.dataclass(frozen=True, eq=False)
class FanOut:
    """One batch on its way to the towers. Unless it `counts`, it only stands in for a share without rows."""

    programs: Programs
    devices: Sequence[str]
    tensors: Sequence[tf.Tensor]
    is_split: Sequence[bool]
    batch: Span
    micro_batches: int
    across: Across | None = None
    counts: bool = True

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
            results = (
                self._in_lockstep(towers) if self.micro_batches == 1 else list(map(self._in_micro_batches, towers))
            )
        return {tower.index: self._counted(tower, values) for tower, values in zip(towers, results, strict=True)}

    @property
    def _program(self) -> Program:
        return next(iter(self.programs.values()))

    @property
    def _stand_ins(self) -> StandIns:
        """For the ops that would take a card's values to the host."""
        if parse_device(self.devices[0]).kind != "GPU":
            return {}
        return {**int32.ON_THE_DEVICE, **(philox.ON_THE_DEVICE if philox.PROBE.allows() else {})}

    def _towers(self, given: Sequence[Values]) -> Iterator[_Tower]:
        for index, (device, values) in enumerate(zip(self.devices, given, strict=True)):
            span = self.batch.part(index, len(self.devices))
            if tf.is_tensor(span.size):
                yield _Tower(index, device, span.or_last_row_of(self.batch), span.size > 0, values)
            elif span.size:
                yield _Tower(index, device, span, None if self.counts else tf.constant(False), values)

    def _start(self, tower: _Tower, part: Span) -> tuple[list[Node], Values]:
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

    def _in_lockstep(self, towers: list[_Tower]) -> list[Values]:
        """Takes all towers as far as their next exchange, makes that, and goes on."""
        programs, values = zip(*(self._start(tower, Span(0, tower.rows.size)) for tower in towers), strict=True)
        for segments in zip(*map(_segments, programs), strict=True):
            parts = []
            for tower, own, (nodes, marker) in zip(towers, values, segments, strict=True):
                with tf.name_scope(f"{tf.get_current_name_scope()}/tower_{tower.index}/".lstrip("/")):
                    emit(nodes, own, tower.device)
                    if marker and marker.exchange:
                        with tf.device(tower.device):
                            parts.append(contribution(marker.exchange, own[marker.inputs[0]], tower.is_real))
            if marker and marker.exchange:
                with tf.name_scope("exchange"), tf.device(towers[0].device):
                    make = self.across.exchange if self.across else exchange
                    results = make(marker.exchange, parts, [tower.is_real for tower in towers])
                for own, (_, own_marker), result in zip(values, segments, results, strict=True):
                    own[own_marker.outputs[0]] = result
        return list(values)

    def _in_micro_batches(self, tower: _Tower) -> Values:
        """A loop on the tower's own device, so that parameters and gradients still travel once."""
        size, layout = tower.rows.size, self._program.layout
        specs = layout.row_specs

        def body(number: tf.Tensor, sums: Values, rows: Values, static_size: int | None) -> tuple[Any, ...]:
            part = Span(0, size).part(number, self.micro_batches)
            nodes, values = self._start(tower, Span(part.offset, static_size or part.size))
            emit(nodes, values, tower.device)
            with tf.device(tower.device):
                sums = {name: total + values[name] for name, total in sums.items()}
            return number + 1, sums, {name: array.write(number, values[name]) for name, array in rows.items()}

        with tf.name_scope(f"tower_{tower.index}"), tf.device(tower.host):
            with tf.device(tower.device):
                sums = {bucket.name: tf.zeros(bucket.spec.shape, bucket.spec.dtype) for bucket in layout.sums}
            count = tf.minimum(size, self.micro_batches)
            rows = {
                name: tf.TensorArray(spec.dtype, count, infer_shape=False, element_shape=_any_lengths(spec))
                for name, spec in specs.items()
                if name in layout.rows
            }
            runs = (
                [(0, count, None)]
                if tf.is_tensor(size)
                else [(n.start, n.stop, s) for n, s in _runs(size, self.micro_batches)]
            )
            for start, stop, static_size in runs:
                _, sums, rows = tf.while_loop(
                    lambda number, *_, stop=stop: number < stop,
                    functools.partial(body, static_size=static_size),
                    (tf.constant(start), sums, rows),
                    parallel_iterations=1,
                )
            return sums | {
                name: tf.ensure_shape(array.concat(), [None, *specs[name].shape[1:]]) for name, array in rows.items()
            }

    def _counted(self, tower: _Tower, values: Values) -> Values:
        layout, counted = self._program.layout, {name: values[name] for name in self._program.layout.carried}
        for name in layout.results:
            with tf.device(layout.rows.get(name, tower.device)):
                counted[name] = contribution(GATHER if name in layout.rows else SUM, values[name], tower.is_real)
        return counted


def _any_lengths(spec: tf.TensorSpec) -> list[None] | None:
    return None if spec.shape.rank is None else [None] * spec.shape.rank


def _segments(nodes: Sequence[Node]) -> Iterator[tuple[Sequence[Node], Node | None]]:
    """The stretches between exchanges, each with the exchange that ends it."""
    start = 0
    for position, node in enumerate(nodes):
        if node.exchange:
            yield nodes[start:position], node
            start = position + 1
    yield nodes[start:], None
