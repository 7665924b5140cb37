"""Rewrites the global ops on tables that are sharded by rows, so that each GPU works on its own rows.

A value as large as a table is sharded on demand: when a write, a reduction or a lookup needs its shards, the ops that
compute it are sharded too. An op that cannot be sharded runs on the host, with the table gathered there.
"""

import dataclasses
import functools
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from towers.compat.keras.variables import backend_variable, is_split
from towers.compat.tensorflow.graphs import temporary_variable
from towers.compat.tensorflow.split_variables import HOST, RowSplit, SplitVariable
from towers.compiler.ir.branches import Side, sides_of, with_sides
from towers.compiler.ir.effects import written_handles
from towers.compiler.ir.nodes import BRANCHES, Node, compute, constant, gathers_rows, prune
from towers.compiler.ir.shardings import REDUCTIONS
from towers.compiler.ir.spmd import Collective
from towers.compiler.ir.values import Value
from towers.compiler.rules.elementwise import ELEMENTWISE
from towers.compiler.scheduling.colocation import colocated

_ELEMENTWISE = frozenset({*ELEMENTWISE, "AddN", "ZerosLike"})
_DENSE_WRITES = ("Assign", "ResourceApply")
_SPARSE_WRITES = ("ResourceScatter", "ResourceSparseApply")
_MERGES = {kind: kind for kind in ("All", "Any", "Max", "Min", "Sum")} | {"L2Loss": "Sum", "Mean": "Sum"}
"""For each reduction that can run on shards, the one that merges their results."""


def on_table_shards(nodes: Sequence[Node], variables: Mapping[Value, Any], results: Iterable[Value]) -> Sequence[Node]:
    """The nodes, with those that use a split table rewritten. `variables` are keyed by their handles."""
    tables = {value: backend_variable(variable) for value, variable in variables.items() if is_split(variable)}
    return _TableSharder(tables, variables).rewritten(nodes, results) if tables else nodes


@dataclasses.dataclass(eq=False)
class _TableSharder:
    """Rewrites one function or branch. `splits` has the table-sized values, and `shards` those sharded so far."""

    tables: Mapping[Value, SplitVariable]
    variables: Mapping[Value, Any]
    makers: ChainMap[Value, Node] = dataclasses.field(default_factory=ChainMap)
    splits: ChainMap[Value, RowSplit] = dataclasses.field(default_factory=ChainMap)
    shards: ChainMap[tuple[Value, RowSplit], list[Value]] = dataclasses.field(default_factory=ChainMap)
    nodes: list[Node] = dataclasses.field(default_factory=list)

    def rewritten(self, nodes: Sequence[Node], results: Iterable[Value]) -> list[Node]:
        for node in nodes:
            self.makers.update(dict.fromkeys(node.outputs, node))
            if node.type in BRANCHES and any(value in self.tables or value in self.splits for value in node.inputs):
                self._add_branch(node)
            elif tables := [self.tables[value] for value in node.inputs if value in self.tables]:
                self._add_use_of_table(node, tables)
            else:
                self._add_arithmetic(node)
        return prune(self.nodes, results)

    def _add_branch(self, node: Node) -> None:
        sides = []
        for nodes, results in sides_of(node):
            scopes = self.makers.new_child(), self.splits.new_child(), self.shards.new_child()
            inside = _TableSharder(self.tables, self.variables, *scopes)
            sides.append(Side(inside.rewritten(colocated(nodes, self.variables), results), results))
        self.nodes.append(with_sides(node, sides))

    def _add_use_of_table(self, node: Node, tables: Sequence[SplitVariable]) -> None:
        table, split = tables[0], tables[0].split
        if node.type == "ReadVariableOp":
            self.splits[node.outputs[0]] = split
            self._add_sharded_by_rows(node, split)
        elif node.type == "VariableShape":
            self.nodes.append(constant(node.outputs[0], table.shape.as_list(), _outputs(node)[0].dtype))
        elif node.type == "ResourceGather" and gathers_rows(node):
            self.nodes.append(compute(node.outputs[0], table.look_up, node.inputs[1], place=node.place))
        elif not self._is_write_by_rows(node, split):
            self.nodes.append(dataclasses.replace(node, build=self._on_gathered_tables(node), place=HOST))
        elif node.type.startswith(_SPARSE_WRITES):
            at = _position(node, "indices"), _position(node, "updates", "grad")
            self._add_copies(node, split, given=dict(zip(at, self._routed(node, split, *at), strict=True)))
        else:
            self._add_copies(node, split)

    def _is_write_by_rows(self, node: Node, split: RowSplit) -> bool:
        if not node.type.startswith((*_DENSE_WRITES, *_SPARSE_WRITES)) or "Nd" in node.type or not _is_plain(node):
            return False
        if node.type.startswith(_SPARSE_WRITES) and not _inputs(node)[_position(node, "updates", "grad")].shape.rank:
            return False
        handles = (value for value, x in zip(node.inputs, _inputs(node), strict=True) if x.dtype == tf.resource)
        return all(value in self.tables and self.tables[value].split == split for value in handles)

    def _add_arithmetic(self, node: Node) -> None:
        """Most nodes are kept as they are, for readers of the full result. `_shards_of` shards them on demand."""
        split = next((self.splits[value] for value in node.inputs if value in self.splits), None)
        if split and node.type in _MERGES and _is_plain(node) and (axes := _axes(node)) is not None:
            if 0 in axes:
                self._add_copies(node, split, partials := _new_values(split))
                self._add_on_host(node.outputs[0], functools.partial(_merge, node.type, split), partials)
            else:
                self._add_sharded_by_rows(node, split)
        elif split and self._is_lookup(node):
            gather = lambda indices, *shards: split.gather(shards, indices, tf.gather)  # noqa: E731
            self._add_on_host(node.outputs[0], gather, [node.inputs[1], *self._shards_of(node.inputs[0], split)])
        elif split and node.type == "Shape" and (shape := _inputs(node)[0].shape).is_fully_defined():
            self.nodes.append(constant(node.outputs[0], shape.as_list(), _outputs(node)[0].dtype))
        else:
            result = self._split_of_result(node)
            self.splits.update(dict.fromkeys(node.outputs, result) if result else {})
            self.nodes.append(dataclasses.replace(node, place=HOST) if split or result else node)

    def _is_lookup(self, node: Node) -> bool:
        gathers_from_table = _is_plain(node) and gathers_rows(node) and node.inputs[0] in self.splits
        return gathers_from_table and _inputs(node)[0].shape[1:].is_fully_defined()

    def _split_of_result(self, node: Node) -> RowSplit | None:
        shapes = [tensor.shape for tensor in _outputs(node)]
        if len(shapes) != 1 or shapes[0].rank != 2 or not self.variables.keys().isdisjoint(node.inputs):
            return None
        alike = (self.splits[value] for value in node.inputs if value in self.splits and _is_elementwise(node))
        return next(alike, None) or next((item.split for item in self.tables.values() if item.shape == shapes[0]), None)

    def _shards_of(self, value: Value, split: RowSplit) -> list[Value]:
        if (value, split) in self.shards:
            return self.shards[value, split]
        shards, maker = _new_values(split), self.makers.get(value)
        if value in self.tables:
            self.nodes.append(Node(lambda: [shard.handle for shard in self.tables[value].shards], (), tuple(shards)))
        elif maker and _is_plain(maker) and (given := self._sharded_inputs(maker, split)) is not None:
            self._add_copies(maker, split, shards, given)
        else:
            self.nodes.append(Node(functools.partial(_shard, split), (value,), tuple(shards), place=HOST))
        self.shards[value, split] = shards
        return shards

    def _sharded_inputs(self, node: Node, split: RowSplit) -> dict[int, list[Value]] | None:
        """The inputs that `_add_copies` must be given, by position. `None` if the node's result cannot be sharded."""
        if _is_elementwise(node):
            return {}
        shape = _outputs(node)[0].shape
        if node.type == "UnsortedSegmentSum" and shape[0] == split.rows:  # It makes a sparse gradient dense.
            indices, rows = self._routed(node, split, 1, 0)
            counts = self._constants(split, lambda size: size, _inputs(node)[2].dtype)
            return {0: rows, 1: indices, 2: counts}
        if node.type == "UnsortedSegmentSum":
            return self._sharded_segments(node, split)
        if node.type.startswith("TensorScatter") and shape[0] == split.rows and _inputs(node)[1].shape[-1] == 1:
            indices, rows = self._routed(node, split, 1, 2)
            return {0: self._shards_of(node.inputs[0], split), 1: indices, 2: rows}
        if node.type == "Fill" and shape.is_fully_defined():
            return {0: self._constants(split, lambda size: [size, *shape[1:]], _inputs(node)[0].dtype)}
        return None

    def _sharded_segments(self, node: Node, split: RowSplit) -> dict[int, list[Value]]:
        """Routes a segment sum whose number of segments is known only at run time. A single row goes to every shard."""

        def route(items: tf.Tensor, indices: tf.Tensor, rows: tf.Tensor) -> list[tf.Tensor]:
            def as_one_row() -> list[tuple[tf.Tensor, tf.Tensor]]:
                return RowSplit(1, (HOST,)).route(indices, items) * len(split.sizes)

            own, found = zip(*tf.cond(tf.equal(rows, 1), as_one_row, lambda: split.route(indices, items)), strict=True)
            counts = [tf.shape(shard, rows.dtype)[0] for shard in split.shard_or_repeat(tf.zeros([rows, 0]))]
            return [*found, *(tf.cast(each, indices.dtype) for each in own), *counts]

        return dict(enumerate(self._add_routing(route, node.inputs, split)))

    def _add_copies(
        self, node: Node, split: RowSplit, results: Sequence[Value] = (), given: Mapping[int, list[Value]] | None = None
    ) -> None:
        """Adds a copy of the node on each GPU. Inputs with the table's rows are sharded, unless shards are `given`."""
        assert node.op is not None
        rank = max(tensor.shape.rank or 0 for tensor in _inputs(node))
        columns = []
        for at, (value, tensor) in enumerate(zip(node.inputs, _inputs(node), strict=True)):
            has_rows = not given and rank and tensor.shape.rank == rank and tensor.shape[0] != 1
            if given and at in given:
                columns.append(given[at])
            elif value in self.tables or (has_rows and not (at and node.type in _MERGES)):
                columns.append(self._shards_of(value, split))
            else:
                columns.append([value] * len(split.sizes))
        is_of_flags = node.type == "TensorScatterUpdate" and _inputs(node)[0].dtype == tf.bool
        for at, (device, inputs) in enumerate(zip(split.devices, zip(*columns, strict=True), strict=True)):
            op = node.op.with_shapes([_shape_of_shard(node, split, at)] * len(node.outputs))
            build = _scatter_flags if is_of_flags else op.copy
            self.nodes.append(Node(build, inputs, tuple(results[at : at + 1]), op, device, node.has_effect))

    def _add_sharded_by_rows(self, node: Node, split: RowSplit) -> None:
        """Adds a node whose result keeps the table's rows: its shards, and their concatenation on the host."""
        shards = self.shards[node.outputs[0], split] = _new_values(split)
        self._add_copies(node, split, shards)
        self._add_on_host(node.outputs[0], lambda *tensors: tf.concat(tensors, 0), shards)

    def _add_on_host(self, value: Value, function: Callable[..., tf.Tensor], inputs: Sequence[Value]) -> None:
        self.nodes.append(compute(value, function, *inputs, place=HOST))

    def _routed(self, node: Node, split: RowSplit, indices: int, items: int) -> list[list[Value]]:
        """The shards of a scatter's inputs at these two positions: each index and item goes to the GPU with its row."""
        is_nd = node.type.startswith("TensorScatter")

        def route(indices: tf.Tensor, items: tf.Tensor) -> list[tf.Tensor]:
            own, items = zip(*split.route(indices[..., 0] if is_nd else indices, items), strict=True)
            return [*(tf.cast(each[:, None] if is_nd else each, indices.dtype) for each in own), *items]

        return self._add_routing(route, (node.inputs[indices], node.inputs[items]), split)

    def _add_routing(self, route: Callable[..., Any], inputs: tuple[Value, ...], split: RowSplit) -> list[list[Value]]:
        shards = [_new_values(split) for _ in inputs]
        self.nodes.append(Node(route, inputs, tuple(value for own in shards for value in own), place=HOST))
        return shards

    def _constants(self, split: RowSplit, of_size: Callable[[int], object], dtype: tf.DType) -> list[Value]:
        shards = _new_values(split)
        self.nodes += [constant(own, of_size(size), dtype) for own, size in zip(shards, split.sizes, strict=True)]
        return shards

    def _on_gathered_tables(self, node: Node) -> Callable[..., Sequence[tf.Tensor]]:
        tables = {value: self.tables[value] for value in node.inputs if value in self.tables}

        def build(*given: tf.Tensor) -> Sequence[tf.Tensor]:
            gathered = {value: temporary_variable(table.gathered()) for value, table in tables.items()}
            outputs = node.build(*map(gathered.get, node.inputs, given))
            for value in (value for value in tables if value in written_handles(node)):
                tables[value].store(tf.raw_ops.ReadVariableOp(resource=gathered[value], dtype=tables[value].dtype))
            return outputs

        return build


def _is_elementwise(node: Node) -> bool:
    return node.type in _ELEMENTWISE and _is_plain(node) and len(node.outputs) == 1


def _shard(split: RowSplit, value: tf.Tensor) -> list[tf.Tensor]:
    return split.shard(value) if value.shape[:1] == [split.rows] else split.shard_or_repeat(value)


def _shape_of_shard(node: Node, split: RowSplit, at: int) -> tf.TensorShape:
    """TensorFlow infers a shard's shape by itself. Only `EnsureShape` has to be told."""
    if node.type != "EnsureShape":
        return tf.TensorShape(None)
    rows, width = _outputs(node)[0].shape
    return tf.TensorShape([split.sizes[at] if rows == split.rows else rows, width])


def _axes(node: Node) -> set[int] | None:
    """The axes that a reduction removes, if they are known."""
    value, *others = _inputs(node)
    axes = tf.get_static_value(others[0]) if others else range(value.shape.rank or 0)
    if axes is None or not value.shape.rank or not (value.dtype.is_floating or node.type != "Mean"):
        return None
    return {int(axis) % value.shape.rank for axis in np.ravel(axes)}


def _scatter_flags(flags: tf.Tensor, indices: tf.Tensor, updates: tf.Tensor) -> list[tf.Tensor]:
    """Keras checks a sparse gradient for NaN this way, and TensorFlow has no GPU kernel for it."""
    return [tf.tensor_scatter_nd_update(tf.cast(flags, tf.float32), indices, tf.cast(updates, tf.float32)) > 0]


def _merge(kind: str, split: RowSplit, *partials: tf.Tensor) -> tf.Tensor:
    if kind == "Mean":
        partials = tuple(mean * (size / split.rows) for mean, size in zip(partials, split.sizes, strict=True))
    return REDUCTIONS[_MERGES[kind]](tf.stack(partials), 0)


def _new_values(split: RowSplit) -> list[Value]:
    return [Value() for _ in split.sizes]


def _position(node: Node, *names: str) -> int:
    assert node.op is not None
    return next(at for at, argument in enumerate(node.op.source.op_def.input_arg) if argument.name in names)


def _is_plain(node: Node) -> bool:
    """Whether the node is just its op, on inputs whose ranks are known."""
    is_op = node.op is not None and node.build == node.op.copy and not isinstance(node, Collective)
    return is_op and all(tensor.shape.rank is not None for tensor in _inputs(node) if tensor.dtype != tf.resource)


def _inputs(node: Node) -> list[tf.Tensor]:
    return list(node.op.source.inputs) if node.op else []


def _outputs(node: Node) -> list[tf.Tensor]:
    return list(node.op.source.outputs) if node.op else []
