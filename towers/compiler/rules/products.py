"""Matrix products, convolutions and the other ops of layers: most of a step's arithmetic."""

import math
from collections.abc import Iterator

from towers.compiler.ir.abstract import Length, guess
from towers.compiler.rules.op_sharding import ADDED, Rule, Use, Way, entries

_Labels = tuple[list[list[object]], list[object]]
"""A label for each axis of the inputs, and of the output, as in `einsum`."""


def _labels(use: Use) -> _Labels:
    if use.op.type == "Einsum":
        given, result = use.attr("equation").split("->")
        return [_spelled(term, use.rank(at)) for at, term in enumerate(given.split(","))], _spelled(
            result, len(use.result)
        )
    flips = [use.attr("transpose_a") or use.attr("adj_x"), use.attr("transpose_b") or use.attr("adj_y")]
    terms = ["...ki" if flips[0] else "...ik", "...jk" if flips[1] else "...kj"]
    return [_spelled(term, use.rank(at)) for at, term in enumerate(terms)], _spelled("...ij", len(use.result))


def _spelled(term: str, rank: int) -> list[object]:
    """The axes under an ellipsis are numbered from its end, which is where they line up."""
    before, _, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - rank, 0), *after]


def _product(use: Use) -> Iterator[Way]:
    inputs, output = _labels(use)
    for label in dict.fromkeys(label for term in (output, *inputs) for label in term):
        if all(term.count(label) <= 1 for term in (output, *inputs)):
            axes = {position: term.index(label) for position, term in enumerate(inputs) if label in term}
            cut = {position: axis for position, axis in axes.items() if use.shape(position)[axis] != 1}
            if cut:
                yield Way(cut, [output.index(label) if label in output else ADDED])


def _images(*positions: int, sizes: int | None = None) -> Rule:
    """These inputs and the outputs are batches of images. The input at `sizes` is the shape of one."""

    def rule(use: Use) -> Iterator[Way]:
        if all(use.attr(name, [1])[0] == 1 for name in ("ksize", "ksizes", "strides")):
            has_batch = sizes is not None and use.shape(sizes) != (2,)
            lengths = {sizes: 0} if sizes is not None and has_batch else {}
            yield Way(dict.fromkeys(positions, 0), [0] * len(use.outputs), lengths)

    return rule


def _recurrent(use: Use) -> Iterator[Way]:
    """cuDNN's layer. Its states are `[layers, batch, units]`, or batch first with the sequences. A GRU has one.

    The two buffers that it keeps for its gradient have no known rank.
    """
    axis, states = int(use.attr("time_major")), 2 if use.attr("rnn_mode") == "lstm" else 1
    own = [axis if state < states else None for state in range(2)]
    inputs = {0: axis, 4: 0} | dict.fromkeys(range(1, 1 + states), axis)
    if use.attr("dropout") or any(use.inputs[position].shape is None for position in inputs):
        return
    if use.op.type == "CudnnRNNV3":
        yield Way(inputs, [axis, *own, 0, 0], private=[3, 4])
    else:
        inputs |= dict.fromkeys([*range(5, 6 + states), *range(8, 9 + states)], axis) | {11: 0, 12: 0}
        yield Way(inputs, [axis, *own, ADDED])


_PRODUCTS = entries(_product, "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum")
_FORWARD = entries(_images(0), "Conv2D Conv3D DepthwiseConv2dNative")
_TO_INPUT = entries(_images(2, sizes=0), "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput")
_TO_FILTER = entries(
    lambda use: [Way({0: 0, 2: 0}, [ADDED])],
    "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter",
)
RECURRENT = entries(_recurrent, "CudnnRNNV3 CudnnRNNBackpropV3")
HEAVY = _PRODUCTS | _FORWARD | _TO_INPUT | _TO_FILTER | RECURRENT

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
    "ImageProjectiveTransformV3": lambda use: [use.along(0, 0, *[1] * (use.shape(1)[0] != 1))],
}


def arithmetic(use: Use) -> int:
    """About how many operations the op makes."""
    kind, facts = use.op.type, [*use.inputs, *use.outputs]
    if kind not in HEAVY or any(fact.shape is None for fact in facts[:3]):
        return max((fact.elements for fact in facts), default=0)
    if kind in _PRODUCTS:
        lengths: dict[object, Length] = {}
        for position, term in enumerate(_labels(use)[0]):
            lengths |= {label: length for label, length in zip(term, use.shape(position), strict=True) if length != 1}
        return 2 * math.prod(map(guess, lengths.values()))
    if kind in RECURRENT:
        return 2 * math.prod(map(guess, use.shape()[:2])) * use.inputs[3].elements
    kernel, pixels = use.outputs[0] if kind in _TO_FILTER else use.inputs[1], facts[2]
    channels = (pixels.shape or (1,))[1 if use.attr("data_format").startswith("NC") else -1]
    return 2 * kernel.elements * pixels.elements // max(guess(channels), 1)
