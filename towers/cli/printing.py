"""Prints reports whose text comes from a user's file, and so must reach the terminal as text alone."""

import dataclasses
import json
import re
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from towers.placement.report.tables import TextTable

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def print_json(report: Any) -> None:
    print(json.dumps(dataclasses.asdict(report), indent=2))


def print_lines(*lines: str) -> None:
    for line in lines:
        print(_visible(line))


def print_error(message: str) -> None:
    """Later lines are indented, so that a name with a line break in it cannot pass for another message."""
    print("error:", "\n  ".join(map(_visible, message.split("\n"))), file=sys.stderr)


def print_table(table: "TextTable") -> None:
    """Never shortens a cell, so that names can be copied and searched for."""
    rows = [[_visible(cell) for cell in row] for row in (table.columns, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print_lines("", table.title)
    for row in rows:
        cells = [cell.ljust(widths[i]) if i < table.labels else cell.rjust(widths[i]) for i, cell in enumerate(row)]
        print("  " + "   ".join(cells).rstrip())


def _visible(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
