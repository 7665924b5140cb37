"""The pass that decides when each node of a sharded scope runs.

A step goes through rounds. In round `r` the towers run their nodes, their parts are merged, and then whole work runs
once. Round 0 has only that last part. Row work keeps its order, and starts a new round only where it must wait.
Whole work and exchanges wait as long as they can, so that many small sums travel as one bucket.
"""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.keras.variables import backend_variable
from towers.compiler.ir.effects import is_callback, only_uses_variables, written_handles
from towers.compiler.ir.nodes import HOST, TOWER, Node, alias, compute
from towers.compiler.manual.collectives import GATHER, SUM
from towers.compiler.scheduling.layer_groups import is_large
from towers.compiler.sharding.partitioning import Once, Part, ShardedScope, Spanning, is_part

NUMBERS = frozenset({"offset", "size"})
"""What each tower knows of its own shard."""
_PLAIN_READS = ("ReadVariableOp", "VariableShape")
_EFFECTS = "effects"


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot(Node):
    """Reads a variable for the towers, which know it as `variable/N` and `value/N` until it is next written."""


@dataclasses.dataclass(frozen=True, eq=False)
class Timetable:
    """Each node with its round, in program order. A cheap whole node is in both lists if both sides need it.

    `snapshots` are numbered as the towers' nodes know them. The value that one reads is current from the end of the
    first round in its `lives` to the end of the second.
    """

    on_towers: dict[Node, int]
    once: dict[Node, int]
    snapshots: list[Snapshot]
    lives: list[tuple[int, int]]
    specs: dict[str, tf.TensorSpec]
    last: int


def timetable(scope: ShardedScope, variables: Mapping[str, Any], sums_early: bool = False) -> Timetable:
    """`variables` are those that the modes manage, by the name of their handle.

    With `sums_early`, a large sum is made as soon as it can be, so that the towers can let their parts go.
    """
    specs = dict(scope.specs)
    steps = list(_with_snapshots(_by_side(scope, variables, specs), variables))
    before = _order(steps, variables)
    on_towers, earliest = _earliest(steps, before)
    last = max(
        [*on_towers.values(), *(time + isinstance(node, Spanning) for node, time in earliest.items())], default=0
    )
    once = _latest(steps, before, on_towers, earliest, last)
    if sums_early:
        once |= {node: earliest[node] for node in once if node.exchange == SUM and is_large(specs[node.inputs[0]])}
    snapshots = [node for node in once if isinstance(node, Snapshot)]
    return Timetable(on_towers, once, snapshots, _lives(once, last), specs, last)


_Step = tuple[Node, bool]
"""A node, and whether it is on the towers."""


def _by_side(scope: ShardedScope, variables: Mapping[str, Any], specs: dict[str, tf.TensorSpec]) -> list[_Step]:
    """From the results back, puts each node on the sides that need it."""
    needs: dict[bool, set[str]] = {True: set(filter(is_part, scope.outputs)), False: set(scope.outputs)}
    steps: list[_Step] = []
    for node in reversed(scope.nodes):
        if isinstance(node, Part):
            for name in (name for name in node.outputs if not is_part(name) and name in needs[False]):
                steps += reversed(_from_first_tower(name, specs))
            sides = [True]
        elif _runs_anywhere(node, variables):
            sides = [side for side in (True, False) if not needs[side].isdisjoint(node.outputs)]
        else:
            sides = [False]
        for side in sides:
            steps.append((node if side or len(sides) == 1 else dataclasses.replace(node), side))
            for name in node.inputs:
                needs[side or is_part(name)].add(name)
    return steps[::-1]


def _runs_anywhere(node: Node, variables: Mapping[str, Any]) -> bool:
    if node.type in _PLAIN_READS:
        return node.inputs[0] in variables
    is_tied = node.exchange or node.has_effect or isinstance(node, Once) or node.place not in (None, TOWER)
    return not is_tied and not (node.op and any(tensor.dtype == tf.resource for tensor in node.op.source.inputs))


def _from_first_tower(name: str, specs: dict[str, tf.TensorSpec]) -> list[_Step]:
    """For a whole value that only the towers can work out, such as the shape of a tensor of theirs."""
    sent, joined, spec = f"{name}@sent", f"{name}/joined", specs[name]
    send, receive = tf.identity, tf.identity
    if spec.dtype == tf.variant:  # TensorFlow cannot concatenate lists.
        send, receive = tf.io.serialize_tensor, lambda text: tf.io.parse_tensor(text, tf.variant)
        spec = tf.TensorSpec([], tf.string)
    specs[sent] = tf.TensorSpec(tf.TensorShape([None]).concatenate(spec.shape), spec.dtype)
    return [
        (compute(sent, lambda value: tf.expand_dims(send(value), 0), name, place=HOST), True),
        (dataclasses.replace(alias(joined, sent), exchange=GATHER), False),
        (compute(name, lambda values: receive(tf.gather(values, 0)), joined, place=HOST), False),
    ]


def _with_snapshots(steps: Sequence[_Step], variables: Mapping[str, Any]) -> Iterator[_Step]:
    """No node on a tower writes a variable, so each can read the one snapshot that was taken since the last write."""
    current: dict[str, int] = {}
    count = 0
    for node, is_on_towers in steps:
        if not is_on_towers:
            for handle in written_handles(node):
                current.pop(handle, None)
            yield node, False
            continue
        for handle in dict.fromkeys(name for name in node.inputs if name in variables and name not in current):
            current[handle], count = count, count + 1
            yield Snapshot(_reader(variables[handle]), (handle,), (f"value/{current[handle]}",)), False
        inputs = tuple(f"variable/{current[name]}" if name in variables else name for name in node.inputs)
        yield (node if inputs == node.inputs else dataclasses.replace(node, inputs=inputs)), True


def _reader(variable: Any) -> Any:
    own = backend_variable(variable)
    return lambda handle: [tf.ensure_shape(tf.raw_ops.ReadVariableOp(resource=handle, dtype=own.dtype), own.shape)]


def _order(steps: Sequence[_Step], variables: Mapping[str, Any]) -> dict[Node, list[Node]]:
    """For each whole node, those that it must follow although it reads nothing of theirs, as in a `tf.function`."""
    writers: dict[str, list[Node]] = collections.defaultdict(list)
    readers: dict[str, list[Node]] = collections.defaultdict(list)
    before: dict[Node, list[Node]] = collections.defaultdict(list)
    for node in (node for node, is_on_towers in steps if not is_on_towers):
        used, written = {name for name in node.inputs if name in variables}, set(written_handles(node))
        resources = zip(node.inputs, node.op.source.inputs, strict=False) if node.op else ()
        has_others = any(tensor.dtype == tf.resource and name not in variables for name, tensor in resources)
        if has_others or not only_uses_variables(node):
            used, written = used | {_EFFECTS}, written | {_EFFECTS}
        if is_callback(node.op):  # It may read any variable, or assign one that has been read.
            before[node] += [user for name in variables for user in (*writers[name], *readers[name])]
            used |= {name for name in variables if name not in written}
        for name in used:
            before[node] += writers[name]
            if name in written:
                before[node] += readers.pop(name, [])
                writers[name] = [node]
            else:
                readers[name].append(node)
    return before


def _sources(node: Node, is_on_towers: bool, made: Mapping[tuple[str, bool], Node]) -> Iterator[Node]:
    """The nodes whose outputs this one reads: those on its own side, if there are any."""
    for name in node.inputs:
        name = name.replace("variable/", "value/", 1) if is_on_towers and name.startswith("variable/") else name
        if source := made.get((name, is_on_towers)) or made.get((name, not is_on_towers)):
            yield source


def _makers(steps: Sequence[_Step]) -> dict[tuple[str, bool], Node]:
    return {(name, side): node for node, side in steps for name in node.outputs}


def _earliest(steps: Sequence[_Step], before: Mapping[Node, list[Node]]) -> tuple[dict[Node, int], dict[Node, int]]:
    """A spanning node runs after all other whole work of its round."""
    made, on_towers, once, current = _makers(steps), dict[Node, int](), dict[Node, int](), 1
    for node, is_on_towers in steps:
        sources = [*_sources(node, is_on_towers, made), *before.get(node, ())]
        if is_on_towers:
            current = on_towers[node] = max([current, *(once[each] + 1 for each in sources if each in once)])
        else:
            times = (on_towers.get(each) or once[each] + isinstance(each, Spanning) for each in sources)
            once[node] = max([int(any(map(is_part, node.inputs))), *times])
    return on_towers, once


def _latest(
    steps: Sequence[_Step],
    before: Mapping[Node, list[Node]],
    on_towers: Mapping[Node, int],
    earliest: Mapping[Node, int],
    last: int,
) -> dict[Node, int]:
    made, latest = _makers(steps), dict.fromkeys(earliest, last)
    for node, is_on_towers in reversed(steps):
        if isinstance(node, Spanning):
            latest[node] = earliest[node]
        deadline = on_towers[node] - 1 if is_on_towers else latest[node]
        for source in (*_sources(node, is_on_towers, made), *before.get(node, ())):
            if source in latest:
                latest[source] = min(latest[source], deadline)
    return latest


def _lives(once: Mapping[Node, int], last: int) -> list[tuple[int, int]]:
    written: dict[str, int] = {}
    lives: list[tuple[int, int]] = []
    current: dict[str, int] = {}
    for node, time in once.items():
        if isinstance(node, Snapshot):
            current[node.inputs[0]] = len(lives)
            lives.append((written.get(node.inputs[0], 0), last))
        if is_callback(node.op):  # A mode might read them only after Python has assigned them.
            for taken in current.values():
                lives[taken] = lives[taken][0], time
            current.clear()
        for handle in written_handles(node):
            written[handle] = time
            if (number := current.pop(handle, None)) is not None:
                lives[number] = lives[number][0], time
    return lives
