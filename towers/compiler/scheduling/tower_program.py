"""What the passes make of a trace: the program that every tower runs, and the layout of what it takes and gives."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.keras.variables import backend_variable
from towers.compiler.ir.effects import only_uses_variables
from towers.compiler.ir.nodes import Node
from towers.compiler.manual.trace import Trace
from towers.compiler.scheduling.buckets import Bucket, Item, make_buckets
from towers.compiler.scheduling.layer_groups import LARGE_BYTES, with_relays
from towers.compiler.scheduling.localize import state_dtype
from towers.compiler.xla.stages import into_stages
from towers.devices.names import canonical, parse_device


@dataclasses.dataclass(frozen=True)
class Target:
    """What the passes must know of the step that they are for.

    The `hub` is where losses and other small sums are merged. `xla` is the type of device to compile for, if any.
    Towers to which the mode `streams` get large weights only for as long as they need them.
    """

    first_tower: str
    hub: str
    has_peers: bool
    has_micro_batches: bool
    xla: str | None
    packed: bool
    streams: bool = False
    compresses: bool = False

    @property
    def host(self) -> str:
        return str(parse_device(self.first_tower).host)

    @property
    def overlaps(self) -> bool:
        """Whether a stage should end where a bucket is complete, so that it is summed while the towers go on."""
        return self.has_peers and not self.has_micro_batches and not self.streams


@dataclasses.dataclass(frozen=True)
class Layout:
    """What crosses between a tower and the variables' devices.

    The values of the variables numbered in `reads` go in. Out come the buckets `gradients` and `totals` (losses,
    outputs and state), which are summed over the towers, and `rows`, which are joined, each on the device given.
    The `carried` values stay on the tower, for its next program.
    """

    variables: tuple[Any, ...] = dataclasses.field(compare=False)
    reads: tuple[int, ...]
    gradients: tuple[Bucket, ...]
    totals: tuple[Bucket, ...]
    rows: dict[str, str]
    packed: bool
    row_specs: Mapping[str, tf.TensorSpec] = dataclasses.field(compare=False)
    carried: tuple[str, ...] = ()

    @classmethod
    def of(cls, trace: Trace, reads: list[int], states: list[str], target: Target) -> "Layout":
        variables, host, packed = tuple(trace.variables), target.host, target.packed
        gradients = [
            item_of(name, variables, spec.dtype) for name, spec in trace.sums.items() if name.startswith("gradient/")
        ]
        gradients = [dataclasses.replace(item, is_compressed=target.compresses) for item in gradients]
        totals = [
            Item(name, trace.sums[name].shape, trace.sums[name].dtype, target.hub) for name in trace.returned.sums
        ]
        totals += [item_of(name, variables, state_dtype(variables[number_in(name)])) for name in states]
        rows = {name: host if name in trace.returned.rows else item_of(name, variables).home for name in trace.rows}
        buckets = make_buckets("gradients", gradients, packed), make_buckets("totals", totals, packed)
        return cls(variables, tuple(reads), *buckets, rows, packed, trace.rows)

    @property
    def sums(self) -> tuple[Bucket, ...]:
        return self.totals + self.gradients

    @property
    def results(self) -> list[str]:
        return [*(bucket.name for bucket in self.sums), *self.rows]

    @functools.cached_property
    def large(self) -> dict[int, int]:
        """The bytes of the variables that are worth streaming, by number."""
        return large_among(self.variables)

    @property
    def written(self) -> list[int]:
        """The numbers of the variables that the forward pass writes."""
        names = (name for bucket in self.totals for name in bucket.names)
        return [number_in(name) for name in names if name.startswith(("added/", "state/", "summed/"))]

    @property
    def dense(self) -> list[int]:
        """The numbers of the variables that have a dense gradient."""
        return sorted(number_in(name) for bucket in self.gradients for name in bucket.names)

    @property
    def sparse(self) -> list[int]:
        return sorted({number_in(name) for name in self.rows if name.startswith("gradient/")})

    @property
    def trained(self) -> list[int]:
        return sorted(self.dense + self.sparse + self.ranges)

    @property
    def ranges(self) -> list[int]:
        """The numbers of the float8 ranges, whose new values take the place of gradients."""
        return sorted(number_in(name) for name in self.rows if name.startswith("largest/"))


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """`weighing`, if there is one, gives the shard's `weight`. All towers run it first, and get the `total_weight`.

    One that `acts_outside`, by printing for instance, does so on one tower after another. The sums that are `leaving`
    do so at its relays, and are not among its results.
    """

    nodes: list[Node]
    layout: Layout
    captures: Mapping[str, tf.Tensor]
    acts_outside: bool
    leaving: dict[str, Bucket]
    weighing: "Program | None" = None

    @classmethod
    def of(cls, nodes: Sequence[Node], layout: Layout, captures: Mapping[str, tf.Tensor], target: Target) -> "Program":
        acts_outside = not all(only_uses_variables(node) for node in nodes if node.has_effect)
        results, leaving = [*layout.results, *layout.carried], {}
        if target.streams:
            leaving = {b.name: b for b in layout.sums if len(b.items) == 1 and b.items[0].bytes >= LARGE_BYTES}
            weights = {f"value/{number}": size for number, size in layout.large.items()}
            nodes = with_relays(nodes, weights, {name: b.items[0].bytes for name, b in leaving.items()}, results)
        staged = into_stages(nodes, [name for name in results if name not in leaving], target.xla)
        return cls(staged, layout, captures, acts_outside, leaving)


def large_among(variables: Sequence[Any]) -> dict[int, int]:
    owns = enumerate(map(backend_variable, variables))
    sizes = {number: (own.shape.num_elements() or 0) * own.dtype.size for number, own in owns if own.dtype.is_numeric}
    return {number: size for number, size in sizes.items() if size >= LARGE_BYTES}


def number_in(name: str) -> int:
    """The variable that a name such as `gradient/3` speaks of."""
    return int(name.split("/")[1])


def home_of(variable: Any) -> str:
    return canonical(backend_variable(variable).device)


def item_of(name: str, variables: Sequence[Any], dtype: tf.DType | None = None) -> Item:
    """A tensor with the shape and the home of the variable in its name."""
    variable = variables[number_in(name)]
    return Item(name, tf.TensorShape(variable.shape), dtype or tf.as_dtype(variable.dtype), home_of(variable))
