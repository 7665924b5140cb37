"""Writes a SavedModel with MODEL's signatures, which shards each request's examples over several devices.

Each device gets its own copy of the variables. A signature is refused if it writes state, has no batch axis,
or, when it is run on the CPU on made-up input, lets one example affect another.
"""

from absl import flags

from towers.cli.printing import print_json, print_lines
from towers.cli.quiet import import_tensorflow
from towers.errors import TowersError

ARGUMENTS = ("MODEL", "OUT")


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_list("devices", [], "The serving machine's devices, such as /gpu:0,/gpu:1.", flag_values=values)
    flags.DEFINE_list("signatures", [], "Keep only these signatures.", flag_values=values)
    flags.DEFINE_bool("overwrite", False, "Replace an earlier model at OUT.", flag_values=values)


def main(values: flags.FlagValues, model: str, out: str) -> int:
    if not values.devices:
        raise TowersError("towers replicate needs --devices, such as --devices /gpu:0,/gpu:1.")

    import_tensorflow(values)
    from towers.placement.rewrite.replication import replicate

    done = replicate(model, out, values.devices, signatures=values.signatures, overwrite=values.overwrite)
    if values.json:
        print_json(done)
    else:
        print_lines(
            f"Wrote {out}, which splits requests to {', '.join(done.signatures)} over {', '.join(done.devices)}."
        )
        for key, reason in done.unchecked.items():
            print_lines(f"Make sure that '{key}' treats each example on its own. That was not checked: {reason}.")
    return 0
