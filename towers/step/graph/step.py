"""The whole step as a graph: split, towers, reduce, update."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from towers.cluster.workers import Workers
from towers.compat.optimizers import Optimizer
from towers.compat.tensorflow.variables import backend_variable
from towers.core.splitting import Span, whole_batch
from towers.step.graph.fan_out import FanOut, Programs, Values
from towers.step.graph.workers import Across, outline_of, with_a_row
from towers.step.modes.gradients import Pairs, Summed, fold_in_penalties, join_sparse, norm_of
from towers.step.modes.replicated import AllReduce, copy_on, same_device
from towers.step.modes.update import Updates
from towers.step.options import StepOptions
from towers.step.passes.order import Layout, home_of, number_in
from towers.step.passes.packing import Bucket, unpack_all
from towers.step.result import Result
from towers.step.tracing.exchange import GATHER, SUM, combine
from towers.step.tracing.returns import Returned, merge_outputs


class Computed(NamedTuple):
    """A step before it has changed anything. `copies` has the summed buckets on each replica's device."""

    result: Result
    state: dict[str, tf.Tensor]
    is_finite: tf.Tensor
    copies: dict[str, dict[str, tf.Tensor]]


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """Builds the ops of one kind of call, in the current graph."""

    towers: Programs
    devices: Sequence[str]
    host: str
    is_split: Sequence[bool]
    options: StepOptions
    calls: Callable[[], tf.Variable] | None
    pairs: Pairs | None = None
    optimizer: Optimizer | None = None
    updates: Updates | None = None
    global_step: Any = None
    is_replicated: bool = False
    workers: Workers | None = None

    @property
    def layout(self) -> Layout:
        return next(iter(self.towers.values())).layout

    @functools.cached_property
    def _is_random(self) -> bool:
        return any("calls" in node.inputs for program in self.towers.values() for node in program.nodes)

    @property
    def _returned(self) -> Returned:
        return next(iter(self.towers.values())).trace.returned

    def compute(self, *tensors: tf.Tensor) -> Computed:
        with tf.device(self.host):
            batch = whole_batch([tensor for tensor, is_split in zip(tensors, self.is_split, strict=True) if is_split])
            if None in self.towers:
                batch = Span(0, tf.convert_to_tensor(batch.size))
            across = self._meet_workers(batch)
            if across and None in self.towers:
                tensors = tuple(with_a_row(t) if split else t for t, split in zip(tensors, self.is_split, strict=True))
            rows = tf.cast(tf.maximum(across.batch_size if across else batch.size, 1), tf.float64)
            loss_scale = self.optimizer.loss_scale() if self.optimizer else 1.0
            # Scaled by the batch's size, a tower's gradients are as large as one device's, which float16 needs.
            given = self._given(loss_scale / rows)
            towers = FanOut(self.towers, tensors, self.is_split, batch, self.options.micro_batches, across).run(
                self.devices, given
            )
            with tf.name_scope("reduce"):
                return self._reduce(towers, rows, loss_scale, across)

    def commit(self, computed: Computed) -> None:
        """Writes the state, and makes the update unless the step is skipped."""
        with tf.device(self.host), tf.name_scope("update"):
            if self._is_random and self.calls:
                self.calls().assign(self._calls_so_far() + 1)
            self._write_state(computed.state, computed.is_finite)
            if self.optimizer and self.updates:
                summed, skipped = computed.result._summed, computed.result.skipped
                assert summed is not None
                self.updates.run_unless(skipped, summed, computed.copies)
                if self.global_step is not None:
                    self.global_step.assign_add(tf.cast(tf.logical_not(skipped), self.global_step.dtype))
                self.optimizer.adjust_loss_scale(computed.is_finite)

    def _meet_workers(self, batch: Span) -> Across | None:
        if self.workers is None:
            return None
        settings = self.options.global_clip_norm, self.optimizer is None
        outline = outline_of(next(iter(self.towers.values()))), settings
        return Across.meet(self.workers, batch.size, len(self.devices), outline)

    def _given(self, scale: tf.Tensor) -> list[Values]:
        """What each tower gets besides its shard. Every variable is read once."""
        layout = self.layout
        shared: Values = {
            f"variable/{n}": backend_variable(variable).handle for n, variable in enumerate(layout.variables)
        }
        shared |= {"scale": scale} | ({"calls": self._calls_so_far()} if self._is_random else {})
        with tf.name_scope("parameters"):
            values: Values = {}
            flat: Values = {}
            for bucket in layout.parameters:
                with tf.device(bucket.home):
                    read = [backend_variable(layout.variables[number_in(name)]).read_value() for name in bucket.names]
                    values.update(zip(bucket.names, read, strict=True))
                    flat[bucket.name] = bucket.pack(*read)
            if self.updates:
                self.updates.fill_new_copies()
            return [shared | values | self._weights_on(device, flat) for device in self.devices]

    def _weights_on(self, device: str, flat: Values) -> Values:
        """The values that a tower does not find on its own device: sent in buckets, or read from its copies."""
        layout = self.layout
        sent = [bucket for bucket in layout.parameters if not same_device(bucket.home, device)]
        with tf.device(device):
            if self.options.micro_batches > 1:  # Or their loop would fetch a bucket of one again in every round.
                flat = {bucket.name: tf.identity(flat[bucket.name]) for bucket in sent}
            weights = unpack_all(sent, flat, at_home=False)
            copied = layout.dense if self.is_replicated else ()
            return weights | {f"value/{n}": copy_on(layout.variables[n], device).read_value() for n in copied}

    def _calls_so_far(self) -> tf.Tensor:
        if self.calls is None:
            return tf.constant(0, tf.int64)
        calls = self.calls()
        if tf.compat.v1.executing_eagerly_outside_functions():
            return calls.read_value()
        return tf.cond(calls.is_initialized(), calls.read_value, lambda: tf.constant(0, tf.int64))

    def _reduce(self, towers: dict[int, Values], rows: tf.Tensor, loss_scale: Any, across: Across | None) -> Computed:
        layout = self.layout
        # Across workers the gradients travel with the totals, unless a penalty's must wait for the total weight.
        with_totals = layout.gradients if across and "regularization" not in self._returned.sums else ()
        summed = _sums(layout.totals + with_totals, towers, across)
        totals = unpack_all(layout.totals, summed)
        joined = {name: _at(self.host, GATHER, towers, name) for name in self._returned.rows}
        totals |= across.join(joined) if across else joined
        outputs = merge_outputs(self._returned.outputs, totals, rows)
        state = {name: _merged_state(total, rows) for name, total in totals.items() if name.startswith("state/")}
        if "loss" not in totals:
            return Computed(Result(None, None, outputs, None, tf.constant(False)), state, tf.constant(True), {})
        weight = totals["weight"]
        loss = tf.math.divide_no_nan(totals["loss"], weight)
        if "regularization" in totals:
            loss += totals["regularization"] / tf.cast(rows, loss.dtype)
        if not self.pairs:
            return Computed(Result(loss, weight, outputs, None, tf.equal(weight, 0)), state, tf.constant(True), {})

        total_weight = tf.cast(weight, tf.float64)
        tensors, copies = self._sum_gradients(towers, total_weight / rows, across, summed)
        factor = tf.math.divide_no_nan(rows, loss_scale * total_weight)
        unscaled_norm = norm_of(tensors)
        is_finite, norm = tf.math.is_finite(unscaled_norm), unscaled_norm * factor
        if limit := self.options.global_clip_norm:
            factor *= limit / tf.maximum(norm, limit)
        skipped = tf.logical_or(tf.equal(weight, 0), tf.logical_not(is_finite))
        result = Result(loss, weight, outputs, tf.cast(norm, loss.dtype), skipped, Summed(tensors, factor), self.pairs)
        return Computed(result, state, is_finite, copies)

    def _sum_gradients(
        self, towers: dict[int, Values], weight_per_row: tf.Tensor, across: Across | None, summed: Values
    ) -> tuple[Values, dict[str, Values]]:
        layout = self.layout
        for index, tower in towers.items():
            with tf.device(self.devices[index]):
                fold_in_penalties(layout, tower, weight_per_row)
        tensors = join_sparse(layout, list(towers.values()))
        replicas = self.updates.replicas if self.updates else ()
        if across or not replicas:
            summed = summed | _sums(
                [bucket for bucket in layout.gradients if bucket.name not in summed], towers, across
            )
            dense = {bucket.name: summed[bucket.name] for bucket in layout.gradients}
            tensors = join_sparse(layout, [across.join(tensors)]) if across else tensors
            return tensors | dense, dict.fromkeys(replicas, dense)
        assert self.updates is not None
        devices, all_reduce = self.devices, AllReduce(tuple(self.devices))
        copies: dict[str, Values] = {device: {} for device in devices}
        for number, bucket in enumerate(layout.gradients):
            sums = all_reduce(number, {index: tower[bucket.name] for index, tower in towers.items()})
            for device, total in zip(devices, sums, strict=True):
                copies[device][bucket.name] = total
        nearest = next((device for device in devices if same_device(device, self.updates.home)), devices[0])
        return tensors | copies[nearest], {device: copies[device] for device in self.updates.replicas}

    def _write_state(self, state: Mapping[str, tf.Tensor], is_finite: tf.Tensor) -> None:
        """Statistics of a batch that overflowed are not kept. Counters and seeds always move on."""

        def write(floats: bool) -> None:
            for name, value in state.items():
                variable = backend_variable(self.layout.variables[number_in(name)])
                if variable.dtype.is_floating == floats:
                    with tf.device(home_of(variable)):
                        variable.assign(tf.cast(value, variable.dtype), read_value=False)

        write(floats=False)
        if any(value.dtype.is_floating for value in state.values()):
            tf.cond(is_finite, lambda: write(floats=True), lambda: None)


def _sums(buckets: Sequence[Bucket], towers: Mapping[int, Values], across: Across | None) -> Values:
    own = {bucket.name: _at(bucket.home, SUM, towers, bucket.name) for bucket in buckets}
    return across.sum(buckets, own) if across else own


def _at(device: str, kind: str, towers: Mapping[int, Values], name: str) -> tf.Tensor:
    with tf.device(device):
        return combine(kind, [tower[name] for tower in towers.values()])


def _merged_state(total: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    with tf.device(total.device):
        return total / tf.cast(rows, total.dtype) if total.dtype.is_floating else total
