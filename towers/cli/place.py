"""Writes a copy of MODEL with other devices, in function bodies and saved objects too.

The copy keeps the variables, assets, signatures and format. MODEL is only parsed, and never changed.
"""

from absl import flags

from towers.cli.printing import print_json, print_lines
from towers.cli.quiet import import_tensorflow
from towers.errors import TowersError

ARGUMENTS = ("MODEL", "OUT")
_SHOWN = 5


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_bool("clear", False, "Remove every device.", flag_values=values)
    flags.DEFINE_string("all", None, "Put every op on this device, if it can run there.", flag_values=values)
    flags.DEFINE_multi_string(
        "map", [], "OLD=NEW, such as /gpu:0=/gpu:1 or /job:ps=/cpu:0. May be repeated.", flag_values=values
    )
    flags.DEFINE_string("variables", None, "Put the variables on this device.", flag_values=values)
    flags.DEFINE_bool("overwrite", False, "Replace an earlier model at OUT.", flag_values=values)


def main(values: flags.FlagValues, model: str, out: str) -> int:
    pairs = [_pair(text) for listed in values.map for text in listed.split(",")]

    import_tensorflow(values)
    from towers.placement.rewrite.placing import place

    done = place(
        model,
        out,
        clear=values.clear,
        all=values.all,
        map=pairs,
        variables=values.variables,
        overwrite=values.overwrite,
    )
    if values.json:
        print_json(done)
        return 0
    print_lines(f"Wrote {out}. Devices changed: {done.changed:,}.")
    if done.kept_on_cpu:
        print_lines(
            f"Kept on the CPU: {len(done.kept_on_cpu):,}" + (" (--json lists all)" * (len(done.kept_on_cpu) > _SHOWN))
        )
        for node, reason in list(done.kept_on_cpu.items())[:_SHOWN]:
            print_lines(f"  {node}: {reason}")
    if done.unknown_ops:
        print_lines(f"Unknown ops, kept but not checked for kernels: {', '.join(done.unknown_ops)}")
    return 0


def _pair(text: str) -> tuple[str, str]:
    if text.count("=") != 1:
        raise TowersError(f"--map takes OLD=NEW, such as /gpu:0=/gpu:1, not '{text}'.")
    old, new = text.split("=")
    return old, new
