"""Draws time against matrix size, one panel per op and one line per device."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from towers.devices.report.bench import Timing


def draw_timings(timings: Sequence[Timing], path: Path) -> None:
    """Saves the chart in the format of the path's suffix."""
    ops = list(dict.fromkeys(timing.op for timing in timings))
    figure = Figure(figsize=(5 * len(ops), 4), layout="constrained")
    for op, axes in zip(ops, figure.subplots(1, len(ops), sharey=True, squeeze=False)[0], strict=True):
        for device in dict.fromkeys(timing.device for timing in timings):
            line = {timing.size: timing.ms for timing in timings if (timing.op, timing.device) == (op, device)}
            axes.plot(list(line), list(line.values()), marker="o", label=device)
        sizes = sorted({timing.size for timing in timings})
        axes.set(title=op, xlabel="side of the float32 matrix", ylabel="milliseconds", xscale="log", yscale="log")
        axes.set_xticks(sizes, map(str, sizes))
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path)
