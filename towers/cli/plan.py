"""Predicts where TensorFlow would put every op on N GPUs, and lists all that would stop it. Needs no GPU.

Give a MODEL (a SavedModel, a .meta file or a GraphDef), which is only parsed, or --config to plan one
training step. Exits with status 1 if there is a problem.
"""

import collections
import contextlib
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from absl import flags

from towers.cli import config_flags
from towers.cli.printing import print_json, print_lines, print_table
from towers.cli.quiet import import_tensorflow
from towers.errors import TowersError

if TYPE_CHECKING:
    from towers.placement.predict.planning import Plan
    from towers.placement.predict.problems import Problem

ARGUMENTS = ("[MODEL]",)
_SHOWN = 8


def define_machine_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_integer("gpus", 1, "How many GPUs the machine has.", lower_bound=0, flag_values=values)
    flags.DEFINE_bool("soft", False, "Allow soft placement.", flag_values=values)


def define_flags(values: flags.FlagValues) -> None:
    define_machine_flags(values)
    config_flags.define_flags(values)
    flags.DEFINE_string("memory", None, "With --config: each GPU's memory, such as 16GiB.", flag_values=values)


def main(values: flags.FlagValues, model: str | None = None) -> int:
    if (model is None) == (values.config is None) or (model and values["set"].value):
        raise TowersError("towers plan needs either a MODEL, or --config with any --set. See towers plan --help.")
    config = config_flags.read_config(values) if model is None else None
    import_tensorflow(values)
    with contextlib.redirect_stdout(sys.stderr if values.json else sys.stdout):  # A factory may print.
        from towers.training.planning.step_plan import plan

        found = plan(model, values.gpus, soft=values.soft, config=config, memory=values.memory)
    if values.json:
        print_json(found)
    else:
        _print(found)
    return 0 if found.ok else 1


def _print(plan: "Plan") -> None:
    from towers.placement.report.tables import count, plan_tables

    machine = f"On {count(plan.gpus, 'GPU')}, {'with' if plan.soft else 'without'} soft placement"
    print_lines(f"{machine}: {count(len(plan.problems), 'problem') if plan.problems else 'no problems'}.")
    _print_problems(plan.problems)
    if not plan.soft and any(problem.kind != "out_of_memory" for problem in plan.problems):
        print_lines("", f"Soft placement (--soft) would {'' if plan.ok_if_soft else 'not '}get past all of these.")
    if plan.moved:
        print_lines("", f"Soft placement {'moves' if plan.soft else 'would move'} {count(len(plan.moved), 'node')}:")
        print_lines(*_some([f"  {move.node}: {move.requested} to {move.device}" for move in plan.moved]))
    for table in plan_tables(plan):
        print_table(table)
    if plan.choice:
        print_lines("", f"The trainer would use {plan.choice}", "cuDNN's workspace and CUDA's own memory come on top.")


def _print_problems(problems: Sequence["Problem"]) -> None:
    """Problems with one fix are printed together."""
    by_fix = collections.defaultdict(list)
    for problem in problems:
        by_fix[problem.fix].append(problem)
    for fix, alike in by_fix.items():
        print_lines("")
        for problem in alike[:_SHOWN]:
            print_lines(f"{problem.kind}: {problem.message}", *_some([f"    {link}" for link in problem.chain]))
        print_lines(*_more(len(alike)), f"  Fix: {fix}")


def _some(lines: list[str]) -> list[str]:
    return lines[:_SHOWN] + _more(len(lines))


def _more(total: int) -> list[str]:
    return [f"  ... and {total - _SHOWN:,} more, which --json lists."] if total > _SHOWN else []
