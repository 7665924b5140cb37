"""Writes an inspection as one page that needs no other file and no network."""

import json
import os
import string
import tempfile
from html import escape
from pathlib import Path

from towers.compat.tensorflow.registry import GraphDef
from towers.devices.sizes import size
from towers.errors import TowersError
from towers.placement.predict.sizes import VARIABLE_OPS
from towers.placement.read.graph import spellings
from towers.placement.read.model_file import all_nodes
from towers.placement.report.diagram import diagram
from towers.placement.report.tables import Inspection, TextTable, headline, label, notes, tables
from towers.placement.report.tower_scopes import tower_scope


def write_page(report: Inspection, graph_def: GraphDef, path: Path, overwrite: bool) -> None:
    """The page appears whole or not at all, and never in place of the input."""
    try:
        if path.exists() and report.source and path.samefile(report.source):
            raise TowersError(f"{path} is the input, which is never changed. Give the page a path of its own.")
        if os.path.lexists(path) and not overwrite:
            raise TowersError(f"{path} already exists. Give a new path, or replace it with --overwrite.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".towers-", dir=path.parent) as scratch:
            draft = Path(scratch, "page")
            draft.write_text(_page(report, graph_def), encoding="utf-8", errors="replace")
            draft.replace(path)
    except OSError as error:
        raise TowersError(f"Cannot write {path}: {error.strerror}.") from None


def _page(report: Inspection, graph_def: GraphDef) -> str:
    warnings = [f'<p class="warning">{escape(w.message)}<br><b>Fix:</b> {escape(w.fix)}</p>' for w in report.warnings]
    template = string.Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
    return template.substitute(
        source=escape(report.source or "Graph"),
        headline=escape(headline(report)),
        warnings="".join(warnings),
        notes="".join(f'<p class="note">{escape(note)}</p>' for note in notes(report)),
        diagram=diagram(report),
        tables="".join(map(_table, tables(report))),
        nodes=json.dumps(_node_rows(report, graph_def), separators=(",", ":")).replace("<", "\\u003c"),
    )


def _table(table: TextTable) -> str:
    def row(tag: str, cells: list[str]) -> str:
        styles = [""] * table.labels + [' class="figure"'] * (len(cells) - table.labels)
        return "<tr>" + "".join(f"<{tag}{s}>{escape(cell)}</{tag}>" for s, cell in zip(styles, cells, strict=True))

    rows = row("th", list(table.columns)) + "".join(row("td", list(cells)) for cells in table.rows)
    return f'<h2>{table.title}</h2><div class="wide"><table>{rows}</table></div>'


def _node_rows(report: Inspection, graph_def: GraphDef) -> list[list[str]]:
    """Name, op, device, tower, function, and a text that only variables have."""
    sizes = {each.name: "unknown" if each.bytes is None else size(each.bytes) for each in report.variables}
    spelled = spellings(report.devices)
    return [
        [
            node.name,
            node.op,
            label(spelled(node.device)),
            scope[0] if (scope := tower_scope(node.name, sizes)) else "",
            function,
            sizes.get(node.name, "unknown") if node.op in VARIABLE_OPS else "",
        ]
        for function, node in all_nodes(graph_def)
    ]
