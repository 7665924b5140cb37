"""Which checks there are, and how `--only` chooses among them. Needs no TensorFlow."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from towers.errors import TowersError, did_you_mean

FUNCTION_OPTIONS: dict[str, dict[str, Any]] = {
    "towers": {},
    "towers_local_norm": {"batch_norm": "local"},
    "towers_nccl": {"all_reduce": "nccl"},
    "towers_central": {"variable_mode": "central"},
}
"""The contenders that are `towers.function`, each with its options."""
PEERS = ("one_device", "mirrored")

AXES: dict[str, dict[str, Sequence[str]]] = {
    "copies": {},
    "exactness": {
        "model": ("dense", "convolutional", "recurrent", "cudnn", "strings", "masked", "mixed_precision"),
        "api": ("function", "tower_fn"),
        "variable_mode": ("central", "replicated"),
        "xla": ("no_xla", "xla"),
    },
    "speed": {"model": ("mlp", "resnet"), "contender": (*PEERS, *FUNCTION_OPTIONS)},
}
"""For each part of the report, its axes and their values. There is a check for every combination of the values."""


@dataclasses.dataclass(frozen=True)
class Check:
    """One row of the report. `status` is `ok`, `wrong`, `failed`, `crashed`, `hung` or `not run`."""

    part: str
    case: dict[str, Any]
    status: str = "not run"
    figures: dict[str, Any] = dataclasses.field(default_factory=dict)
    detail: str | None = None

    @property
    def name(self) -> str:
        return ", ".join(map(str, [self.part, *self.case.values()]))

    @property
    def times_a_peer(self) -> bool:
        """Whether it times plain TensorFlow rather than towers."""
        return self.case.get("contender") in PEERS

    def can_run_on(self, gpu_count: int) -> bool:
        """NCCL needs several towers, each with a physical GPU of its own."""
        uses_nccl = FUNCTION_OPTIONS.get(self.case.get("contender", ""), {}).get("all_reduce") == "nccl"
        return not uses_nccl or 1 < self.case["towers"] <= gpu_count


def words_of(part: str) -> list[str]:
    """The words of `--only` that select checks of this part."""
    return [part, *itertools.chain(*AXES[part].values())]


def require_known(only: Sequence[str]) -> None:
    known = [word for part in AXES for word in words_of(part)]
    for word in only:
        if word not in known:
            raise TowersError(f"--only has '{word}'.{did_you_mean(word, known)} It takes {', '.join(known)}.")


def select_checks(only: Sequence[str], counts: Sequence[int]) -> Iterator[Check]:
    """A part runs if it or one of its words is named. An axis with no value named runs all its values."""
    for part, axes in AXES.items():
        if only and not set(only) & set(words_of(part)):
            continue
        narrowed = [[word for word in words if word in only] or words for words in axes.values()]
        for words in itertools.product(*narrowed):
            case = dict(zip(axes, words, strict=True))
            if part != "speed":
                yield Check(part, case)
            else:
                for count in [1] if case["contender"] == "one_device" else counts:
                    yield Check(part, case | {"towers": count})
