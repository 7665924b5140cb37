"""Finds the towers in a graph by their name scopes, and the classic mistakes in how they are laid out."""

import collections
import dataclasses
import re
from collections.abc import Container, Iterable, Iterator, Mapping

from towers.devices.names import DeviceName
from towers.placement.predict.sizes import Variable
from towers.placement.read.graph import GraphNode, stored_device

_TOWER = re.compile(r"(?<![^/])(?:\w*?(?:tower|clone|replica)|gpu)[_-]?(\d{1,6})(?:_\d+)?(?=/)", re.IGNORECASE)
_BACKWARD = re.compile(r"(?<![^/])(gradients(_\d+)?|gradient_tape)/")
_READS = frozenset({"Identity", "ReadVariableOp", "Enter", "Switch", "RefSwitch", "Cast"})


@dataclasses.dataclass(frozen=True)
class TowerScope:
    """`device` is where most of its forward ops are, and `ops` counts all of them, variables apart, by device."""

    name: str
    device: str
    ops: dict[str, int]
    variables: int
    variable_bytes: int


@dataclasses.dataclass(frozen=True)
class Mistake:
    kind: str
    message: str
    fix: str


class Towers:
    """The towers among some nodes, given each node's device and the variables among them."""

    def __init__(self, devices: Mapping[GraphNode, str], variables: Mapping[GraphNode, Variable]) -> None:
        self._variables = variables
        variable_names = {node.name for node in variables}
        scopes = {node: tower_scope(node.name, variable_names) for node in devices}
        self._index = {node: int(scope[1]) if scope else None for node, scope in scopes.items()}
        names: dict[int, str] = {}
        self._forward: dict[int, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        self._backward: dict[int, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        for node, scope in scopes.items():
            if scope and not node.is_glue and node not in variables:
                names.setdefault(index := int(scope[1]), scope[0])
                (self._backward if _BACKWARD.search(node.name) else self._forward)[index][devices[node]] += 1
        owned = collections.defaultdict(list)
        for node, variable in variables.items():
            owned[self._index[node]].append(variable)
        self.scopes = [
            TowerScope(
                name,
                _busiest(self._forward[index]),
                dict(sorted((self._forward[index] + self._backward[index]).items())),
                len(owned[index]),
                _bytes(owned[index]),
            )
            for index, name in sorted(names.items())
        ]

    def mistakes(self) -> list[Mistake]:
        if len(self.scopes) < 2:
            return []
        return [*self._unshared(), *self._variables_in_a_tower(), *self._backward_on_one_device()]

    def _unshared(self) -> Iterator[Mistake]:
        """Towers may each keep a little, such as moving averages, but not most of the model."""
        shared, private = [], collections.defaultdict(list)
        for node, variable in self._variables.items():
            readers = self._readers(node)
            if len(readers) > 1 or (not node.consumers and not readers):
                shared.append(variable)
            elif readers:
                private[readers.pop()].append(variable)
        own = [variable for variables in private.values() for variable in variables]
        if len(private) > 1 and (_bytes(own), len(own)) > (_bytes(shared), len(shared)):
            first, second, *_ = (variables[0].name for variables in private.values())
            yield Mistake(
                "unshared_variables",
                f"The towers do not share their variables: {len(own):,} are each used by one tower alone, such as "
                f"'{first}' and '{second}'. Unless something keeps them equal, each tower trains its own model.",
                "Create the variables once and reuse them in every tower, as towers.build_towers does.",
            )

    def _variables_in_a_tower(self) -> Iterator[Mistake]:
        homes = {scope.device: scope.name for scope in self.scopes}
        gpus = [device for device in homes if _name(device).kind == "GPU" or _name(device).index]
        default = next((device for device in gpus if _name(device).local == DeviceName(kind="GPU", index=0)), "")
        inside = collections.defaultdict(list)
        for variable in self._variables.values():
            if (device := variable.device or default) in gpus:
                inside[device].append(variable)
        if len(inside) == 1 and len(homes) > 1:
            [(device, variables)] = inside.items()
            unpinned = "" if variables[0].device else " (a variable with no device goes there)"
            yield Mistake(
                "variables_in_tower",
                f"Variables are on {homes[device]}'s device, {device}{unpinned}, which must then serve every other "
                f"tower too: {len(variables):,} of {len(self._variables):,}, such as '{variables[0].name}'.",
                "Create them under towers.pin_variables(), or move them with `towers place --variables /cpu:0`.",
            )

    def _backward_on_one_device(self) -> Iterator[Mistake]:
        passes = {index: _busiest(counts) for index, counts in self._backward.items() if counts}
        if len(set(passes.values())) == 1 and len({_busiest(self._forward[index]) for index in passes}) > 1:
            where = passes.popitem()[1] or "the first GPU, as it has no device stored"
            yield Mistake(
                "backward_on_one_device",
                f"The towers' forward passes are on their own devices, but every backward pass is on {where}.",
                "Compute each tower's gradients inside its device scope, or pass colocate_gradients_with_ops=True.",
            )

    def _readers(self, variable: GraphNode) -> set[int]:
        """The towers that compute with a variable. In a log, which has no edges, the one that it is named for."""
        readers = set() if variable.consumers else {self._index[variable]}
        seen = {variable}
        for node in (queue := [variable]):
            for target in (edge.target for edge in node.consumers if edge.target not in seen):
                seen.add(target)
                if target.op in _READS:
                    queue.append(target)
                elif not target.name.startswith(f"{variable.name}/") and "Apply" not in target.op:
                    readers.add(self._index[target])
        return {index for index in readers if index is not None}


def tower_scope(node_name: str, variable_names: Container[str]) -> re.Match[str] | None:
    """The innermost tower scope in a name, and its number: `tower_1/gradients/tower_0/x_grad` is tower 0's work.

    A variable called `replica_1` has nodes under its name, but is no tower.
    """
    scopes = [scope for scope in _TOWER.finditer(node_name) if node_name[: scope.end()] not in variable_names]
    return scopes[-1] if scopes else None


def _name(device: str) -> DeviceName:
    return stored_device(device) or DeviceName()


def _busiest(counts: collections.Counter[str]) -> str:
    return max(counts, key=counts.__getitem__, default="")


def _bytes(variables: Iterable[Variable]) -> int:
    return sum(variable.bytes or 0 for variable in variables)
