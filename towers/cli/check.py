"""Checks that towers is exact on this machine's GPUs, and times it beside MirroredStrategy. Needs no config.

Prints a Markdown report for a bug report, without host name, user name or folders. Without GPUs it runs on logical
CPUs, and says so. Exits 1 if a check of towers is wrong, fails, crashes or hangs.
"""

import dataclasses
import json
import sys

from absl import flags

from towers.check.catalog import AXES, require_known, words_of
from towers.check.child import Child
from towers.check.report import markdown
from towers.check.running import run_checks
from towers.cli.bench import tower_count
from towers.cli.printing import print_lines
from towers.errors import RESUMABLE, TowersError

ARGUMENTS = ()
_DAY_S = 86_400


def define_flags(values: flags.FlagValues) -> None:
    words = "; ".join(", ".join(words_of(part)) for part in AXES)
    flags.DEFINE_list("only", None, f"Runs only the checks with these words: {words}.", flag_values=values)
    counts = "The tower counts to time. The largest is checked. By default 1, 2, 4 and so on, up to every GPU."
    flags.DEFINE_list("towers", None, counts, flag_values=values)
    size = "Each tower's examples in a timed step. By default 256, or 8 without GPUs."
    flags.DEFINE_integer("batch-size", None, size, 1, flag_values=values)
    flags.DEFINE_float("seconds", 2.0, "How long to time each contender on each count.", flag_values=values)
    flags.DEFINE_float("timeout", 300.0, "The seconds after which one check counts as hung.", flag_values=values)


def main(values: flags.FlagValues) -> int:
    counts, only = [tower_count(word) for word in values.towers or ()], values.only or ()
    require_known(only)
    if not 0 < values.timeout <= _DAY_S:
        raise TowersError(f"--timeout is {values.timeout}. Give a time above 0, and of at most {_DAY_S} seconds.")
    if not 0 < values.seconds < values.timeout:
        raise TowersError(f"--seconds is {values.seconds}. Give a time above 0, and below --timeout.")
    child, batch_size = Child(values.timeout, values.verbose), getattr(values, "batch-size")
    results = run_checks(child, only, counts, batch_size, values.seconds, lambda line: print(line, file=sys.stderr))
    if values.json:
        print(json.dumps({"ok": results.ok, **dataclasses.asdict(results)}, indent=2))
    else:
        print_lines(*markdown(results).splitlines())
    return 1 if results.problems else RESUMABLE if results.interrupted else 0
