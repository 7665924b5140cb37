"""Says why TensorFlow would put NODE on its device, on a machine with N GPUs. Needs no GPU.

Exits with status 1 if the node could not be placed.
"""

from absl import flags

from towers.cli.plan import define_machine_flags
from towers.cli.printing import print_json, print_lines
from towers.cli.quiet import import_tensorflow

ARGUMENTS = ("MODEL", "NODE")
define_flags = define_machine_flags


def main(values: flags.FlagValues, model: str, node: str) -> int:
    import_tensorflow(values)
    from towers.placement.predict.explanation import explain

    found = explain(model, node, values.gpus, soft=values.soft)
    if values.json:
        print_json(found)
    else:
        verdict = f"runs on {found.device}" if found.device else "cannot be placed"
        print_lines(f"{found.node} {verdict}:", *(f"  {reason}" for reason in found.reasons), "", found.fix)
    return 0 if found.device else 1
