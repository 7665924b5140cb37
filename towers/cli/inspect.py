"""Shows ops and variables by device and by tower, and warns of the classic mistakes.

MODEL is a SavedModel, a .meta file, a GraphDef, a TensorBoard events file or a log_device_placement log.
It is only parsed, and never run.
"""

from absl import flags

from towers.cli.printing import print_json, print_lines, print_table
from towers.cli.quiet import import_tensorflow

ARGUMENTS = ("MODEL",)


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("html", None, "Also write this page, with a diagram and every node.", flag_values=values)
    flags.DEFINE_bool("overwrite", False, "Let --html replace a file.", flag_values=values)


def main(values: flags.FlagValues, model: str) -> int:
    import_tensorflow(values)
    from towers.placement.report.inspection import inspect
    from towers.placement.report.tables import headline, notes, tables

    report = inspect(model, html=values.html, overwrite=values.overwrite)
    if values.json:
        print_json(report)
        return 0
    print_lines(report.source, headline(report))
    for table in tables(report):
        print_table(table)
    for note in notes(report):
        print_lines("", note)
    for warning in report.warnings:
        print_lines("", f"Warning: {warning.message}", f"  Fix: {warning.fix}")
    if values.html:
        print_lines("", f"Wrote {values.html}.")
    return 0
