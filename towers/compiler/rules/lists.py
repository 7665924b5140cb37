"""Rules for the lists and optionals in which loops and branches keep tensors. A list's dimensions are its items'."""

from collections.abc import Iterator, Sequence

import tensorflow as tf

from towers.compiler.ir.shardings import REPLICATED
from towers.compiler.rules.elementwise import MAX_RANK
from towers.compiler.rules.op_sharding import OpInfo, OpSharding, Rule, corresponding


def _rule(items: Sequence[int], *, stacked: int | None = None, stacks: bool = False, shape: int | None = None) -> Rule:
    """The inputs at `items` are lists or their items, and the one at `shape` is an item's shape.

    The input at `stacked`, or the output if the op `stacks`, has one more dimension in front. Nothing makes a list's
    items equally long, so each one that goes in must be `aligned` by itself.
    """

    def rule(info: OpInfo) -> Iterator[OpSharding]:
        for axis in range(MAX_RANK):
            inputs = dict.fromkeys(items, axis) | ({} if stacked is None else {stacked: axis + 1})
            tensors = [(at, dim) for at, dim in inputs.items() if info.op.source.inputs[at].dtype != tf.variant]
            if all(dim < info.rank(at) for at, dim in tensors):
                outputs, aligned = [axis + stacks] * len(info.outputs), [info.shape(at)[dim] for at, dim in tensors]
                shapes = {} if shape is None else {shape: axis}
                yield corresponding(inputs, outputs, shape_inputs=shapes, aligned=aligned)

    return rule


def _if_one_component(rule: Rule) -> Rule:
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
    "TensorListLength": lambda info: (corresponding({0: axis}, [REPLICATED]) for axis in range(MAX_RANK)),
    "OptionalNone": _rule([]),
    "OptionalFromValue": _if_one_component(_rule([0])),
    "OptionalGetValue": _if_one_component(_rule([0])),
}
