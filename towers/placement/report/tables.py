"""What `inspect` finds, and the tables of `inspect` and `plan`, which the terminal and the page share."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from towers.devices.sizes import size
from towers.placement.predict.planning import Plan
from towers.placement.predict.sizes import Transfer, Variable
from towers.placement.read.events_file import KERAS_SUMMARY
from towers.placement.report.tower_scopes import Mistake, TowerScope


@dataclasses.dataclass(frozen=True)
class DeviceUse:
    """One device, under all its spellings. `ops` leaves out the variables."""

    device: str
    ops: int
    variables: int
    variable_bytes: int


@dataclasses.dataclass(frozen=True)
class Inspection:
    """`devices` counts the nodes, function bodies included, by the device exactly as stored: "" is none."""

    source: str
    format: str
    nodes: int
    function_nodes: int
    devices: dict[str, int]
    by_device: list[DeviceUse]
    variables: list[Variable] = dataclasses.field(repr=False)
    towers: list[TowerScope]
    warnings: list[Mistake]
    transfers: list[Transfer] = dataclasses.field(default_factory=list)
    unknown_ops: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class TextTable:
    """The first `labels` columns are text, and the rest figures."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1


def headline(report: Inspection) -> str:
    in_functions = f" and {report.function_nodes:,} in functions" if report.function_nodes else ""
    return f"{report.format}: {count(report.nodes, 'node')}{in_functions}, {count(len(report.variables), 'variable')}"


def notes(report: Inspection) -> list[str]:
    """Facts that a table would not make plain."""
    found = []
    if report.format == KERAS_SUMMARY:
        found.append("Keras 3 logs its layers, but no ops or devices. Inspect what model.export(folder) writes.")
    elif report.devices.get(""):
        found.append("A node with no device goes to GPU:0 if it can. The plan command shows where each would run.")
    if report.unknown_ops:
        found.append(f"Custom ops, unknown to this TensorFlow: {', '.join(report.unknown_ops)}.")
    return found


def tables(report: Inspection) -> list[TextTable]:
    """The tables to show. Empty ones are left out."""
    sized = any(variable.bytes is not None for variable in report.variables)

    def held(use: DeviceUse | TowerScope) -> list[str]:
        return [f"{use.variables:,}", size(use.variable_bytes) if sized and use.variables else "-"]

    devices = [[label(use.device), f"{use.ops:,}", *held(use)] for use in report.by_device]
    towers = [
        [tower.name, label(tower.device), f"{here:,}", f"{sum(tower.ops.values()) - here:,}", *held(tower)]
        for tower in report.towers
        for here in [tower.ops.get(tower.device, 0)]
    ]
    found = [
        TextTable("Devices", ["Device", "Ops", "Variables", "Variable bytes"], devices),
        TextTable("Towers", ["Tower", "Device", "Ops there", "Elsewhere", "Variables", "Variable bytes"], towers, 2),
        _transfer_table(report.transfers),
    ]
    return [table for table in found if table.rows]


def plan_tables(plan: Plan) -> list[TextTable]:
    """The tables to show. Empty ones are left out."""
    placed = collections.Counter(plan.placement.values())
    devices = [[label(name), f"{placed[name]:,}", size(plan.variable_bytes.get(name, 0))] for name in sorted(placed)]
    memory = [
        [label(use.device), *map(size, (use.variables, use.optimizer_state, use.gradients, use.activations, use.peak))]
        for use in plan.memory
    ]
    verdict = {None: "", True: ": fits", False: ": does not fit"}[plan.fits]
    found = [
        TextTable("Devices", ["Device", "Nodes", "Variable bytes"], devices),
        _transfer_table(plan.transfers),
        TextTable(f"Memory{verdict}", ["Device", "Variables", "Optimizer", "Gradients", "Activations", "Peak"], memory),
        _mode_table(plan),
    ]
    return [table for table in found if table.rows]


def _mode_table(plan: Plan) -> TextTable:
    rows = [[fit.variable_mode, fit.largest, size(max(fit.peaks))] for fit in plan.modes]
    if plan.fits is None:
        return TextTable("Modes", ["Mode", "Most is for", "Peak"], rows, 2)
    rows = [[*row, str(fit.micro_batches or "none")] for row, fit in zip(rows, plan.modes, strict=True)]
    return TextTable("Modes", ["Mode", "Most is for", "Peak", "Micro-batches that fit"], rows, 2)


def _transfer_table(transfers: Iterable[Transfer]) -> TextTable:
    rows = [[label(t.source), label(t.destination), f"{t.tensors:,}", transfer_size(t)] for t in transfers]
    return TextTable("Transfers", ["From", "To", "Tensors", "Bytes"], rows, 2)


def transfer_size(transfer: Transfer) -> str:
    if transfer.unsized == transfer.tensors:
        return "unknown"
    return size(transfer.bytes) + (f" + {transfer.unsized:,} unsized" if transfer.unsized else "")


def label(device: str) -> str:
    return device.removeprefix("/device:") or "no device"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
