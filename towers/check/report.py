"""Writes a checkup as Markdown."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from towers.check.catalog import Check
from towers.check.running import Checkup

_TITLES = {
    name.lower(): name for name in ("TensorFlow", "Keras", "Python", "CUDA", "cuDNN", "NCCL", "Driver", "System")
}
_DETAIL_CHARACTERS = 3000


def markdown(checkup: Checkup) -> str:
    sections = (_verdict, _machine, _copies, _exactness, _speed, _details)
    return "\n\n".join(paragraph for section in sections for paragraph in section(checkup))


def _verdict(checkup: Checkup) -> Iterator[str]:
    yield "# towers check" + (": on logical CPUs, NOT on GPUs" if checkup.why_no_gpu else "")
    passed = sum(check.status == "ok" for check in checkup.checks)
    verdict = "FAILED" if checkup.problems else "Interrupted" if checkup.interrupted else "Passed"
    yield f"**{verdict}.** {passed} of {len(checkup.checks)} checks are ok."
    if checkup.why_no_gpu:
        yield f"**No GPU was used, so this report says nothing about GPUs.** {checkup.why_no_gpu}"
    elif len(checkup.cards) < (checkup.towers or 0):
        yield "**There are more towers than cards, so cards were split, and the timings do not show scaling.**"


def _machine(checkup: Checkup) -> Iterator[str]:
    if checkup.versions:
        yield _table([_TITLES.get(name, name) for name in checkup.versions], [checkup.versions.values()])
    if checkup.cards:
        keys = ("device", "name", "memory_mb", "free_mb")
        yield _table(["Device", "Card", "MB", "MB free"], ([card[key] for key in keys] for card in checkup.cards))


def _copies(checkup: Checkup) -> Iterator[str]:
    for check in _of(checkup, "copies"):
        yield "## Copies between devices"
        yield f"All {check.figures['copies']} arrived intact." if check.status == "ok" else _status(check)


def _exactness(checkup: Checkup) -> Iterator[str]:
    if checks := _of(checkup, "exactness"):
        yield "## Exactness"
        yield f"{checkup.towers} towers beside plain TensorFlow on one device, with Adam and without TensorFloat-32."
        rows = ([*check.case.values(), _status(check), _error(check)] for check in checks)
        yield _table(["Model", "Through", "Variables", "XLA", "Result", "Error beyond rounding"], rows)


def _error(check: Check) -> str | None:
    if "max_error" not in check.figures:
        return None
    return "not finite" if check.figures["max_error"] is None else f"{check.figures['max_error']:.2g}"


def _speed(checkup: Checkup) -> Iterator[str]:
    if not (checks := _of(checkup, "speed")):
        return
    rates = {tuple(check.case.values()): check.figures["examples_per_second"] for check in checks if check.figures}

    def row(check: Check) -> list[Any]:
        model, _, towers = case = tuple(check.case.values())
        if not check.figures:
            return [*case, _status(check), *[None] * 4]
        others = rates.get((model, "one_device", 1)), rates.get((model, "mirrored", towers))
        ratios = [other and f"{rates[case] / other:.2f}x" for other in others]
        times = f"{check.figures['step_ms']:.2f}", f"{check.figures['first_step_s']:.1f}"
        return [*case, f"{rates[case]:,.0f}", *ratios, *times]

    yield "## Speed"
    yield f"Each tower has {checkup.batch_size} examples a step. `mirrored` is a loop on `MirroredStrategy`."
    columns = [
        "Model",
        "Contender",
        "Towers",
        "Examples/s",
        "Over one device",
        "Over mirrored",
        "Step ms",
        "First step s",
    ]
    yield _table(columns, map(row, checks))


def _details(checkup: Checkup) -> Iterator[str]:
    """One cause often fails many checks, so each text is given once."""
    names: dict[str, list[str]] = {}
    for check in checkup.checks:
        if check.detail:
            names.setdefault(check.detail, []).append(f"- {check.name}: {check.status}")
    if names:
        yield "## What went wrong"
    for detail, lines in names.items():
        half = _DETAIL_CHARACTERS // 2
        text = detail if len(detail) <= _DETAIL_CHARACTERS else f"{detail[:half]}\n[...]\n{detail[-half:]}"
        yield "\n".join(lines)
        yield f"````text\n{text}\n````"


def _of(checkup: Checkup, part: str) -> list[Check]:
    return [check for check in checkup.checks if check.part == part]


def _status(check: Check) -> str:
    return check.status if check.status in ("ok", "not run") else f"**{check.status.upper()}**"


def _table(columns: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    lines = [columns, ["---"] * len(columns), *(["-" if cell is None else str(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
