"""Follows a shard's rows through its trace, and gives each value its `Growth`.

`analysis.py` may join the rows wherever it is in doubt. Here that would be a false alarm, so an op that the table does
not know keeps its rows, and they meet only in ops that are known to mix them.
"""

import math
import re
from collections.abc import Mapping, Sequence

import tensorflow as tf

from towers.compiler.ir.abstract import BATCH, Fact, Open, holds_rows, unknown
from towers.compiler.ir.effects import written_handles
from towers.compiler.ir.lines import is_users_file
from towers.compiler.ir.nodes import LOOPS, Node
from towers.compiler.manual.counts import Counts, constants_of
from towers.compiler.manual.growth import FIXED, SOMEHOW, Growth, added, count, either, multiplied
from towers.compiler.rules.elementwise import ELEMENTWISE
from towers.compiler.rules.op_sharding import ADDED, Use, Way
from towers.compiler.rules.reductions import LINEAR, MERGES, reduced_axes
from towers.compiler.rules.registry import MEASURES, ways_of
from towers.compiler.shapes.inference import Region, Survey, arguments_of


def _types(names: str) -> frozenset[str]:
    return frozenset(names.split())


_PRODUCTS = _types("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum")
_MULTIPLICATIONS = _PRODUCTS | {"Mul", "MulNoNan"}
_DIVISIONS = _types("Div DivNoNan RealDiv")
_ADDITIONS = _types("Add AddN AddV2 Sub")
_SELECTIONS = _types("Select SelectV2")
_STACKS = _types("ConcatV2 Pack TensorListConcatV2 TensorListGather TensorListStack")
_REDUCTIONS = frozenset(MERGES) | _types("Mean ArgMax ArgMin EuclideanNorm")
_SLICES = _types("Slice StridedSlice")
_WITH_AXES = _REDUCTIONS | _types("Cumprod Cumsum CumulativeLogsumexp ReverseV2 Roll")
_MIXING = _WITH_AXES | _PRODUCTS | _types("Softmax LogSoftmax TopKV2 NthElement UniqueWithCounts")
"""Ops that mix the rows wherever the table has no way to keep them apart."""

_TERMS = {
    **LINEAR,
    **dict.fromkeys(
        _types(
            """BroadcastTo CheckNumerics Cumsum DiagPart EnsureShape GatherNd GatherV2 Identity MatrixDiagPartV3
            OptionalFromValue OptionalGetValue ReadVariableOp ResourceGather ReverseV2 StopGradient TensorListFromTensor
            TensorListGetItem TensorListStack Tile UnsortedSegmentSum"""
        ),
        slice(1),
    ),
    **dict.fromkeys(_SELECTIONS, slice(1, 3)),
    "Fill": slice(1, 2),
    "TensorListSetItem": slice(2, 3),
}
"""The inputs in which an op is linear."""

_SCATTERS = {
    **dict.fromkeys(_types("ResourceScatterAdd ResourceScatterSub ResourceScatterNdAdd ResourceScatterNdSub"), (1, 2)),
    **dict.fromkeys(_types("TensorScatterAdd TensorScatterSub"), (1, 2)),
    **dict.fromkeys(_types("Bincount DenseBincount"), (0, 2)),
    **dict.fromkeys(_types("SegmentSum UnsortedSegmentSum"), (1, 0)),
    "HistogramFixedWidth": (0, 0),
    "ScatterNd": (0, 1),
}
"""Ops that add values into a table: the positions of their indices and of their values."""

_BATCH_NORM = re.compile(r"batch_?norm", re.IGNORECASE)
_ROW_BOOKKEEPING = re.compile(r"tensorflow/python/ops/(ragged/|sparse_ops)|^repeat_with_axis$")
_LOADING = re.compile(r"function_def_to_graph|import_graph_def")
_MAX_ROUNDS = 4


class Follower:
    """`growths` has a variable's growth under its handle. `writers` has the last op that wrote each handle."""

    def __init__(self, survey: Survey, counts: Counts, given: Mapping[str, Growth]) -> None:
        self._survey, self._counts, self._given = survey, counts, given
        self._constants: dict[str, list[object]] = {}
        self.growths = {name: given.get(name, FIXED) for name in survey.scope.inputs}
        self.writers: dict[str, Node] = {}
        self._loops: dict[tuple[Node, tuple[Growth, ...]], list[Growth]] = {}
        self._visit(survey.scope)

    def _visit(self, region: Region) -> None:
        for node in region.nodes:
            if node in self._survey.bodies:
                found = self._through(node)
            elif handles := written_handles(node):
                found = self._write(node, handles)
            else:
                found = self._of(node, [self.growths[name] for name in node.inputs])
            for name, growth in zip(node.outputs, found, strict=True):
                self.growths[name] = self._given.get(name) or self._noted(name, growth)

    def _of(self, node: Node, inputs: list[Growth]) -> list[Growth]:
        if node.exchange:
            return [FIXED] * len(node.outputs)
        if (numbers := self._numbers(node, inputs)) is not None:
            return numbers
        if node.type in _SCATTERS and inputs[_SCATTERS[node.type][0]].has_rows:
            return [self._scattered(node, inputs)]
        if node.type == "RaggedTensorToTensor" and self._pads(node, inputs):
            return [Growth(met=node)]
        growth = self._arithmetic(node, inputs)
        if growth.met:
            return [growth] * len(node.outputs)
        if any(each.has_rows for each in inputs):
            return self._on_rows(node, inputs, growth)
        if growth.has_rows:
            return [self._guessed(node, name, growth) for name in node.outputs]
        if node.type == "Sum" and not growth.is_local and not self._counts.is_sure:
            lengths = self._reduced_lengths(node)  # As many constants as rows may be being counted.
            growth = growth.but(is_doubtful=growth.is_doubtful or any(map(self._holds_rows, lengths)))
        return [growth] * len(node.outputs)

    def _numbers(self, node: Node, inputs: list[Growth]) -> list[Growth] | None:
        """The growths of constants, of shapes and of what is taken out of shapes."""
        if (constants := constants_of(node)) is not None:
            self._constants[node.outputs[0]] = constants
            return [self._counts.growth(constants)]
        facts = self._survey.facts
        numbers = [facts[name].numbers for name in node.outputs]
        if node.type == "Size" and inputs[0].axis is not None and numbers[0] in (None, [None]):
            return [count()]
        from_shape = any(facts[name].numbers and facts[name].rank for name in node.inputs)
        is_known = all(each is not None and None not in each for each in numbers)
        if node.type in MEASURES or (from_shape and is_known):
            return [self._counts.growth(each or [None]) for each in numbers]
        return None

    def _arithmetic(self, node: Node, inputs: list[Growth]) -> Growth:
        """The growth of the result, as if the op kept any rows where they are."""
        if node.type in _DIVISIONS and not inputs[0].met and (over := self._divisor_pool(node, inputs[1])):
            return inputs[0].changed().but(over=over, has_rows=False)
        if node.type in _SELECTIONS and _is_guard(inputs[1:]) and not inputs[0].has_rows:
            inputs = [FIXED, *inputs[1:]]
        if met := next((growth.met for growth in inputs if growth.met), None):
            return Growth(met=met)
        pooled = [growth for growth in inputs if growth.is_pooled]
        if pooled and any(growth.has_rows for growth in inputs):
            return self._meeting(node, pooled[0])
        if node.type in _MULTIPLICATIONS and len(inputs) == 2:
            return self._product(node, *inputs)
        if node.type in _DIVISIONS and not (inputs[1].is_pooled or inputs[1].over):
            return self._quotient(node, *inputs)
        if node.type in _TERMS and not self._rounds(node):
            positions = range(len(inputs))[_TERMS[node.type]]
            others = [growth for at, growth in enumerate(inputs) if at not in positions]
            if not any(growth.is_pooled or growth.over for growth in others):
                return added(node, [(node.inputs[at], _as_term(node, at, inputs[at])) for at in positions])
        if culprit := next((growth for growth in inputs if growth.is_pooled or growth.over), None):
            return self._meeting(node, culprit)
        if node.type == "Maximum":  # It guards a division by the number of rows.
            return max(inputs, key=lambda growth: (growth.is_count, growth.is_doubtful)).changed().but(has_rows=False)
        return FIXED

    def _rounds(self, node: Node) -> bool:
        """Whether a cast or a mean gives whole numbers for fractions, and so is not linear."""
        if node.type not in ("Cast", "Mean"):
            return False
        before, after = (self._survey.dtypes[names[0]] for names in (node.inputs, node.outputs))
        return not after.is_floating and (node.type == "Mean" or before.is_floating or after.is_bool)

    def _divisor_pool(self, node: Node, divisor: Growth) -> Node | None:
        """A masked mean's divisor may have been kept from 0 in any way."""
        if divisor.met and divisor.met.type in ("Sum", "Mean") and self._survey.facts[node.inputs[1]].elements == 1:
            return divisor.met
        return divisor.pool if divisor.is_sure else None

    def _product(self, node: Node, one: Growth, other: Growth) -> Growth:
        for name, own, factor in ((node.inputs[1], one, other), (node.inputs[0], other, one)):
            if own.over and not own.has_rows and factor.pool and not factor.over:
                return Growth(frozenset({1}), pool=factor.pool if factor.is_pooled else own.over)
            if own.is_pooled and factor.is_pooled:
                return self._meeting(node, own)
            if 1 in own.powers and own.is_pooled and not (self._counts.is_sure or factor.is_count):
                # Any constant may have been divided by the number of rows in Python.
                return multiplied(own, count(-1) if self._averages(own, name) else factor).but(is_doubtful=True)
            if own.has_rows and name in self._constants and not (self._counts.is_sure or factor.is_count):
                return multiplied(own, count(-1) if self._averages(own, name) else factor).but(is_doubtful=True)
        return multiplied(one, other)

    def _averages(self, growth: Growth, factor: str) -> bool:
        """Whether the factor is a constant such as one over the number of rows, or of the elements that were added."""
        (number, *others) = self._constants.get(factor) or [0]
        if others or not isinstance(number, float) or not 0 < abs(number) <= 1:
            return False
        sizes = [self._survey.batch, *([self._survey.facts[growth.pool.inputs[0]].elements] if growth.pool else [])]
        return any(math.isclose(abs(number) * n, share, rel_tol=1e-5) for n in sizes for share in (1, 0.5))  # type: ignore[operator]

    def _quotient(self, node: Node, dividend: Growth, divisor: Growth) -> Growth:
        if divisor.has_rows:
            return multiplied(dividend, FIXED)
        grows = max(dividend.powers, default=0) > 0 or (dividend.has_rows and dividend.powers == {0})
        power = 1 if divisor.is_doubtful and grows else max(divisor.powers, default=0)
        is_scaled = 1 in dividend.powers or (dividend.has_rows and node.inputs[1] in self._constants)
        is_doubtful = divisor.is_doubtful or (is_scaled and not (self._counts.is_sure or divisor.is_count))
        return multiplied(dividend, Growth(frozenset({-power}), is_doubtful=is_doubtful))

    def _meeting(self, node: Node, culprit: Growth) -> Growth:
        """`node` uses a sum over rows in a way that is not linear."""
        if not culprit.is_sure or _made_in(node, _ROW_BOOKKEEPING):
            return SOMEHOW.but(axis=0)
        return Growth(met=culprit.over or culprit.pool)

    def _on_rows(self, node: Node, inputs: list[Growth], growth: Growth) -> list[Growth]:
        rows = {at: each for at, each in enumerate(inputs) if each.axis is not None}
        rows = {at: each for at, each in rows.items() if each.is_sure} or rows
        scale = Growth(growth.changed().powers or FIXED.powers, over=growth.over, is_doubtful=growth.is_doubtful)
        if not rows:
            is_stack = node.type in _STACKS
            return [self._guessed(node, name, SOMEHOW) if is_stack else SOMEHOW for name in node.outputs]
        at, first = next(iter(rows.items()))
        is_count = all(each.is_count for each in inputs if each.has_rows)
        kept = scale.but(has_rows=True, axis=first.axis, is_sure=first.is_sure, is_count=is_count)
        length = self._length(node.inputs[at], first.axis)
        if node.type == "Where":
            self._counts.symbols[unknown(node.outputs[0], 0).symbols[0]] = node
            return [kept.but(axis=0)]
        if node.type in _REDUCTIONS and self._survey.facts[node.outputs[0]].shape == ():
            return [self._pooled(node, kept.but(is_sure=True), length)]
        if way := self._way(node, {at: each.axis for at, each in rows.items()}):
            if node.type in _PRODUCTS and isinstance(way.outputs[0], int):
                kept = kept.but(powers=FIXED.powers, is_doubtful=False)
            is_moved = first.axis != 0 if node.type == "Reshape" else (node.type, way.outputs[0]) == ("Sum", ADDED)
            if self._survey.batch == 1 and is_moved:  # Shapes and gradients treat all axes of length 1 alike.
                kept = kept.but(is_sure=False)
            return [
                kept.but(axis=form) if isinstance(form, int) else self._pooled(node, kept, length) if form else FIXED
                for form in way.outputs
            ]
        if node.type.startswith("FusedBatchNorm"):
            return [kept, *[FIXED] * (len(node.outputs) - 1)]
        if first.is_sure and self._mixes(node, list(rows.values())):
            return [Growth(met=node)] * len(node.outputs)
        if node.type == "ConcatV2":
            return [kept.but(is_sure=all(each.is_sure and each.axis == first.axis for each in inputs[:-1]))]
        return [self._guessed(node, name, kept, length) for name in node.outputs]

    def _way(self, node: Node, axes: Mapping[int, int | None]) -> Way | None:
        ways = self._survey.ways[node]
        if self._survey.batch == 1 and (node.type in ELEMENTWISE or node.type in _MIXING):
            use = self._survey.use(node)  # The table would take an axis of one row for one that is stretched.
            facts = [
                Fact(tuple(BATCH if axis == axes[at] else n for axis, n in enumerate(fact.shape)))
                if fact.shape and at in axes
                else fact
                for at, fact in enumerate(use.inputs)
            ]
            ways = ways_of(Use(use.op, facts, use.outputs, use.batch))
        return next((way for way in ways if all(way.inputs.get(at) == axis for at, axis in axes.items())), None)

    def _mixes(self, node: Node, rows: Sequence[Growth]) -> bool:
        use = self._survey.use(node)
        if any(fact.shape is None for fact in (*use.inputs, *use.outputs)):
            return False
        if node.type in ELEMENTWISE:
            return len(rows) > 1
        if node.type in _WITH_AXES and use.inputs[-1].integers is None:
            return False
        if node.type in _SLICES and (axis := rows[0].axis) is not None and use.rank() == len(use.result):
            length = use.result[axis]
            is_part = isinstance(length, int) and not use.holds_rows(length)
            return is_part and self._survey.dtypes[node.outputs[0]].is_floating
        return node.type in _MIXING and not _made_in(node, _ROW_BOOKKEEPING)

    def _pooled(self, node: Node, rows: Growth, length: object) -> Growth:
        """The result of an op that loses the rows' axis."""
        if rows.is_count and node.type == "Sum":
            return Growth(rows.powers, pool=self._counts.picker(length), is_count=True).grown(1)
        if rows.is_count or _made_in(node, _BATCH_NORM):
            return FIXED
        if node.type in _REDUCTIONS - {ADDED, "Mean"} or self._rounds(node):
            return Growth(met=node) if rows.is_sure and not _made_in(node, _ROW_BOOKKEEPING) else SOMEHOW
        pooled = rows.but(pool=node, has_rows=False, axis=None)
        if len(pooled.powers) > 1:
            pooled = pooled.grown(1).grown(-1)
        if node.type == "Mean":
            over = node if self._counts.picker(length) else pooled.over
            return pooled.but(over=over, is_doubtful=pooled.is_doubtful and pooled.powers != {0})
        is_doubtful = rows.is_doubtful or (self._survey.batch == 1)  # One row's axis is like any other of length 1.
        return pooled.grown(1).but(is_doubtful=is_doubtful)

    def _scattered(self, node: Node, inputs: list[Growth]) -> Growth:
        """Rows choose where values are added: to a table that all share, or each to its own row of the result."""
        indices, values = (inputs[at] for at in _SCATTERS[node.type])
        into = inputs[0] if _SCATTERS[node.type] == (1, 2) else None
        if met := indices.met or values.met or (into and into.met) or (values.is_pooled and values.pool):
            return Growth(met=met)
        if indices.axis is None:
            return SOMEHOW
        terms = values.changed() if values.has_rows or values.is_count else Growth(is_doubtful=values.is_doubtful)
        total = Growth(terms.powers, pool=node, over=values.over, is_doubtful=terms.is_doubtful).grown(1)
        if node.outputs and (length := self._length(node.outputs[0], 0)) is not None:
            is_open = isinstance(length, Open)
            is_by_row = length == self._survey.batch or (is_open and not indices.is_sure)
            if (into and into.has_rows) or (is_by_row and (self._counts.is_sure or not indices.is_sure)):
                return self._guessed(node, node.outputs[0], SOMEHOW).but(is_doubtful=not self._counts.is_sure)
            if self._holds_rows(length):
                total = total.but(is_sure=False, is_doubtful=total.is_doubtful or is_by_row)
        return total if into is None else added(node, [(node.inputs[0], into), ("", total)]).buried()

    def _pads(self, node: Node, inputs: list[Growth]) -> bool:
        """Whether ragged rows are padded to the longest of them."""
        shape = self._survey.facts[node.outputs[0]].shape or ()
        asked = self._survey.facts[node.inputs[0]].numbers or ()
        is_longest = len(asked) == 1 or -1 in asked[1:2]
        is_open = any(isinstance(length, Open) for length in shape[1:2])
        return is_longest and is_open and any(growth.axis is not None for growth in inputs[1:])

    def _guessed(self, node: Node, name: str, rows: Growth, length: object = None) -> Growth:
        """Where the rows are after an op of which only the shapes are known. Before it, their axis had this length."""
        shape, batch = self._survey.facts[name].shape, self._survey.batch
        if self._survey.dtypes[name] == tf.variant or shape == ():
            return SOMEHOW
        if shape is None:
            return rows.but(axis=0, is_sure=False)
        takes_a_row = node.type in (*_SLICES, "GatherV2", "Unpack") and len(shape) < self._survey.use(node).rank()
        if takes_a_row or node.type.endswith("CandidateSampler"):
            return SOMEHOW
        if node.type in _SLICES and rows.axis is not None:
            return rows
        if rows.axis == 0 and (shape[0] == length or (isinstance(shape[0], Open) and node.type != "Reshape")):
            return rows
        keeps_rank = len(shape) == self._survey.use(node).rank() and batch not in shape
        if keeps_rank and isinstance(self._length(name, rows.axis), Open):
            return rows.but(is_sure=False)
        if batch in shape:
            is_sure = shape[0] == batch and shape.count(batch) == 1 and batch != 1 and node.type not in _STACKS
            return rows.but(axis=shape.index(batch), is_sure=is_sure)
        axes = (axis for axis, n in enumerate(shape) if self._holds_rows(n) or (axis == 0 and isinstance(n, Open)))
        return SOMEHOW if (axis := next(axes, None)) is None else rows.but(axis=axis, is_sure=False)

    def _noted(self, name: str, growth: Growth) -> Growth:
        """Learns the open lengths that rows have. Whatever is made as long as the rows has rows."""
        if growth.axis is not None:
            if self._length(name, growth.axis) == (own := unknown(name, growth.axis)):
                self._counts.symbols.setdefault(own.symbols[0], None)
        elif self._counts.is_sure and not growth.is_local and self._survey.dtypes[name] != tf.variant:
            for axis, length in enumerate(self._survey.facts[name].shape or ()):
                if self._holds_rows(length) or self._counts.picker(length):
                    powers = growth.changed().powers or FIXED.powers
                    return Growth(powers, is_count=True, has_rows=True, axis=axis, is_sure=False)
        return growth

    def _write(self, node: Node, handles: Sequence[str]) -> list[Growth]:
        inputs = [self.growths[name] for name in node.inputs]
        met = next((growth.met for growth in inputs[node.type == "AssignVariableOp" :] if growth.met), None)
        if met:
            new = Growth(met=met)
        elif node.type in _SCATTERS and inputs[1].has_rows:
            new = self._scattered(node, inputs)
        elif node.type == "AssignVariableOp":
            new = inputs[1]
        elif any(growth.has_rows for growth in inputs):
            new = Growth(met=node)
        elif node.type in ("AssignAddVariableOp", "AssignSubVariableOp"):
            new = added(node, [(node.inputs[0], inputs[0]), (node.inputs[1], inputs[1].changed())])
        elif node.type in _SCATTERS and not inputs[1].is_local:
            new = added(node, [(node.inputs[0], inputs[0]), (node.inputs[2], inputs[2].changed())]).buried()
        elif any(growth.is_pooled and growth.powers != {0} for growth in inputs) or any(g.over for g in inputs):
            new = Growth(met=node)
        else:
            new = FIXED
        self.growths |= dict.fromkeys(handles, new)
        self.writers |= dict.fromkeys(handles, node)
        return [FIXED] * len(node.outputs)

    def _through(self, node: Node) -> list[Growth]:
        """How often a loop runs is left out of account: a recurrent layer may stop at the shard's longest row."""
        bodies, handles = self._survey.bodies[node], written_handles(node)
        given = [self.growths[node.inputs[at]] for at in arguments_of(node)]
        if node.type in LOOPS:
            if (key := (node, tuple(given))) not in self._loops:  # Or each level of nesting would multiply the passes.
                self._loops[key] = self._in_every_iteration(bodies[0], given)
            given = self._loops[key]
            names = zip(node.inputs, given, strict=True)
            self.growths |= {name: growth.buried() for name, growth in names if name in handles}
            return [growth.buried() for growth in given[: len(node.outputs)]]
        count = len(node.outputs)
        columns = zip(*(self._results(body, given, [*body.outputs[:count], *handles]) for body in bodies), strict=True)
        met = self.growths[node.inputs[0]].met
        decides = met is not None and self._survey.dtypes[met.inputs[0]].is_floating
        found = [Growth(met=met) if decides and not _is_guard(each) else either(each).buried() for each in columns]
        self.growths |= dict(zip(handles, found[count:], strict=True))
        return found[:count]

    def _in_every_iteration(self, body: Region, given: list[Growth]) -> list[Growth]:
        for _ in range(_MAX_ROUNDS):
            results = self._results(body, given, body.outputs)
            given, before = [either(pair) for pair in zip(given, results, strict=True)], given
            if given == before:
                break
        return given

    def _results(self, body: Region, given: Sequence[Growth], names: Sequence[str]) -> list[Growth]:
        self.growths |= dict(zip(body.inputs, given, strict=True))
        self._visit(body)
        return [self.growths[name] for name in names]

    def _reduced_lengths(self, node: Node) -> list[object]:
        use = self._survey.use(node)
        axes = reduced_axes(use)
        return [length for axis, length in enumerate(use.shape()) if axes and axis in axes[0]]

    def _length(self, name: str, axis: int | None) -> object:
        shape = self._survey.facts[name].shape or ()
        return shape[axis] if axis is not None and axis < len(shape) else None

    def _holds_rows(self, length: object) -> bool:
        return isinstance(length, int | Open) and holds_rows(length, self._survey.batch)


def _as_term(node: Node, position: int, growth: Growth) -> Growth:
    is_as_it_was = node.type in ("ReadVariableOp", "Identity", "EnsureShape", "CheckNumerics")
    is_added = node.type in _ADDITIONS and (node.type, position) != ("Sub", 1)
    return growth if is_as_it_was or is_added else growth.changed()


def _is_guard(choices: Sequence[Growth]) -> bool:
    """Whether a choice only keeps a masked mean from being 0 / 0."""
    return any(growth.over for growth in choices) and not any(growth.met for growth in choices)


def _made_in(node: Node, code: re.Pattern[str]) -> bool:
    """Whether a file or a function of this name was running as the op was made. A loaded op has only its own name."""
    assert node.op is not None
    frames = (frame for frame in node.op.source.traceback or () if not is_users_file(frame.filename))
    names = [name for frame in frames for name in (frame.filename.replace("\\", "/"), frame.name)]
    is_loaded = not names or any(map(_LOADING.search, names))
    return any(map(code.search, [*names, *[node.op.source.name] * is_loaded]))
