"""Traces a function of the whole batch, once, as `tf.function` would."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.batch_norm import batch_norm_by_shard, spelled_out_batch_norm
from towers.compat.keras.layer_norm import short_layer_norm
from towers.compat.ledger import Ledger
from towers.compat.optimizers import fused_and_clipped
from towers.compat.tensorflow.graphs import with_autograph
from towers.core.context import TowerContext, inside
from towers.core.pinning import Pin
from towers.step.options import StepOptions
from towers.step.tracing.arguments import Arguments
from towers.step.tracing.nodes import LOOPS, Node, prune, read_function
from towers.step.tracing.shard_sums import shard_sum

is_tracing = contextvars.ContextVar("is_tracing", default=False)
"""A function that another calls is part of the caller's step."""


class _OnlyTower(TowerContext):
    """The code sees the whole batch, and so itself as the only tower."""

    def all_sum(self, x: tf.Tensor) -> tf.Tensor:
        return tf.convert_to_tensor(x)

    def all_gather(self, x: tf.Tensor) -> tf.Tensor:
        return tf.convert_to_tensor(x)


@dataclasses.dataclass(frozen=True, eq=False)
class WholeTrace:
    """The nodes read the dense `arguments`, the handles of the `variables` and the `captures`, and give the `results`.

    `function` is what they were read from. `updates` counts the optimizers' updates in it.
    """

    function: Any
    nodes: list[Node]
    arguments: list[str]
    is_split: list[bool]
    batch_size: int | None
    variables: dict[str, Any]
    captures: dict[str, tf.Tensor]
    results: list[str]
    updates: int
    reads_its_tower: bool

    @property
    def specs(self) -> dict[str, tf.TensorSpec]:
        """Those of all that the nodes read from outside."""
        tensors = self.function.graph.inputs
        return {self._names[at]: tf.TensorSpec(item.shape, item.dtype) for at, item in enumerate(tensors)}

    @property
    def _names(self) -> list[str]:
        return _input_names(len(self.arguments), len(self.function.graph.inputs))

    def returned(self, tensors: Sequence[tf.Tensor]) -> Any:
        """What the function returns, made of its dense results."""
        remaining, structure = iter(tensors), self.function.structured_outputs
        leaves = tf.nest.flatten(structure, expand_composites=True)
        filled = [leaf if leaf is None else next(remaining) for leaf in leaves]
        return tf.nest.pack_sequence_as(structure, filled, expand_composites=True)


def trace_whole(fn: Callable[..., Any], arguments: Arguments, pin: Pin, options: StepOptions) -> WholeTrace:
    ledger, towers, updates = Ledger(), list[TowerContext](), list[Any]()

    def traced(*values: Any) -> Any:
        args, kwargs = arguments.filled(values)
        towers.append(_only_tower(arguments, values))
        updates.clear()
        with ledger.noting_handles(), inside(towers[-1]), pin.scope(), _as_a_step(options, updates):
            return with_autograph(fn)(*args, **kwargs)

    with tf.device(None):
        function = tf.function(traced, autograph=False).get_concrete_function(*arguments.specs)
    graph, count, tower = function.graph, len(arguments.is_split), towers[-1]
    names = _input_names(count, len(graph.inputs))
    nodes, results = read_function(graph, names, opens_xla=True)
    nodes, captures = prune(nodes, results), dict(zip(names[count:], function.captured_inputs, strict=True))
    owners, aliased = ledger.known_owners(graph), _aliased(nodes)
    variables = {
        name: owners[id(item)] for name, item in captures.items() if id(item) in owners and name not in aliased
    }
    return WholeTrace(
        function,
        nodes,
        names[:count],
        arguments.is_split,
        arguments.batch_size,
        variables,
        {name: item for name, item in captures.items() if name not in variables},
        results,
        len(updates),
        any(number.consumers() for number in (tower.index, tower.size, tower.offset)),
    )


def _input_names(arguments: int, count: int) -> list[str]:
    return [f"argument/{at}" if at < arguments else f"capture/{at}" for at in range(count)]


def _only_tower(arguments: Arguments, values: Sequence[Any]) -> TowerContext:
    dense = zip(tf.nest.flatten(values, expand_composites=True), arguments.is_split, strict=True)
    first = next((tensor for tensor, is_split in dense if is_split), None)
    rows = tf.constant(arguments.batch_size or 0) if first is None else tf.shape(first)[0]
    return _OnlyTower(1, tf.constant(0), tf.identity(rows), tf.constant(0), rows)


@contextlib.contextmanager
def _as_a_step(options: StepOptions, updates: list[Any]) -> Iterator[None]:
    token = is_tracing.set(True)
    try:
        with (
            short_layer_norm(),
            batch_norm_by_shard(shard_sum) if options.batch_norm == "local" else spelled_out_batch_norm(),
            fused_and_clipped(options.global_clip_norm, updates.append),
        ):
            yield
    finally:
        is_tracing.reset(token)


def _aliased(nodes: Sequence[Node]) -> set[str]:
    """Handles that go on under another name. No mode could keep track of their variables' uses."""
    givers = (
        n for n in nodes if n.op and n.type not in LOOPS and tf.resource in {t.dtype for t in n.op.source.outputs}
    )
    return {name for node in givers for name in node.inputs}
