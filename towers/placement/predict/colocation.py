"""Groups of nodes that must share a device, and what each group asks for."""

import collections
import dataclasses
import functools

from towers.devices.names import DeviceName
from towers.placement.predict.op_traits import Kernels, host_only, is_source_of_state, ties
from towers.placement.read.graph import Graph, GraphNode, stored_device

ANYWHERE = DeviceName()


@dataclasses.dataclass(eq=False, slots=True)
class Group:
    """`state` is the part of `requested` that comes from a variable or other resource, which no user of it overrides.

    `pin` is the member that the request comes from. `kernels` maps the device types that can run every member to a
    priority.
    """

    members: list[GraphNode]
    requested: DeviceName
    state: DeviceName
    pin: GraphNode
    kernels: dict[str, int]


@dataclasses.dataclass(frozen=True, slots=True)
class Link:
    """`node` must be with `other`: because it takes a resource or reference from it, or else through `_class`."""

    node: GraphNode
    other: GraphNode
    is_resource: bool

    def __str__(self) -> str:
        how = "takes a resource or reference from" if self.is_resource else "is colocated (_class) with"
        return f"'{self.node.name}' {how} '{self.other.name}'"


class Colocation:
    """Joins the groups in TensorFlow's order. A link that cannot hold is left out, and listed in `broken` with
    the pins of its two sides.
    """

    def __init__(self, graph: Graph, kernels: Kernels, soft: bool) -> None:
        self._soft = soft
        self._links: dict[GraphNode, list[Link]] = collections.defaultdict(list)
        self._trees: dict[GraphNode, dict[GraphNode, Link | None]] = {}
        self.broken: list[tuple[Link, GraphNode, GraphNode]] = []
        self.host_only = set(host_only(graph))
        self.group_of = {node: _alone(node, kernels(node)) for node in graph.nodes}
        for edge in graph.edges:
            if ties(edge) and self._join(link := Link(edge.target, edge.source, is_resource=True)):
                self._note(link)
        self._join_classes(graph)
        for group in map(self.group_of.__getitem__, self.host_only):
            group.kernels = _common(group.kernels, {"CPU": 0}) or group.kernels

    def chain(self, node: GraphNode, origin: GraphNode) -> list[Link]:
        """The fewest links that lead from a node to another of its group."""
        if origin not in self._trees:
            tree: dict[GraphNode, Link | None] = {origin: None}
            for reached in (queue := [origin]):
                for onward in self._links[reached]:
                    if (far := _far_end(onward, reached)) not in tree:
                        tree[far] = onward
                        queue.append(far)
            self._trees[origin] = tree
        chain = []
        while link := self._trees[origin][node]:
            chain.append(link)
            node = _far_end(link, node)
        return chain

    def _join_classes(self, graph: Graph) -> None:
        """TensorFlow joins each node to the first that used the same name, which need not be the one so named."""
        first_with: dict[str, GraphNode] = {}
        joined = []
        for node in graph.nodes:
            for name in (*node.colocated, node.name):
                if (first := first_with.setdefault(name, node)) is not node:
                    link = Link(first, node, False) if name == node.name else Link(node, first, False)
                    if self._join(link):
                        joined.append((name, link))
        named = {node.name: node for node in graph.nodes}
        for name, link in joined:
            if name in named and self.group_of[named[name]] is self.group_of[link.node]:
                for end in (link.node, link.other):
                    self._note(Link(end, named[name], is_resource=False))
            else:
                self._note(link)

    def _join(self, link: Link) -> bool:
        mine, theirs = self.group_of[link.node], self.group_of[link.other]
        if mine is theirs:
            return True
        wanted = mine.requested
        if link.is_resource and not _compatible(wanted, theirs.requested):
            wanted = mine.state.over(theirs.requested)
        state = _merged(mine.state, theirs.state, soft=False)
        requested = _merged(wanted, theirs.requested, self._soft)
        kernels = _common(mine.kernels, theirs.kernels)
        if state is None or requested is None or not kernels:
            self.broken.append((link, mine.pin, theirs.pin))
            return False
        small, large = (mine, theirs) if len(mine.members) < len(theirs.members) else (theirs, mine)
        requested = _over(state, requested)
        sides = (mine, theirs) if link.is_resource and mine.state != ANYWHERE else (theirs, mine)
        large.pin = max(sides, key=lambda side: _claim(side.requested, side.state, requested)).pin
        large.members += small.members
        large.requested, large.state, large.kernels = requested, state, kernels
        self.group_of.update(dict.fromkeys(small.members, large))
        return True

    def _note(self, link: Link) -> None:
        self._links[link.node].append(link)
        self._links[link.other].append(link)


def request_of(node: GraphNode) -> DeviceName:
    """The device that the node itself asks for."""
    return stored_device(node.device) or ANYWHERE


def _alone(node: GraphNode, kernels: dict[str, int]) -> Group:
    request = request_of(node)
    return Group([node], request, request if is_source_of_state(node) else ANYWHERE, node, kernels)


def _far_end(link: Link, near: GraphNode) -> GraphNode:
    return link.other if link.node is near else link.node


_compatible = functools.lru_cache(maxsize=4096)(DeviceName.matches)
_over = functools.lru_cache(maxsize=4096)(DeviceName.over)


@functools.lru_cache(maxsize=4096)
def _claim(requested: DeviceName, state: DeviceName, outcome: DeviceName) -> tuple[bool, ...]:
    """How much of a joined group's request is owed to one side."""
    same_type = outcome.kind is not None and requested.kind == outcome.kind
    return requested == outcome, same_type, state != ANYWHERE, requested != ANYWHERE


@functools.lru_cache(maxsize=4096)
def _merged(one: DeviceName, other: DeviceName, soft: bool) -> DeviceName | None:
    """Soft placement settles a clash of indexes by dropping the index, and one of types by dropping both."""
    drops: list[dict] = [{}, {"index": None}, {"index": None, "kind": None}]
    for drop in drops if soft else drops[:1]:
        if (kept := dataclasses.replace(one, **drop)).matches(other):
            return dataclasses.replace(kept.over(other), **drop)
    return None


def _common(one: dict[str, int], other: dict[str, int]) -> dict[str, int]:
    """The device types of both. One side's priorities hold unless the other side has priorities that disagree."""
    if one == other:
        return one
    shared = [{kind: side[kind] for kind in one if kind in other} for side in (one, other)]
    ranked = [side for side in shared if any(side.values())]
    agree = len({max(side, key=side.__getitem__) for side in ranked}) == 1
    return ranked[0] if agree else dict.fromkeys(shared[0], 0)
