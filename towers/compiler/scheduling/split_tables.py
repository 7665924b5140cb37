"""The pass over whole work on tables that are split by rows: each card works on its own rows.

A value as large as a table is cut when a write, a reduction or a lookup asks for its parts, by cutting the arithmetic
that leads to it. What cannot be cut is done on the host, with the table joined there.
"""

import collections
import dataclasses
import functools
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
from towers.compiler.ir.spmd import Collective
from towers.compiler.ir.values import Value
from towers.compiler.rules.elementwise import ELEMENTWISE
from towers.compiler.scheduling.colocation import colocated

_BY_ELEMENT = frozenset({*ELEMENTWISE, "AddN", "ZerosLike"})
_DENSE_WRITES = ("Assign", "ResourceApply")
_SPARSE_WRITES = ("ResourceScatter", "ResourceSparseApply")
_MERGES = {
    "All": tf.reduce_all,
    "Any": tf.reduce_any,
    "L2Loss": tf.reduce_sum,
    "Max": tf.reduce_max,
    "Mean": tf.reduce_sum,
    "Min": tf.reduce_min,
    "Sum": tf.reduce_sum,
}


def on_table_shards(nodes: Sequence[Node], variables: Mapping[Value, Any], results: Iterable[Value]) -> Sequence[Node]:
    """`variables` are given by the names of their handles."""
    tables = {value: backend_variable(variable) for value, variable in variables.items() if is_split(variable)}
    return _Cutter(tables, variables).rewritten(nodes, results) if tables else nodes


@dataclasses.dataclass(eq=False)
class _Cutter:
    """For one scope. `splits` has those of the values that are as large as a table, and `parts` those cut so far."""

    tables: Mapping[Value, SplitVariable]
    variables: Mapping[Value, Any]
    makers: collections.ChainMap[Value, Node] = dataclasses.field(default_factory=collections.ChainMap)
    splits: collections.ChainMap[Value, RowSplit] = dataclasses.field(default_factory=collections.ChainMap)
    parts: collections.ChainMap[tuple[Value, RowSplit], list[Value]] = dataclasses.field(
        default_factory=collections.ChainMap
    )
    nodes: list[Node] = dataclasses.field(default_factory=list)

    def rewritten(self, nodes: Sequence[Node], results: Iterable[Value]) -> list[Node]:
        for node in nodes:
            self.makers.update(dict.fromkeys(node.outputs, node))
            if node.type in BRANCHES and any(value in self.tables or value in self.splits for value in node.inputs):
                self._add_branch(node)
            elif tables := [self.tables[value] for value in node.inputs if value in self.tables]:
                self._add_use(node, tables)
            else:
                self._add_arithmetic(node)
        return prune(self.nodes, results)

    def _add_branch(self, node: Node) -> None:
        sides = []
        for nodes, results in sides_of(node):
            scopes = self.makers.new_child(), self.splits.new_child(), self.parts.new_child()
            inside = _Cutter(self.tables, self.variables, *scopes)
            sides.append(Side(inside.rewritten(colocated(nodes, self.variables), results), results))
        self.nodes.append(with_sides(node, sides))

    def _add_use(self, node: Node, tables: Sequence[SplitVariable]) -> None:
        table, split = tables[0], tables[0].split
        if node.type == "ReadVariableOp":
            self.splits[node.outputs[0]] = split
            self._add_joined(node, split)
        elif node.type == "VariableShape":
            self.nodes.append(constant(node.outputs[0], table.shape.as_list(), _outputs(node)[0].dtype))
        elif node.type == "ResourceGather" and gathers_rows(node):
            self.nodes.append(compute(node.outputs[0], table.look_up, node.inputs[1], place=node.place))
        elif not self._is_write_by_rows(node, split):
            self.nodes.append(dataclasses.replace(node, build=self._on_joined_tables(node), place=HOST))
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
        handles = (
            value for value, tensor in zip(node.inputs, _inputs(node), strict=True) if tensor.dtype == tf.resource
        )
        return all(value in self.tables and self.tables[value].split == split for value in handles)

    def _add_arithmetic(self, node: Node) -> None:
        """The node itself is kept for those who need its result whole."""
        split = next((self.splits[value] for value in node.inputs if value in self.splits), None)
        if split and node.type in _MERGES and _is_plain(node) and (axes := _axes(node)) is not None:
            if 0 in axes:
                self._add_copies(node, split, partials := _new_values(split))
                self._add_whole(node.outputs[0], functools.partial(_merge, node.type, split), partials)
            else:
                self._add_joined(node, split)
        elif split and self._is_lookup(node):
            gather = lambda indices, *parts: split.gather(parts, indices, tf.gather)  # noqa: E731
            self._add_whole(node.outputs[0], gather, [node.inputs[1], *self._parts_of(node.inputs[0], split)])
        elif split and node.type == "Shape" and (shape := _inputs(node)[0].shape).is_fully_defined():
            self.nodes.append(constant(node.outputs[0], shape.as_list(), _outputs(node)[0].dtype))
        else:
            result = self._split_of_result(node)
            self.splits.update(dict.fromkeys(node.outputs, result) if result else {})
            self.nodes.append(dataclasses.replace(node, place=HOST) if split or result else node)

    def _is_lookup(self, node: Node) -> bool:
        is_of_rows = _is_plain(node) and gathers_rows(node) and node.inputs[0] in self.splits
        return is_of_rows and _inputs(node)[0].shape[1:].is_fully_defined()

    def _split_of_result(self, node: Node) -> RowSplit | None:
        shapes = [tensor.shape for tensor in _outputs(node)]
        if len(shapes) != 1 or shapes[0].rank != 2 or not self.variables.keys().isdisjoint(node.inputs):
            return None
        alike = (self.splits[value] for value in node.inputs if value in self.splits and _is_by_element(node))
        return next(alike, None) or next((item.split for item in self.tables.values() if item.shape == shapes[0]), None)

    def _parts_of(self, value: Value, split: RowSplit) -> list[Value]:
        if (value, split) in self.parts:
            return self.parts[value, split]
        names, maker = _new_values(split), self.makers.get(value)
        if value in self.tables:
            self.nodes.append(Node(lambda: [part.handle for part in self.tables[value].parts], (), tuple(names)))
        elif maker and _is_plain(maker) and (given := self._inputs_in_parts(maker, split)) is not None:
            self._add_copies(maker, split, names, given)
        else:
            self.nodes.append(Node(functools.partial(_cut, split), (value,), tuple(names), place=HOST))
        self.parts[value, split] = names
        return names

    def _inputs_in_parts(self, node: Node, split: RowSplit) -> dict[int, list[Value]] | None:
        """What `_add_copies` must be given for arithmetic, or for an op that makes a sparse gradient dense.

        None for a node whose result cannot be made in parts.
        """
        if _is_by_element(node):
            return {}
        shape = _outputs(node)[0].shape
        if node.type == "UnsortedSegmentSum" and shape[0] == split.rows:
            indices, rows = self._routed(node, split, 1, 0)
            counts = self._constants(split, lambda size: size, _inputs(node)[2].dtype)
            return {0: rows, 1: indices, 2: counts}
        if node.type == "UnsortedSegmentSum":
            return self._segments_in_parts(node, split)
        if node.type.startswith("TensorScatter") and shape[0] == split.rows and _inputs(node)[1].shape[-1] == 1:
            indices, rows = self._routed(node, split, 1, 2)
            return {0: self._parts_of(node.inputs[0], split), 1: indices, 2: rows}
        if node.type == "Fill" and shape.is_fully_defined():
            return {0: self._constants(split, lambda size: [size, *shape[1:]], _inputs(node)[0].dtype)}
        return None

    def _segments_in_parts(self, node: Node, split: RowSplit) -> dict[int, list[Value]]:
        """For a number of segments that is not known yet. If it is 1, every part gets that one row."""

        def route(items: tf.Tensor, indices: tf.Tensor, rows: tf.Tensor) -> list[tf.Tensor]:
            def as_one_row() -> list[tuple[tf.Tensor, tf.Tensor]]:
                return RowSplit(1, (HOST,)).route(indices, items) * len(split.sizes)

            own, found = zip(*tf.cond(tf.equal(rows, 1), as_one_row, lambda: split.route(indices, items)), strict=True)
            counts = [tf.shape(part, rows.dtype)[0] for part in split.cut_or_repeat(tf.zeros([rows, 0]))]
            return [*found, *(tf.cast(each, indices.dtype) for each in own), *counts]

        names = [_new_values(split) for at in range(3)]
        self.nodes.append(Node(route, node.inputs, (*names[0], *names[1], *names[2]), place=HOST))
        return dict(enumerate(names))

    def _add_copies(
        self, node: Node, split: RowSplit, results: Sequence[Value] = (), given: Mapping[int, list[Value]] | None = None
    ) -> None:
        """A copy of the node on each card. Inputs with the table's rows are cut, unless parts are `given`."""
        assert node.op is not None
        rank = max(tensor.shape.rank or 0 for tensor in _inputs(node))
        columns = []
        for at, (value, tensor) in enumerate(zip(node.inputs, _inputs(node), strict=True)):
            has_rows = not given and rank and tensor.shape.rank == rank and tensor.shape[0] != 1
            if given and at in given:
                columns.append(given[at])
            elif value in self.tables or (has_rows and not (at and node.type in _MERGES)):
                columns.append(self._parts_of(value, split))
            else:
                columns.append([value] * len(split.sizes))
        is_of_flags = node.type == "TensorScatterUpdate" and _inputs(node)[0].dtype == tf.bool
        for at, (device, inputs) in enumerate(zip(split.devices, zip(*columns, strict=True), strict=True)):
            op = node.op.with_shapes([_shape_of_part(node, split, at)] * len(node.outputs))
            build = _scatter_flags if is_of_flags else op.copy
            self.nodes.append(Node(build, inputs, tuple(results[at : at + 1]), op, device, node.has_effect))

    def _add_joined(self, node: Node, split: RowSplit) -> None:
        """For a node whose copies give the rows of its result."""
        names = self.parts[node.outputs[0], split] = _new_values(split)
        self._add_copies(node, split, names)
        self._add_whole(node.outputs[0], _join, names)

    def _add_whole(self, value: Value, function: Callable[..., tf.Tensor], inputs: Sequence[Value]) -> None:
        self.nodes.append(compute(value, function, *inputs, place=HOST))

    def _routed(self, node: Node, split: RowSplit, indices: int, items: int) -> list[list[Value]]:
        """The parts of the inputs at two positions."""
        is_nd = node.type.startswith("TensorScatter")

        def route(indices: tf.Tensor, items: tf.Tensor) -> list[tf.Tensor]:
            own, items = zip(*split.route(indices[..., 0] if is_nd else indices, items), strict=True)
            return [*(tf.cast(each[:, None] if is_nd else each, indices.dtype) for each in own), *items]

        names = [_new_values(split) for at in (indices, items)]
        self.nodes.append(Node(route, (node.inputs[indices], node.inputs[items]), (*names[0], *names[1]), place=HOST))
        return names

    def _constants(self, split: RowSplit, of_size: Callable[[int], object], dtype: tf.DType) -> list[Value]:
        names = _new_values(split)
        self.nodes += [constant(own, of_size(size), dtype) for own, size in zip(names, split.sizes, strict=True)]
        return names

    def _on_joined_tables(self, node: Node) -> Callable[..., Sequence[tf.Tensor]]:
        tables = {value: self.tables[value] for value in node.inputs if value in self.tables}

        def build(*given: tf.Tensor) -> Sequence[tf.Tensor]:
            joined = {value: temporary_variable(table.joined()) for value, table in tables.items()}
            outputs = node.build(*map(joined.get, node.inputs, given))
            for value in (value for value in tables if value in written_handles(node)):
                tables[value].store(tf.raw_ops.ReadVariableOp(resource=joined[value], dtype=tables[value].dtype))
            return outputs

        return build


def _is_by_element(node: Node) -> bool:
    return node.type in _BY_ELEMENT and _is_plain(node) and len(node.outputs) == 1


def _cut(split: RowSplit, value: tf.Tensor) -> list[tf.Tensor]:
    return split.cut(value) if value.shape[:1] == [split.rows] else split.cut_or_repeat(value)


def _shape_of_part(node: Node, split: RowSplit, at: int) -> tf.TensorShape:
    """TensorFlow works it out, except for the op that is there to check it."""
    if node.type != "EnsureShape":
        return tf.TensorShape(None)
    rows, width = _outputs(node)[0].shape
    return tf.TensorShape([split.sizes[at] if rows == split.rows else rows, width])


def _axes(node: Node) -> set[int] | None:
    """Those that a reduction removes, if they are known."""
    value, *others = _inputs(node)
    axes = tf.get_static_value(others[0]) if others else range(value.shape.rank or 0)
    if axes is None or not value.shape.rank or not (value.dtype.is_floating or node.type != "Mean"):
        return None
    return {int(axis) % value.shape.rank for axis in np.ravel(axes)}


def _scatter_flags(flags: tf.Tensor, indices: tf.Tensor, updates: tf.Tensor) -> list[tf.Tensor]:
    """Keras checks a sparse gradient for NaN this way, and TensorFlow has no GPU kernel for it."""
    return [tf.tensor_scatter_nd_update(tf.cast(flags, tf.float32), indices, tf.cast(updates, tf.float32)) > 0]


def _join(*parts: tf.Tensor) -> tf.Tensor:
    return tf.concat(parts, 0)


def _merge(kind: str, split: RowSplit, *parts: tf.Tensor) -> tf.Tensor:
    if kind == "Mean":
        parts = tuple(part * (size / split.rows) for part, size in zip(parts, split.sizes, strict=True))
    return _MERGES[kind](tf.stack(parts), 0)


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
