"""The lists and optionals in which loops and branches keep tensors. One is cut as the tensors in it are."""

from collections.abc import Iterator, Sequence

import tensorflow as tf

from towers.compiler.rules.elementwise import MAX_RANK
from towers.compiler.rules.op_sharding import WHOLE, Rule, Use, Way


def _rule(alike: Sequence[int], *, stacked: int | None = None, stacks: bool = False, shape: int | None = None) -> Rule:
    """The inputs `alike` are lists or items. The input `stacked`, or the output if it `stacks`, has one more axis.

    Nothing makes a list's items equally long, so each that goes in must have rows of its own.
    """

    def rule(use: Use) -> Iterator[Way]:
        for axis in range(MAX_RANK):
            inputs = dict.fromkeys(alike, axis) | ({} if stacked is None else {stacked: axis + 1})
            if all(_has_rows(use, *pair) for pair in inputs.items()):
                yield Way(inputs, [axis + stacks] * len(use.outputs), {} if shape is None else {shape: axis})

    return rule


def _has_rows(use: Use, position: int, axis: int) -> bool:
    return use.op.source.inputs[position].dtype == tf.variant or use.inputs[position].has_rows(axis, use.batch)


def _same_on_all_towers(use: Use) -> Iterator[Way]:
    return (Way({0: axis}, [WHOLE]) for axis in range(MAX_RANK))


def _of_one(rule: Rule) -> Rule:
    return lambda use: rule(use) if len(use.inputs) == len(use.outputs) == 1 else ()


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
