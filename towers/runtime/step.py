"""The graph of a step of `function`: round by round, the towers, the exchange, and the whole work."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from towers.cluster.workers import Workers
from towers.compat.keras.variables import backend_variable
from towers.compat.tensorflow.graphs import leave_results_in_place
from towers.compiler.ir.effects import callbacks_in_order
from towers.compiler.ir.nodes import LOOPS, Values
from towers.compiler.scheduling.schedule import Itinerary, Round
from towers.compiler.sharding.partitioning import Spanning, is_part
from towers.compiler.tracing.global_trace import WholeTrace
from towers.core.splitting import Span, whole_batch
from towers.devices.names import parse_device
from towers.runtime.call_counter import Calls
from towers.runtime.fan_out import FanOut
from towers.runtime.modes.interface import VariableMode
from towers.runtime.trace_comparison import checksum_of
from towers.runtime.workers import Across, outline_of, with_a_row


@dataclasses.dataclass(eq=False)
class _State:
    """The values of a scope so far: the whole ones, each tower's own, and the mode's.

    The `sums` of all rounds and the towers' `latest` results are kept for rehearsals.
    """

    whole: Values
    towers: dict[int, Values]
    kept: dict[str, Values] = dataclasses.field(default_factory=dict)
    sums: list[tf.Tensor] = dataclasses.field(default_factory=list)
    latest: dict[int, Values] = dataclasses.field(default_factory=dict)

    def take(self, names: Sequence[str]) -> list[Any]:
        """A part is a list, with one tensor for each tower."""
        return [[own[n] for own in self.towers.values()] if is_part(n) else self.whole[n] for n in names]

    def put(self, names: Sequence[str], values: Sequence[Any]) -> None:
        for name, value in zip(names, values, strict=True):
            if is_part(name):
                for own, part in zip(self.towers.values(), value, strict=True):
                    own[name] = part
            else:
                self.whole[name] = value


@dataclasses.dataclass(frozen=True, eq=False)
class RoundsStep:
    """Builds the ops of one kind of call, in the current graph."""

    trace: WholeTrace
    schedule: Itinerary
    mode: VariableMode
    calls: Calls
    workers: Workers | None

    def run(self, *tensors: tf.Tensor) -> Any:
        state = self._run(self.schedule, tensors)
        self.mode.follow(self.trace.unmanaged)
        if self._is_random:
            self.calls.count()
        return self.trace.returned([state.whole[name] for name in self.schedule.scope.outputs])

    def rehearse(self, *tensors: tf.Tensor) -> tf.Tensor:
        """The step without its effects, and so without its update. The result depends on all that the towers give."""
        state = self._run(self._without_effects, tensors)
        firsts = (tf.reduce_sum(tf.cast(tf.reshape(total, [-1])[:1], tf.float32)) for total in state.sums)
        return tf.add_n([tf.constant(0.0), *firsts])

    def towers_only(self, *tensors: tf.Tensor) -> dict[int, Values]:
        """The part of `rehearse` before the last reduction."""
        return self._run(self._without_effects, tensors).latest

    @property
    def _without_effects(self) -> Itinerary:
        rounds = [dataclasses.replace(each, work=each.work.without_effects()) for each in self.schedule.rounds]
        return dataclasses.replace(self.schedule, rounds=rounds)

    @functools.cached_property
    def _is_random(self) -> bool:
        return any("calls" in node.inputs for node in self.schedule.scope.nodes)

    @functools.cached_property
    def _checksum(self) -> int:
        return checksum_of(self.trace)

    @property
    def _host(self) -> str:
        return str(parse_device(self.mode.devices[0]).host)

    def _run(self, schedule: Itinerary, tensors: Sequence[tf.Tensor]) -> _State:
        with tf.device(self._host):
            fan_out = self._split(tensors)
            whole = self.trace.given(tensors) | {"batch_size": fan_out.rows}
            whole |= {"calls": self.calls.so_far()} if self._is_random else {}
        state = _State(whole, {index: {} for index in fan_out.working})
        self._scope(schedule, state, fan_out)
        return state

    def _split(self, tensors: Sequence[tf.Tensor]) -> FanOut:
        """A worker without rows still joins every collective."""
        devices, is_split, size, across = self.mode.devices, self.trace.is_split, self.trace.own_rows, None
        count = whole_batch(list(itertools.compress(tensors, is_split))).size if size is None else size
        if workers := self.workers:
            programs = (next(iter(each.programs.values())) for each in self.schedule.rounds[1:])
            outline = self._checksum, [outline_of(program, has_names=False) for program in programs]
            meet = functools.partial(Across.meet, workers, len(devices), self.mode.options, outline)
            if self.trace.is_given_whole:
                batch_size = self.trace.batch_size or count
                own = Span(0, batch_size).share(workers.index, workers.count, len(devices))
                across, count = meet(own, batch_size, tensors), own.size
                if not size:  # Its towers run on a row that does not count. A real one suits any code.
                    own = Span(batch_size - 1, 1) if size == 0 else own.or_last_row_of(Span(0, batch_size))
                tensors = [own.take(t) if split else t for t, split in zip(tensors, is_split, strict=True)]
            else:
                common = [tensor for tensor, split in zip(tensors, is_split, strict=True) if not split]
                across = meet(Span(0, count), common=common)
            if not size:
                tensors = [with_a_row(t) if split else t for t, split in zip(tensors, is_split, strict=True)]
        batch = Span(0, tf.convert_to_tensor(count) if size is None else size)
        batch = Span(0, 1) if size == 0 else batch
        parts, courier = self.mode.options.parts, self.mode.courier
        return FanOut({}, devices, tensors, is_split, batch, parts, courier, across, counts=size != 0)

    def _scope(self, schedule: Itinerary, state: _State, fan_out: FanOut) -> None:
        fan_out = dataclasses.replace(fan_out, courier=self.mode.courier())
        with callbacks_in_order(schedule.scope.nodes):
            for each in schedule.rounds:
                if each.programs:
                    with tf.device(self._host):
                        self._towers(each, state, dataclasses.replace(fan_out, programs=each.programs))
                with tf.name_scope("whole"):
                    self.mode.run(each.work, state.whole, state.kept)
                for node, bodies in each.spanning:
                    state.put(node.outputs, self._spanning(node, bodies, state, fan_out))

    def _towers(self, each: Round, state: _State, fan_out: FanOut) -> None:
        layout = next(iter(each.programs.values())).layout
        if layout.reads:
            with tf.name_scope("parameters"):
                for index, values in enumerate(self.mode.read(layout)):
                    state.towers.get(index, {}).update(values)
        sent = {name: state.whole[name] for name in each.sent}
        sent |= {f"variable/{at}": backend_variable(variable).handle for at, variable in enumerate(layout.variables)}
        results = fan_out.run([sent | state.towers.get(index, {}) for index in range(len(self.mode.devices))])
        for index, values in results.items():
            state.towers[index].update((name, values[name]) for name in layout.carried)
        with tf.name_scope("reduce"):
            reduced = self.mode.reduce(layout, results, fan_out.across)
        state.whole |= (merged := reduced.totals | reduced.gradients)
        state.sums += [merged.get(bucket.name, merged.get(bucket.names[0])) for bucket in layout.sums]
        state.latest = results
        for device, values in reduced.kept.items():
            state.kept.setdefault(device, {}).update(values)

    def _on_their_towers(self, values: Sequence[Any]) -> list[Any]:
        """A loop or a branch keeps each of its values on the device that it came from."""

        def placed(part: tf.Tensor, device: str) -> tf.Tensor:
            with tf.device(self._host if part.dtype == tf.string else device):
                return tf.identity(part)

        return [list(map(placed, value, self.mode.devices)) if isinstance(value, list) else value for value in values]

    def _spanning(self, node: Spanning, bodies: Sequence[Itinerary], state: _State, fan_out: FanOut) -> list[Any]:
        """Handles stay outside, so that the op belongs to no one device."""
        assert node.op is not None
        is_loop = node.type in LOOPS
        kinds = [tensor.dtype for tensor in node.op.source.inputs][not is_loop :]
        given = state.take(node.inputs[not is_loop :])
        passed = [at for at, dtype in enumerate(kinds) if dtype != tf.resource]

        def run(body: Itinerary, values: Sequence[Any]) -> list[Any]:
            inside = _State(dict(state.whole), {index: {} for index in state.towers})
            inside.put([body.scope.inputs[at] for at in passed], values)
            self._scope(body, inside, fan_out)
            results = self._on_their_towers(inside.take(body.scope.outputs))
            leave_results_in_place()
            return results

        first = self._on_their_towers([given[at] for at in passed])
        if not is_loop:
            branches = [functools.partial(run, body, first) for body in bodies]
            chosen = state.whole[node.inputs[0]]
            return (
                tf.compat.v1.cond(chosen, *branches, strict=True)
                if "If" in node.type
                else tf.switch_case(chosen, branches)
            )

        def body(*values: Any) -> list[Any]:
            results = run(bodies[0], values)
            return [results[at] for at in passed]

        specs = bodies[0].scope.specs
        shapes = [
            tf.nest.map_structure(lambda _, at=at: specs[bodies[0].scope.inputs[at]].shape, given[at]) for at in passed
        ]
        with tf.device(None):
            last = tf.while_loop(lambda *values: run(bodies[1], values)[0], body, first, shapes, parallel_iterations=1)
        return [last[passed.index(at)] if at in passed else value for at, value in enumerate(given)]
