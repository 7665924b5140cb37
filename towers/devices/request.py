"""A request for devices, and how it divides over GPUs. Needs no TensorFlow."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

from towers.errors import TowersError, did_you_mean

MAX_DEVICES = 1024
_KINDS = ("auto", "gpu", "cpu")


@dataclasses.dataclass(frozen=True)
class DeviceRequest:
    """The arguments of `configure_devices`, checked."""

    count: int | None = None
    kind: str = "auto"
    ids: Sequence[int] | None = None
    virtual: bool = False
    memory_limit_mb: float | None = None
    memory_growth: bool = True

    def __post_init__(self) -> None:
        if self.kind not in _KINDS:
            raise TowersError(f"kind must be auto, gpu or cpu, not {self.kind!r}.{did_you_mean(self.kind, _KINDS)}")
        if self.count is not None and not (_is_index(self.count) and 1 <= self.count <= MAX_DEVICES):
            raise TowersError(f"count must be a whole number from 1 to {MAX_DEVICES}, not {self.count!r}.")
        limit = self.memory_limit_mb
        if limit is not None and not (isinstance(limit, int | float) and 1 <= limit < float("inf")):
            raise TowersError(f"memory_limit_mb must be a number of megabytes, 1 or more, not {limit!r}.")
        if self.ids is not None:
            _check_ids(self.ids)
        if self.kind == "cpu" and (self.ids is not None or limit is not None):
            raise TowersError("ids and memory_limit_mb apply to GPUs, but kind is cpu. Remove them, or ask for gpu.")

    def towers_per_gpu(self, available: Sequence[int]) -> dict[int, int]:
        """How many devices to make on each physical GPU that is used. The first ones take the remainder."""
        gpus = list(self.ids or available)
        count = self.count or len(gpus)
        if count > len(gpus) and not self.virtual:
            raise TowersError(
                f"{count} towers need {count} GPUs, but {len(gpus)} can be used. "
                f"Ask for {len(gpus)}, or set virtual to true, which splits a GPU into several devices."
            )
        if self.ids and count < len(gpus):
            raise TowersError(f"count is {count}, but ids names {len(gpus)} GPUs. Leave count out, or shorten ids.")
        each, extra = divmod(count, len(gpus))
        return {gpu: each + (place < extra) for place, gpu in enumerate(gpus[:count])}


def _is_index(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0


def _check_ids(ids: Any) -> None:
    if not (isinstance(ids, list | tuple | range) and ids and all(map(_is_index, ids))):
        raise TowersError(f"ids must be a list of GPU numbers, such as [0, 2], not {ids!r}.")
    if len(set(ids)) < len(ids):
        raise TowersError(f"ids names a GPU twice: {list(ids)}. To split a GPU, raise count and set virtual to true.")
