"""Measures a config's step on several tower counts, and names what limits it. Writes nothing to output_dir.

A step's time is split into waiting for input, the towers' forward and backward passes (compute), the
reduction of their gradients, and the optimizer's update.
"""

import contextlib
import dataclasses
import json
import math
import sys
from pathlib import Path
from typing import Any

from absl import flags
from rich.console import Console
from rich.table import Column, Table

from towers.cli import config_flags
from towers.errors import TowersError

ARGUMENTS = ()
MAX_TOWERS = 1024
_PHASES = ("input", "compute", "reduction", "update")


def define_flags(values: flags.FlagValues) -> None:
    config_flags.define_flags(values)
    flags.DEFINE_list("towers", None, "The tower counts, as in 1,2,4. By default, the config's.", flag_values=values)
    flags.DEFINE_bool("per-tower", False, "Gives each tower train.batch_size examples.", flag_values=values)
    flags.DEFINE_float("seconds", 5.0, "How long to time each count.", flag_values=values)
    flags.DEFINE_string("trace", None, "A folder for profiler traces, for TensorBoard.", flag_values=values)


def main(values: flags.FlagValues) -> int:
    counts = [tower_count(word) for word in values.towers or ()]
    if not 0 < values.seconds < math.inf:
        raise TowersError(f"--seconds is {values.seconds}. Give a time above 0.")
    trace = Path(values.trace) if values.trace else None
    if trace and trace.exists() and not trace.is_dir():
        raise TowersError(f"--trace names the file {trace}. Give a folder.")
    config = config_flags.read_config(values)
    with contextlib.redirect_stdout(sys.stderr):  # A factory may print.
        from towers.training.bench import bench

        runs = [
            dataclasses.asdict(run)
            for run in bench(config, counts, bool(values["per-tower"].value), values.seconds, trace)
        ]
    for run in runs:
        run["speedup"] = run["examples_per_second"] / runs[0]["examples_per_second"]
    if values.json:
        print(json.dumps({"runs": runs}, indent=2))
    else:
        _show(runs)
    return 0


def tower_count(word: str) -> int:
    if not word.strip().isdecimal() or not 0 < int(word) <= MAX_TOWERS:
        raise TowersError(f"--towers has '{word}'. Give counts from 1 to {MAX_TOWERS}, as in --towers 1,2,4.")
    return int(word)


def _show(runs: list[dict[str, Any]]) -> None:
    names = ("towers", "batch", "examples/s", "speedup", "step ms", "synthetic", *_PHASES, "first step s")
    table = Table(*(Column(name, justify="right") for name in names), box=None, pad_edge=False)
    for run in runs:
        times = (run["step_ms"], run["synthetic_step_ms"], *(run["phases_ms"][name] for name in _PHASES))
        table.add_row(
            str(run["towers"]),
            str(run["batch_size"]),
            f"{run['examples_per_second']:,.0f}",
            f"{run['speedup']:.2f}x",
            *(f"{milliseconds:.2f}" for milliseconds in times),
            f"{run['first_step_s']:.1f}",
        )
    Console(width=120, highlight=False).print(table)
    print(f"\nThe last row's bottleneck is {runs[-1]['bottleneck']}. {runs[-1]['advice']}")
