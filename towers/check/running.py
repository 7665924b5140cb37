"""Runs the checks in child processes, and gathers their results. This process never loads TensorFlow."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from towers.check.catalog import Check, chosen
from towers.check.child import Child, ChildError
from towers.check.privacy import anonymous

_TARGETS = {
    "copies": "towers.check.machine:check_copies",
    "exactness": "towers.check.exactness:check_exactness",
    "speed": "towers.check.speed:time_step",
}
_BATCH_ON_GPUS, _BATCH_ON_CPUS = 256, 8


@dataclasses.dataclass
class Checkup:
    """All that a report holds. `batch_size` is each tower's in the timings."""

    versions: dict[str, str | None] = dataclasses.field(default_factory=dict)
    cards: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    why_no_gpu: str | None = None
    towers: int | None = None
    batch_size: int | None = None
    interrupted: bool = False
    checks: list[Check] = dataclasses.field(default_factory=list)

    @property
    def problems(self) -> list[Check]:
        """A peer that does not run is reported, but is no fault of towers."""
        return [check for check in self.checks if check.status not in ("ok", "not run") and not check.is_a_peers]

    @property
    def ok(self) -> bool:
        return not self.problems and not self.interrupted


def run_checks(
    child: Child,
    only: Sequence[str],
    counts: Sequence[int],
    batch_size: int | None,
    seconds: float,
    say: Callable[[str], None],
) -> Checkup:
    """`counts` are the numbers of towers to time; the other checks use the largest. Ctrl-C keeps what is done."""
    checkup = Checkup()
    with contextlib.closing(child):
        try:
            checkup = Checkup(**child.call("towers.check.machine:describe"))
            if checkup.why_no_gpu:
                checkup.why_no_gpu = anonymous(checkup.why_no_gpu)
                say(f"No GPU, so the checks run on logical CPUs. {checkup.why_no_gpu}")
            counts = sorted(set(counts)) or _doubling(max(2, len(checkup.cards)))
            checkup.towers = counts[-1]
            checkup.batch_size = batch_size or (_BATCH_ON_GPUS if checkup.cards else _BATCH_ON_CPUS)
            checkup.checks = [check for check in chosen(only, counts) if check.suits(len(checkup.cards))]
            _run_all(child, checkup, seconds, say)
        except ChildError as error:  # TensorFlow does not even load, so every check would end the same way.
            checkup.checks = [Check("start", {}, error.status, detail=anonymous(str(error)))]
        except KeyboardInterrupt:
            checkup.interrupted = True
    return checkup


def _doubling(most: int) -> list[int]:
    return [*itertools.takewhile(most.__gt__, (2**power for power in itertools.count())), most]


def _run_all(child: Child, checkup: Checkup, seconds: float, say: Callable[[str], None]) -> None:
    checks = checkup.checks
    for number, check in enumerate(checks):
        if number and _group(check) != _group(checks[number - 1]):
            child.close()
        timing = {"batch_size": checkup.batch_size, "seconds": seconds} if check.part == "speed" else {}
        try:
            found = child.call(_TARGETS[check.part], count=checkup.towers, **check.case, **timing)
        except ChildError as error:
            found = {"status": error.status, "detail": str(error)}
        if found.get("detail"):
            found["detail"] = anonymous(found["detail"]).strip()
        checks[number] = dataclasses.replace(check, **found)
        say(f"[{number + 1}/{len(checks)}] {check.name}: {checks[number].status}")


def _group(check: Check) -> str | None:
    """Each timed model gets a fresh process, and the other checks share one."""
    return check.case["model"] if check.part == "speed" else None
