"""How much of a step runs on shards, and where its rows are joined."""

import collections
import dataclasses
from collections.abc import Iterator

from towers.compiler.ir.lines import line_of
from towers.compiler.ir.nodes import LOOPS, Node, ancestors
from towers.compiler.rules.products import HEAVY, arithmetic
from towers.compiler.rules.registry import MEASURES
from towers.compiler.shapes.inference import Region, Survey
from towers.compiler.sharding.propagation import Division, Nested

_ROUNDS = 10
"""Of a loop that does not say."""


@dataclasses.dataclass(frozen=True)
class Join:
    """An op that needs rows from all towers. `bytes` are those of the joined tensors, in one call."""

    file: str
    line: int
    op: str
    bytes: int


@dataclasses.dataclass(frozen=True)
class Report:
    """`share` is the part of the arithmetic on the batch that runs on shards. `joins` has the largest first."""

    share: float
    joins: tuple[Join, ...]

    def __str__(self) -> str:
        head = f"{self.share:.1%} of the arithmetic runs on shards."
        if not self.joins:
            return f"{head} No rows are joined."
        rows = [("Where", "Op", "Bytes"), *((f"{j.file}:{j.line}", j.op, f"{j.bytes:,}") for j in self.joins)]
        where, op, size = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join([f"{head} Rows are joined for:", *(f"{a:{where}}  {b:{op}}  {c:>{size}}" for a, b, c in rows)])


def report(division: Division, survey: Survey) -> Report:
    sizes = collections.Counter[tuple[str, int, str]]()
    for node, size in _joins(division, survey):
        sizes[*line_of(node), node.type] += size
    work = collections.Counter[bool]()
    for _, is_on_shards, amount in _work(division, survey):
        work[is_on_shards] += amount
    joins = tuple(Join(*place, size) for place, size in sizes.most_common())
    return Report(work[True] / work.total() if work.total() else 1.0, joins)


def culprit(division: Division, survey: Survey) -> Node:
    """The join before the heaviest whole op, or else that op."""
    heaviest = max((item for item in _work(division, survey) if not item[1]), key=lambda item: item[2])[0]
    joining = {node for node, _ in _joins(division, survey)}
    before = [*ancestors(division.scope.nodes, heaviest.inputs), heaviest]
    return next((node for node in reversed(before) if node in joining), heaviest)


def _joins(division: Division, survey: Survey) -> Iterator[tuple[Node, int]]:
    """A value is joined once, for its first reader."""
    readers: dict[str, Node] = {}
    for reader, name in division.meetings():
        if reader and division.is_cut(name):
            readers.setdefault(name, reader)
    yield from ((node, survey.bytes(name)) for name, node in readers.items())
    for node, way in division.ways.items():
        for body in way.bodies if isinstance(way, Nested) else ():
            yield from ((inner, size * _rounds(node, survey)) for inner, size in _joins(body, survey))


def _work(division: Division, survey: Survey) -> Iterator[tuple[Node, bool, int]]:
    """Each op on the batch. The update is left out, and so is all else that costs the same for any batch."""
    nodes = division.scope.nodes
    ends = [name for node in nodes if node in division.ways or node.type in HEAVY for name in node.inputs]
    before_update = set(ancestors(nodes, [*ends, *division.scope.outputs]))
    for node in nodes:
        way, grows = division.ways.get(node), any(n in division.batched or division.is_cut(n) for n in node.inputs)
        if isinstance(way, Nested):
            for body in way.bodies:
                yield from ((n, is_cut, amount * _rounds(node, survey)) for n, is_cut, amount in _work(body, survey))
        elif way or (grows and node.type not in MEASURES and (node in before_update or _is_heavy(node))):
            yield node, way is not None, _arithmetic(node, survey)


def _is_heavy(node: Node) -> bool:
    return node.op is not None and not HEAVY.keys().isdisjoint({node.type, *node.op.inner_types()})


def _arithmetic(node: Node, survey: Survey) -> int:
    bodies: list[Region] = survey.bodies.get(node, [])
    if not bodies:
        return arithmetic(survey.use(node))
    return _rounds(node, survey) * sum(_arithmetic(inner, survey) for body in bodies for inner in body.nodes)


def _rounds(node: Node, survey: Survey) -> int:
    """A traced loop's second variable is its `maximum_iterations`."""
    if node.type not in LOOPS:
        return 1
    limit = survey.facts[node.inputs[1]].integers if len(node.inputs) > 1 else None
    return limit[0] if limit and limit[0] > 0 else _ROUNDS
