"""Trains the config's model, scores it and exports it. The same command again resumes the run.

SIGTERM or Ctrl-C saves a checkpoint, and exits with status 75.
"""

import sys

from absl import flags

from towers.cli import config_flags
from towers.training.signals import RESUMABLE, Stopped, stopping_at_once

ARGUMENTS = ()
define_flags = config_flags.define_flags


def main(values: flags.FlagValues) -> int:
    try:
        with stopping_at_once():
            config, summary = config_flags.perform("train", values)
    except (Stopped, KeyboardInterrupt):
        print("Stopped. Run the same command again to resume.", file=sys.stderr)
        return RESUMABLE
    if not values.json:
        config_flags.print_scores(summary)
        print(f"The run and its exported model are in {config.output_dir}.")
    return 0
