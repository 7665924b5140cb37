"""Matrix products, convolutions and the other ops of layers: most of a step's arithmetic."""

import math
from collections.abc import Iterator

from towers.compiler.ir.abstract import Dim, guess
from towers.compiler.ir.shardings import PARTIAL_SUM, REPLICATED, Sharding
from towers.compiler.rules.op_sharding import OpInfo, OpSharding, Rule, corresponding, entries

_Labels = tuple[list[list[object]], list[object]]
"""A label for each axis of the inputs, and of the output, as in `einsum`."""


def _labels(info: OpInfo) -> _Labels:
    if info.op.type == "Einsum":
        given, result = info.attr("equation").split("->")
        return [_spelled(term, info.rank(at)) for at, term in enumerate(given.split(","))], _spelled(
            result, len(info.result)
        )
    flips = [info.attr("transpose_a") or info.attr("adj_x"), info.attr("transpose_b") or info.attr("adj_y")]
    terms = ["...ki" if flips[0] else "...ik", "...jk" if flips[1] else "...kj"]
    return [_spelled(term, info.rank(at)) for at, term in enumerate(terms)], _spelled("...ij", len(info.result))


def _spelled(term: str, rank: int) -> list[object]:
    """The axes under an ellipsis are numbered from its end, which is where they line up."""
    before, _, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - rank, 0), *after]


def _product(info: OpInfo) -> Iterator[OpSharding]:
    inputs, output = _labels(info)
    for label in dict.fromkeys(label for term in (output, *inputs) for label in term):
        if all(term.count(label) <= 1 for term in (output, *inputs)):
            axes = {position: term.index(label) for position, term in enumerate(inputs) if label in term}
            cut = {position: axis for position, axis in axes.items() if info.shape(position)[axis] != 1}
            if cut:
                yield corresponding(cut, [output.index(label) if label in output else PARTIAL_SUM])


def _images(*positions: int, sizes: int | None = None) -> Rule:
    """These inputs and the outputs are batches of images. The input at `sizes` is the shape of one."""

    def rule(info: OpInfo) -> Iterator[OpSharding]:
        if all(info.attr(name, [1])[0] == 1 for name in ("ksize", "ksizes", "strides")):
            has_batch = sizes is not None and info.shape(sizes) != (2,)
            lengths = {sizes: 0} if sizes is not None and has_batch else {}
            yield corresponding(dict.fromkeys(positions, 0), [0] * len(info.outputs), lengths)

    return rule


def _recurrent(info: OpInfo) -> Iterator[OpSharding]:
    """cuDNN's layer. Its states are `[layers, batch, units]`, or batch first with the sequences. A GRU has one.

    The two buffers that it keeps for its gradient have no known rank.
    """
    axis, states = int(info.attr("time_major")), 2 if info.attr("rnn_mode") == "lstm" else 1
    own: list[int | Sharding] = [axis if state < states else REPLICATED for state in range(2)]
    inputs = {0: axis, 4: 0} | dict.fromkeys(range(1, 1 + states), axis)
    if info.attr("dropout") or any(info.inputs[position].shape is None for position in inputs):
        return
    if info.op.type == "CudnnRNNV3":
        yield corresponding(inputs, [axis, *own, 0, 0], private=[3, 4])
    else:
        inputs |= dict.fromkeys([*range(5, 6 + states), *range(8, 9 + states)], axis) | {11: 0, 12: 0}
        yield corresponding(inputs, [axis, *own, PARTIAL_SUM])


PRODUCTS = entries(_product, "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum")
_FORWARD = entries(_images(0), "Conv2D Conv3D DepthwiseConv2dNative")
_TO_INPUT = entries(_images(2, sizes=0), "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput")
_TO_FILTER = entries(
    lambda info: [corresponding({0: 0, 2: 0}, [PARTIAL_SUM])],
    "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter",
)
RECURRENT = entries(_recurrent, "CudnnRNNV3 CudnnRNNBackpropV3")
HEAVY = PRODUCTS | _FORWARD | _TO_INPUT | _TO_FILTER | RECURRENT

RULES = {
    **HEAVY,
    **entries(
        _images(0),
        """AvgPool AvgPool3D MaxPool MaxPool3D DepthToSpace SpaceToDepth ExtractImagePatches LRN ResizeArea
        ResizeBicubic ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad ScaleAndTranslate""",
    ),
    **entries(_images(0, 1), "ResizeBicubicGrad ResizeBilinearGrad ScaleAndTranslateGrad"),
    **entries(_images(0, 1, 2), "LRNGrad MaxPoolGrad MaxPoolGradGrad MaxPool3DGrad MaxPool3DGradGrad"),
    **entries(_images(1, sizes=0), "AvgPoolGrad AvgPool3DGrad"),
    "ImageProjectiveTransformV3": lambda info: [info.along(0, 0, *[1] * (info.shape(1)[0] != 1))],
}


def arithmetic(info: OpInfo) -> int:
    """About how many operations the op makes."""
    kind, avals = info.op.type, [*info.inputs, *info.outputs]
    if kind not in HEAVY or any(aval.shape is None for aval in avals[:3]):
        return max((aval.elements for aval in avals), default=0)
    if kind in PRODUCTS:
        lengths: dict[object, Dim] = {}
        for position, term in enumerate(_labels(info)[0]):
            lengths |= {label: length for label, length in zip(term, info.shape(position), strict=True) if length != 1}
        return 2 * math.prod(map(guess, lengths.values()))
    if kind in RECURRENT:
        return 2 * math.prod(map(guess, info.shape()[:2])) * info.inputs[3].elements
    kernel, pixels = info.outputs[0] if kind in _TO_FILTER else info.inputs[1], avals[2]
    channels = (pixels.shape or (1,))[1 if info.attr("data_format").startswith("NC") else -1]
    return 2 * kernel.elements * pixels.elements // max(guess(channels), 1)
