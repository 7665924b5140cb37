"""Says why one node is on its device."""

import dataclasses
import difflib
from collections.abc import Iterable, Iterator

from towers.errors import TowersError
from towers.placement.predict.colocation import ANYWHERE, Group, request_of
from towers.placement.predict.placer import Choice, Placement, Rule, check_gpus
from towers.placement.predict.planning import ModelSource, graph_of
from towers.placement.predict.problems import Problem, find_problems, obstacles, why_not
from towers.placement.read.graph import Graph, GraphNode, collector_paused
from towers.placement.read.inlining import inlined


@dataclasses.dataclass(frozen=True)
class Explanation:
    """`device` is None when TensorFlow could not place the node. `reasons` lead from the node to the cause."""

    node: str
    op: str
    device: str | None
    reasons: list[str]
    fix: str


@collector_paused()
def explain(model: ModelSource, node: str, gpus: int = 1, *, soft: bool = False) -> Explanation:
    """Why TensorFlow would put `node` where it does, on a machine with `gpus` GPUs. Needs no GPU, and runs nothing.

    Args:
        model: The path of a SavedModel, a .meta file or a GraphDef; or a `tf.Graph` or `GraphDef`.
        node: A node's or a tensor's name. Inside a function it is `call/node`, or `node` where that is unique.
        gpus: How many GPUs the machine has.
        soft: Whether soft placement is allowed.
    """
    check_gpus(gpus)
    graph_def = graph_of(model)
    graph = inlined(graph_def)
    found = _find(graph, node)
    placement = Placement(graph, gpus, soft)
    group = placement.colocation.group_of[found]
    problems = find_problems(graph_def, placement)
    members = {member.name for member in group.members}
    own = [problem for problem in problems if problem.kind != "unknown_op" and not members.isdisjoint(problem.nodes)]
    reasons = [_request(found), *_ties(placement, found, group)]
    if own:
        reasons += [line for problem in own for line in (problem.message, *_lines(problem.chain))]
        return Explanation(found.name, found.op, None, list(dict.fromkeys(reasons)), own[0].fix)
    choice = placement.choices[group]
    reasons += [*_limits(placement, found, group), *_decision(placement, found, group, choice), *_elsewhere(problems)]
    return Explanation(found.name, found.op, str(choice.device), list(dict.fromkeys(reasons)), _fix(group, choice))


def _find(graph: Graph, wanted: str) -> GraphNode:
    name = wanted.strip().removeprefix("^").partition(":")[0]
    by_name = {node.name: node for node in graph.nodes}
    endings = [full for full in by_name if full.endswith(f"/{name}")]
    if name in by_name or len(endings) == 1:
        return by_name[name if name in by_name else endings[0]]
    near = endings[:3] or _nearest(name, [node.name for node in graph.nodes if not node.name.startswith("Func/")])
    if not endings and any(proto.name == name for function in graph.library.values() for proto in function.node_def):
        raise TowersError(
            f"'{name}' is in a function that is not inlined: XLA compiles it, a dataset runs it or nothing calls it. "
            "Explain the node that calls it; `towers inspect --html` shows each node's function."
        )
    advice = f"Did you mean {' or '.join(map(repr, near))}?" if near else "`towers inspect --html` lists the nodes."
    raise TowersError(f"The graph has no node '{name}'. {advice}")


def _nearest(name: str, names: list[str]) -> list[str]:
    """Compares with as many trailing scopes as were typed. A cheap score picks the few that get the costly one."""
    scopes, pairs = name.count("/") + 1, {name[i : i + 2] for i in range(len(name) - 1)}
    tails = {"/".join(full.split("/")[-scopes:]): full for full in sorted(names, key=len, reverse=True)}
    likely = sorted(tails, key=lambda tail: abs(len(tail) - len(name)) - 2 * sum(pair in tail for pair in pairs))[:500]
    return [tails[tail] for tail in difflib.get_close_matches(name, likely)]


def _request(node: GraphNode) -> str:
    subject = f"'{node.name}' ({node.op})"
    if node.is_glue:
        return f"{subject} stands for part of an inlined call or loop, and asks for {node.device or 'no device'}."
    where = f"its node in function {node.function}" if node.function else "its node in the graph"
    if node.proto.device:
        return f"{subject} asks for {request_of(node)}, which is stored in the `device` field of {where}."
    inherited = f" It takes {request_of(node)} from the call." if node.device else ""
    return f"{subject} has no device stored: the `device` field of {where} is empty.{inherited}"


def _ties(placement: Placement, node: GraphNode, group: Group) -> Iterator[str]:
    if group.pin is not node and group.pin.device:
        yield from _lines(placement.colocation.chain(node, group.pin))
        overrides = "" if request_of(node).matches(request_of(group.pin)) else " That overrides its own request."
        yield f"So it shares a device with '{group.pin.name}', which asks for {request_of(group.pin)}.{overrides}"
    if request_of(group.pin).over(group.requested) != group.requested:
        yield "Others in its group ask for other devices, so soft placement drops the part that they disagree on."
    for link, _, _ in placement.colocation.broken if placement.soft else ():
        if node in (link.node, link.other):
            yield f"{link}, but that cannot hold, and soft placement ignores it."


def _limits(placement: Placement, node: GraphNode, group: Group) -> Iterator[str]:
    for kind in placement.device_types:
        blocking = obstacles(placement, group, kind)
        if blocking and group.requested.kind in (None, kind):
            culprit = node if node in blocking else blocking[0]
            yield from _lines(placement.colocation.chain(node, culprit))
            yield f"'{culprit.name}' cannot run on a {kind}: {why_not(placement, culprit, kind)}."


def _decision(placement: Placement, node: GraphNode, group: Group, choice: Choice) -> Iterator[str]:
    device, subject = choice.device, "It" if choice.node is node else f"'{choice.node.name}', the first of its group,"
    if choice.softened:
        cause = "cannot run it" if placement.exists(group.requested) else "does not exist"
        yield f"{group.requested} {cause}, so soft placement moves it, silently."
    elif group.requested.local == device:
        yield f"{device} exists and can run it."
        return
    yield from _lines(placement.colocation.chain(node, choice.node))
    if choice.rule is Rule.WITH_CONSUMERS:
        yield f"{subject} has no inputs, so it joins the nodes that read it, which are all on {device}."
    elif choice.rule is Rule.WITH_INPUT:
        yield f"{subject} only looks at its input's shape or passes it on, so it joins that input on {device}."
    elif device.kind == "GPU":
        yield f"With no GPU named, TensorFlow takes the first, {device}. It never spreads work over GPUs by itself."
    elif "GPU" in group.kernels and group.requested.kind != "CPU":
        yield f"Its group's kernels prefer the CPU, so it goes to {device}."
    else:
        yield f"That leaves {device}{'' if placement.gpus else ', as this machine has no GPU'}."


def _elsewhere(problems: list[Problem]) -> Iterator[str]:
    if problems:
        yield f"TensorFlow would refuse this graph all the same, over '{problems[0].node}'. See `towers plan`."


def _fix(group: Group, choice: Choice) -> str:
    if group.requested.local == ANYWHERE or choice.softened:
        return "Store a device with `towers place MODEL OUT --all DEVICE`, or use several with `towers replicate`."
    return f"Change the stored device with `towers place MODEL OUT --map {group.requested.local}=DEVICE`."


def _lines(chain: Iterable[object]) -> list[str]:
    return [f"{link}." for link in chain]
