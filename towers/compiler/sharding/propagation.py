"""Chooses, for each op of a whole batch's trace, whether it runs on shards and along which axis.

Any choice gives the right result, since an op only ever runs in a `Way` of the table, and its inputs are brought into
the forms that this asks for. The choice decides what has to travel.
"""

import dataclasses
import functools
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence

import tensorflow as tf

from towers.compiler.ir.abstract import Open, holds_rows
from towers.compiler.ir.effects import acts_outside
from towers.compiler.ir.nodes import LOOPS, Node
from towers.compiler.rules.op_sharding import ADDED, WHOLE, Form, Way
from towers.compiler.rules.products import HEAVY
from towers.compiler.rules.reductions import LINEAR
from towers.compiler.rules.registry import MEASURES
from towers.compiler.shapes.inference import Region, Survey, arguments_of
from towers.compiler.sharding.deferred_sums import narrowing

_MAX_PULLS = 4
_KEEPING_PARTS = frozenset({"AddN", "AddV2", "ExpandDims", "Reshape", "Squeeze", "Sum", "Transpose"})
"""Outside a loop, parts are added as soon as anything but these reads them, as a gradient's are on one device."""


@dataclasses.dataclass(frozen=True, eq=False)
class Nested(Way):
    """The way of a loop or a branch. Each tower runs one of its own, unless it `spans` them, and they meet inside."""

    bodies: Sequence["Division"] = ()
    spans: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Division:
    """The choices for one scope. A node without a way runs whole. `results` are the forms that its outputs must have.

    A `free` value is cut, but can also be computed whole without a join. A `batched` one is whole, but grows with
    the batch, as a joined one does.
    """

    scope: Region
    forms: dict[str, Form]
    batched: set[str]
    ways: dict[Node, Way] = dataclasses.field(default_factory=dict)
    free: set[str] = dataclasses.field(default_factory=set)
    results: Sequence[Form] = ()

    def needs(self) -> Iterator[tuple[Node | None, str, Form]]:
        """Each value that is read, with its reader and the form that this needs. The scope's results have no reader."""
        for node in self.scope.nodes:
            if node.type not in MEASURES:
                asked = self.ways[node].inputs if node in self.ways else {}
                yield from ((node, name, asked.get(position)) for position, name in enumerate(node.inputs))
        yield from ((None, name, form) for name, form in zip(self.scope.outputs, self.results, strict=False))

    def meetings(self) -> Iterator[tuple[Node | None, str]]:
        """The reads for which the towers' parts of a value have to be joined or merged."""
        return (
            (node, name) for node, name, form in self.needs() if form != self.forms[name] and not self.is_whole(name)
        )

    def is_whole(self, name: str) -> bool:
        return self.forms[name] is WHOLE or name in self.free

    def is_cut(self, name: str) -> bool:
        return isinstance(self.forms[name], int)


def divide(survey: Survey, rows: Collection[str], data: Collection[str], may_span: bool) -> Division:
    """`rows` are the inputs that the towers have parts of, and `data` the others that may grow with the batch."""
    forms: dict[str, Form] = {name: 0 if name in rows else WHOLE for name in survey.scope.inputs}
    divider = _Divider(survey, may_span, narrowing(survey, rows))
    return divider.divide(survey.scope, forms, set(data), False, [WHOLE] * len(survey.scope.outputs))


class _Divider:
    def __init__(self, survey: Survey, may_span: bool, narrowing: Mapping[Node, int]) -> None:
        self._survey, self._may_span, self._narrowing = survey, may_span, narrowing
        self._nested = functools.cache(self._nested_way)
        self._bodies: dict[Hashable, Division] = {}

    def divide(
        self, scope: Region, forms: Mapping[str, Form], batched: set[str], is_local: bool, results: Sequence[Form] = ()
    ) -> Division:
        """Forward, rows lead to rows. Backward, what row work cuts is made on shards: a mask, or a mean's gradient.

        In a scope that `is_local` to a tower, parts stay parts for as long as they can.
        """
        pulled: dict[Node, Way] = {}
        refused: set[Node] = set()
        pulls = 0
        while True:
            division = Division(scope, dict(forms), set(batched), results=results)
            self._forward(division, pulled, refused, is_local)
            if pulls < _MAX_PULLS and (more := self._backward(division, refused)):
                pulled, pulls = pulled | more, pulls + 1
            elif stuck := self._stuck(division) - refused:
                refused, pulled, pulls = refused | stuck, {}, 0
            else:
                return division

    def _forward(self, division: Division, pulled: Mapping[Node, Way], refused: set[Node], is_local: bool) -> None:
        for node in division.scope.nodes:
            way = None if node in refused else self._way(node, division, pulled, is_local)
            division.forms.update(zip(node.outputs, way.outputs if way else [WHOLE] * len(node.outputs), strict=True))
            if way:
                division.ways[node] = way
                if node.type not in HEAVY and not isinstance(way, Nested) and all(map(division.is_whole, node.inputs)):
                    division.free.update(filter(division.is_cut, node.outputs))
            if node.type not in MEASURES and (_is_draw(node) or any(self._grows(n, division) for n in node.inputs)):
                division.batched.update(name for name in node.outputs if self._is_long(name, division))

    def _way(self, node: Node, division: Division, pulled: Mapping[Node, Way], is_local: bool) -> Way | None:
        if node in self._survey.bodies:
            arguments = [node.inputs[position] for position in arguments_of(node)]
            forms = tuple(division.forms[name] if division.is_cut(name) else WHOLE for name in arguments)
            return self._nested(node, forms, tuple(name in division.batched for name in arguments))
        return (
            self._following_rows(node, division)
            or pulled.get(node)
            or self._keeping_parts(node, division, is_local)
            or self._starting_rows(node, division)
        )

    def _following_rows(self, node: Node, division: Division) -> Way | None:
        """Of the ways that use some input as it is cut, the one that moves the fewest bytes."""
        cuts = {position: division.forms[name] for position, name in enumerate(node.inputs) if division.is_cut(name)}

        def traffic(way: Way) -> int:
            joined = {node.inputs[at] for at, axis in cuts.items() if way.inputs.get(at) != axis} - division.free
            merged = {name for name, form in zip(node.outputs, way.outputs, strict=True) if isinstance(form, str)}
            return sum(map(self._survey.bytes, joined | merged))

        fitting = (way for way in self._survey.ways[node] if any(way.inputs.get(at) == cut for at, cut in cuts.items()))
        return min(fitting, key=traffic, default=None) if cuts else None

    def _keeping_parts(self, node: Node, division: Division, is_local: bool) -> Way | None:
        """A linear op on parts gives parts. So a loop adds up a weight's gradient with no tower waiting."""
        parts = [position for position, name in enumerate(node.inputs) if division.forms[name] == ADDED]
        if not parts or any(map(division.is_cut, node.inputs)):
            return None
        if parts == [self._narrowing.get(node)]:
            return Way({parts[0]: ADDED}, [ADDED])
        if not (is_local or node.type in _KEEPING_PARTS):
            return None
        linear = parts[:1] if node.type == "Mul" else list(range(len(node.inputs))[LINEAR.get(node.type, slice(0))])
        dtypes = (self._survey.dtypes[name] for name in (node.inputs[0], node.outputs[0]))
        is_rounded = node.type in ("Cast", "Mean", "RealDiv") and not all(dtype.is_floating for dtype in dtypes)
        if is_rounded or not (set(parts) <= set(linear) if is_local else parts == linear):
            return None
        return Way(dict.fromkeys(linear, ADDED), [ADDED] * len(node.outputs))

    def _starting_rows(self, node: Node, division: Division) -> Way | None:
        """Heavy work on what has been joined, drawn or padded is shared out again."""
        if node.type not in HEAVY:
            return None

        def order(way: Way) -> Iterator[tuple[bool, int]]:
            for position, axis in way.inputs.items():
                if isinstance(axis, int) and node.inputs[position] in division.batched:
                    length = self._survey.use(node).shape(position)[axis]
                    if holds_rows(length, self._survey.batch):
                        yield axis > 0 and length != self._survey.batch, axis

        ways = [way for way in self._survey.ways[node] if ADDED not in way.outputs and any(order(way))]
        return min(ways, key=lambda way: min(order(way)), default=None)

    def _backward(self, division: Division, refused: set[Node]) -> dict[Node, Way]:
        wanted, pulled = self._to_cut(((name, form) for _, name, form in division.needs()), division), {}
        for node in reversed(division.scope.nodes):
            if node in division.ways or node in refused or node.has_effect:
                continue
            asked = [(port, wanted[name]) for port, name in enumerate(node.outputs) if name in wanted]
            for way in self._survey.ways[node] if asked else ():
                if way.outputs[asked[0][0]] == asked[0][1] and all(isinstance(form, int) for form in way.outputs):
                    pulled[node] = way
                    needs = ((node.inputs[position], form) for position, form in way.inputs.items())
                    wanted |= {name: axis for name, axis in self._to_cut(needs, division).items() if name not in wanted}
                    break
        return pulled

    def _to_cut(self, needs: Iterator[tuple[str, Form]], division: Division) -> dict[str, int]:
        """The whole values that these needs would cut, and that could be made in parts instead."""
        return {
            name: form
            for name, form in needs
            if isinstance(form, int) and division.forms[name] is WHOLE and self._can_be_cut(name, form)
        }

    def _can_be_cut(self, name: str, axis: int) -> bool:
        return self._is_opaque(name) or self._survey.facts[name].has_rows(axis, self._survey.batch)

    def _stuck(self, division: Division) -> set[Node]:
        """The ops that must run whole after all, since a list or private state is neither cut nor joined."""
        makers = {name: node for node in division.scope.nodes for name in node.outputs}
        private = {node.outputs[port] for node, way in division.ways.items() for port in way.private}
        stuck = set()
        for reader, name, form in division.needs():
            if division.scope.graph and (reader is None or name not in makers):
                continue  # What goes in and out is for the loop or the branch to settle.
            if form != division.forms[name] and (self._is_opaque(name) or name in private):
                if form is not WHOLE:
                    stuck.add(reader)
                elif name not in division.free:
                    stuck.add(makers.get(name))
        return {node for node in stuck if node is not None}

    def _nested_way(self, node: Node, forms: tuple[Form, ...], batched: tuple[bool, ...]) -> Way | None:
        if not any(batched) and all(form is WHOLE for form in forms) and not _draws_inside(node):
            return None
        settle = self._loop if node.type in LOOPS else self._branches
        for is_local in [True] * (not acts_outside(node)) + [False] * self._may_span:
            given, results, bodies = settle(node, list(forms), batched, is_local)
            if any(body.ways for body in bodies) and all(self._can_run(body, is_local) for body in bodies):
                inputs = {at: form for at, form in zip(arguments_of(node), given, strict=True) if form is not WHOLE}
                return Nested(inputs, results, bodies=bodies, spans=not is_local)
        return None

    def _loop(
        self, node: Node, forms: list[Form], batched: Sequence[bool], is_local: bool
    ) -> tuple[list[Form], list[Form], list[Division]]:
        """A loop's variable keeps one form. It is whole only if no round gives it another, or would cut it."""
        body, condition = self._survey.bodies[node]
        forms, batched = list(map(self._lasting, body.inputs, forms)), list(batched)
        while True:
            asked = [form if isinstance(form, int) else WHOLE for form in forms]
            division = self._inside(body, forms, batched, is_local, asked)
            kept = [self._kept(division.forms[name], is_local) for name in body.outputs]
            found = list(map(self._lasting, body.inputs, forms, kept, self._wanted_inputs(division)))
            grown = [was or name in division.batched for was, name in zip(batched, body.outputs, strict=True)]
            if (found, grown) == (forms, batched):
                division = dataclasses.replace(division, results=forms)
                return forms, forms, [division, self._inside(condition, forms, batched, is_local, [WHOLE])]
            forms, batched = found, grown

    def _branches(
        self, node: Node, forms: list[Form], batched: Sequence[bool], is_local: bool
    ) -> tuple[list[Form], list[Form], list[Division]]:
        scopes = self._survey.bodies[node]
        bodies = [self._inside(scope, forms, batched, is_local) for scope in scopes]
        forms = [_first(*each) for each in zip(forms, *map(self._wanted_inputs, bodies), strict=True)]
        bodies = [self._inside(scope, forms, batched, is_local) for scope in scopes]
        kept = ([self._kept(body.forms[name], is_local) for name in body.scope.outputs] for body in bodies)
        results = list(map(self._lasting, node.outputs, *kept))
        return forms, results, [self._inside(scope, forms, batched, is_local, results) for scope in scopes]

    def _inside(
        self,
        scope: Region,
        forms: Sequence[Form],
        batched: Sequence[bool],
        is_local: bool,
        results: Sequence[Form] = (),
    ) -> Division:
        if (key := (scope, tuple(forms), tuple(batched), is_local, tuple(results))) not in self._bodies:
            names = {name for name, grows in zip(scope.inputs, batched, strict=True) if grows}
            given = dict(zip(scope.inputs, forms, strict=True))
            self._bodies[key] = self.divide(scope, given, names, is_local, results)
        return self._bodies[key]

    def _wanted_inputs(self, body: Division) -> list[Form]:
        """The axis of each whole input that the body reads only in parts."""
        needs = [(name, form) for reader, name, form in body.needs() if reader]
        read_whole = {name for name, form in needs if form is WHOLE}
        wanted = self._to_cut((need for need in needs if need[0] not in read_whole), body)
        return [wanted.get(name) for name in body.scope.inputs]

    def _kept(self, form: Form, is_local: bool) -> Form:
        """The form in which a value leaves a scope."""
        return form if isinstance(form, int) or (is_local and form == ADDED) else WHOLE

    def _lasting(self, name: str, *forms: Form) -> Form:
        """The first of these forms that suits a value in every round or branch, where its length may be another."""
        return _first(*(form for form in forms if not isinstance(form, int) or self._can_be_cut(name, form)))

    def _can_run(self, body: Division, is_local: bool) -> bool:
        if is_local:
            spans = any(isinstance(way, Nested) and way.spans for way in body.ways.values())
            if spans or any(body.meetings()):
                return False
        unmet = ((name, form) for _, name, form in body.needs() if form != body.forms[name] and self._is_opaque(name))
        return all(form is WHOLE and name in body.free for name, form in unmet)

    def _grows(self, name: str, division: Division) -> bool:
        return name in division.batched or division.is_cut(name)

    def _is_long(self, name: str, division: Division) -> bool:
        shape, batch = self._survey.facts[name].shape, self._survey.batch
        is_long = shape is None or any(isinstance(length, Open) or holds_rows(length, batch) for length in shape)
        return is_long and not isinstance(division.forms[name], str) and self._survey.dtypes[name] != tf.resource

    def _is_opaque(self, name: str) -> bool:
        return self._survey.dtypes[name] == tf.variant


def _first(*forms: Form) -> Form:
    return next((form for form in forms if form is not WHOLE), WHOLE)


def _is_draw(node: Node) -> bool:
    return node.type.startswith("Stateless") and ("Random" in node.type or "Normal" in node.type)


def _draws_inside(node: Node) -> bool:
    return node.op is not None and any(kind.startswith("StatelessRandom") for kind in node.op.inner_types())
