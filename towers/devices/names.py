"""Device names: every usual spelling in, one spelling out. Needs no TensorFlow."""

import dataclasses
import re
from typing import Any

from towers.errors import TowersError

_TASK_PART = re.compile(r"job:(?P<job>[A-Za-z][\w-]*|\*)|replica:(?P<replica>\d+|\*)|task:(?P<task>\d+|\*)")
_DEVICE_PART = re.compile(
    r"(?:device:(?=\w|\*)|(?=(?:[cgt]pu|xla_[cg]pu)(?::|$)))(?P<kind>[A-Za-z]\w*|\*)(?::(?P<index>\d+|\*))?",
    re.IGNORECASE,
)


@dataclasses.dataclass(frozen=True)
class DeviceName:
    """A whole or partial device name. `None` is a part that was left open."""

    job: str | None = None
    replica: int | None = None
    task: int | None = None
    kind: str | None = None
    index: int | None = None

    def __str__(self) -> str:
        parts = {"job": self.job, "replica": self.replica, "task": self.task}
        text = "".join(f"/{key}:{value}" for key, value in parts.items() if value is not None)
        if self.kind is None and self.index is None:
            return text
        return f"{text}/device:{self.kind or '*'}:{'*' if self.index is None else self.index}"

    @property
    def host(self) -> "DeviceName":
        """The first CPU of this device's task."""
        return dataclasses.replace(self, kind="CPU", index=0)

    @property
    def local(self) -> "DeviceName":
        """This name without its job, replica and task."""
        return DeviceName(kind=self.kind, index=self.index)

    def over(self, outer: "DeviceName") -> "DeviceName":
        """This name, with its open parts taken from `outer`, as nested device scopes merge."""
        return dataclasses.replace(outer, **{key: value for key, value in vars(self).items() if value is not None})

    def matches(self, other: "DeviceName") -> bool:
        """Whether one device could answer to both names."""
        return self.over(other) == other.over(self)


def parse_device(device: Any) -> DeviceName:
    """Reads a name, a `tf.DeviceSpec` or a `tf.config.LogicalDevice`.

    >>> str(parse_device("gpu:1")), str(parse_device("/job:ps/task:0/cpu:0"))
    ('/device:GPU:1', '/job:ps/task:0/device:CPU:0')
    """
    if isinstance(device, DeviceName):
        return device
    text = device.to_string() if hasattr(device, "to_string") else getattr(device, "name", device)
    if not isinstance(text, str):
        raise _not_a_device(device)
    fields: dict[str, Any] = {}
    for part in filter(None, text.strip().split("/")):
        match = _TASK_PART.fullmatch(part) or _DEVICE_PART.fullmatch(part)
        if not match:
            raise _not_a_device(text)
        for key, value in match.groupdict().items():
            if value not in (None, "*"):
                fields[key] = value if key == "job" else value.upper() if key == "kind" else int(value)
    return DeviceName(**fields)


def canonical(device: Any) -> str:
    """TensorFlow's own spelling of a device, such as `/device:GPU:0`."""
    return str(parse_device(device))


def host_of(device: Any) -> str:
    """The CPU of the task that has this device."""
    return str(parse_device(device).host)


def same_device(one: str, other: str) -> bool:
    first, second = parse_device(one), parse_device(other)
    return first.kind is not None and second.kind is not None and first.matches(second)


def _not_a_device(device: Any) -> TowersError:
    return TowersError(f"{device!r} is not a device name. Write it like /gpu:0, GPU:0 or /job:ps/task:0/device:CPU:0.")
