"""The ids by which nodes refer to the tensors that they read and write."""

import dataclasses
import itertools
from typing import Any, TypeAlias

_ids = itertools.count()


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Value:
    """A tensor in a program, which is compared by identity.

    Each tower has its own tensor for a value that `is_local`: a shard, or a partial sum. Any other value is global:
    it is the tensor that the step would have on one device.
    """

    is_local: bool = False
    label: str = ""
    id: int = dataclasses.field(default_factory=lambda: next(_ids))

    def __lt__(self, other: "Value") -> bool:
        """`tf.nest` sorts a dict's keys, so this lets a function or a loop take a dict of tensors by value."""
        return self.id < other.id


@dataclasses.dataclass(frozen=True, eq=False)
class InputShard(Value):
    """A tower's examples of the step's argument at this position."""

    position: int
    is_local: bool = dataclasses.field(default=True, kw_only=True)


@dataclasses.dataclass(frozen=True, eq=False)
class VariableValue(Value):
    """What a variable holds between two writes. The variable mode brings it to the towers."""

    variable: Any


@dataclasses.dataclass(frozen=True, eq=False)
class VariableHandle(Value):
    """The handle through which the towers' ops use a variable, for as long as it holds this `value`."""

    value: VariableValue


Values: TypeAlias = dict[Value, Any]
"""The tensor, or the plain number, of each value while ops are being built."""

TOWER_INDEX = Value(is_local=True, label="tower_index")
SHARD_OFFSET = Value(is_local=True, label="shard_offset")
SHARD_SIZE = Value(is_local=True, label="shard_size")
NCCL_TOKEN = Value(is_local=True, label="nccl_token")
"""A token that the first NCCL collective in a tower's program waits for."""
BATCH_SIZE = Value(label="batch_size")
CALL_COUNT = Value(label="call_count")
"""The number of earlier calls that drew random numbers. New draws are keyed on it."""
