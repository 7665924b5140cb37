"""Writes the results of the checks as Markdown."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from towers.check.catalog import Check
from towers.check.running import CheckResults

_TITLES = {
    name.lower(): name for name in ("TensorFlow", "Keras", "Python", "CUDA", "cuDNN", "NCCL", "Driver", "System")
}
_DETAIL_CHARACTERS = 3000
_CLEAR_GAIN = 1.05


def markdown(results: CheckResults) -> str:
    sections = (_verdict, _machine, _copies, _exactness, _speed, _details)
    return "\n\n".join(paragraph for section in sections for paragraph in section(results))


def _verdict(results: CheckResults) -> Iterator[str]:
    yield "# towers check" + (": on logical CPUs, NOT on GPUs" if results.why_no_gpu else "")
    passed = sum(check.status == "ok" for check in results.checks)
    verdict = "FAILED" if results.problems else "Interrupted" if results.interrupted else "Passed"
    yield f"**{verdict}.** {passed} of {len(results.checks)} checks are ok."
    if results.why_no_gpu:
        yield f"**No GPU was used, so this report says nothing about GPUs.** {results.why_no_gpu}"
    elif len(results.cards) < (results.towers or 0):
        yield "**There are more towers than GPUs, so GPUs were split, and the timings do not show scaling.**"


def _machine(results: CheckResults) -> Iterator[str]:
    if results.versions:
        yield _table([_TITLES.get(name, name) for name in results.versions], [results.versions.values()])
    if results.cards:
        keys = ("device", "name", "memory_mb", "free_mb")
        yield _table(["Device", "GPU", "MB", "MB free"], ([gpu[key] for key in keys] for gpu in results.cards))


def _copies(results: CheckResults) -> Iterator[str]:
    for check in _checks_of(results, "copies"):
        yield "## Copies between devices"
        yield f"All {check.figures['copies']} arrived intact." if check.status == "ok" else _status(check)


def _exactness(results: CheckResults) -> Iterator[str]:
    if checks := _checks_of(results, "exactness"):
        yield "## Exactness"
        yield f"{results.towers} towers beside plain TensorFlow on one device, with Adam and without TensorFloat-32."
        rows = ([*check.case.values(), _status(check), _error(check)] for check in checks)
        yield _table(["Model", "Through", "Variables", "XLA", "Result", "Error beyond rounding"], rows)


def _error(check: Check) -> str | None:
    if "max_error" not in check.figures:
        return None
    return "not finite" if check.figures["max_error"] is None else f"{check.figures['max_error']:.2g}"


def _speed(results: CheckResults) -> Iterator[str]:
    if not (checks := _checks_of(results, "speed")):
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
    yield f"Each tower has {results.batch_size} examples a step. `mirrored` is a loop on `MirroredStrategy`."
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
    yield from _all_reduce_to_choose(checks, rates)


def _all_reduce_to_choose(checks: Sequence[Check], rates: Mapping[tuple[Any, ...], float]) -> Iterator[str]:
    """By the most towers that were tried, on the model where NCCL does worst."""
    cases = [tuple(check.case.values()) for check in checks if check.status != "not run"]
    tried = [(model, towers) for model, name, towers in cases if name == "towers_nccl"]
    most = max((towers for _, towers in tried), default=0)
    models = [model for model, towers in tried if towers == most and (model, "towers", most) in rates]
    if any((model, "towers_nccl", towers) not in rates for model, towers in tried):
        yield '**Keep `all_reduce="copies"`**, the default: NCCL failed here.'
    elif models:
        gain = min(rates[model, "towers_nccl", most] / rates[model, "towers", most] for model in models)
        choice = (
            '**Choose `all_reduce="nccl"`**' if gain >= _CLEAR_GAIN else '**Keep `all_reduce="copies"`**, the default'
        )
        yield f"{choice}: on {most} towers, NCCL's rate was {gain:.2f}x that of copies, at worst."


def _details(results: CheckResults) -> Iterator[str]:
    """One cause often fails many checks, so each text is given once."""
    names: dict[str, list[str]] = {}
    for check in results.checks:
        if check.detail:
            names.setdefault(check.detail, []).append(f"- {check.name}: {check.status}")
    if names:
        yield "## What went wrong"
    for detail, lines in names.items():
        half = _DETAIL_CHARACTERS // 2
        text = detail if len(detail) <= _DETAIL_CHARACTERS else f"{detail[:half]}\n[...]\n{detail[-half:]}"
        yield "\n".join(lines)
        yield f"````text\n{text}\n````"


def _checks_of(results: CheckResults, part: str) -> list[Check]:
    return [check for check in results.checks if check.part == part]


def _status(check: Check) -> str:
    return check.status if check.status in ("ok", "not run") else f"**{check.status.upper()}**"


def _table(columns: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    lines = [columns, ["---"] * len(columns), *(["-" if cell is None else str(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
