"""Lists the GPUs under their nvidia-smi, CUDA and TensorFlow numbers, and tests copies between devices.

Says why there is no GPU when there is none. Exits 1 if a copy corrupts data.
"""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags
from rich.console import Console
from rich.table import Table

from towers.cli.quiet import import_tensorflow
from towers.errors import TowersError

if TYPE_CHECKING:
    from towers.devices.report.bench import Timing
    from towers.devices.report.listing import Machine

ARGUMENTS = ()
_NEEDS = {"chart": "bench", "max-size": "bench", "cards": "config-proto"}


def define_flags(values: flags.FlagValues) -> None:
    into: dict[str, Any] = {"flag_values": values}
    flags.DEFINE_integer("count", None, "How many devices to make or use.", **into)
    flags.DEFINE_enum("kind", "auto", ["auto", "gpu", "cpu"], "Which devices.", **into)
    flags.DEFINE_string("visible-device-list", None, "The GPUs to use, by CUDA number, such as 0,2.", **into)
    flags.DEFINE_bool("virtual", False, "Split GPUs into virtual ones, if --count needs it.", **into)
    flags.DEFINE_integer("memory-limit-mb", None, "The memory of each GPU device.", **into)
    flags.DEFINE_string("config-proto", None, "Only write these devices to a file, as a ConfigProto.", **into)
    flags.DEFINE_integer("cards", None, "Write it for another machine, which has this many GPUs.", 1, 1024, **into)
    flags.DEFINE_bool("bench", False, "Time matmul and matrix inverse on each device.", **into)
    flags.DEFINE_integer("max-size", 4096, "The side of the largest matrix to time.", **into)
    flags.DEFINE_string("chart", None, "Also draw the timings in this .svg, .png or .pdf file.", **into)
    flags.DEFINE_bool("overwrite", False, "Replace the file of --config-proto or --chart.", **into)


def main(values: flags.FlagValues) -> int:
    _check_flags(values)

    import_tensorflow(values)
    from towers.devices.configure import configure_devices
    from towers.devices.proto import read_visible_device_list
    from towers.devices.report.listing import list_devices

    listed = values["visible-device-list"].value
    request = {
        "count": values.count,
        "kind": values.kind,
        "ids": None if listed is None else read_visible_device_list(listed, values.cards),
        "virtual": values.virtual,
        "memory_limit_mb": values["memory-limit-mb"].value,
    }
    if values["config-proto"].present:
        return _write_config(values, request)
    configure_devices(**request)
    machine = list_devices(self_test=True, bench=values.bench, max_size=getattr(values, "max-size"))
    if values.json:
        print(json.dumps({"ok": machine.ok, **dataclasses.asdict(machine)}, indent=2))
    else:
        _print_machine(machine)
    if values.chart:
        from towers.devices.report.chart import draw_timings

        with _writing(values.chart) as path:
            draw_timings(machine.timings, path)
    return 0 if machine.ok else 1


def _check_flags(values: flags.FlagValues) -> None:
    for flag, needed in _NEEDS.items():
        if values[flag].present and not values[needed].value:
            raise TowersError(f"--{flag} does nothing without --{needed}. Add that, or leave it out.")
    if values.bench and values["config-proto"].present:
        raise TowersError("--config-proto only writes a file. Run --bench on its own.")
    if values.chart is not None and Path(values.chart).suffix.lower() not in (".svg", ".png", ".pdf"):
        raise TowersError(f"--chart takes a file that ends in .svg, .png or .pdf, not '{values.chart}'.")
    for path in (Path(name).expanduser() for name in (values.chart, values["config-proto"].value) if name is not None):
        if path.is_dir() or not path.parent.is_dir():
            raise TowersError(f"Cannot write {path}: give a file's name, in a folder that exists.")
        if path.exists() and not values.overwrite:
            raise TowersError(f"{path} already exists. Give a new path, or replace it with --overwrite.")


@contextlib.contextmanager
def _writing(name: str) -> Iterator[Path]:
    try:
        yield Path(name).expanduser()
    except OSError as error:
        raise TowersError(f"Cannot write {name}: {error.strerror}.") from None


def _write_config(values: flags.FlagValues, request: dict[str, Any]) -> int:
    from towers.devices.proto import config_proto, devices_of
    from towers.devices.request import DeviceRequest

    config = config_proto(DeviceRequest(**request), values.cards)
    data, names = config.SerializeToString(deterministic=True), devices_of(config)
    with _writing(getattr(values, "config-proto")) as path:
        path.write_bytes(data)
    if values.json:
        print(json.dumps({"devices": [{"name": name} for name in names], "config_proto": data.hex()}, indent=2))
    else:
        print(f"{config}\nWrote {path}, for TF_SetConfig. It gives a session {', '.join(names)}.")
        print(f"Its bytes: {', '.join(f'0x{byte:02x}' for byte in data)}")
    return 0


def _print_machine(machine: "Machine") -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    table = Table("TensorFlow", "CUDA", "nvidia-smi", "Hardware", "Memory", box=None, pad_edge=False)
    memory: dict[int | None, str] = {
        gpu.smi: f"{gpu.free_mb:,} of {gpu.memory_mb:,} MB free" for gpu in machine.cards if gpu.memory_mb
    }
    for device in machine.devices:
        limit = f"limit {device.memory_limit_mb:,.0f} MB" if device.memory_limit_mb else memory.get(device.smi)
        cells = (device.name, device.cuda, device.smi, device.hardware, limit)
        table.add_row(*("-" if cell is None else str(cell) for cell in cells))
    for gpu in machine.cards:
        if all(device.smi != gpu.smi for device in machine.devices):
            cuda = "hidden" if gpu.cuda is None else str(gpu.cuda)
            table.add_row("not used", cuda, str(gpu.smi), gpu.name, memory.get(gpu.smi, "-"))
    console.print(table)
    print(f"\nNo GPU. {machine.why_no_gpu}" if machine.why_no_gpu else f"\nNVIDIA driver: {machine.driver or 'none'}.")
    intact = f"All {len(machine.copies)} copies between devices arrived intact."
    errors = "\n".join(dict.fromkeys(copy.error for copy in machine.copies if copy.error))
    print(errors or (intact if machine.copies else "With one device, there are no copies to test."))
    if machine.timings:
        print()
        console.print(_timing_table(machine.timings))


def _timing_table(timings: list["Timing"]) -> Table:
    table = Table("Op", "Size", "Ran on", "ms", "Log scale", box=None, pad_edge=False)
    table.columns[1].justify = table.columns[3].justify = "right"
    fastest = min(timing.ms for timing in timings)
    for timing in sorted(timings, key=lambda timing: (timing.op, timing.size)):
        bar = "#" * (1 + round(8 * math.log10(timing.ms / fastest)))
        table.add_row(timing.op, str(timing.size), timing.device, f"{timing.ms:.3f}", bar)
    return table
