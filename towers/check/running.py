"""Runs the checks in child processes, and gathers their results. This process never loads TensorFlow."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from towers.check.catalog import Check, select_checks
from towers.check.child import Child, ChildError
from towers.check.privacy import anonymous

_TARGETS = {
    "copies": "towers.check.machine:check_copies",
    "exactness": "towers.check.exactness:check_exactness",
    "speed": "towers.check.speed:time_step",
}
_BATCH_ON_GPUS, _BATCH_ON_CPUS = 256, 8


@dataclasses.dataclass
class CheckResults:
    """The fields are the keys of `--json`. `cards` are the physical GPUs, and `batch_size` is per tower."""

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
        return [check for check in self.checks if check.status not in ("ok", "not run") and not check.times_a_peer]

    @property
    def ok(self) -> bool:
        return not self.problems and not self.interrupted


def run_checks(
    child: Child,
    only: Sequence[str],
    counts: Sequence[int],
    batch_size: int | None,
    seconds: float,
    show_progress: Callable[[str], None],
) -> CheckResults:
    """`counts` are the numbers of towers to time; the other checks use the largest. Ctrl-C keeps what is done."""
    results = CheckResults()
    with contextlib.closing(child):
        try:
            results = CheckResults(**child.call("towers.check.machine:describe"))
            if results.why_no_gpu:
                results.why_no_gpu = anonymous(results.why_no_gpu)
                show_progress(f"No GPU, so the checks run on logical CPUs. {results.why_no_gpu}")
            counts = sorted(set(counts)) or _doubling(max(2, len(results.cards)))
            results.towers = counts[-1]
            results.batch_size = batch_size or (_BATCH_ON_GPUS if results.cards else _BATCH_ON_CPUS)
            results.checks = [check for check in select_checks(only, counts) if check.can_run_on(len(results.cards))]
            _run_all(child, results, seconds, show_progress)
        except ChildError as error:  # TensorFlow does not even load, so every check would end the same way.
            results.checks = [Check("start", {}, error.status, detail=anonymous(str(error)))]
        except KeyboardInterrupt:
            results.interrupted = True
    return results


def _doubling(most: int) -> list[int]:
    """1, 2, 4 and so on, and then `most` itself."""
    return [*itertools.takewhile(most.__gt__, (2**power for power in itertools.count())), most]


def _run_all(child: Child, results: CheckResults, seconds: float, show_progress: Callable[[str], None]) -> None:
    checks = results.checks
    for number, check in enumerate(checks):
        if number and _process_key(check) != _process_key(checks[number - 1]):
            child.close()
        timing = {"batch_size": results.batch_size, "seconds": seconds} if check.part == "speed" else {}
        try:
            found = child.call(_TARGETS[check.part], count=results.towers, **check.case, **timing)
        except ChildError as error:
            found = {"status": error.status, "detail": str(error)}
        if found.get("detail"):
            found["detail"] = anonymous(found["detail"]).strip()
        checks[number] = dataclasses.replace(check, **found)
        show_progress(f"[{number + 1}/{len(checks)}] {check.name}: {checks[number].status}")


def _process_key(check: Check) -> str | None:
    """Each timed model gets a fresh process, and the other checks share one."""
    return check.case["model"] if check.part == "speed" else None
