"""Draws the devices, the towers and variables on each, and the transfers between them, as SVG."""

from html import escape

from towers.devices.sizes import size
from towers.placement.predict.sizes import Transfer
from towers.placement.report.tables import Inspection, count, label, transfer_size

_MAX_DEVICES, _MAX_ARROWS = 24, 24
_BOX_WIDTH, _LINE, _GAP, _LANE, _PORT = 300, 22, 18, 26, 22


def diagram(report: Inspection) -> str:
    """Devices are boxes in a column. Each arrow leaves one, runs along a lane of its own, and enters another."""
    busiest = sorted(report.by_device, key=lambda use: (-use.variables, -use.ops))[:_MAX_DEVICES]
    shown = {use.device for use in busiest} | {tower.device for tower in report.towers[:_MAX_DEVICES]}
    routes = [t for t in report.transfers if t.source in shown and t.destination in shown]
    routes = sorted(routes, key=lambda t: (-t.bytes, -t.tensors))[:_MAX_ARROWS]
    parts, top = [], 1
    ports: dict[tuple[Transfer, str], int] = {}
    for device in sorted(shown):
        ends = [route for route in routes if device in (route.source, route.destination)]
        ports |= {(route, device): top + _PORT * (number + 1) for number, route in enumerate(ends)}
        lines = _contents(report, device)
        height = max(_LINE * (len(lines) + 1) + 16, _PORT * len(ends) + 14)
        parts.append(_box(device, lines, top, height))
        top += height + _GAP
    heaviest = max((route.bytes for route in routes), default=0)
    for lane, route in enumerate(routes):
        parts.append(_arrow(route, ports[route, route.source], ports[route, route.destination], lane, heaviest))
    width = _BOX_WIDTH + 2 + (340 + _LANE * len(routes) if routes else 0)
    left_out = len(report.by_device) > _MAX_DEVICES or len(routes) < len(report.transfers)
    return (
        f'<svg role="img" aria-label="Devices and transfers" viewBox="0 0 {width} {top - _GAP + 1}" width="{width}">'
        '<marker id="head" viewBox="0 0 10 10" refX="2" refY="5" markerWidth="11" markerHeight="11" orient="auto" '
        f'markerUnits="userSpaceOnUse"><path d="M0 0 10 5 0 10z"/></marker>{"".join(parts)}</svg>'
        + ("<p>The diagram shows the busiest devices and transfers; the tables have all.</p>" if left_out else "")
    )


def _contents(report: Inspection, device: str) -> list[tuple[str, str]]:
    """A style and a text for each line in a device's box."""
    lines = []
    for use in (use for use in report.by_device if use.device == device):
        lines.append(("ops", count(use.ops, "op")))
        if use.variables:
            held = f", {size(use.variable_bytes)}" if use.variable_bytes else ""
            lines.append(("variables", count(use.variables, "variable") + held))
    towers = [tower for tower in report.towers if tower.device == device]
    return lines + [("tower", f"{tower.name}: {count(tower.ops.get(device, 0), 'op')}") for tower in towers[:8]]


def _box(device: str, lines: list[tuple[str, str]], top: int, height: int) -> str:
    kind = "gpu" if "GPU" in device else "cpu" if "CPU" in device else "other"
    texts = "".join(
        f'<text class="{style}" x="14" y="{top + 24 + _LINE * number}">{escape(_fitted(text))}</text>'
        for number, (style, text) in enumerate([("name", label(device)), *lines])
    )
    return (
        f'<g class="device {kind}"><title>{escape(label(device))}</title>'
        f'<rect x="1" y="{top}" width="{_BOX_WIDTH}" height="{height}" rx="8"/>{texts}</g>'
    )


def _arrow(route: Transfer, start: int, end: int, lane: int, heaviest: int) -> str:
    edge, turn = _BOX_WIDTH + 1, _BOX_WIDTH + 340 + _LANE * lane
    load = f"{count(route.tensors, 'tensor')}, {transfer_size(route)}".replace("unknown", "size unknown")
    text = f"to {label(route.destination)}: {load}"
    return (
        f'<g class="transfer"><title>{escape(f"{label(route.source)} {text}")}</title>'
        f'<path d="M{edge} {start}H{turn}V{end}H{edge + 10}" stroke-width="{1 + 3 * route.bytes / (heaviest or 1):.1f}"'
        f' marker-end="url(#head)"/><text x="{edge + 18}" y="{start - 5}">{escape(text)}</text></g>'
    )


def _fitted(text: str) -> str:
    return text if len(text) <= 34 else f"…{text[-33:]}"
