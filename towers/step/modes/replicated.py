"""Where the variables live: on the parameter devices (`central`), or as a copy on every tower (`replicated`)."""

import dataclasses
import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.tensorflow.variables import backend_variable, hidden_variable, name_of
from towers.devices.names import parse_device
from towers.step.options import StepOptions

_NCCL_DTYPES = (tf.float16, tf.float32, tf.float64)
_nccl_groups = itertools.count()
_copies: dict[int, dict[str, tf.Variable]] = {}


def is_replicated(options: StepOptions, devices: Sequence[str]) -> bool:
    """`auto` replicates over GPUs, whose links are the bottleneck, unless a variable device was named."""
    if options.variable_mode != "auto":
        return options.variable_mode == "replicated"
    on_gpus = all(parse_device(device).kind == "GPU" for device in devices)
    return on_gpus and options.variable_device == StepOptions().variable_device


def variable_home(options: StepOptions, devices: Sequence[str]) -> str | list[str]:
    """Where new variables go. Replicated ones live on the first tower, and are its copy."""
    return devices[0] if is_replicated(options, devices) else options.variable_device


def same_device(one: str, other: str) -> bool:
    first, second = parse_device(one), parse_device(other)
    return first.kind is not None and second.kind is not None and first.matches(second)


def copy_on(variable: Any, device: str) -> tf.Variable:
    """The variable's copy on a tower's device. All functions share it, and no checkpoint holds it."""
    variable = backend_variable(variable)
    if same_device(variable.device, device):
        return variable
    if id(variable) not in _copies:
        _copies[id(variable)] = {}
        weakref.finalize(variable, _copies.pop, id(variable))
    copies = _copies[id(variable)]
    if device not in copies:
        copies[device] = hidden_variable(variable.read_value, f"replica/{name_of(variable)}", device)
    return copies[device]


def refresh(variables: Sequence[Any]) -> tf.Operation | None:
    """Sets every copy of these variables to the variable's own value."""
    assignments = []
    for variable in map(backend_variable, variables):
        for device, copy in _copies.get(id(variable), {}).items():
            with tf.device(variable.device):
                value = variable.read_value()
            with tf.device(device):
                assignments.append(copy.assign(value, read_value=False))
    return None if tf.executing_eagerly() else tf.group(assignments)


@dataclasses.dataclass(frozen=True)
class AllReduce:
    """Sums each bucket over the towers, and leaves the sum on all of them."""

    devices: tuple[str, ...]

    @property
    def uses_nccl(self) -> bool:
        """NCCL needs each tower on a card of its own, in this process."""
        names = [parse_device(device) for device in self.devices]
        cards = tf.config.list_physical_devices("GPU")
        return (
            len(set(names)) == len(names) > 1
            and all(name.kind == "GPU" and name.job in (None, "localhost") for name in names)
            and not any(len(tf.config.get_logical_device_configuration(card) or ()) > 1 for card in cards)
            and (tf.test.is_built_with_cuda() or not cards)
        )

    def __call__(self, number: int, parts: Mapping[int, tf.Tensor]) -> list[tf.Tensor]:
        """The sum for each tower, of the `number`th bucket. `parts` lacks the towers that had no work."""
        first = next(iter(parts.values()))
        if not (self.uses_nccl and first.dtype in _NCCL_DTYPES):
            # Buckets take turns over the towers, which is a reduce-scatter; reading the sums is the gather.
            with tf.device(self.devices[number % len(self.devices)]):
                return [tf.add_n(list(parts.values()))] * len(self.devices)
        group, sums = f"towers_{next(_nccl_groups)}", []
        for index, device in enumerate(self.devices):
            with tf.device(device):
                part = parts[index] if index in parts else tf.zeros(first.shape, first.dtype)
                sums.append(
                    tf.raw_ops.NcclAllReduce(
                        input=part, reduction="sum", num_devices=len(self.devices), shared_name=group
                    )
                )
        return sums
