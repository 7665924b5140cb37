"""Ops that treat every element, or every vector or matrix on their last axes, by itself."""

from collections.abc import Iterator

from towers.compiler.rules.op_sharding import WHOLE, Rule, Use, Way, entries

MAX_RANK = 8
"""The axes that are offered for a list whose elements have no known rank."""


def broadcasting(use: Use, inner: int = 0) -> Iterator[Way]:
    """Inputs line up at their last axes. One that lacks the axis, or is stretched along it, goes whole."""
    rank = max(use.rank(position) for position in range(len(use.inputs)))
    for axis in range(rank - inner):
        own = {position: axis - rank + use.rank(position) for position in range(len(use.inputs))}
        cut = {position: at for position, at in own.items() if at >= 0 and use.shape(position)[at] != 1}
        if cut and rank == len(use.result):  # Equal gives a scalar for shapes that do not fit.
            yield Way(cut, [axis] * len(use.outputs))


def _alike(use: Use) -> Iterator[Way]:
    """All inputs have one shape, and may be lists."""
    for axis in range(max(fact.rank or 0 for fact in use.inputs) or MAX_RANK * (use.inputs[0].shape is None)):
        yield use.along(axis, *range(len(use.inputs)))


def _select(use: Use) -> Iterator[Way]:
    """Its condition is a scalar, or lines up with the first axes."""
    for axis in range(use.rank(1)):
        yield use.along(axis, *range(0 if axis < use.rank(0) else 1, 3))


def _but_last(inner: int, *positions: int) -> Rule:
    return lambda use: (use.along(axis, *positions) for axis in range(use.rank() - inner))


def _bias_add(use: Use) -> Iterator[Way]:
    channels = channel_axis(use)
    return (use.along(axis) for axis in range(use.rank()) if axis != channels)


def channel_axis(use: Use) -> int:
    return 1 if use.attr("data_format").startswith("NC") else use.rank() - 1


def _cross_entropy(use: Use) -> Iterator[Way]:
    """Dense labels may be one row that serves all. TensorFlow then takes an open batch for one row too."""
    cut = [position for position in (0, 1) if use.rank(position) == 2 and use.shape(position)[0] != 1]
    if cut and use.result != (1,):
        yield use.along(0, *cut)


def _spectrum(use: Use) -> Iterator[Way]:
    """Vectors that are not asked for are empty tensors."""
    has_vectors = use.attr("compute_v") or use.attr("compute_uv")
    for axis in range(use.rank() - 2):
        yield Way({0: axis}, [axis, *[axis if has_vectors else WHOLE] * (len(use.outputs) - 1)])


def _ensure_shape(use: Use) -> Iterator[Way]:
    """A shard cannot check the length of its axis."""
    return (use.along(axis) for axis, length in enumerate(use.shape()) if length == use.result[axis])


def _bitcast(use: Use) -> Iterator[Way]:
    return (use.along(axis) for axis in range(min(use.rank(), len(use.result))))


_UNARY = """
    Abs Acos Acosh Angle Asin Asinh Atan Atanh BesselI0e BesselI1e Cast Ceil CheckNumerics ComplexAbs Conj Cos Cosh
    Digamma Elu EnsureShape Erf Erfc Erfinv Exp Expm1 FakeQuantWithMinMaxArgs Floor Identity Imag Inv Invert IsFinite
    IsInf IsNan LeakyRelu Lgamma Log Log1p LogicalNot Ndtri Neg OnesLike PreventGradient Real Reciprocal Relu Relu6 Rint
    Round Rsqrt Selu Sigmoid Sign Sin Sinh Snapshot Softplus Softsign Sqrt Square StopGradient Tan Tanh Bucketize
"""
_GRADIENTS = """
    EluGrad FakeQuantWithMinMaxArgsGradient LeakyReluGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad SeluGrad
    SigmoidGrad SoftplusGrad SoftsignGrad SqrtGrad TanhGrad
"""
_BINARY = """
    Add AddV2 Atan2 BitwiseAnd BitwiseOr BitwiseXor ClipByValue Complex Div DivNoNan Equal FloorDiv FloorMod Greater
    GreaterEqual Igamma Igammac LeftShift Less LessEqual LogicalAnd LogicalOr Maximum Minimum Mod Mul MulNoNan NotEqual
    Polygamma Pow RealDiv RightShift SelectV2 SquaredDifference Sub TruncateDiv Xdivy Xlog1py Xlogy
"""
ELEMENTWISE = entries(broadcasting, _UNARY + _GRADIENTS + _BINARY)

RULES = {
    **ELEMENTWISE,
    **entries(_alike, "AddN ZerosLike"),
    **entries(_but_last(1), "Softmax LogSoftmax TopKV2 FFT IFFT RFFT IRFFT RGBToHSV HSVToRGB"),
    **entries(
        _but_last(2),
        "MatrixBandPart Cholesky MatrixInverse MatrixDeterminant LogMatrixDeterminant Qr FFT2D IFFT2D",
    ),
    **entries(_but_last(2, 0, 1), "MatrixSolve"),
    **entries(_but_last(3), "AdjustContrastv2 AdjustHue AdjustSaturation"),
    "MatrixTriangularSolve": lambda use: broadcasting(use, inner=2),
    **entries(_spectrum, "SelfAdjointEigV2 Svd"),
    "EnsureShape": _ensure_shape,
    "Select": _select,
    "BiasAdd": _bias_add,
    "Bitcast": _bitcast,
    "SoftmaxCrossEntropyWithLogits": _cross_entropy,
    **entries(lambda use: [use.along(0, 0, 1)], "SparseSoftmaxCrossEntropyWithLogits InTopKV2 LowerBound UpperBound"),
}
