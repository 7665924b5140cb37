"""Reads what `log_device_placement` prints, in the formats of every TensorFlow version."""

import re
from pathlib import Path

from towers.compat.tensorflow.registry import GraphDef

_DEVICE = r"(?P<device>/job:[\w-]+/replica:\d+/task:\d+/(?:device:)?\w+:\d+)\b"
_PLACED = re.compile(rf"(?<![^\s\]\"])(?P<name>[^\s:\]\"]+):\s(?:\((?P<op>[^\s()]+)\):?\s?)?{_DEVICE}(?! ->)")
_EXECUTED = re.compile(rf"Executing\sop\s(?P<op>\S+)\sin\sdevice\s{_DEVICE}")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_MAX_LINE = 65_536
UNKNOWN_OP = "?"


def read_log(path: Path) -> GraphDef:
    """A node for each that the log places, and for each eager execution. A log has no edges and no shapes."""
    placed: dict[tuple[str, str, str], None] = {}  # A set: TensorFlow prints each line to stdout and to stderr.
    graph = GraphDef()
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line in iter(lambda: file.readline(_MAX_LINE), ""):
            if "/job:" not in line:
                continue
            line = _COLOUR.sub("", line)
            if match := _EXECUTED.search(line):
                graph.node.add(name=match["op"], op=match["op"], device=match["device"])
            elif match := _PLACED.search(line):
                placed[match["name"], match["op"] or UNKNOWN_OP, match["device"]] = None
    executed = {(node.name, node.op, node.device) for node in graph.node}
    names = {name for name, _, _ in placed}
    for name, op, device in placed:
        if (name, op, device) not in executed:
            # The oldest logs give no op, but a variable always came with these two nodes.
            is_variable = op == UNKNOWN_OP and f"{name}/Assign" in names and f"{name}/read" in names
            graph.node.add(name=name, op="Variable" if is_variable else op, device=device)
    return graph
