"""Turns a whole batch's trace, and the analysis of it, into nodes that say where they run.

A value keeps its name where it is whole. A tower's part of it is `name@form`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.tensorflow.graphs import OpRecord
from towers.compiler.ir.abstract import BATCH, Fact, Length, Number, Open, quotient
from towers.compiler.ir.nodes import HOST, LOOPS, TOWER, Node, Values, alias, compute, constant, emit, prune
from towers.compiler.manual.collectives import GATHER, SUM
from towers.compiler.rules.op_sharding import ADDED, WHOLE, Form, Rows, Way
from towers.compiler.rules.reductions import ACCUMULATING, MERGES
from towers.compiler.rules.registry import MEASURES
from towers.compiler.shapes.inference import Survey, arguments_of
from towers.compiler.sharding.propagation import Division, Nested
from towers.core.averaging import accumulator_dtype, widened
from towers.core.splitting import Count

_ROWS = ("offset", "size", "batch_size")


@dataclasses.dataclass(frozen=True, eq=False)
class Part(Node):
    """Row work. Its `build` takes the shard's static size, or `None`, before its inputs. A cut reads a whole value."""

    is_cut: bool = False

    def for_size(self, size: int | None) -> Node:
        build = functools.partial(self.build, size)
        return Node(build, self.inputs, self.outputs, self.op, self.place, self.has_effect)


@dataclasses.dataclass(frozen=True, eq=False)
class Once(Node):
    """Whole work on what grows with the batch. Any other whole node is cheap enough to run wherever it is needed."""


@dataclasses.dataclass(frozen=True, eq=False)
class Spanning(Once):
    """A loop or a branch inside which the towers meet. It is one op, with all of the towers in its `bodies`."""

    bodies: Sequence["ShardedScope"] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class ShardedScope:
    """A scope's nodes: `Part`s, exchanges from parts to a whole, and whole ones. `specs` are those of what crosses."""

    nodes: list[Node]
    inputs: list[str]
    outputs: list[str]
    specs: dict[str, tf.TensorSpec]


def is_part(name: str) -> bool:
    return "@" in name


def named(name: str, form: Form) -> str:
    return name if form is WHOLE else f"{name}@{form}"


def for_size(nodes: Sequence[Node], size: int | None) -> list[Node]:
    return [node.for_size(size) if isinstance(node, Part) else node for node in nodes]


def shard(division: Division, survey: Survey) -> ShardedScope:
    return _Sharder(division, survey).sharded()


class _Sharder:
    def __init__(self, division: Division, survey: Survey) -> None:
        self._division, self._survey = division, survey
        self._nodes: list[Node] = []
        self._specs: dict[str, tf.TensorSpec] = {}
        self._made: set[str] = set()

    def sharded(self) -> ShardedScope:
        division, scope = self._division, self._division.scope
        inputs = [named(name, division.forms[name]) for name in scope.inputs]
        self._made.update(inputs)
        for node in scope.nodes:
            self._lower(node)
        outputs = list(map(self._as, scope.outputs, division.results))
        for name, form in [
            *zip(scope.inputs, map(division.forms.get, scope.inputs), strict=True),
            *zip(scope.outputs, division.results, strict=True),
        ]:
            self._specs[named(name, form)] = self._spec(name, form, None)
        for name, form in division.forms.items():
            if form is WHOLE:
                self._specs[name] = self._spec(name, form, None)
        return ShardedScope(prune(self._nodes, outputs), inputs, outputs, self._specs)

    def _add(self, node: Node) -> None:
        self._nodes.append(node)
        self._made.update(node.outputs)

    def _lower(self, node: Node) -> None:
        division, way = self._division, self._division.ways.get(node)
        if node.type != "Const" and not node.has_effect and way is None and self._add_formulas(node):
            return
        if node.type in MEASURES:
            for name, output in zip(node.inputs, node.outputs, strict=True):
                self._add_measure(node, name, output)
        elif isinstance(way, Nested):
            self._add_nested(node, way)
        else:
            if way:
                self._add_part(node, way)
            if way is None or division.free.intersection(node.outputs):
                self._add_whole(node, is_second=way is not None)

    def _add_formulas(self, node: Node) -> bool:
        """A shape that the batch's size decides needs none of the tensors that it was taken from."""
        facts = [self._survey.facts[name] for name in node.outputs]
        if not facts or any(self._survey.dtypes[name] == tf.variant for name in node.outputs):
            return False
        if not all(fact.numbers is not None and all(map(_is_formula, fact.numbers)) for fact in facts):
            return False
        for name, fact in zip(node.outputs, facts, strict=True):
            assert fact.value is not None
            dtype = self._survey.dtypes[name]
            if fact.integers is not None:
                self._add(constant(name, fact.value.astype(dtype.as_numpy_dtype), dtype))
            else:
                self._add(compute(name, functools.partial(_formula, fact, dtype), "batch_size"))
        return True

    def _add_whole(self, node: Node, is_second: bool) -> None:
        division = self._division
        for name in node.inputs:
            self._as(name, WHOLE)
        grows = any(name in division.batched or division.is_cut(name) for name in (*node.inputs, *node.outputs))
        if is_second:
            node = dataclasses.replace(node, has_effect=False)
        self._add(Once(*(getattr(node, field.name) for field in dataclasses.fields(Node))) if grows else node)

    def _add_measure(self, node: Node, name: str, output: str) -> None:
        form, dtype = self._division.forms[name], self._survey.dtypes[output]
        measures: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
            "Size": functools.partial(tf.size, out_type=dtype),
            "TensorListElementShape": lambda value: tf.raw_ops.TensorListElementShape(
                input_handle=value, shape_type=dtype
            ),
        }
        measure = measures.get(node.type, functools.partial(tf.shape, out_type=dtype))
        if form is WHOLE:
            kind = Once if name in self._division.batched else Node
            self._add(kind(lambda value: [measure(value)], (name,), (output,), place=node.place))
            return

        def build(size: int | None, rows: Rows, part: tf.Tensor) -> list[tf.Tensor]:
            if not isinstance(form, int):
                return [measure(part)]
            return [_rescaled(measure(part), 0 if node.type == "Size" else form, rows.size, rows.batch_size)]

        self._add_with_rows(build, [named(name, form)], [output], place=node.place)

    def _add_part(self, node: Node, way: Way) -> None:
        assert node.op is not None
        op, inputs = node.op, [self._as(name, way.inputs.get(at)) for at, name in enumerate(node.inputs)]
        for position, element in way.lengths.items():
            inputs[position] = self._own_shape(node.inputs[position], element)

        self._add_copy(node, way, op, inputs, tuple(map(named, node.outputs, way.outputs)))
        if node.outputs and self._is_widened(node.outputs[0], way.outputs[0]):
            self._add_wide_copy(node, way, op, inputs)

    def _add_wide_copy(self, node: Node, way: Way, op: OpRecord, inputs: Sequence[str]) -> None:
        """The op again in float32, from a reduction to the all-reduce. Whichever copy is not read is pruned.

        A matrix product or a convolution stays in half precision for its speed. Its kernel accumulates in float32.
        """
        if node.type not in ACCUMULATING and ADDED not in way.inputs.values():
            return
        half = self._survey.dtypes[node.outputs[0]]
        given = [
            self._wide(part) if self._survey.dtypes[name] == half else part
            for name, part in zip(node.inputs, inputs, strict=True)
        ]
        outputs = tuple(_wide_name(named(*pair)) for pair in zip(node.outputs, way.outputs, strict=True))
        self._add_copy(node, way, op.with_dtype(half, tf.float32), given, outputs)

    def _wide(self, part: str) -> str:
        if (wide := _wide_name(part)) not in self._made:
            self._add(Part(lambda size, value: [widened(value)], (part,), (wide,)))
        return wide

    def _is_widened(self, name: str, form: Form) -> bool:
        return form in (ADDED, "Prod") and accumulator_dtype(self._survey.dtypes[name]) != self._survey.dtypes[name]

    def _add_copy(self, node: Node, way: Way, op: OpRecord, inputs: Sequence[str], outputs: tuple[str, ...]) -> None:
        def own(size: int | None) -> OpRecord:
            return op.with_shapes(
                [self._spec(*pair, size).shape for pair in zip(node.outputs, way.outputs, strict=True)]
            )

        if (rule := way.build) is None:
            self._add(
                Part(
                    lambda size, *parts: own(size).copy(*parts), tuple(inputs), outputs, op, node.place, node.has_effect
                )
            )
        else:
            self._add_with_rows(lambda size, *given: rule(own(size), *given), inputs, outputs, op=op, place=node.place)

    def _add_nested(self, node: Node, way: Nested) -> None:
        assert node.op is not None
        op, bodies = node.op, [shard(body, self._survey) for body in way.bodies]
        inputs = [self._as(name, way.inputs.get(at)) for at, name in enumerate(node.inputs)]
        outputs = tuple(map(named, node.outputs, way.outputs))
        if way.spans:
            self._add(Spanning(op.copy, tuple(inputs), outputs, op, node.place, node.has_effect, bodies=bodies))
            return
        forms = [way.inputs.get(at) for at in arguments_of(node)]

        @functools.cache
        def function(name: str, size: int | None) -> Any:
            number = next(
                at for at, body in enumerate(way.bodies) if body.scope.graph and body.scope.graph.name == name
            )
            scope = way.bodies[number].scope
            specs = [self._spec(*pair, size) for pair in zip(scope.inputs, forms, strict=True)]
            return _local_function(bodies[number], specs, size, passes_rows_on=node.type in LOOPS and number == 0)

        def build(size: int | None, rows: Rows, *parts: tf.Tensor) -> list[tf.Tensor]:
            shapes = [self._spec(*pair, size).shape for pair in zip(node.outputs, way.outputs, strict=True)]
            own = op.with_shapes(shapes)
            return own.copy_with_extra_input(parts, tf.stack(rows), lambda _, graph: function(graph.name, size))

        has_checks = node.has_effect and not op.inner_types().isdisjoint({"Assert", "CheckNumerics"})
        self._add_with_rows(build, inputs, outputs, op=op, place=node.op.device or TOWER, has_effect=has_checks)

    def _add_with_rows(
        self, build: Callable[..., Any], inputs: Sequence[str], outputs: Sequence[str], **more: Any
    ) -> None:
        """`build` gets the shard's `Rows` after its size. They are numbers, as far as they are static."""
        batch, count = self._survey.batch, len(inputs)

        def with_rows(size: int | None, *values: tf.Tensor) -> Any:
            rows = Rows(values[count], size, batch) if isinstance(batch, int) and size else Rows(*values[count:])
            return build(size, rows, *values[:count])

        self._add(Part(with_rows, (*inputs, *_ROWS[: 1 if isinstance(batch, int) else 3]), tuple(outputs), **more))

    def _as(self, name: str, form: Form) -> str:
        """The value in this form, with the nodes that it takes to get there."""
        result = named(name, form)
        if result in self._made:
            return result
        if form is WHOLE:
            self._add_merge(name, self._division.forms[name])
        elif isinstance(form, int):

            def cut(size: int | None, rows: Rows, whole: tf.Tensor) -> list[tf.Tensor]:
                part = _cut(whole, self._survey.facts[name], form, rows)
                part.set_shape(self._spec(name, form, size).shape)
                return [part]

            self._add_with_rows(cut, [self._as(name, WHOLE)], [result], is_cut=True)
        else:  # The first shard holds all of it.
            first = lambda size, rows, whole: [tf.where(tf.equal(rows.offset, 0), whole, tf.zeros_like(whole))]  # noqa: E731
            self._add_with_rows(first, [self._as(name, WHOLE)], [result])
        return result

    def _add_merge(self, name: str, form: Form) -> None:
        """A sum in half precision is rounded once, when it is complete, as it is on one device."""
        part, spec = named(name, form), self._spec(name, WHOLE, None)
        if not self._is_widened(name, form):
            self._add_collective(name, part, form, spec)
            return
        total = f"{name}/wide"
        self._specs[total] = tf.TensorSpec(spec.shape, tf.float32)
        self._add_collective(total, self._wide(part), form, self._specs[total])
        self._add(compute(name, lambda value: tf.cast(value, spec.dtype), total))

    def _add_collective(self, name: str, part: str, form: Form, spec: tf.TensorSpec) -> None:
        """Only fixed shapes are summed in buckets. All else is joined along its first axis."""
        if form == ADDED and spec.shape.is_fully_defined():
            self._specs[part] = spec
            self._add(Node(alias(name, part).build, (part,), (name,), exchange=SUM))
            return
        axis, rank, sent, joined = form, spec.shape.rank or 0, f"{part}/sent", f"{name}/joined"
        if isinstance(axis, int):
            order = [axis, *(other for other in range(rank) if other != axis)]
            back = [order.index(other) for other in range(rank)]
            send, receive = (lambda x: _transposed(x, order)), (lambda x: _transposed(x, back))
            self._specs[sent] = tf.TensorSpec([None, *(spec.shape.as_list()[other] for other in order[1:])], spec.dtype)
        else:
            send, receive = (lambda x: x[None]), (lambda x: MERGES[str(form)](x, 0))
            self._specs[sent] = tf.TensorSpec(tf.TensorShape([None]).concatenate(spec.shape), spec.dtype)
        place = HOST if spec.dtype == tf.string else None
        self._add(Part(lambda size, value: [send(value)], (part,), (sent,), place=place))
        self._add(Node(alias(joined, sent).build, (sent,), (joined,), exchange=GATHER))
        self._add(Once(lambda value: [_shaped(receive(value), spec.shape)], (joined,), (name,), place=place))

    def _own_shape(self, name: str, element: int) -> str:
        """A shape argument for the tower's part."""
        result, fact, dtype = f"{name}@length{element}", self._survey.facts[name], self._survey.dtypes[name]
        if result in self._made:
            return result
        if fact.numbers == [-1]:  # A list's items may have any shape, which TensorFlow must see as a constant.
            self._add(Part(lambda size: [tf.constant(-1, dtype, fact.static_shape)], (), (result,)))
        elif fact.rank == 1 and (lengths := _of_shard(fact.numbers or [], element, self._survey.batch)):
            self._add_with_rows(lambda size, rows: [_packed(lengths(rows.size), dtype)], [], [result])
        else:
            rescaled = lambda size, rows, whole: [_rescaled(whole, element, rows.batch_size, rows.size)]  # noqa: E731
            self._add_with_rows(rescaled, [self._as(name, WHOLE)], [result])
        return result

    def _spec(self, name: str, form: Form, size: int | None) -> tf.TensorSpec:
        dtype, fact, batch = self._survey.dtypes[name], self._survey.facts[name], self._survey.batch
        if dtype in (tf.variant, tf.resource):
            return tf.TensorSpec(None, dtype)
        if not isinstance(form, int) or fact.shape is None:
            return tf.TensorSpec(fact.static_shape, dtype)
        lengths, per_row = fact.static_shape.as_list(), quotient(fact.shape[form], batch)
        lengths[form] = per_row * size if size and isinstance(per_row, int) else None
        return tf.TensorSpec(lengths, dtype)


def _local_function(body: ShardedScope, specs: Sequence[tf.TensorSpec], size: int | None, passes_rows_on: bool) -> Any:
    """A loop's body or a branch, for one tower. It takes the shard's `Rows` as one more argument."""

    def local(*arguments: tf.Tensor) -> list[tf.Tensor]:
        *given, rows = arguments
        values: Values = dict(zip([*body.inputs, *_ROWS], [*given, *tf.unstack(rows)], strict=True))
        emit(for_size(body.nodes, size), values)
        return [*(values[name] for name in body.outputs), *[rows] * passes_rows_on]

    with tf.device(None):
        return tf.function(local, autograph=False).get_concrete_function(*specs, tf.TensorSpec([3], tf.int32))


def _wide_name(name: str) -> str:
    return f"{name}@wide"


def _is_formula(number: object) -> bool:
    return isinstance(number, int) or (isinstance(number, Open) and number.symbols == BATCH.symbols)


def _formula(fact: Fact, dtype: tf.DType, batch_size: tf.Tensor) -> tf.Tensor:
    assert fact.value is not None and fact.numbers is not None
    fixed = tf.constant([n if isinstance(n, int) else 0 for n in fact.numbers], dtype, fact.value.shape)
    per_row = tf.constant([0 if isinstance(n, int) else n.factor for n in fact.numbers], dtype, fact.value.shape)
    return fixed + per_row * tf.cast(batch_size, dtype)


def _of_shard(numbers: Sequence[Number], element: int, batch: Length) -> Callable[[Count], list[Any]] | None:
    """A shape as a function of the shard's size, if it depends on nothing else."""
    before, after = numbers[:element], numbers[element + 1 :]
    if element >= len(numbers) or not all(isinstance(number, int) for number in (*before, *after)):
        return None
    if numbers[element] == -1:
        return lambda size: list(numbers)
    per_row = quotient(numbers[element], batch)
    return (lambda size: [*before, per_row * size, *after]) if isinstance(per_row, int) else None


def _packed(lengths: Sequence[Count], dtype: tf.DType) -> tf.Tensor:
    """In this form, TensorFlow's shape inference sees the fixed ones."""
    return tf.convert_to_tensor([tf.cast(n, dtype) if tf.is_tensor(n) else n for n in lengths], dtype)


def _rescaled(lengths: tf.Tensor, element: int, before: Any, after: Any) -> tf.Tensor:
    """A shape with one length changed from that for `before` rows. A negative one, which means "any", stays."""
    is_it = tf.reshape(tf.equal(tf.range(tf.size(lengths)), element), tf.shape(lengths))
    changed = lengths // tf.cast(before, lengths.dtype) * tf.cast(after, lengths.dtype)
    return _shaped(tf.where(is_it & (lengths > 0), changed, lengths), lengths.shape)


def _cut(whole: tf.Tensor, fact: Fact, axis: int, rows: Rows) -> tf.Tensor:
    """An open length may turn out to be 1, and be stretched. Any other that does not fit the batch fails here."""
    assert fact.shape is not None
    before, after = [0] * axis, [0] * (len(fact.shape) - axis - 1)
    length: Any = fact.shape[axis] if isinstance(fact.shape[axis], int) else tf.shape(whole)[axis]
    per_row = length // rows.batch_size
    start, count = rows.offset * per_row, rows.size * per_row
    if not isinstance(count, int):
        count = tf.where(tf.equal(length % rows.batch_size, 0), count, tf.where(tf.equal(length, 1), 1, length + 1))
    return tf.slice(whole, [*before, start, *after], [*[-1] * len(before), count, *[-1] * len(after)])


def _transposed(value: tf.Tensor, order: list[int]) -> tf.Tensor:
    return value if order == sorted(order) else tf.transpose(value, order)


def _shaped(value: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    value.set_shape(shape)
    return value
