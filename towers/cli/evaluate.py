"""Scores the newest checkpoint in the config's output_dir on every evaluation example. Writes nothing."""

from absl import flags

from towers.cli import config_flags

ARGUMENTS = ()
define_flags = config_flags.define_flags


def main(values: flags.FlagValues) -> int:
    _, summary = config_flags.perform("evaluate", values)
    if not values.json:
        config_flags.print_scores(summary)
    return 0
