"""The lists and optionals in which loops and branches keep tensors. One is cut as the tensors in it are."""

from collections.abc import Iterator, Sequence

import tensorflow as tf

from towers.compiler.ir.shardings import REPLICATED
from towers.compiler.rules.elementwise import MAX_RANK
from towers.compiler.rules.op_sharding import OpInfo, OpSharding, Rule, corresponding


def _rule(alike: Sequence[int], *, stacked: int | None = None, stacks: bool = False, shape: int | None = None) -> Rule:
    """The inputs `alike` are lists or items. The input `stacked`, or the output if it `stacks`, has one more axis.

    Nothing makes a list's items equally long, so each one that goes in must be `aligned` by itself.
    """

    def rule(info: OpInfo) -> Iterator[OpSharding]:
        for axis in range(MAX_RANK):
            inputs = dict.fromkeys(alike, axis) | ({} if stacked is None else {stacked: axis + 1})
            tensors = [(at, dim) for at, dim in inputs.items() if info.op.source.inputs[at].dtype != tf.variant]
            if all(dim < info.rank(at) for at, dim in tensors):
                outputs, aligned = [axis + stacks] * len(info.outputs), [info.shape(at)[dim] for at, dim in tensors]
                yield corresponding(inputs, outputs, {} if shape is None else {shape: axis}, aligned=aligned)

    return rule


def _same_on_all_towers(info: OpInfo) -> Iterator[OpSharding]:
    return (corresponding({0: axis}, [REPLICATED]) for axis in range(MAX_RANK))


def _of_one(rule: Rule) -> Rule:
    return lambda info: rule(info) if len(info.inputs) == len(info.outputs) == 1 else ()


RULES = {
    "EmptyTensorList": _rule([], shape=0),
    "TensorListReserve": _rule([], shape=0),
    "TensorListFromTensor": _rule([], stacked=0, shape=1),
    "TensorListScatterIntoExistingList": _rule([0], stacked=1),
    "TensorListSetItem": _rule([0, 2]),
    "TensorListPushBack": _rule([0, 1]),
    "TensorListResize": _rule([0]),
    "TensorListGetItem": _rule([0], shape=2),
    "TensorListPopBack": _rule([0], shape=1),
    "TensorListStack": _rule([0], stacks=True, shape=1),
    "TensorListGather": _rule([0], stacks=True, shape=2),
    "TensorListLength": _same_on_all_towers,
    "OptionalNone": _rule([]),
    "OptionalFromValue": _of_one(_rule([0])),
    "OptionalGetValue": _of_one(_rule([0])),
}
