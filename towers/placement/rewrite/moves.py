"""What a rewrite asks for: the new device for each stored one. Needs no TensorFlow."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from towers.devices.names import DeviceName, parse_device
from towers.errors import TowersError


@dataclasses.dataclass(frozen=True)
class Moves:
    """`everything` replaces every device, and an empty name clears them. `variables` wins over the rest."""

    everything: DeviceName | None = None
    pairs: tuple[tuple[DeviceName, DeviceName], ...] = ()
    variables: DeviceName | None = None

    def apply(self, stored: str) -> str:
        """The device that replaces `stored`. The pairs act at once, so two devices can be swapped."""
        if self.everything is not None:
            return str(self.everything)
        name = readable(stored)
        pairs = [pair for pair in self.pairs if name is not None and selects(pair[0], name)]
        if name is None or not pairs:
            return stored
        old, new = max(pairs, key=lambda pair: len(_parts(pair[0])))
        dropped = _parts(old) | ({"replica", "task"} if old.job and not new.job else set())
        dropped |= {"index"} if old.kind and not new.kind else set()
        return str(new.over(dataclasses.replace(name, **dict.fromkeys(dropped))))


def read_moves(clear: bool, everything: Any, pairs: Iterable[tuple[Any, Any]], variables: Any) -> Moves:
    """Checks the options of `place`."""
    targets: dict[DeviceName, DeviceName] = {}
    for old, new in ((parse_device(old), parse_device(new)) for old, new in pairs):
        if targets.setdefault(old, new) != new:
            raise TowersError(f"'{old}' is mapped to both '{targets[old]}' and '{new}'. Keep one of them.")
    chosen = [clear, everything is not None, bool(targets)]
    if sum(chosen) > 1:
        raise TowersError("clear, all and map each decide every op's device. Give one, and variables if you like.")
    if not any(chosen) and variables is None:
        raise TowersError("Nothing to change. Give --clear, --all DEVICE, --map OLD=NEW or --variables DEVICE.")
    return Moves(
        DeviceName() if clear else None if everything is None else one_device(everything),
        tuple(targets.items()),
        None if variables is None else one_device(variables),
    )


def one_device(device: Any) -> DeviceName:
    """A device that work is sent to. `gpu` means GPU:0."""
    name = parse_device(device)
    if name == DeviceName():
        raise TowersError(f"{device!r} names no device. Write it like /gpu:0 or /cpu:0.")
    return dataclasses.replace(name, index=0) if name.kind and name.index is None else name


def selects(pattern: DeviceName, name: DeviceName) -> bool:
    """Whether `name` has every part that `pattern` gives. The empty pattern selects only the empty name."""
    return pattern.over(name) == name and (name == pattern or pattern != DeviceName())


def readable(stored: str) -> DeviceName | None:
    try:
        return parse_device(stored)
    except TowersError:
        return None


def _parts(name: DeviceName) -> set[str]:
    return {part for part, value in vars(name).items() if value is not None}
