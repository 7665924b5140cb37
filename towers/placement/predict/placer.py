"""TensorFlow's choice of a device for every node, on a machine with one CPU and N GPUs."""

import dataclasses
import enum
import functools

from towers.devices.names import DeviceName
from towers.errors import TowersError
from towers.placement.predict.colocation import Colocation, Group
from towers.placement.predict.op_traits import Kernels
from towers.placement.read.graph import Graph, GraphNode
from towers.placement.read.stored import REF

_THIS_TASK = DeviceName(job="localhost", replica=0, task=0)


class Rule(enum.Enum):
    """How a group's device was picked from those that it allows."""

    FIRST_ALLOWED = enum.auto()
    WITH_INPUT = enum.auto()
    WITH_CONSUMERS = enum.auto()


@dataclasses.dataclass(frozen=True, slots=True)
class Choice:
    """A group's device, picked when `node` was placed. `softened` says that the group's request was not met."""

    device: DeviceName
    node: GraphNode
    rule: Rule
    softened: bool


class Placement:
    """Places every group that can be placed; the others are missing from `choices`."""

    def __init__(self, graph: Graph, gpus: int, soft: bool) -> None:
        self.graph, self.gpus, self.soft = graph, gpus, soft
        self.device_types = ["GPU", "CPU"] if gpus else ["CPU"]
        self.kernels = Kernels(self.device_types)
        self.colocation = Colocation(graph, self.kernels, soft)
        self.choices: dict[Group, Choice] = {}
        self.devices: dict[GraphNode, DeviceName] = {}
        for node in sorted(graph.nodes, key=_is_generator):
            group = self.colocation.group_of[node]
            if choice := self.choices.get(group) or self._choose(node, group):
                self.choices[group], self.devices[node] = choice, choice.device

    def exists(self, name: DeviceName) -> bool:
        """Whether any device answers to this name."""
        return any(_first_device(name, kind, self.gpus) for kind in ("CPU", "GPU"))

    def _choose(self, node: GraphNode, group: Group) -> Choice | None:
        kinds = sorted(group.kernels, key=lambda kind: -group.kernels[kind])
        for attempt, name in enumerate(_attempts(group.requested, group.state, self.soft)):
            if first := next(filter(None, (_first_device(name, kind, self.gpus) for kind in kinds)), None):
                near, rule = self._neighbour(node)
                if near and near.kind in kinds and near.matches(name):
                    return Choice(near, node, rule, attempt > 0)
                return Choice(first, node, Rule.FIRST_ALLOWED, attempt > 0)
        return None

    def _neighbour(self, node: GraphNode) -> tuple[DeviceName | None, Rule]:
        """The device that would save this node a copy."""
        if _is_generator(node):
            devices = {self.devices.get(edge.target) for edge in node.consumers}
            return devices.pop() if len(devices) == 1 else None, Rule.WITH_CONSUMERS
        if node.inputs and (node.op in ("Shape", "Size", "Rank") or _is_lone_identity(node)):
            # TensorFlow takes the oldest edge, which after inlining can be a control edge.
            oldest = min([*node.inputs.values(), *node.controls], key=lambda edge: edge.serial)
            return self.devices.get(oldest.source), Rule.WITH_INPUT
        return None, Rule.FIRST_ALLOWED


def check_gpus(gpus: int) -> None:
    if isinstance(gpus, bool) or not isinstance(gpus, int) or gpus < 0:
        raise TowersError(f"The number of GPUs must be a whole number, 0 or more, not {gpus!r}.")


def _is_generator(node: GraphNode) -> bool:
    """A constant, a placeholder or a handle, which is placed last so that it can join its consumers."""
    return not node.inputs and len(node.outputs) == 1 and node.outputs[0] < REF


def _is_lone_identity(node: GraphNode) -> bool:
    """An Identity with no device, between two nodes that ask for the same one."""
    if node.op not in ("Identity", "RefIdentity") or node.device or node.controls:
        return False
    asked = [edge.target.device for edge in node.consumers]
    if not asked and not node.function and not node.is_glue:
        asked = [""]  # In the main graph, a node that nothing reads leads to a hidden sink.
    return asked == [node.tensors[0][0].device]


@functools.lru_cache(maxsize=4096)
def _attempts(requested: DeviceName, state: DeviceName, soft: bool) -> list[DeviceName]:
    """Soft placement first gives up what ordinary ops ask for, then what variables ask for, but never the job."""
    task = dataclasses.replace(requested, kind=None, index=None)
    return [requested, state.over(task), task] if soft else [requested]


@functools.lru_cache(maxsize=4096)
def _first_device(name: DeviceName, kind: str, gpus: int) -> DeviceName | None:
    device = DeviceName(kind=kind, index=name.index or 0)
    exists = (name.index or 0) < (gpus if kind == "GPU" else 1)
    return device if exists and name.matches(device.over(_THIS_TASK)) else None
